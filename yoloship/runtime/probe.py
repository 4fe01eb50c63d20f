"""A structured picture, and a few outputs for it that expose an engine gone grossly wrong."""

import numpy as np

from yoloship.artefact.manifest import Canvas, Manifest
from yoloship.artefact.records import Norm, Probe
from yoloship.errors import ParityError
from yoloship.runtime.decode import Floats
from yoloship.runtime.images import Pixels
from yoloship.runtime.letterbox import Canvases, letterbox
from yoloship.runtime.runner import Runner

PROBE_VALUES = 128
GROSS_ERROR = 0.1
GROSS_QUANTISED_ERROR = 0.5  # RMS
_SHAPES = 24


def structured_picture(canvas: Canvas, variant: int = 0) -> Pixels:
    """Gradients under striped ellipses and blocks of many sizes.

    Stored probes depend on variant 0 never changing, so it uses no random generator.
    """
    y = np.linspace(0, 1, canvas.height)[:, None]
    x = np.linspace(0, 1, canvas.width)[None, :]
    picture = np.stack(np.broadcast_arrays(x, y, 1 - x * y), axis=2) * 0.6 + 0.2
    # Multiples of irrational numbers spread evenly over 0 to 1.
    steps = np.sqrt([2, 3, 5, 7, 11, 13, 17])
    for shape in range(_SHAPES):
        centre_x, centre_y, width, height, *colour = (1 + shape + variant * _SHAPES) * steps % 1
        reach = 0.3 / (1 + shape / 4)
        across = np.abs(x - centre_x) / (reach * (0.3 + width))
        down = np.abs(y - centre_y) / (reach * (0.3 + height))
        inside = across**2 + down**2 < 1 if shape % 2 else (across < 1) & (down < 1)
        rows, columns = np.nonzero(inside)
        stripes = 0.85 + 0.15 * np.sin((rows * height + columns * width) / 2)
        picture[rows, columns] = stripes[:, None] * colour
    return (picture * 255).astype(np.uint8)


def probe_input(manifest: Manifest) -> Canvases:
    return letterbox([structured_picture(manifest.canvas)], manifest)[0]


def make_probe(outputs: list[Floats], limit: float, norm: Norm = "max") -> Probe:
    """Sample a verified source's outputs for `probe_input`; `limit` is parity's own."""
    values = _flat(outputs)
    positions = np.sort(np.random.default_rng(0).integers(len(values), size=PROBE_VALUES))
    sampled = values[positions].tolist()
    return Probe(tuple(positions.tolist()), tuple(sampled), max(GROSS_ERROR, 2 * limit), norm)


def check_probe(runner: Runner, origin: object) -> None:
    if (record := runner.manifest.engine) is None:
        return
    found = _flat([output[0] for output in runner.run_network(probe_input(runner.manifest))])
    expected = np.array(record.probe.values)
    error = relative_error(found[list(record.probe.positions)], expected, norm=record.probe.norm)
    if not error <= record.probe.limit:
        raise ParityError(
            f"{origin}: on this GPU its outputs differ from its source's by {error:.3g} "
            f"(limit {record.probe.limit:.3g}). Export it again here, or with --precision fp32."
        )


def disagree(runner: Runner, reference: Runner) -> bool:
    """Whether two backends are grossly apart on one file."""
    canvases = probe_input(manifest := reference.manifest)
    found, expected = (_flat(each.run_network(canvases)) for each in (runner, reference))
    if manifest.quantisation:  # they round at different places
        return relative_error(found, expected, norm="rms") > GROSS_QUANTISED_ERROR
    return relative_error(found, expected) > GROSS_ERROR


def relative_error(
    found: np.ndarray, reference: np.ndarray, unit: np.ndarray | float = 1, norm: Norm = "max"
) -> float:
    """The norm of |difference| / (|reference| + unit); infinite if either side is not finite."""
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(found - reference) / (np.abs(reference) + unit)
        error = float(errors.max() if norm == "max" else np.sqrt(np.square(errors).mean()))
    return error if np.isfinite(error) else np.inf


def _flat(outputs: list[Floats]) -> Floats:
    return np.concatenate([output.ravel() for output in outputs])
