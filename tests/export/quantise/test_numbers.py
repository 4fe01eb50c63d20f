import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper, parser

from yoloship.export.quantise.formats import activation_grid, per_channel, quantise_weights
from yoloship.export.quantise.histogram import CLIPPING_WEIGHT, Histogram, Range

RANDOM = np.random.default_rng(0)
WEIGHTS = (RANDOM.normal(size=(16, 8, 3, 3)) * RANDOM.uniform(0.1, 9, (16, 1, 1, 1))).astype("f")


def histogram_of(*parts):
    histogram = Histogram()
    for part in parts:
        histogram.add(part, float(part.min()), float(part.max()))
    return histogram


def slow_error(values, low, high, curve):
    clipped = np.clip(values, low, high)
    step = (high - low) / 255
    rounding = curve(np.rint(clipped / step) * step) - curve(clipped)
    return np.mean(rounding**2 + CLIPPING_WEIGHT * (curve(clipped) - curve(values)) ** 2)


@pytest.mark.parametrize("curve", [lambda x: x, lambda x: x / (1 + np.exp(-x))], ids=["x", "silu"])
def test_the_chosen_range_is_as_good_as_the_best_of_a_slow_search(curve):
    values = np.random.default_rng(1).laplace(-1, 3, 50_000).astype("f")
    fractions = np.linspace(0.15, 1, 12)

    chosen = histogram_of(values).best_range(curve)

    ends = [(values.min() * a, values.max() * b) for a in fractions for b in fractions]
    best = min(slow_error(values, *pair, curve) for pair in ends)
    assert slow_error(values, chosen.low, chosen.high, curve) < 1.05 * best
    best = min(slow_error(values, -end, end, curve) for end in chosen.peak * fractions)
    assert slow_error(values, -chosen.bound, chosen.bound, curve) < 1.05 * best


def test_a_histogram_does_not_depend_on_the_order_of_the_images():
    parts = [np.random.default_rng(2).normal(0, spread, 999).astype("f") for spread in (0.1, 2, 70)]

    assert histogram_of(*parts).best_range() == histogram_of(*reversed(parts)).best_range()


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_a_dead_layer_gets_a_positive_scale(target):
    dead = histogram_of(np.zeros(9, "f")).best_range()

    codes, grid = quantise_weights(np.zeros((2, 4, 1, 1), "f"), "int8", target)

    assert activation_grid([dead], "int8", target).scale > 0
    assert (grid.scale > 0).all()
    assert not codes.any()


def test_a_tied_grid_covers_every_member_and_holds_zero_exactly():
    grid = activation_grid([Range(-1, 2, 2, 9), Range(-0.1, 4.1, 4, 9)], "int8", "cpu")

    assert (float(grid.scale), int(grid.zero_point)) == pytest.approx((0.02, 50))


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_rounding_errors_cancel_within_each_kernel_and_each_channel(target):
    codes, grid = quantise_weights(WEIGHTS, "int8", target)

    errors = codes - WEIGHTS / per_channel(grid.scale, WEIGHTS)

    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(axis=(2, 3))).max() < 1
    assert np.abs(errors.sum(axis=(1, 2, 3))).max() < 0.6


def test_tensorrt_scales_survive_fp16_unchanged():
    for precision in ("int8", "fp8"):
        scale = quantise_weights(WEIGHTS / 50, precision, "tensorrt")[1].scale

        assert np.array_equal(scale.astype(np.float16), scale)


@pytest.mark.parametrize(("inputs", "outputs"), [(8, 16), (3, 16), (5, 7)])
def test_cpu_weights_cannot_saturate_sixteen_bit_sums_on_the_brightest_input(inputs, outputs):
    weights = np.abs(WEIGHTS[:outputs, :inputs])  # one sign is the worst case
    codes, _ = quantise_weights(weights, "int8", "cpu")
    exact = 255 * codes.sum(axis=(1, 2, 3))
    step = np.float32(exact.max() / 250)
    model = parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 19]> g (uint8[1,{inputs},3,3] x) => (uint8[] y)
        <float one = {{1}}, float step = {{{step}}}, uint8 zero = {{0}}, int8 signed = {{0}}>
        {{ y = QLinearConv (x, one, zero, w, one, signed, step, zero) }}"""
    )
    model.graph.initializer.append(numpy_helper.from_array(codes, "w"))

    session = onnxruntime.InferenceSession(model.SerializeToString())
    (found,) = session.run(None, {"x": np.full((1, inputs, 3, 3), 255, np.uint8)})

    assert np.abs(found.ravel() - exact / step).max() <= 0.51
    rows = np.moveaxis(codes.astype(int), 1, -1).reshape(outputs, -1)
    assert 120 < np.abs(rows[:, 1:] + rows[:, :-1]).max() <= 128
