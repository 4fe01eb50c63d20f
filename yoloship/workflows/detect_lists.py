"""The two files that list every input's boxes. Each run adds to what earlier runs listed.

A run that reaches its end replaces the entries of its own inputs. One that is cut short adds only
the inputs that had none.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import IO, Any

from yoloship.files import flush_to_disk, scratch_beside
from yoloship.media.sources import File
from yoloship.media.stream import Result
from yoloship.runtime.detections import Detections
from yoloship.workflows.detect_folder import COCO_NAME, JSONL_NAME, Names, OutputFolder

Write = Callable[[Result, Detections, Names], None]
Entry = dict[str, Any]


@contextmanager
def json_lines(folder: OutputFolder, _: Sequence[str]) -> Iterator[Write]:
    """Lines of live sources go straight into the file, where they outlast any kind of failure."""
    path, stems = folder.path / JSONL_NAME, set[str]()
    with ExitStack() as stack:
        of_files = stack.enter_context(ExitStack())
        pending = of_files.enter_context(scratch_beside(path))
        of_files.callback(_merge_lines, folder, pending, stems)
        file, live = of_files.enter_context(pending.open("ab", buffering=0)), False

        def write(result: Result, _: Detections, names: Names) -> None:
            nonlocal file, live
            if not live and not isinstance(names.source, File):
                of_files.close()  # they come first
                file, live = stack.enter_context(path.open("ab", buffering=0)), True
            _append_whole(file, json.dumps({**result.to_dict(), "saved_as": names.stem}))
            stems.add(names.stem)

        yield write


def _append_whole(file: IO[bytes], line: str) -> None:
    """A full disk takes part of a line, which would make the file unreadable."""
    content, written = f"{line}\n".encode(), 0
    try:
        while written < len(content):
            written += file.write(content[written:])
    except OSError as error:
        file.truncate(file.seek(0, os.SEEK_END) - written)
        error.filename = str(Path(file.name).with_name(JSONL_NAME))
        raise


def _merge_lines(folder: OutputFolder, pending: Path, stems: set[str]) -> None:
    if not stems:
        return
    if not (path := folder.path / JSONL_NAME).exists():
        flush_to_disk(pending)
        pending.replace(path)  # which needs no room on the disk
        folder.record(JSONL_NAME)
        return
    replaced, kept = stems if folder.files_finished else set(), set()
    with folder.staged(JSONL_NAME) as temporary, temporary.open("wb") as merged:
        for stem, line in _lines(path):
            if stem not in replaced:
                kept.add(stem)
                merged.write(line)
        if kept:
            merged.writelines(line for stem, line in _lines(pending) if stem not in kept)
        else:
            with pending.open("rb") as lines:
                shutil.copyfileobj(lines, merged)
    if kept & stems:
        folder.report_kept(JSONL_NAME)


def _lines(path: Path) -> Iterator[tuple[str, bytes]]:
    with path.open("rb") as lines:
        for line in lines:
            yield json.loads(line)["saved_as"], line


class _CocoLists:
    """Images and boxes with ids from 1, one a line, on disk until the file is put together."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.images, self.boxes = (
            stack.enter_context(tempfile.TemporaryFile("w+", encoding="ascii", dir=folder))  # noqa: SIM115
            for _ in range(2)
        )
        self.file_names: set[str] = set()
        self._image_ids, self._box_ids = count(1), count(1)

    def add_image(self, image: Entry) -> int:
        self.file_names.add(image["file_name"])
        return self._add(self.images, image, next(self._image_ids))

    def add_box(self, box: Entry) -> None:
        self._add(self.boxes, box, next(self._box_ids))

    def extend(self, lines: Iterable[str], without: Set[str]) -> None:
        """Renumber and add the images, and then the boxes, of all but these file names."""
        image_ids: dict[int, int] = {}
        for entry in _coco_entries(lines):
            if entry.get("image_id") in image_ids:
                self.add_box(entry | {"image_id": image_ids[entry["image_id"]]})
            elif "file_name" in entry and entry["file_name"] not in without:
                image_ids[entry["id"]] = self.add_image(entry)

    def lines(self) -> Iterator[str]:
        for entries in self.images, self.boxes:
            entries.seek(0)
            yield from entries

    def save(self, path: Path, classes: Sequence[str]) -> None:
        with path.open("w", encoding="ascii") as file:
            file.write(f'{_coco_head(classes)}"images": [')
            for entries, end in (self.images, '],\n"annotations": ['), (self.boxes, "]}\n"):
                entries.seek(0)
                shutil.copyfileobj(entries, file)
                file.write(end)

    @staticmethod
    def _add(to: IO[str], entry: Entry, number: int) -> int:
        to.write((",\n" if number > 1 else "\n") + json.dumps({"id": 0, **entry} | {"id": number}))
        return number


@contextmanager
def coco(folder: OutputFolder, classes: Sequence[str]) -> Iterator[Write]:
    """A whole dataset file, which is valid only once it is closed."""
    path = folder.path / COCO_NAME
    with ExitStack() as stack:
        lists = own = _CocoLists(folder.path, stack)

        def write(result: Result, found: Detections, names: Names) -> None:
            image = {"file_name": names.plain, **result.position()}
            image_id = own.add_image(image | {"width": found.width, "height": found.height})
            for each in found.to_dict()["detections"]:
                left, top, right, bottom = each["xyxy"]
                width, height = round(right - left, 2), round(bottom - top, 2)
                box = {"bbox": [left, top, width, height], "area": round(width * height, 2)}
                label = {"category_id": each["class_id"] + 1, "score": each["score"], "iscrowd": 0}
                own.add_box({"image_id": image_id, **box, **label})

        yield write
        if path.exists() and _has_classes(path, classes):
            merged = _CocoLists(folder.path, stack)
            with path.open(encoding="ascii") as earlier:
                merged.extend(earlier, own.file_names if folder.files_finished else set())
            if kept := set(merged.file_names):
                merged.extend(own.lines(), kept)
                lists = merged
            if kept & own.file_names:
                folder.report_kept(COCO_NAME)
        elif path.exists() and not folder.files_finished:
            return folder.report_kept(COCO_NAME)
        with folder.staged(COCO_NAME) as temporary:
            lists.save(temporary, classes)


def coco_would_mislabel(folder: OutputFolder, classes: Sequence[str], own: Sequence[Names]) -> bool:
    """Whether it lists other inputs, under other classes."""
    if not (path := folder.path / COCO_NAME).exists() or _has_classes(path, classes):
        return False
    with path.open(encoding="ascii") as lines:
        listed = {entry["file_name"] for entry in _coco_entries(lines) if "file_name" in entry}
    return not listed <= {names.plain for names in own}


def _coco_head(classes: Sequence[str]) -> str:
    categories = [{"id": index, "name": name} for index, name in enumerate(classes, 1)]
    return f'{{"info": {{}}, "categories": {json.dumps(categories)},\n'


def _has_classes(path: Path, classes: Sequence[str]) -> bool:
    with path.open(encoding="ascii") as file:
        return file.readline() == _coco_head(classes)


def _coco_entries(lines: Iterable[str]) -> Iterator[Entry]:
    decoder = json.JSONDecoder()
    return (decoder.raw_decode(line)[0] for line in lines if line.startswith('{"id"'))
