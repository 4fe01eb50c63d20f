import logging
import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from yoloship.cli import options
from yoloship.errors import YoloshipError

if TYPE_CHECKING:
    from yoloship.media.stream import Result

INTERRUPTED = 130  # what shells report for Ctrl-C
SOURCES_HELP = "Images, videos, folders, cameras (0) and streams (rtsp://...)."
SAVE_HELP = "What --out receives: drawings, jsonl, coco, yolo. Default: drawings,jsonl."

log = logging.getLogger(__name__)


@options.model_options()
def command(
    model: options.Model,
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help=SOURCES_HELP)],
    conf: Annotated[float, Option(help="Keep scores over this.")] = 0.25,
    iou: Annotated[float, Option(help="Suppress boxes of a class that overlap more.")] = 0.45,
    classes: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Only these classes, by name or id.")
    ] = None,
    class_conf: Annotated[
        list[str] | None, Option(metavar="NAME=CONF,...", help="Classes with a conf of their own.")
    ] = None,
    agnostic: Annotated[
        bool, Option("--agnostic", help="Boxes suppress each other whatever their classes.")
    ] = False,
    max_detections: Annotated[int, Option(help="The most boxes in one image.")] = 300,
    max_frames: Annotated[int | None, Option(help="Stop after so many images and frames.")] = None,
    out: Annotated[Path | None, Option(help="A folder to save results in.")] = None,
    save: Annotated[list[str] | None, Option(metavar="FORMAT,...", help=SAVE_HELP)] = None,
    json: options.Json = False,
    **model_options: Any,
) -> None:
    """Find objects in images, videos and live sources; exit 1 if any was unreadable."""
    arguments = options.without(locals(), "json")
    arguments |= {"classes": classes and _items(classes), "save": save and _items(save)}
    arguments["class_conf"] = dict(map(_threshold, _items(class_conf or [])))
    from yoloship.workflows.detection import detect_each

    unreadable = 0
    try:
        with _terminate_as_interrupt(), closing(detect_each(**arguments)) as results:
            for result in results:
                if result.found is None:
                    log.error("error: %s", result.error)
                    unreadable += 1
                elif json:
                    options.print_json(result.to_dict())
                else:
                    _print_counts(result)
    except KeyboardInterrupt:
        log.info("Stopped.%s", f" The results so far are in {out}." if out else "")
        raise Exit(INTERRUPTED) from None
    raise Exit(1 if unreadable else 0)


def _items(values: list[str]) -> list[str]:
    """An option may be repeated, or list its values with commas."""
    return [item.strip() for value in values for item in value.split(",")]


def _threshold(item: str) -> tuple[str, float]:
    name, _, number = item.rpartition("=")
    try:
        if name:
            return name, float(number)
    except ValueError:
        pass
    raise YoloshipError(f"--class-conf takes NAME=CONF, such as person=0.5, not '{item}'.")


def _print_counts(result: "Result") -> None:
    found = result.found
    assert found is not None
    counts = Counter(found.names[class_id] for class_id in found.class_id).most_common()
    place = "" if result.index is None else f" frame {result.index}"
    dropped = f" ({result.dropped} dropped so far)" if result.dropped else ""
    # A model without names has numbers, and "3 0" would not read.
    parts = [f"{count} {'of class ' if name.isdigit() else ''}{name}" for name, count in counts]
    objects = ", ".join(parts) or "nothing"
    options.print_text(f"{result.source}{place}: {objects}{dropped}")


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """`docker stop`, systemd and a closed terminal end a recording as Ctrl-C does."""

    def hang_up(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # the shell and the terminal each send one
        raise KeyboardInterrupt

    with ExitStack() as handlers:
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        handlers.callback(signal.signal, signal.SIGTERM, previous)
        # `nohup` has it ignored, and Windows has none.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            handlers.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, hang_up))
        yield
