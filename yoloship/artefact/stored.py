"""Read the JSON records that yoloship stores, each of which carries a format version."""

from typing import TypeVar

import msgspec

from yoloship.errors import ModelError

Stored = TypeVar("Stored", bound=msgspec.Struct)


class _Versioned(msgspec.Struct):
    format_version: int


def read_record(text: str | bytes, kind: type[Stored], newest: int, complaint: str) -> Stored:
    """The version comes first, as a newer record may have any shape. `complaint` opens errors."""
    try:
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version > newest:
            raise ModelError(
                f"format version {version} is newer than this yoloship reads ({newest}). "
                "Upgrade yoloship."
            )
        return msgspec.json.decode(text, type=kind)
    except RecursionError as error:
        raise ModelError(f"{complaint}: it is nested too deeply.") from error
    except (msgspec.DecodeError, ModelError) as error:
        raise ModelError(f"{complaint}: {error}") from error
