"""`yoloship demo`: the whole chain on generated data, with no download."""

import itertools
import logging
from pathlib import Path
from typing import NamedTuple

from yoloship.export.api import export
from yoloship.files import PathLike
from yoloship.runtime.backends.tensorrt_library import installed_flavours
from yoloship.runtime.devices import first_gpu
from yoloship.train.run import train
from yoloship.workflows.detection import detect
from yoloship.workflows.evaluate import evaluate
from yoloship.workflows.shapes import write_shapes

TRAIN_IMAGES, VAL_IMAGES, PICTURES = 256, 48, 8
EPOCHS, SIZE, WIDTH = 20, "160x128", 0.25

log = logging.getLogger(__name__)


class DemoResult(NamedTuple):
    folder: Path
    onnx: Path
    engine: Path | None
    pictures: Path
    ap50: float


def demo(out: PathLike = "yoloship-demo", *, epochs: int = EPOCHS) -> DemoResult:
    """Generate, train, export, verify and detect, in `out` or, if that is in use, in `out-2`..."""
    named = Path(out).absolute()
    folders = itertools.chain([named], (Path(f"{named}-{n}") for n in itertools.count(2)))
    folder = next(path for path in folders if _is_free(path))

    log.info("1/4 Generating labelled pictures of shapes")
    write_shapes(data := folder / "data", TRAIN_IMAGES, VAL_IMAGES)

    log.info("2/4 Training a narrow yolov7-tiny from scratch")
    best = train("yolov7-tiny", data, folder / "run", epochs=epochs, size=SIZE, width=WIDTH).best

    log.info("3/4 Exporting, and proving that the export gives the same boxes")
    onnx, engine = export(best, "onnx", data=data, out=folder / "shapes.onnx").path, None
    if "tensorrt_rtx" in installed_flavours() or (installed_flavours() and first_gpu()):
        engine = export(best, "trt", data=data, out=folder / "shapes.engine").path
    else:
        log.info("TensorRT is not installed, so no engine is built.")

    log.info("4/4 Detecting with the ONNX file")
    held_out = sorted((data / "JPEGImages").glob("val_*.jpg"))[:PICTURES]
    detect(onnx, held_out, out=(pictures := folder / "pictures"))
    return DemoResult(folder, onnx, engine, pictures, evaluate(onnx, data).ap50)


def _is_free(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))
