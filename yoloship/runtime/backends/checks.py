"""Checks that an exported network is what its manifest, and the caller, say."""

from collections.abc import Sequence

from yoloship.artefact.manifest import Manifest, Precision
from yoloship.artefact.onnx_graph import dimensions
from yoloship.artefact.reader import OnnxModel
from yoloship.errors import ModelError


def check_precision(manifest: Manifest, precision: Precision | None, origin: object) -> None:
    if precision not in (None, manifest.precision):
        raise ModelError(
            f"{origin}: exported in {manifest.precision}. "
            f"Export it again with --precision {precision}."
        )


def check_shapes(manifest: Manifest, shapes: Sequence[Sequence[object]], origin: object) -> None:
    """`shapes` are the input's and then the outputs', with their batch axis."""
    expected = [manifest.input_shape, *manifest.output_shapes]
    if (found := [tuple(shape[1:]) for shape in shapes]) != expected:
        raise ModelError(f"{origin}: its manifest needs tensors {expected}, but it has {found}.")


def check_onnx(model: OnnxModel, precision: Precision | None) -> None:
    check_precision(model.manifest, precision, model.origin)
    if model.manifest.levels:  # a foreign file's manifest was read from these very shapes
        ends = *model.proto.graph.input, *model.proto.graph.output
        check_shapes(model.manifest, [dimensions(value) for value in ends], model.origin)
