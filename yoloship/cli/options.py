"""Arguments that several commands share, and their JSON output."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from yoloship.errors import YoloshipError
from yoloship.extras import explain_missing_extras

log = logging.getLogger(__name__)

MODEL_HELP = "A checkpoint, .pt, .pth, .weights, .onnx or .engine file."

Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
Images = Annotated[Path | None, Option(help="The images' folder, if apart from the labels.")]
Pictures = Annotated[
    Path | None, Option("--data", help="A dataset or a folder whose pictures parity runs.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]

# Each has its type, its default and its help.
_MODEL_OPTIONS: dict[str, tuple[Any, Any, str]] = {
    "size": (str | None, None, "Canvas: 640 or WIDTHxHEIGHT. Default: the model's."),
    "cfg": (Path | None, None, "The network's .cfg or .yaml, if not beside its weights."),
    "names": (Path | None, None, "Class names, one a line."),
    "anchors": (Path | None, None, "Anchors: comma-separated width,height pairs."),
    "manifest": (Path | None, None, "For a plan built by trtexec: its ONNX file."),
    "device": (str, "auto", "auto, cpu, cuda or cuda:N."),
    "backend": (str, "auto", "auto (the fastest), onnxruntime, openvino, tensorrt or pytorch."),
    "precision": (
        Literal["fp32", "fp16", "bf16"] | None,
        None,
        "Run an FP32 model in bf16 on a CPU that has it, or weights in fp16 on a GPU.",
    ),
    "threads": (int | None, None, "CPU threads. Default: one for each core that it may use."),
    "depth": (
        str | None,
        None,
        "Scale 16-bit images by bits (12), by BLACK:WHITE, or each by its own range (stretch).",
    ),
}
OF_SOURCE = ("size", "cfg", "names", "anchors")
OF_NETWORK = (*OF_SOURCE, "manifest", "device", "backend", "precision", "threads")


def model_options(*names: str) -> Callable[[Any], Any]:
    """Give a command these options, or all of them. It receives them as `**model_options`."""

    def extend(command: Any) -> Any:
        *parameters, _ = (own := signature(command)).parameters.values()
        for name in names or _MODEL_OPTIONS:
            kind, default, text = _MODEL_OPTIONS[name]
            option = Annotated[kind, Option(help=text)]  # type: ignore[valid-type]
            parameters.append(
                Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=option)
            )
        command.__signature__ = own.replace(parameters=parameters)
        return command

    return extend


def print_json(value: object) -> None:
    """One line of ASCII, so that it reads the same under any locale."""
    print(json.dumps(value, allow_nan=False), flush=True)


def print_text(value: object) -> None:
    """Escape what the terminal's encoding lacks, instead of failing once the work is done."""
    encoding = sys.stdout.encoding or "utf-8"
    print(str(value).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def without(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    """A command's arguments for the function behind it, which takes the same ones."""
    own = {name: value for name, value in arguments.items() if name not in names}
    return own.pop("model_options") | own


def print_report(report: Any, as_json: bool) -> None:
    if as_json:
        print_json(report.to_dict())
    else:
        print_text(report)


@contextmanager
def exit_on_error(status: int) -> Iterator[None]:
    """A user's mistake is one line on standard error."""
    try:
        with explain_missing_extras():
            yield
    except (YoloshipError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        log.error("error: %s", f"{error.filename}: {error.strerror}." if named else error)  # type: ignore[union-attr]
        sys.exit(status)
