from pathlib import Path
from typing import Annotated, Any

from typer import Option

from yoloship.cli import options


@options.model_options()
def command(
    model: options.Model,
    batch: Annotated[int, Option(help="Frames in each call.")] = 1,
    runs: Annotated[int, Option(help="Timed calls.")] = 50,
    source: Annotated[Path | None, Option(help="An image. Default: a 1080p pattern.")] = None,
    conf: Annotated[float, Option(help="Keep scores over this.")] = 0.25,
    json: options.Json = False,
    **model_options: Any,
) -> None:
    """Time each stage, and frame to boxes, with percentiles."""
    arguments = options.without(locals(), "json")
    from yoloship.workflows import bench

    options.print_report(bench(**arguments), json)
