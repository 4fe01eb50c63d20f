"""The `yoloship` entry point."""

import importlib
import logging
from typing import Annotated

import typer

from yoloship import __version__
from yoloship.cli.options import exit_on_error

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
            app(arguments, prog_name="yoloship")
    finally:
        log.removeHandler(handler)
