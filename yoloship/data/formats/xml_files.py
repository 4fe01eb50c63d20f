"""Parse the XML of labelling tools."""

import math
from pathlib import Path
from xml.etree import ElementTree

from yoloship.data.faults import Fault, FaultKind, unreadable
from yoloship.errors import DataError
from yoloship.files import read_text


def parse_xml(file: Path, max_bytes: int) -> ElementTree.Element | Fault:
    """The top element, with all tags in lower case and without their namespace."""
    try:
        text = read_text(file, DataError, max_bytes)
        if "<!ENTITY" in text:  # no labelling tool writes one, and they expand without bound
            raise DataError(f"{file}: XML entity declarations are not supported.")
        top = ElementTree.fromstring(text.lstrip())
    except DataError as error:
        return unreadable(FaultKind.WRONG_LABEL, file, error)
    except ElementTree.ParseError as error:
        line = error.position[0] + text[: len(text) - len(text.lstrip())].count("\n")
        cause = f"broken XML ({str(error).partition(':')[0]})"
        return Fault(FaultKind.WRONG_LABEL, file, line, cause)
    for element in top.iter():
        if not element.tag.islower() or element.tag[0] == "{":
            element.tag = element.tag.rpartition("}")[2].lower()
    return top


def number(text: str | None) -> float:
    try:
        return float(text or "")
    except ValueError:
        return math.nan  # reported with the other box faults
