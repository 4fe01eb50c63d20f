"""The grammar of a Darknet .cfg file, read as Darknet reads it."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from yoloship.errors import ModelError

MAX_INTEGER = 1 << 20
_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool"}
# Darknet reads a number as far as it parses, which is why `filters=4 # note` works.
_INTEGER = re.compile(r"[-+]?[0-9]+")
_REAL = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


class CfgError(ModelError):
    """Its message already names the file and the line."""


class Entry(NamedTuple):
    value: str
    line: int


@dataclass
class Section:
    kind: str
    origin: str  # names the file in errors
    line: int
    entries: dict[str, Entry] = field(default_factory=dict)

    def error(self, reason: str, key: str = "") -> CfgError:
        """An error at the line of `key`, or of the section if the key is absent."""
        if entry := self.entries.get(key):
            return CfgError(f"{self.origin}:{entry.line}: {key}={entry.value[:80]}: {reason}.")
        return CfgError(f"{self.origin}:{self.line}: [{self.kind[:80]}]: {reason}.")

    def text(self, key: str, default: str | None = None) -> str:
        if key in self.entries:
            return self.entries[key].value
        for other in self.entries:
            if other.lower() == key:
                raise self.error(f"Darknet ignores this spelling. Write '{key}'", other)
        if default is None:
            raise self.error(f"'{key}' is missing")
        return default

    def integer(
        self, key: str, default: int | None = None, minimum: int = 1, maximum: int = MAX_INTEGER
    ) -> int:
        written = self.text(key, None if default is None else str(default))
        if (value := int(self._number(key, written, _INTEGER))) < minimum:
            raise self.error(f"{key} must be at least {minimum}", key)
        if value > maximum:
            raise self.error(f"{key} is over the limit of {maximum}", key)
        return value

    def flag(self, key: str) -> bool:
        return self.integer(key, 0, -MAX_INTEGER) != 0

    def real(self, key: str, default: float) -> float:
        return self._number(key, self.text(key, str(default)), _REAL)

    def integers(self, key: str) -> list[int]:
        return [int(value) for value in self._list(key, _INTEGER)]

    def reals(self, key: str) -> list[float]:
        return self._list(key, _REAL)

    def _list(self, key: str, pattern: re.Pattern[str]) -> list[float]:
        return [self._number(key, part, pattern) for part in self.text(key).rstrip(",").split(",")]

    def _number(self, key: str, text: str, pattern: re.Pattern[str]) -> float:
        if not (match := pattern.match(text)):
            raise self.error(f"'{text[:20]}' is not a number", key)
        if abs(value := float(match[0])) > MAX_INTEGER:
            raise self.error(f"over the limit of {MAX_INTEGER:,}", key)
        return value


def parse_sections(text: str, origin: str) -> list[Section]:
    """`[net]`, then one section a layer."""
    sections: list[Section] = []
    for number, written in enumerate(text.split("\n"), 1):
        line = "".join(written.split())
        if not line or line[0] in "#;":
            continue
        if line[0] == "[":
            if line[-1] != "]":
                raise CfgError(f"{origin}:{number}: a section's line must end with its ']'.")
            sections.append(Section(_ALIASES.get(line[1:-1], line[1:-1]), origin, number))
        elif not sections:
            raise CfgError(f"{origin}:{number}: not a Darknet cfg: it must start with [net].")
        else:
            key, _, value = line.partition("=")
            if value:  # of a repeated key, the first wins
                sections[-1].entries.setdefault(key, Entry(value, number))
    if not sections:
        raise CfgError(f"{origin}: not a Darknet cfg: it has no [net] section.")
    if sections[0].kind != "net":
        raise sections[0].error("the first section must be [net]")
    return sections
