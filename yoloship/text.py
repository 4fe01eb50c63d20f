"""Lay out the text of a report."""

from collections.abc import Iterable, Sequence
from typing import Any


def printable(text: str) -> str:
    """Names come from users' files, and must neither steer the terminal nor fail to encode."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], decimals: int = 3) -> str:
    """Columns of text are aligned left, and columns of numbers right."""

    def cell(value: Any) -> str:
        if isinstance(value, str):
            return value
        return f"{value:,.{decimals}f}" if isinstance(value, float) else f"{value:,}"

    columns = []
    for title, *values in zip(header, *rows, strict=True):
        cells = [title, *map(cell, values)]
        align = str.ljust if all(isinstance(value, str) for value in values) else str.rjust
        width = max(map(len, cells))
        columns.append([align(text, width) for text in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
