from pathlib import Path
from typing import Annotated, Any

from typer import Option

from yoloship.cli import options


@options.model_options()
def command(
    model: options.Model,
    data: Annotated[Path, Option(help="A dataset's folder, data.yaml, .data or COCO .json.")],
    split: Annotated[str | None, Option(help="Default: the validation split.")] = None,
    images: options.Images = None,
    conf: Annotated[float | None, Option(help="Score floor. Default: 0.001.")] = None,
    iou: Annotated[float | None, Option(help="For NMS. Default: the model's, often 0.65.")] = None,
    json: options.Json = False,
    **model_options: Any,
) -> None:
    """Measure COCO AP of any model, ONNX file or engine."""
    arguments = options.without(locals(), "json")
    from yoloship.workflows import eval

    options.print_report(eval(**arguments), json)
