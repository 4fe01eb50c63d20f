from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

from yoloship.cli import options

UNCHECKED = 2


@options.model_options(*options.OF_NETWORK)
def command(
    model: options.Model,
    artefacts: Annotated[
        list[Path] | None, Argument(metavar="[ARTEFACT]...", help="ONNX files and engines.")
    ] = None,
    data: options.Pictures = None,
    images: options.Images = None,
    json: options.Json = False,
    **model_options: Any,
) -> None:
    """Check that exports give their source's results; exit 1 if not, 2 if unchecked."""
    arguments = options.without(locals(), "json")
    arguments["artefacts"] = artefacts or []
    with options.exit_on_error(UNCHECKED):
        from yoloship.export import parity

        report = parity(**arguments)
    options.print_report(report, json)
    raise Exit(0 if report.passed else 1 if report.failed else UNCHECKED)
