"""`yoloship inspect`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from yoloship.cli import options

SOURCE_HELP = "A model's file, a built-in name, a .yaml or .cfg, or a dataset."


@options.model_options(*options.OF_SOURCE, "manifest")
def command(
    source: Annotated[str, Argument(metavar="MODEL|DATA", help=SOURCE_HELP)],
    layers: Annotated[bool, Option("--layers", help="List every layer of a model.")] = False,
    images: options.Images = None,
    out: Annotated[Path | None, Option(help="Draw samples of a dataset into this picture.")] = None,
    json: options.Json = False,
    **model_options: Any,
) -> None:
    """Tell what a model or a dataset is."""
    arguments = options.without(locals(), "json")
    from yoloship.workflows import inspect

    options.print_report(inspect(**arguments), json)
