"""Quantise with no gate, to time networks whose weights are seeded and have no accuracy."""

from collections.abc import Collection, Sequence
from pathlib import Path

import onnx

from yoloship.artefact.manifest import Manifest, Precision
from yoloship.artefact.options import NO_OPTIONS
from yoloship.artefact.reader import artefact_kind
from yoloship.artefact.records import Quantisation, Target
from yoloship.export.api import shaped_onnx
from yoloship.export.commit import Exported, write_proved
from yoloship.export.quantise.calibration import calibrate
from yoloship.export.quantise.plan import Candidate, float_network
from yoloship.export.source import open_source
from yoloship.files import PathLike


def export_ungated(
    model: PathLike,
    out: Path,
    images: Sequence[Path],
    precision: Precision = "int8",
    float_layers: Collection[str] = (),
    batch: int | str | None = None,
) -> Exported:
    """Write an engine or an ONNX file, by the suffix of `out`, calibrated on `images`.

    It is for benchmarks alone. Parity still applies; the manifest shows that no gate did.
    """
    target: Target = "cpu" if artefact_kind(out) == "onnx" and precision == "int8" else "tensorrt"

    def quantise(proto: onnx.ModelProto, was: Manifest) -> tuple[onnx.ModelProto, Quantisation]:
        network = float_network(proto, was)
        calibration = calibrate(network, was, images)
        candidate = Candidate(network, was, calibration, precision, target, float_layers)
        return candidate.proto, candidate.record

    source = open_source(model, NO_OPTIONS)
    proto, manifest = shaped_onnx(source, precision, batch, None, quantise)
    return write_proved(proto, manifest, source, [images[0]], out)
