"""`yoloship train`."""

from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from yoloship.cli import options

MODEL_HELP = "A built-in name such as yolov7-tiny, a .yaml or .cfg, or weights to fine-tune."
DATA_HELP = "A dataset's folder, or its data.yaml, .data or COCO .json."
RECIPE_HELP = "auto (default), coco-p5, coco-p6, coco-tiny, custom, yolov3, or a YAML file."


@options.model_options(*options.OF_SOURCE, "device")
def command(
    out: Annotated[Path, Option(help="The folder for checkpoints and results.")],
    model: Annotated[str | None, Option("--model", metavar="MODEL", help=MODEL_HELP)] = None,
    data: Annotated[Path | None, Option(help=DATA_HELP)] = None,
    epochs: Annotated[int | None, Option(help="Default: 100.")] = None,
    batch: Annotated[
        int | None, Option(help="Images a step, in all processes. Default: 16.")
    ] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    width: Annotated[float | None, Option(help="Channel multiplier of a built-in model.")] = None,
    images: options.Images = None,
    recipe: Annotated[str | None, Option(help=RECIPE_HELP)] = None,
    changes: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change a setting of the recipe; repeatable."),
    ] = None,
    freeze: Annotated[int | None, Option(help="Keep so many leading layers as loaded.")] = None,
    patience: Annotated[int | None, Option(help="Stop after so many epochs without gain.")] = None,
    workers: Annotated[int | None, Option(help="Processes that prepare batches.")] = None,
    json: options.Json = False,
    **model_options: Any,
) -> None:
    """Train or fine-tune a detector."""
    arguments = options.without(locals(), "json", "changes")
    pairs = [change.partition("=") for change in changes or ()]
    if not all(equals for _, equals, _ in pairs):
        raise BadParameter("write KEY=VALUE, as in --set optimizer=sgd.", param_hint="--set")
    from yoloship.train import train

    result = train(**arguments, set={key: value for key, _, value in pairs})
    if json and result.metrics:
        options.print_json(result.to_dict())
