"""The files that `detect` can save. Each writer is a context that yields a function of a result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from yoloship.extras import explain_missing_extras
from yoloship.files import flush_to_disk, scratch_beside
from yoloship.media.draw import annotate, draw, save_picture
from yoloship.media.sources import File
from yoloship.media.stream import Result
from yoloship.runtime.detections import Detections
from yoloship.runtime.images import Pixels
from yoloship.threads import Backlog, helper_threads
from yoloship.workflows.detect_folder import (
    CLASSES_NAME,
    COCO_NAME,
    JSONL_NAME,
    LABELS,
    Names,
    OutputFolder,
)
from yoloship.workflows.detect_lists import Write, coco, coco_would_mislabel, json_lines


class Format(NamedTuple):
    # Takes the folder and the class names.
    open: Callable[[OutputFolder, Sequence[str]], AbstractContextManager[Write]]
    # The files that it may write, or replace, for one source.
    targets: Callable[[OutputFolder, Names], list[str]]
    # Whether these classes, for these sources, would change what other inputs' results mean.
    would_mislabel: Callable[[OutputFolder, Sequence[str], Sequence[Names]], bool] | None = None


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
        savers.add(save, f"{LABELS}/{names.stem}{frame}.txt", lines)
        if result.index is not None and isinstance(names.source, File):
            last_frames[names.stem] = result.index

    last_frames: dict[str, int] = {}
    # If this run were cut short, the labels that it had not reached would name the wrong classes.
    for name in folder.own_labels if _has_other_classes(folder, classes) else ():
        (folder.path / name).unlink(missing_ok=True)
    save(CLASSES_NAME, _class_lines(classes))
    threads = helper_threads()
    with closing(Backlog(threads, 4 * threads)) as savers:  # each waits for the disk
        yield write
    for stem, last in last_frames.items() if folder.files_finished else ():
        for path in _frame_labels(folder, stem):
            if int(path.stem) > last:  # an earlier run read further
                path.unlink()


def _class_lines(classes: Sequence[str]) -> list[str]:
    return [" ".join(name.split()) for name in classes]


def _frame_labels(folder: OutputFolder, stem: str) -> list[Path]:
    return [path for path in (folder.path / LABELS / stem).glob("*.txt") if path.stem.isdecimal()]


def _yolo_would_mislabel(folder: OutputFolder, classes: Sequence[str], _: Sequence[Names]) -> bool:
    return bool(folder.other_labels) and _has_other_classes(folder, classes)


def _has_other_classes(folder: OutputFolder, classes: Sequence[str]) -> bool:
    path = folder.path / CLASSES_NAME
    return path.exists() and path.read_text("utf-8").splitlines() != _class_lines(classes)


def _yolo_targets(folder: OutputFolder, names: Names) -> list[str]:
    if names.is_still:
        return [CLASSES_NAME, f"{LABELS}/{names.stem}.txt"]
    frames = _frame_labels(folder, names.stem)
    return [CLASSES_NAME, *(f"{LABELS}/{names.stem}/{path.name}" for path in frames)]


@contextmanager
def _drawings(folder: OutputFolder, _: Sequence[str]) -> Iterator[Write]:
    videos: dict[str, Any] = {}
    with ExitStack() as stack:
        # Files come one after another; live sources take turns.
        current_file = stack.enter_context(ExitStack())
        outlived: set[str] = set()  # videos after which another source began
        threads = helper_threads()
        painters = stack.enter_context(closing(Backlog(threads, threads)))

        def paint(pixels: Pixels, found: Detections, name: str) -> None:
            save_picture(draw(pixels, found), folder.path / name)
            folder.record(name)

        def start(names: Names) -> Any:
            with explain_missing_extras():
                from yoloship.media.writer import VideoWriter
            if not isinstance(names.source, File):
                # It cannot be made again, so it has its name, and plays, from the start.
                return stack.enter_context(closing(VideoWriter(folder.path / names.drawing)))
            path = current_file.enter_context(drawn_video(names))
            current_file.callback(videos.pop, names.stem, None)
            return current_file.enter_context(closing(VideoWriter(path, names.source.path)))

        @contextmanager
        def drawn_video(names: Names) -> Iterator[Path]:
            with scratch_beside(path := folder.path / names.drawing) as temporary:
                yield temporary
                if path.exists() and not (folder.files_finished or names.stem in outlived):
                    return folder.report_kept(names.drawing)
                flush_to_disk(temporary)
                temporary.replace(path)
            folder.record(names.drawing)

        def write(result: Result, found: Detections, names: Names) -> None:
            assert result.pixels is not None
            if names.stem not in videos:
                outlived.update(videos)
                current_file.close()
            if names.is_still:
                painters.add(paint, result.pixels, found, names.drawing)
                return
            if names.stem not in videos:
                videos[names.stem] = start(names)
            videos[names.stem].write(annotate(result.pixels, found), result.time)

        yield write


FORMATS = {
    "drawings": Format(_drawings, lambda _, names: [names.drawing]),
    "jsonl": Format(json_lines, lambda *_: [JSONL_NAME]),
    "coco": Format(coco, lambda *_: [COCO_NAME], coco_would_mislabel),
    "yolo": Format(_yolo, _yolo_targets, _yolo_would_mislabel),
}
