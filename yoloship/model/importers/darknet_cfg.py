"""A Darknet .cfg as a model without weights."""

from dataclasses import dataclass, replace
from pathlib import Path

from yoloship.artefact.manifest import Canvas
from yoloship.artefact.options import numbered_names
from yoloship.errors import ModelError
from yoloship.model.graph import DarknetSource, Model
from yoloship.model.importers.darknet_layers import Convolution, Head, LayerReader
from yoloship.model.importers.darknet_sections import CfgError, Section, parse_sections

PAD_VALUE = 128  # 0.5, to the nearest byte
EVAL_IOU = 0.6


@dataclass(frozen=True)
class DarknetNetwork:
    model: Model  # without weights
    net: Section
    convolutions: list[Convolution]
    heads: list[Head]  # finest first


def parse_cfg(text: str, origin: str, canvas: Canvas | None = None) -> DarknetNetwork:
    """`origin` names the file in errors; `canvas` replaces the cfg's own size."""
    net, *sections = parse_sections(text, origin)
    if net.integer("channels") != 3:
        raise net.error("only colour networks, with channels=3, are supported", "channels")
    reader = LayerReader()
    for section in sections:
        try:
            reader.add(section)
        except CfgError:
            raise
        except ModelError as error:
            raise section.error(str(error)) from error
    if not (heads := sorted(reader.heads, key=lambda head: head.level.stride)):
        raise CfgError(f"{origin}: it has no [yolo] section, so it is not a YOLO detector.")
    size = (canvas.width, canvas.height) if canvas else map(net.integer, ("width", "height"))
    width, height = size
    resize = "letterbox" if net.flag("letter_box") else "stretch"
    try:
        model = reader.builder.build(
            [(head.convolution.logits, head.level) for head in heads],
            canvas=Canvas(width, height),
            architecture=f"darknet/{Path(origin).stem}",
            names=numbered_names(heads[0].classes),
            resize=resize,
            pad_value=PAD_VALUE,
            eval_iou=EVAL_IOU,
        )
    except ModelError as error:
        if canvas:
            raise
        raise net.error(str(error).rstrip(".")) from error
    model = replace(model, darknet=DarknetSource(text))
    return DarknetNetwork(model, net, reader.convolutions, heads)
