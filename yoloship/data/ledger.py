"""Account for every file: compare what the readers used with what lies in the dataset."""

# Strings and os.path throughout: pathlib costs several times as much for each of 100,000 files.
# ruff: noqa: PTH118, PTH120

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from yoloship.artefact.options import read_names
from yoloship.data.faults import Fault, FaultKind
from yoloship.data.formats.finder import Finder
from yoloship.data.formats.label_kinds import LABEL_SUFFIXES, BatchFormat, label_kind
from yoloship.data.formats.layout import folded, is_common_name, names_files, split_in, walk
from yoloship.data.formats.listing import Entry, Listing
from yoloship.errors import DataError
from yoloship.runtime.images import IMAGE_SUFFIXES

# Converters write no YOLO file for a few images. Under a settings file, that is no reason to read
# the whole of the labels that they were converted from.
USUAL_BARE_SHARE = 0.05
_IMAGE_SUFFIXES = tuple(IMAGE_SUFFIXES)


class Ledger:
    """Records the files that a dataset's readers touch, and gives a reason for all others."""

    def __init__(self, source: Listing, path: Path, images: Path | None) -> None:
        self._source, self._path, self._images = source, path, images
        self._label_of: dict[str, str] = {}  # by image; itself, if it has no label file

    def recorded(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            self._label_of[str(entry.image)] = str(entry.file)
            yield entry

    def audit(self, reported: list[Fault]) -> list[Fault]:
        """A fault for each image or label file that is neither used nor `reported`.

        It is fatal if labelled data would be lost though nothing sets it aside.
        """
        top = self._top()
        known = {*self._label_of, *self._label_of.values(), *(str(f.file) for f in reported)}
        # YOLO labels without an image may be in another format, or belong to a picture elsewhere.
        unused = {f.file for f in reported if f.kind is FaultKind.UNUSED_FILE}
        orphans = {file for file in unused if file.suffix == ".txt"}
        left = _unknown_files(top, self._images, known - set(map(str, orphans)))
        images = {file for file in left if file.lower().endswith(_IMAGE_SUFFIXES)}
        labels = [file for file in left if file not in images]
        unread = self._unread_labels(labels, images, top)
        faults = [fault for fault in unread if fault.fatal or fault.file not in orphans]
        cause = "no split names this image" if self._source.selective else "no label names it"
        faults += [_unused(image, cause) for image in sorted(images)]
        if self._source.fractions:
            faults += [*self._shared_labels(), *self._contrary_class_lists()]
        return faults

    def _top(self) -> Path:
        """The dataset's folder. A settings file may lie far above it, even in a home folder."""
        root = self._source.root
        if self._path.is_dir():
            return self._path
        folders = {os.path.dirname(file) for pair in self._label_of.items() for file in pair}
        inside = [folder for folder in folders if Path(folder).is_relative_to(root)]
        top = Path(os.path.commonpath(inside or [str(root)]))
        while top != root and (top.parent == root or is_common_name(top.name)):
            top = top.parent
        return top

    def _unread_labels(self, files: list[str], unused: set[str], top: Path) -> Iterator[Fault]:
        if not files:
            return
        bare = {image for image, label in self._label_of.items() if image == label}
        used, wanting = _by_stem(self._label_of), _by_stem(bare | unused)
        finder = Finder(self._images or top)
        # Naming a file, or listing the splits, is a choice of images; naming a folder is not.
        chosen = self._source.selective or not self._path.is_dir()

        suspicious = len(bare) > USUAL_BARE_SHARE * len(self._label_of) if chosen else bool(wanting)

        def is_lost(image: str) -> bool:
            if image in bare:
                return True
            twins = used.get(_stem(image), [])
            return not (
                chosen
                or image not in unused
                or _in_test(os.path.dirname(image), top)
                or any(filecmp.cmp(image, twin, shallow=False) for twin in twins)
            )

        for file in files:
            if (stem := _stem(file)) in used and stem not in wanting:  # no need to open it
                yield _unused(file, "its image is read with another label file")
            elif kind := label_kind(Path(file)):
                found: Iterable[Path] = ()
                if isinstance(kind, BatchFormat):
                    if suspicious and not _in_test(file, top) and split_in(stem) != "test":
                        found = _labelled_images(kind, Path(file), top, self._images)
                elif kind.has_objects and stem in wanting:
                    found = finder.twins(os.path.relpath(file, top))
                if lost := next(filter(is_lost, map(str, found)), None):
                    fate = "taken as background" if lost in bare else "left out"
                    cause = (
                        f"holds {kind.format} labels that reading the dataset as "
                        f"{self._source.format} does not reach, so {lost} would be {fate}. Give "
                        "all labels one format and layout, or move these out of the dataset"
                    )
                    yield Fault(FaultKind.WRONG_LABEL, Path(file), None, cause)
                else:
                    yield _unused(file, f"no split reads these {kind.format} labels")

    def _shared_labels(self) -> Iterator[Fault]:
        """`a.txt` beside `a.jpg` and `a.png`."""
        owners: dict[str, str] = {}
        for image, label in self._label_of.items():
            owner = owners.setdefault(label, image)
            if owner != image and not filecmp.cmp(owner, image, shallow=False):
                cause = f"could belong to {owner} or {image}. Remove or rename one"
                yield Fault(FaultKind.WRONG_LABEL, Path(label), None, cause)

    def _contrary_class_lists(self) -> Iterator[Fault]:
        """A list beside the labels that numbers the classes otherwise than the settings file."""
        if not (settings := self._source.settings):
            return
        names = self._source.names
        homes = {os.path.dirname(label) for label in self._label_of.values()}
        for file in names_files(*map(Path, sorted(homes))):
            try:
                own = read_names(file, DataError)
            except DataError:
                continue
            for index, name in enumerate(own):
                if name in names and names[index : index + 1] != (name,):
                    cause = (
                        f"'{name}' is class {index} here, but {names.index(name)} in {settings}. "
                        "Correct or remove the list that is wrong"
                    )
                    yield Fault(FaultKind.WRONG_LABEL, file, None, cause)
                    break


def _labelled_images(
    kind: BatchFormat, file: Path, top: Path, images: Path | None
) -> Iterator[Path]:
    with suppress(DataError):  # what cannot be read is reported as unused
        for read in kind.open([file], top, images).readers.values():
            yield from (entry.image for entry in read([]) if entry.rows)


def _unknown_files(top: Path, images: Path | None, known: set[str]) -> list[str]:
    """The image and label files that are not known, by this path or through a linked folder."""
    places = [(top, (*_IMAGE_SUFFIXES, *LABEL_SUFFIXES))]
    places += [(images, _IMAGE_SUFFIXES)] if images else []
    left = [
        path
        for place, suffixes in places
        for folder, files in walk(place)
        for prefix in [os.path.join(folder, "")]
        for name in files
        if (path := prefix + name) not in known and name.lower().endswith(suffixes)
    ]
    real_folder = cache(os.path.realpath)

    def real(file: str) -> tuple[str, str]:
        folder, name = os.path.split(file)
        return real_folder(folder), name

    names = set(map(os.path.basename, left))
    reached = {real(file) for file in known if file.rpartition(os.sep)[2] in names}
    return [file for file in dict.fromkeys(left) if real(file) not in reached]


def _in_test(path: str, top: Path) -> bool:
    """True below `test2017`, but not below `test_tubes`."""
    names = Path(os.path.relpath(path, top)).parts
    return any(split_in(name) == "test" and is_common_name(name) for name in names)


def _stem(file: str) -> str:
    return folded(file.rpartition(os.sep)[2].rpartition(".")[0])


def _by_stem(files: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for file in files:
        found[_stem(file)].append(file)
    return found


def _unused(file: str, cause: str) -> Fault:
    return Fault(FaultKind.UNUSED_FILE, Path(file), None, cause)
