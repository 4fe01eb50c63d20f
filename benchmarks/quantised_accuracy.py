"""What INT8 and FP8 cost in AP: `python -m benchmarks.quantised_accuracy [--model NAME]`.

Each file comes from the public export with its default gate, and is then scored on images that
neither calibration nor the gate saw. TensorRT's forms are simulated on ONNX Runtime.
"""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from yoloship.artefact.manifest import Precision
from yoloship.artefact.records import Target
from yoloship.export import export
from yoloship.workflows.evaluate import evaluate

SHARED = Path(__file__).resolve().parents[2] / "shared"
FORMS: dict[str, tuple[Precision, Target]] = {
    "int8-cpu": ("int8", "cpu"),
    "int8-tensorrt": ("int8", "tensorrt"),
    "fp8": ("fp8", "tensorrt"),
}
COLUMNS = (
    *("Model", "Form", "Scored on", "FP32 AP", "AP", "Loss"),
    *("Loss at the gate", "Its 90% interval", "Layers kept in float", "Multiply-adds quantised"),
)


class Case(NamedTuple):
    model: str
    size: int | None
    export_data: str
    scored_data: str
    scored_split: str | None


_COCO = "data/coco128", "data/coco_val80_json", None
CASES = {
    "yolov7-tiny": Case(
        "reference/trained/yolov7-tiny-bccd.pt", 256, "data/bccd_voc", "data/bccd_voc", "test"
    ),
    "yolo-fastest": Case("data/darknet_yolo_fastest/yolo-fastest-1.1.weights", None, *_COCO),
    "yolo-fastest-xl": Case("data/darknet_yolo_fastest/yolo-fastest-1.1-xl.weights", None, *_COCO),
}


def rows(name: str, forms: list[str], shared: Path, folder: Path) -> Iterator[tuple[str, ...]]:
    case = CASES[name]

    def score(path: Path) -> float:
        return evaluate(path, shared / case.scored_data, split=case.scored_split, device="cpu").ap

    source = export(shared / case.model, size=case.size, out=folder / "fp32.onnx").path
    reference = score(source)
    for form in forms:
        precision, target = FORMS[form]
        data, out = shared / case.export_data, folder / f"{form}.onnx"
        exported = export(source, precision=precision, target=target, data=data, out=out)
        record, found = exported.manifest.quantisation, score(out)
        assert record is not None
        gate = record.gates[0]
        assert gate.interval is not None
        yield (
            *(name, form, f"{Path(case.scored_data).name} {case.scored_split or ''}".strip()),
            *(f"{ap:.4f}" for ap in (reference, found, reference - found, gate.loss)),
            "{:.4f} to {:.4f}".format(*gate.interval),
            *(str(len(record.float_layers)), f"{record.share:.1%}"),
        )


def main(
    model: Annotated[list[str] | None, typer.Option(help=", ".join(CASES))] = None,
    form: Annotated[list[str] | None, typer.Option(help=", ".join(FORMS))] = None,
    shared: Annotated[
        Path, typer.Option(help="The folder of reference weights and data.")
    ] = SHARED,
) -> None:
    logging.disable(logging.WARNING)  # the datasets' known quirks would break up the table
    print("|", " | ".join(COLUMNS), "|\n|" + "---|" * len(COLUMNS))
    for name in model or CASES:
        with tempfile.TemporaryDirectory() as folder:
            for row in rows(name, form or list(FORMS), shared, Path(folder)):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    typer.run(main)
