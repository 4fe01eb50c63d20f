"""Conventions that the formats share: names of splits and folders, class lists, text lines."""

import logging
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from yoloship.artefact.options import numbered_names
from yoloship.data.formats.listing import MAX_CLASSES, MAX_LIST_BYTES
from yoloship.errors import DataError
from yoloship.files import read_text

WHOLE = "all"  # the name of a split that the data does not name
IMAGE_FOLDERS = ("images", "jpegimages")
LABEL_FOLDERS = ("annotations", "labels")
NAMES_FILE = r".*\.names|(.*_)?classes\.txt|_?darknet\.labels|labels\.txt"
_SPLIT_OF_WORD = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# Words that say what kind of files a folder has, not whose they are.
_COMMON_WORDS = re.compile(
    r"(jpe?g)?images?|imgs?|pictures?|pics?|photos?|jpe?gs?|pngs?|files?|data(set)?s?|sets?|split"
    r"|labels?|annotations?|anns?|xmls?|txts?|jsons?|format|obj|yolo|(pascal)?voc|pascal|coco"
)

logger = logging.getLogger(__name__)


def folded(name: str) -> str:
    """A file's name as Windows and macOS compare it, where the dataset may have been made."""
    return unicodedata.normalize("NFC", name).lower()


def canonical_split(name: str) -> str:
    name = name.strip().lower()
    return _SPLIT_OF_WORD.get(name, name)


@lru_cache(maxsize=4096)
def split_in(text: str) -> str | None:
    """The last split that a path mentions: `val` for `images/val2017`."""
    words = reversed(re.findall("[a-z]+", text.lower()))
    return next((_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD), None)


@lru_cache(maxsize=4096)
def own_words(name: str) -> str:
    """What tells a folder from its like: `cam 1` for `cam1_train_images`."""
    words = re.findall(r"[^\W\d_]+|\d+", folded(name))
    return " ".join(w for w in words if w not in _SPLIT_OF_WORD and not _COMMON_WORDS.fullmatch(w))


def is_common_name(name: str) -> bool:
    """True for `val2017` and `train_images`, which could be in any dataset."""
    return not any(map(str.isalpha, own_words(name)))


def files_by_split(files: list[Path]) -> dict[str, Path]:
    """Files that each cover a split, which their name or else their folder's gives."""
    by_split: dict[str, Path] = {}
    for file in files:
        folder = dataset_root(file.parent).name.lower().rstrip("0123456789")
        split = split_in(file.stem) or _SPLIT_OF_WORD.get(folder, WHOLE)
        if (other := by_split.setdefault(split, file)) != file:
            raise DataError(f"{other} and {file} are for the same split. Name one of them.")
    return by_split


def walk(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder below `root` with its files, in name order, without hidden ones."""
    seen = set()
    # Datasets are often assembled from links to folders, so follow them, each once.
    for folder, folders, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield folder, sorted(name for name in files if not name.startswith("."))


def files_below(root: Path, suffixes: Collection[str]) -> list[Path]:
    endings = tuple(suffixes)
    found = []
    for folder, files in walk(root):
        parent = Path(folder)
        found += [parent / name for name in files if name.lower().endswith(endings)]
    return found


def children(folder: Path, *patterns: str) -> list[Path]:
    """The entries of a folder whose lower-case name matches one of the regular expressions."""
    pattern = re.compile("|".join(patterns))
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208
    except OSError:  # absent, a file, or a parent folder that is not the user's to list
        return []
    return [folder / name for name in names if name[0] != "." and pattern.fullmatch(folded(name))]


def dataset_root(folder: Path) -> Path:
    """The folder that holds both labels and images, given the one that holds labels."""
    return folder.parent if folder.name.lower() in LABEL_FOLDERS else folder


def numbered_lines(file: Path, max_bytes: int) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, stripped, with their numbers."""
    # Files that were joined end to end have a byte order mark in the middle.
    content = read_text(file, DataError, max_bytes).replace("\ufeff", "")
    for number, line in enumerate(content.split("\n"), 1):
        if (text := line.strip()) and text[0] != "#":
            yield number, text


def opening(file: Path, max_bytes: int) -> str:
    """The ASCII words near a file's start, in lower case, whatever its encoding.

    For recognising a file: one that is no part of the dataset must not stop the search.
    """
    if not file.is_file():
        return ""
    with file.open("rb") as stream:
        return stream.read(max_bytes).replace(b"\0", b"").decode("ascii", "ignore").lower()


def names_files(*folders: Path) -> list[Path]:
    return [file for folder in folders for file in children(folder, NAMES_FILE)]


def numbered_classes(count: int, origin: Path) -> tuple[str, ...]:
    if not 0 < count <= MAX_CLASSES:
        raise DataError(f"{origin}: needs 1 to {MAX_CLASSES:,} classes, not {count:,}.")
    logger.warning(f"{origin}: no class names found, so the {count} classes are numbered.")
    return numbered_names(count)


def classes_in_use(class_ids: Iterable[float], origin: Path) -> tuple[str, ...]:
    """Numbered classes up to the highest sane id. The others are reported with their lines."""
    highest = max((each for each in class_ids if 0 <= each < MAX_CLASSES), default=0)
    return numbered_classes(int(highest) + 1, origin)


def class_names(names: tuple[str, ...] | None, count: str | None, file: Path) -> tuple[str, ...]:
    """The classes of a settings file that may give their names, their count, or both."""
    if count is not None and not (count.isdecimal() and len(count) < 10):
        raise DataError(f"{file}: the class count '{count}' is not a whole number.")
    if not names:
        if count is None:
            raise DataError(f"{file}: gives neither the class names nor their count.")
        return numbered_classes(int(count), file)
    if count is not None and int(count) != len(names):
        raise DataError(f"{file}: states {count} classes, but there are {len(names)} names.")
    return names


def line_of_match(file: Path, pattern: str, index: int) -> int | None:
    """The line of a pattern's `index`-th match whose group 1 took part.

    XML and JSON parsers keep no line numbers. This finds them again, so only faults pay for it.
    """
    lines = _match_lines(file, file.stat().st_mtime_ns, pattern)
    return lines[index] if index < len(lines) else None


@lru_cache(maxsize=1)
def _match_lines(file: Path, _modified: int, pattern: str) -> list[int]:
    text = read_text(file, DataError, MAX_LIST_BYTES)
    line, counted, lines = 1, 0, []
    for match in re.finditer(pattern, text):
        line += text.count("\n", counted, match.start())
        counted = match.start()
        if match[1]:
            lines.append(line)
    return lines
