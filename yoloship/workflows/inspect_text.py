"""Lay out the text of a report."""

from typing import Any


def printable(text: str) -> str:
    """Names come from users' files, and must neither steer the terminal nor fail to encode."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


def table(header: list[str], rows: list[list[Any]]) -> str:
    """The first column is text, aligned left; the others are numbers."""
    cells = [header, *([name, *(f"{number:,}" for number in rest)] for name, *rest in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for name, *rest in cells
    )
