"""Arguments that several commands share, and their JSON output."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

MODEL_HELP = "A checkpoint, .pt, .pth, .weights, .onnx or .engine file."

Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
Size = Annotated[str | None, Option(help="Canvas: 640 or WIDTHxHEIGHT. Default: the model's.")]
Cfg = Annotated[Path | None, Option(help="The network's .cfg or .yaml, if not beside its weights.")]
Names = Annotated[Path | None, Option(help="Class names, one a line.")]
Anchors = Annotated[Path | None, Option(help="Anchors: comma-separated width,height pairs.")]
Manifest = Annotated[Path | None, Option(help="For a plan built by trtexec: its ONNX file.")]
Images = Annotated[Path | None, Option(help="The images' folder, if apart from the labels.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[
    Literal["fp32", "fp16"] | None, Option(help="fp16 runs weights in half precision on a GPU.")
]
Pictures = Annotated[
    Path | None, Option("--data", help="A dataset or a folder whose pictures parity runs.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]


def print_json(value: object) -> None:
    """One line of ASCII, so that it reads the same under any locale."""
    print(json.dumps(value, allow_nan=False), flush=True)


def print_text(value: object) -> None:
    """Escape what the terminal's encoding lacks, instead of failing once the work is done."""
    encoding = sys.stdout.encoding or "utf-8"
    print(str(value).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def without(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    """A command's arguments for the function behind it, which takes the same ones."""
    return {name: value for name, value in arguments.items() if name not in names}


def print_report(report: Any, as_json: bool) -> None:
    if as_json:
        print_json(report.to_dict())
    else:
        print_text(report)
