"""Checks that an exported network is what its manifest, and the caller, say."""

from collections.abc import Sequence

from yoloship.artefact.manifest import Manifest, Precision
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
