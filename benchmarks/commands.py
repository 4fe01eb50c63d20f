"""Wall time of each command from a cold process, at the usual size and at ten times that.

python -m benchmarks.commands
"""

import compileall
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import yoloship
from benchmarks.baselines import timed
from yoloship.model.architectures import build_model
from yoloship.model.checkpoint import save_checkpoint
from yoloship.workflows.shapes import write_shapes

MODEL, IMAGES = "demo/shapes.onnx", 200


def report(folder: str, title: str, command: str, runs: int = 1) -> None:
    arguments = [sys.executable, "-m", "yoloship", *command.split()]
    run = partial(subprocess.run, arguments, cwd=folder, check=True, capture_output=True)
    seconds = statistics.median(timed(run) for _ in range(runs))
    print(f"| `{command.split()[0]}` | {title} | {seconds:.2f} |", flush=True)


def main() -> None:
    compileall.compile_dir(Path(yoloship.__file__).parent, quiet=1)  # as an installation does
    with tempfile.TemporaryDirectory() as folder:
        row = partial(report, folder)
        print("| Command | On | Seconds |\n|---|---|---|")
        row("", "--help", runs=5)
        row("with an engine, if TensorRT is installed", "demo --out demo")
        row("one image, the demo's ONNX file", f"detect {MODEL} demo/pictures/val_0000.jpg", runs=5)
        for count in (IMAGES, 10 * IMAGES):
            write_shapes(Path(folder, f"set{count}"), train=0, val=count)
            row(f"{count:,} images", f"detect {MODEL} set{count} --json")
            row(f"{count:,} images, drawn", f"detect {MODEL} set{count} --out drawn{count}")
            row(f"{count:,} images", f"eval {MODEL} --data set{count}")
            row(f"{count:,} images", f"inspect set{count}")
        for name, classes in (("yolov7-tiny", 80), ("yolov7-tiny", 800), ("yolov7", 80)):
            model = build_model(name, tuple(map(str, range(classes))))
            save_checkpoint(model, Path(folder, file := f"{name}-{classes}.safetensors"))
            row(f"{name}, {classes} classes, to verified ONNX", f"export {file}")


if __name__ == "__main__":
    main()
