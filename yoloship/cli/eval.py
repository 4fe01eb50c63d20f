from pathlib import Path
from typing import Annotated

from typer import Option

from yoloship.cli import options


def command(
    model: options.Model,
    data: Annotated[Path, Option(help="A dataset's folder, data.yaml, .data or COCO .json.")],
    split: Annotated[str | None, Option(help="Default: the validation split.")] = None,
    images: options.Images = None,
    conf: Annotated[float | None, Option(help="Score floor. Default: 0.001.")] = None,
    iou: Annotated[float | None, Option(help="For NMS. Default: the model's, often 0.65.")] = None,
    json: options.Json = False,
    device: options.Device = "auto",
    precision: options.Precision = None,
    size: options.Size = None,
    cfg: options.Cfg = None,
    names: options.Names = None,
    anchors: options.Anchors = None,
    manifest: options.Manifest = None,
) -> None:
    """Measure COCO AP of any model, ONNX file or engine."""
    arguments = options.without(locals(), "json")
    from yoloship.workflows import eval

    metrics = eval(**arguments)
    if json:
        options.print_json(metrics.to_dict())
        return
    rows = [
        (each.name, each.ap, each.ap50, each.ap75) for each in metrics.per_class if each.objects
    ]
    rows.append((f"all, {metrics.images} images", metrics.ap, metrics.ap50, metrics.ap75))
    width = max(len(row[0]) for row in rows)
    print(f"{'':<{width}}{'AP':>8}{'AP50':>8}{'AP75':>8}")
    for name, *figures in rows:
        options.print_text(f"{name:<{width}}" + "".join(f"{figure:>8.4f}" for figure in figures))
