"""The files that `detect` can save. Each writer is a context that yields a function of a result."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from yoloship.extras import explain_missing_extras
from yoloship.media.draw import annotate, draw, save_picture
from yoloship.media.sources import File
from yoloship.media.stream import Result
from yoloship.runtime.detections import Detections
from yoloship.runtime.images import Pixels
from yoloship.threads import Backlog, helper_threads
from yoloship.workflows.detect_folder import Names, OutputFolder

JSONL_NAME, COCO_NAME, CLASSES_NAME = "detections.jsonl", "coco.json", "classes.txt"

Write = Callable[[Result, Detections, Names], None]


class Format(NamedTuple):
    # Takes the folder and the class names.
    open: Callable[[OutputFolder, Sequence[str]], AbstractContextManager[Write]]
    # The files that it may write, or replace, for one source.
    targets: Callable[[OutputFolder, Names], list[str]]


@contextmanager
def _json_lines(folder: OutputFolder, _: Sequence[str]) -> Iterator[Write]:
    with folder.staged(JSONL_NAME) as path, path.open("w", encoding="ascii") as file:

        def write(result: Result, _: Detections, names: Names) -> None:
            print(json.dumps({**result.to_dict(), "saved_as": names.stem}), file=file)

        yield write


@contextmanager
def _coco(folder: OutputFolder, classes: Sequence[str]) -> Iterator[Write]:
    """A whole dataset file, ids from 1. Annotations wait on disk until the images are listed."""
    image_ids, box_ids = count(1), count(1)
    with (
        folder.staged(COCO_NAME) as path,
        path.open("w", encoding="ascii") as file,
        tempfile.TemporaryFile("w+", encoding="ascii", dir=folder.path) as boxes,
    ):

        def add(to: Any, entry: dict[str, Any]) -> None:
            to.write((",\n" if entry["id"] > 1 else "\n") + json.dumps(entry))

        def write(result: Result, found: Detections, names: Names) -> None:
            image = {"id": next(image_ids), "file_name": names.plain, **result.position()}
            add(file, image | {"width": found.width, "height": found.height})
            for each in found.to_dict()["detections"]:
                left, top, right, bottom = each["xyxy"]
                width, height = round(right - left, 2), round(bottom - top, 2)
                ids = {"id": next(box_ids), "image_id": image["id"]}
                box = {"bbox": [left, top, width, height], "area": round(width * height, 2)}
                label = {"category_id": each["class_id"] + 1, "score": each["score"], "iscrowd": 0}
                add(boxes, ids | box | label)

        categories = [{"id": index, "name": name} for index, name in enumerate(classes, 1)]
        file.write(f'{{"info": {{}}, "categories": {json.dumps(categories)},\n"images": [')
        yield write
        file.write('],\n"annotations": [')
        boxes.seek(0)
        shutil.copyfileobj(boxes, file)
        file.write("]}\n")


@contextmanager
def _yolo(folder: OutputFolder, classes: Sequence[str]) -> Iterator[Write]:
    """Five columns and no score, so that trainers and labelling tools read the files as labels."""

    def save(name: str, lines: Sequence[str]) -> None:
        with folder.staged(name) as path:
            path.write_bytes("".join(f"{line}\n" for line in lines).encode())

    def write(result: Result, found: Detections, names: Names) -> None:
        near, far = np.hsplit(found.xyxy.astype(float) / ((found.width, found.height) * 2), 2)
        rows = zip(found.class_id, np.hstack([(near + far) / 2, far - near]), strict=True)
        lines = ["{} {:.6f} {:.6f} {:.6f} {:.6f}".format(label, *box) for label, box in rows]
        frame = "" if names.is_still else f"/{result.index:06d}"
        savers.add(save, f"labels/{names.stem}{frame}.txt", lines)

    save(CLASSES_NAME, [" ".join(name.split()) for name in classes])
    threads = helper_threads()
    with closing(Backlog(threads, 4 * threads)) as savers:  # each waits for the disk
        yield write


def _yolo_targets(folder: OutputFolder, names: Names) -> list[str]:
    if names.is_still:
        return [CLASSES_NAME, f"labels/{names.stem}.txt"]
    frames = (folder.path / "labels" / names.stem).glob("[0-9]*.txt")
    return [CLASSES_NAME, *(f"labels/{names.stem}/{path.name}" for path in frames)]


@contextmanager
def _drawings(folder: OutputFolder, _: Sequence[str]) -> Iterator[Write]:
    videos: dict[str, Any] = {}
    with ExitStack() as stack:
        # Files come one after another; live sources take turns.
        current_file = stack.enter_context(ExitStack())
        threads = helper_threads()
        painters = stack.enter_context(closing(Backlog(threads, threads)))

        def paint(pixels: Pixels, found: Detections, name: str) -> None:
            save_picture(draw(pixels, found), folder.path / name)
            folder.record(name)

        def start(names: Names) -> Any:
            with explain_missing_extras():
                from yoloship.media.writer import VideoWriter
            current_file.close()
            file = names.source.path if isinstance(names.source, File) else None
            owner = current_file if file else stack
            path = owner.enter_context(folder.staged(names.drawing))
            owner.callback(videos.pop, names.stem, None)
            return owner.enter_context(closing(VideoWriter(path, file)))

        def write(result: Result, found: Detections, names: Names) -> None:
            assert result.pixels is not None
            if names.is_still:
                painters.add(paint, result.pixels, found, names.drawing)
                return
            if names.stem not in videos:
                videos[names.stem] = start(names)
            videos[names.stem].write(annotate(result.pixels, found), result.time)

        yield write


FORMATS = {
    "drawings": Format(_drawings, lambda _, names: [names.drawing]),
    "jsonl": Format(_json_lines, lambda *_: [JSONL_NAME]),
    "coco": Format(_coco, lambda *_: [COCO_NAME]),
    "yolo": Format(_yolo, _yolo_targets),
}
