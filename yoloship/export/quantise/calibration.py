"""Measure each value's range on the user's images, once for every precision and target."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
import onnx
from msgspec import Struct
from tqdm import tqdm

from yoloship import __version__
from yoloship.artefact.manifest import Canvas, Manifest
from yoloship.artefact.onnx_file import metadata, set_metadata
from yoloship.artefact.onnx_graph import OnnxBuilder
from yoloship.artefact.onnx_session import open_session
from yoloship.artefact.stored import read_record
from yoloship.cache import CacheFile
from yoloship.errors import DataError, ModelError
from yoloship.export.quantise.histogram import Histogram, Range
from yoloship.export.quantise.topology import Topology
from yoloship.files import sha256_of
from yoloship.runtime.images import load_image
from yoloship.runtime.letterbox import as_floats, letterbox

FORMAT_VERSION = 1
METADATA_KEY = "yoloship.calibration"
SAMPLE_SIZE = 1 << 17  # of one value's elements in one image, at most

log = logging.getLogger(__name__)


class Calibration(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    key: str  # a hash of the network, its canvas and preprocessing, and the images
    canvas: Canvas
    images: int
    ranges: dict[str, Range]

    def store_in(self, proto: onnx.ModelProto) -> None:
        set_metadata(proto, METADATA_KEY, msgspec.json.encode(self).decode())

    @classmethod
    def stored_in(cls, proto: onnx.ModelProto, origin: object) -> "Calibration":
        if (text := metadata(proto).get(METADATA_KEY)) is None:
            raise ModelError(f"{origin}: its calibration is missing. Export the float model again.")
        return read_record(text, cls, FORMAT_VERSION, f"{origin}: unusable calibration")


def calibrate(network: Topology, manifest: Manifest, images: Sequence[Path]) -> Calibration:
    """Images go through the letterbox that inference uses. The result is cached."""
    if not images:
        raise DataError("Calibration needs images: give a dataset or a folder with --data.")
    cache = CacheFile("calibration", _inputs(network, manifest, images))
    key = cache.key
    if stored := cache.read():
        log.info("Reusing the calibration on these %d images", len(images))
        return msgspec.json.decode(stored, type=Calibration)
    log.info("Calibrating on %d images", len(images))
    values = list(filter(network.is_float, network.body_values))
    session = open_session(_with_statistics(network, values), "The model", in_order=True)
    histograms = {value: Histogram() for value in values}
    for path in tqdm(images, "calibrate", leave=False, disable=None):
        batch = as_floats(letterbox([load_image(path)] * manifest.batch.min, manifest)[0])
        results = iter(session.run(None, {network.input: batch}))
        for value, sample, low, high in zip(values, results, results, results, strict=True):
            if not (np.isfinite(sample).all() and np.isfinite([low, high]).all()):
                raise ModelError(f"{path}: layer {value} gives NaN or infinite values for it.")
            histograms[value].add(sample, float(low), float(high))
    ranges = {value: histograms[value].best_range(network.activation(value)[1]) for value in values}
    ranges[network.input] = Range(0, 1, 1, 1)  # 255 steps hold the pixels exactly
    calibration = Calibration(key=key, canvas=manifest.canvas, images=len(images), ranges=ranges)
    cache.write(msgspec.json.encode(calibration))
    return calibration


def _inputs(network: Topology, manifest: Manifest, images: Sequence[Path]) -> Iterator[bytes | str]:
    preprocessing = manifest.canvas, manifest.resize, manifest.pad_value, manifest.color_order
    yield msgspec.json.encode([FORMAT_VERSION, __version__, *preprocessing])
    graph = network.proto.graph
    yield from (node.SerializeToString() for node in graph.node)
    yield from (tensor.SerializeToString() for tensor in graph.initializer)
    yield from map(sha256_of, images)


def _with_statistics(network: Topology, values: list[str]) -> onnx.ModelProto:
    """The network with three outputs for each value: a sample of it, its least and its greatest."""
    proto = copy.deepcopy(network.proto)
    del proto.graph.node[:], proto.graph.output[:]
    out = OnnxBuilder(proto.graph)

    def observe(value: str) -> None:
        size = max(1, math.prod(network.shape(value)))
        step = -(-size // SAMPLE_SIZE)
        while math.gcd(step, size) > 1:  # or it would meet the same columns in every row
            step += 1
        flat = out.node("Reshape", f"{value}/flat", value, out.integers(-1))
        bounds = map(out.integers, (0, 2**62, 0, step))
        outputs = (
            out.node("Slice", f"{value}/sample", flat, *bounds),
            out.node("ReduceMin", f"{value}/least", flat, keepdims=0),
            out.node("ReduceMax", f"{value}/greatest", flat, keepdims=0),
        )
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)

    for node in network.body:  # each value is observed at once, so that its memory is freed
        proto.graph.node.append(node)
        for value in filter(values.__contains__, node.output):
            observe(value)
    return proto
