"""Keep in FP32 the layers of an export that come too near FP16's largest value."""

import logging
from pathlib import Path

from yoloship.artefact.reader import OnnxModel
from yoloship.export.onnx.half import mark_wide
from yoloship.export.onnx.overflow import measure_peaks, values_over
from yoloship.export.quantise.calibration import Calibration
from yoloship.export.quantise.qdq import dequantised
from yoloship.export.verify.stages import parity_canvases

log = logging.getLogger(__name__)


def mark_overflow(network: OnnxModel, images: list[Path]) -> None:
    """Edit a file with nothing FP16 in it, so that `convert_to_half` passes over such layers."""
    proto, manifest, origin = network
    if not any(node.op_type == "Conv" for node in proto.graph.node):
        return
    plain = network._replace(proto=dequantised(proto)) if manifest.quantisation else network
    # Those that parity will run, now or later: with the user's pictures, and without.
    seen = [measure_peaks(plain, parity_canvases(manifest, each)) for each in {(), tuple(images)}]
    if manifest.quantisation:
        ranges = Calibration.stored_in(proto, origin).ranges
        seen.append({value: each.peak for value, each in ranges.items()})
    peaks = {value: max(each.get(value, 0) for each in seen) for value in seen[0]}
    if wide := values_over(plain.proto, peaks):
        mark_wide(proto, wide)
        log.info(
            "%d values reach up to %.3g, too much for FP16, so the layers that write or read "
            "them stay in FP32: %s.",
            *(len(wide), max(map(peaks.__getitem__, wide)), ", ".join(wide)),
        )
