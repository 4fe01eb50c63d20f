"""Write a Darknet model back as .weights, .cfg and .names."""

import struct
from pathlib import Path

import numpy as np

from yoloship.artefact.manifest import Manifest
from yoloship.errors import ModelError
from yoloship.files import PathLike, write_together
from yoloship.model.graph import Model
from yoloship.model.importers.darknet_cfg import DarknetNetwork, parse_cfg
from yoloship.model.importers.darknet_sections import Section
from yoloship.model.importers.darknet_weights import VALUE

_NEW_HEADER = struct.pack("<iiiQ", 0, 2, 5, 0)  # version 0.2.5, no images seen


def write_darknet(model: Model, path: PathLike) -> None:
    """Write `path`, and its .cfg and .names beside it. `model` must not be fused."""
    path, manifest = Path(path), model.manifest
    cfg_path, names_path = path.with_suffix(".cfg"), path.with_suffix(".names")
    if model.darknet is None:
        raise ModelError(
            f"{manifest.architecture} is not a Darknet model: only one that came from a .cfg "
            "can be written as Darknet weights."
        )
    if path.suffix.lower() in (".cfg", ".names"):
        raise ModelError(f"{path}: name the .weights file; its .cfg and .names go beside it.")
    text = _revised_cfg(parse_cfg(model.darknet.cfg, str(cfg_path), manifest.canvas), manifest)
    network = parse_cfg(text, str(cfg_path))
    if network.model.graph != model.graph:
        raise ModelError(f"{path}: the model's layers are no longer those of its cfg.")

    keys = [key for conv in network.convolutions for key in conv.keys]
    tensors = [np.ascontiguousarray(model.weights[key], VALUE).data for key in keys]
    weights = b"".join([model.darknet.header or _NEW_HEADER, *tensors])
    names = "".join(" ".join(name.splitlines()) + "\n" for name in manifest.names)
    write_together({path: weights, cfg_path: text.encode(), names_path: names.encode()})


def _revised_cfg(network: DarknetNetwork, manifest: Manifest) -> str:
    """The cfg's own text, with the model's present size, classes and anchors."""
    assert network.model.darknet
    lines = network.model.darknet.cfg.split("\n")

    def put(section: Section, key: str, *numbers: float) -> None:
        line = f"{key}={','.join(str(number).removesuffix('.0') for number in numbers)}"
        if key not in section.entries:
            lines[section.line - 1] += f"\n{line}"
        elif section.reals(key) != list(numbers):
            lines[section.entries[key].line - 1] = line

    put(network.net, "width", manifest.canvas.width)
    put(network.net, "height", manifest.canvas.height)
    sides = [side for level in manifest.levels for anchor in level.anchors for side in anchor]
    first = 0
    for head, level in zip(network.heads, manifest.levels, strict=True):
        put(head.section, "classes", len(manifest.names))
        put(head.convolution.section, "filters", len(level.anchors) * manifest.fields)
        if manifest.levels != network.model.manifest.levels:
            put(head.section, "anchors", *sides)
            put(head.section, "num", len(sides) // 2)
            put(head.section, "mask", *range(first, first + len(level.anchors)))
        first += len(level.anchors)
    return "\n".join(lines)
