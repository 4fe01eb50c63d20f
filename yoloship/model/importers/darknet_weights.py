"""Darknet .weights files: a header, then float32 values with no names, shapes or checksum."""

import logging
import math
import re
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np

from yoloship.artefact.manifest import Canvas
from yoloship.errors import ModelError
from yoloship.files import PathLike, read_text
from yoloship.model.graph import DarknetSource, Model, weight_shapes
from yoloship.model.importers.darknet_cfg import DarknetNetwork, parse_cfg
from yoloship.model.importers.side_files import MAX_TEXT_BYTES

VALUE = np.dtype("<f4")
_VERSION = struct.Struct("<iii")
# What Darknet appends to the cfg's name when it saves weights, and backbone files' habit.
_ENDING = re.compile(r"(_(final|best|last|ema|\d+))?\.(weights|backup)$|\.conv\.\d+$", re.I)

log = logging.getLogger(__name__)


def is_darknet_name(path: Path) -> bool:
    return bool(_ENDING.search(path.name))


def read_cfg(path: PathLike, canvas: Canvas | None) -> DarknetNetwork:
    return parse_cfg(read_text(Path(path), ModelError, MAX_TEXT_BYTES), str(path), canvas)


def find_cfg(weights: Path) -> Path:
    """The cfg named like the weights, or else the only one in their folder."""
    found = sorted(path for path in weights.parent.iterdir() if path.suffix.lower() == ".cfg")
    for stem in (weights.stem, _ENDING.sub("", weights.name)):
        for path in found:
            if path.stem.lower() == stem.lower():
                return path
    if len(found) == 1:
        log.info("Layers from %s, the only cfg beside the weights.", found[0])
        return found[0]
    raise ModelError(
        f"{weights}: Darknet weights need their .cfg, and there is no {weights.stem}.cfg beside "
        "them. Name it with --cfg."
    )


def read_weights(path: Path, network: DarknetNetwork) -> Model:
    """The model, with only its first layers' weights if that is all the file holds."""
    model, cfg = network.model, network.net.origin
    shapes = weight_shapes(model.graph, model.manifest.canvas)
    with path.open("rb") as file:
        start = file.read(_VERSION.size + 8)
    major, minor, _ = _VERSION.unpack_from(start.ljust(_VERSION.size))
    if not (0 <= major < 1000 and 0 <= minor < 1000):
        raise ModelError(f"{path}: not Darknet weights: it does not start with their header.")
    header = start[: _VERSION.size + (8 if major * 10 + minor >= 2 else 4)]

    size, needed, keys = path.stat().st_size, len(header), []
    ending = "with bytes to spare"
    for conv in network.convolutions:
        before = needed
        needed += VALUE.itemsize * sum(math.prod(shapes[key]) for key in conv.keys)
        if needed <= size:
            keys += conv.keys
        elif before < size or (not keys and before == size):
            ending = f"inside the [convolutional] at line {conv.section.line}"
    counts = [math.prod(shapes[key]) for key in keys]
    if not keys or size != len(header) + VALUE.itemsize * sum(counts):
        raise ModelError(
            f"{path}: {size:,} bytes, but {cfg} needs {needed:,}: the data ends {ending}. The "
            "file is truncated, or the cfg is not the one it was trained with (check classes "
            "and filters)."
        )
    values = np.fromfile(path, VALUE, offset=len(header)).astype(np.float32, copy=False)
    parts = np.split(values, np.cumsum(counts)[:-1])
    weights = {key: part.reshape(shapes[key]) for key, part in zip(keys, parts, strict=True)}
    assert model.darknet
    return replace(model, weights=weights, darknet=DarknetSource(model.darknet.cfg, header))
