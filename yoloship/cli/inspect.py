"""`yoloship inspect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yoloship.cli import options

SOURCE_HELP = "A model's file, a built-in name, a .yaml or .cfg, or a dataset."


def command(
    source: Annotated[str, Argument(metavar="MODEL|DATA", help=SOURCE_HELP)],
    size: options.Size = None,
    cfg: options.Cfg = None,
    names: options.Names = None,
    anchors: options.Anchors = None,
    manifest: options.Manifest = None,
    layers: Annotated[bool, Option("--layers", help="List every layer of a model.")] = False,
    images: options.Images = None,
    out: Annotated[Path | None, Option(help="Draw samples of a dataset into this picture.")] = None,
    json: options.Json = False,
) -> None:
    """Tell what a model or a dataset is."""
    from yoloship.workflows import inspect

    report = inspect(
        source,
        size=size,
        cfg=cfg,
        names=names,
        anchors=anchors,
        manifest=manifest,
        layers=layers,
        images=images,
        out=out,
    )
    options.print_report(report, json)
