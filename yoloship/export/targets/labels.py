"""Class names for files that hold one a line."""

import unicodedata

from yoloship.artefact.manifest import Manifest

_NOT_TEXT = ("Cc", "Cn", "Cs", "Zl", "Zp")  # controls, unassigned codes and line separators


def one_line(text: str) -> str:
    return "".join(" " if unicodedata.category(c) in _NOT_TEXT else c for c in text).strip()


def label_lines(manifest: Manifest) -> list[str]:
    """Never empty and never two lines, either of which would shift every later class."""
    return [one_line(name) or str(index) for index, name in enumerate(manifest.names)]


def as_text(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
