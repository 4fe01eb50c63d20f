"""`yoloship detect`: run a model on images and folders, drawing boxes and writing JSON."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from yoloship.errors import ImageError, YoloshipError
from yoloship.files import PathLike, staged
from yoloship.runtime.detections import MAX_DETECTIONS, Detections, Settings
from yoloship.runtime.detector import Detector
from yoloship.runtime.draw import draw, save_picture
from yoloship.runtime.images import IMAGE_SUFFIXES, find_images
from yoloship.runtime.sources import read_batches

RESULTS_NAME = "detections.jsonl"

log = logging.getLogger(__name__)


class Result(NamedTuple):
    source: Path
    found: Detections | None
    error: ImageError | None  # why the image could not be read

    def to_dict(self) -> dict[str, Any]:
        outcome = {"error": str(self.error)} if self.found is None else self.found.to_dict()
        return {"source": str(self.source), **outcome}


def detect(model: PathLike, sources: Sequence[PathLike] | PathLike, **options: Any) -> list[Result]:
    """Run `stream` to its end."""
    return list(stream(model, sources, **options))


def stream(
    model: PathLike,
    sources: Sequence[PathLike] | PathLike,
    *,
    conf: float = Settings.conf,
    iou: float = Settings.iou,
    max_detections: int = MAX_DETECTIONS,
    out: PathLike | None = None,
    **model_options: Any,
) -> Iterator[Result]:
    """Yield a result for each image; an unreadable one does not stop the rest.

    `out` receives a drawing of each image and `detections.jsonl`. `model_options` go to `Detector`.
    """
    settings = Settings(conf, iou, max_detections=max_detections)
    folder = None if out is None else Path(out)
    drawings = _drawing_names(sources if isinstance(sources, list | tuple) else [sources], folder)
    with ExitStack() as stack:
        detector = stack.enter_context(Detector(model, **model_options))
        if folder:
            _check_own_folder(folder, drawings)
            lines = stack.enter_context(
                stack.enter_context(staged(folder / RESULTS_NAME)).open("w", encoding="ascii")
            )
        for frames in read_batches(drawings, detector.manifest.batch.max):
            pictures = [frame.pixels for frame in frames if frame.pixels is not None]
            found = iter(detector.detect(pictures, settings))
            for path, pixels, error in frames:
                result = Result(path, None if pixels is None else next(found), error)
                if result.found is not None and result.found.capped:
                    log.warning("%s: a cap on boxes was hit; the best were kept.", path)
                if folder and result.found is not None and pixels is not None:
                    save_picture(draw(pixels, result.found), folder / drawings[path])
                    print(json.dumps(result.to_dict()), file=lines)
                yield result


def _drawing_names(sources: Sequence[Any], out: Path | None) -> dict[Path, Path]:
    """Each image of the sources, and a distinct relative name for its drawing."""
    names: dict[Path, Path] = {}
    taken: set[str] = set()
    for source in map(Path, sources):
        if not source.exists():
            raise ImageError(f"{source}: no such file or folder.")
        paths = list(find_images(source)) if source.is_dir() else [source]
        if out and source.is_dir() and source.resolve() in out.resolve().parents:
            earlier = source / out.resolve().relative_to(source.resolve())
            if (earlier / RESULTS_NAME).exists():
                paths = [path for path in paths if earlier not in path.parents]
        if not paths:
            raise ImageError(f"{source}: holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
        for path in paths:
            plain = path.relative_to(source) if source.is_dir() else Path(path.name)
            if plain.suffix.lower() not in IMAGE_SUFFIXES:
                plain = plain.with_name(f"{plain.name}.jpg")
            name, copy = plain, 1
            while str(name).lower() in taken:  # file systems may ignore case
                name = plain.with_stem(f"{plain.stem}-{(copy := copy + 1)}")
            taken.add(str(name).lower())
            names.setdefault(path, name)
    return names


def _check_own_folder(out: Path, drawings: dict[Path, Path]) -> None:
    """Drawings replace earlier drawings, and never a user's own pictures."""
    earlier_run = (out / RESULTS_NAME).exists()
    for source, name in drawings.items():
        if (target := out / name).exists() and (not earlier_run or target.samefile(source)):
            raise YoloshipError(f"{target} would be overwritten. Give --out another folder.")
