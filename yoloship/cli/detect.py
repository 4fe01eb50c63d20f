import logging
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from yoloship.cli import options

log = logging.getLogger(__name__)


def command(
    model: options.Model,
    sources: Annotated[list[Path], Argument(metavar="SOURCE...", help="Images and folders.")],
    conf: Annotated[float, Option(help="Keep scores over this.")] = 0.25,
    iou: Annotated[float, Option(help="Suppress boxes of a class that overlap more.")] = 0.45,
    max_detections: Annotated[int, Option(help="The most boxes in one image.")] = 300,
    out: Annotated[Path | None, Option(help="A folder for drawings and detections.jsonl.")] = None,
    json: options.Json = False,
    device: options.Device = "auto",
    precision: options.Precision = None,
    size: options.Size = None,
    cfg: options.Cfg = None,
    names: options.Names = None,
    anchors: options.Anchors = None,
    manifest: options.Manifest = None,
) -> None:
    """Find objects in images; exit 1 if any image was unreadable."""
    arguments = options.without(locals(), "json")
    from yoloship.workflows.detection import stream

    unreadable = 0
    for result in stream(**arguments):
        if (found := result.found) is None:
            log.error("error: %s", result.error)
            unreadable += 1
        elif json:
            options.print_json(result.to_dict())
        else:
            counts = Counter(found.names[class_id] for class_id in found.class_id).most_common()
            print(f"{result.source}: {', '.join(f'{n} {name}' for name, n in counts) or 'nothing'}")
    raise Exit(1 if unreadable else 0)
