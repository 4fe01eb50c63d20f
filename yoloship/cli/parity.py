from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from yoloship.cli import options


def command(
    model: options.Model,
    artefacts: Annotated[
        list[Path] | None, Argument(metavar="[ARTEFACT]...", help="ONNX files and engines.")
    ] = None,
    data: options.Pictures = None,
    images: options.Images = None,
    json: options.Json = False,
    size: options.Size = None,
    cfg: options.Cfg = None,
    names: options.Names = None,
    anchors: options.Anchors = None,
    manifest: options.Manifest = None,
) -> None:
    """Check that exports give their source's results; exit 1 if not."""
    arguments = options.without(locals(), "json")
    arguments["artefacts"] = artefacts or []
    from yoloship.export import parity

    report = parity(**arguments)
    options.print_report(report, json)
    raise Exit(0 if report.passed else 1)
