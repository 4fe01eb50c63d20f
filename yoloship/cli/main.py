"""The `yoloship` entry point."""

import importlib
import logging
import sys
from typing import Annotated

import typer

from yoloship import __version__
from yoloship.errors import YoloshipError
from yoloship.extras import explain_missing_extras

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
    """Run a command and exit. A user's mistake is one line on standard error."""
    log, handler = logging.getLogger("yoloship"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with explain_missing_extras():
            app(arguments, prog_name="yoloship")
    except (YoloshipError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        log.error("error: %s", f"{error.filename}: {error.strerror}." if named else error)  # type: ignore[union-attr]
        sys.exit(1)
    finally:
        log.removeHandler(handler)
