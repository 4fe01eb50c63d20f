from pathlib import Path
from typing import Annotated

from typer import Option

from yoloship.cli import options


def command(
    out: Annotated[Path, Option(help="A folder for all that it makes.")] = Path("yoloship-demo"),
) -> None:
    """Train, export, verify and detect on generated pictures."""
    from yoloship.workflows import demo

    result = demo(out)
    options.print_text(f"AP50 of {result.onnx.name} on held-out pictures: {result.ap50:.3f}")
    options.print_text(f"Look at the boxes in {result.pictures}")
