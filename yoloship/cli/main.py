"""The `yoloship` entry point."""

import importlib
import logging
import re
import sys
from typing import Annotated

import typer

from yoloship import __version__
from yoloship.cli.options import exit_on_error
from yoloship.cli.parity import UNCHECKED
from yoloship.errors import KILLED_WORKER, is_out_of_memory

COMMANDS = (
    "demo",
    "train",
    "export",
    "parity",
    "detect",
    "eval",
    "bench",
    "serve",
    "inspect",
    "doctor",
)
_TO_RUN_IN_LESS = "Lower --size or --threads, or use a model exported with a smaller --batch"
_TO_NEED_LESS_MEMORY = {
    "train": "Lower --batch, --size or --workers",
    "export": "Lower --batch or --size",
    **dict.fromkeys(("parity", "detect", "eval", "bench", "serve"), _TO_RUN_IN_LESS),
}

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name in COMMANDS:
    app.command(_name)(importlib.import_module(f"yoloship.cli.{_name}").command)


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Print it.")] = False) -> None:
    """Train YOLO detectors, export them with proof of parity, and run them fast."""
    if version:
        print(__version__)
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit."""
    log, handler = logging.getLogger("yoloship"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with exit_on_error(1):
            _run(sys.argv[1:] if arguments is None else arguments)
    finally:
        log.removeHandler(handler)


def _run(arguments: list[str]) -> None:
    try:
        app(arguments, prog_name="yoloship")
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        command = next((word for word in arguments if word in COMMANDS), "")
        logging.getLogger(__name__).error("error: %s", _memory_advice(command, error))
        sys.exit(UNCHECKED if command == "parity" else 1)  # for parity, 1 says that a check failed


def _memory_advice(command: str, error: Exception) -> str:
    place = "The GPU" if re.search("CUDA|CUBLAS|CUDNN", str(error)) else "This machine"
    asked = re.search(r"allocate ([\d.]+ (?:bytes|[KMGTPE]iB))", str(error))
    state = "probably out of memory" if KILLED_WORKER in str(error) else "out of memory"
    amount = f" ({asked[1]} more were needed)" if asked else ""
    remedy = _TO_NEED_LESS_MEMORY.get(command)
    advice = f"{remedy}, or close" if remedy else "Close"
    return f"{place} is {state}{amount}. {advice} other programs that use it."
