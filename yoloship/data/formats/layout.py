"""Find a dataset's files after it was moved, unzipped elsewhere or written on another system."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache
from pathlib import Path

from yoloship.data.faults import Fault, Kind
from yoloship.data.formats.source import MAX_SETTINGS_BYTES
from yoloship.errors import DataError
from yoloship.files import read_text
from yoloship.runtime.images import IMAGE_SUFFIXES

WHOLE = "all"  # the name of a split that the data does not name
IMAGE_FOLDERS = ("images", "jpegimages")
LABEL_FOLDERS = ("annotations", "labels")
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


def canonical_split(name: str) -> str:
    name = name.strip().lower()
    return _SPLIT_OF_WORD.get(name, name)


@lru_cache(maxsize=4096)
def split_in(text: str) -> str | None:
    """The last split that a path mentions: `val` for `images/val2017`."""
    words = reversed(re.findall("[a-z]+", text.lower()))
    return next((_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD), None)


def split_of_file(file: Path, root: Path) -> str:
    """The split that the folders between `root` and a file name."""
    return split_in(os.path.dirname(file)[len(str(root)) :]) or WHOLE  # noqa: PTH120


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
    names = sorted(os.listdir(folder)) if folder.is_dir() else []  # noqa: PTH208
    return [folder / name for name in names if name[0] != "." and pattern.fullmatch(name.lower())]


def dataset_root(folder: Path) -> Path:
    """The folder that holds both labels and images, given the one that holds labels."""
    return folder.parent if folder.name.lower() in LABEL_FOLDERS else folder


def numbered_lines(file: Path, max_bytes: int) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, stripped, with their numbers."""
    for number, line in enumerate(read_text(file, DataError, max_bytes).split("\n"), 1):
        if (text := line.strip()) and text[0] != "#":
            yield number, text


def read_names(file: Path) -> tuple[str, ...]:
    lines = read_text(file, DataError, MAX_SETTINGS_BYTES).split("\n")
    if names := tuple(name for line in lines if (name := line.strip())):
        return names
    raise DataError(f"{file}: lists no class names.")


def names_files(*folders: Path) -> list[Path]:
    patterns = r".*\.names", r"(.*_)?classes\.txt", r"_?darknet\.labels", r"labels\.txt"
    return [file for folder in folders for file in children(folder, *patterns)]


def tails(written: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`, for a path written with either kind of slash."""
    parts = [part for part in re.split(r"[\\/]", written) if part not in ("", ".", "..")]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def locate(written: str, *bases: Path) -> Path | None:
    """A file or folder named in a settings file: as written, or else by its longest tail."""
    as_written = os.path.expanduser(written.replace("\\", "/"))  # noqa: PTH111
    for candidate in (as_written, *tails(written)):
        for base in bases:
            # Unlike Path.exists, this is False for a name that is too long.
            if os.path.exists(base / candidate):  # noqa: PTH110
                return Path(os.path.normpath(base / candidate))
    return None


class Finder:
    """Looks files up by name below a folder; the folders in a written path break ties."""

    def __init__(self, root: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> None:
        self.root, self._suffixes = root, tuple(suffixes)

    @cached_property
    def _index(self) -> dict[str, list[tuple[Path, str, str]]]:
        """Folder, its path below the root and file name, by `stem` and by `folder/stem`."""
        index = defaultdict(list)
        for folder, files in walk(self.root):
            parent = Path(folder)
            below = parent.relative_to(self.root).as_posix().lower()
            prefix = parent.name.lower() + "/"
            for name in files:
                if (lower := name.lower()).endswith(self._suffixes):
                    stem, file = lower.rpartition(".")[0], (parent, below, name)
                    index[stem].append(file)
                    index[prefix + stem].append(file)
        return index

    def matches(self, written: str, split: str | None = None) -> list[Path]:
        """The files that fit best, whatever their suffix. More than one is an ambiguity."""
        folders, _, name = written.replace("\\", "/").rpartition("/")
        folders, lower = folders.lower(), name.lower()
        stem = lower.rpartition(".")[0]
        # Splits often number their files alike, so never borrow a file from another one.
        split = split_in(folders) or split
        others = {"train", "val", "test"} - {split} if split_in(folders) else set()
        found = self._index.get(f"{folders.rpartition('/')[2]}/{stem}") or self._index.get(stem, [])
        found = [file for file in found if split_in(file[1]) not in others]
        if len(found) > 1:
            words = set(folders.split("/"))
            ranks = [
                (
                    len(words.intersection(below.split("/")) - {*IMAGE_FOLDERS, *LABEL_FOLDERS}),
                    split_in(below) == split,
                    parent.name.lower() in IMAGE_FOLDERS,  # not VOC's masks
                    file_name == name,
                )
                for parent, below, file_name in found
            ]
            best = max(ranks)
            found = [file for file, rank in zip(found, ranks, strict=True) if rank == best]
        return [parent / file_name for parent, _, file_name in found]


class ImageFinder(Finder):
    """Finds the images that a label or list file names: in `images` if given, else near it."""

    def __init__(self, root: Path, images: Path | None) -> None:
        super().__init__(images or root)
        self._only_below_root = images is not None

    def find(
        self,
        written: str,
        file: Path,
        line: int | None,
        faults: list[Fault],
        split: str | None = None,
    ) -> Path | None:
        """The image that `file` names, or None and a fault."""
        direct = written.replace("\\", "/")
        if not self._only_below_root and os.path.isfile(path := file.parent / direct):  # noqa: PTH113
            return path
        return self.only(self.matches(written, split), written, file, line, faults)

    def only(
        self, found: list[Path], written: str, file: Path, line: int | None, faults: list[Fault]
    ) -> Path | None:
        if len(found) == 1:
            return found[0]
        cause = f"could be {found[0]} or {found[1]}" if found else f"is not below {self.root}"
        faults.append(Fault(Kind.UNUSABLE_IMAGE, file, line, f"the image for '{written}' {cause}"))
        return None
