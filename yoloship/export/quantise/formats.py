"""The scales and codes of the three number formats."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from yoloship.artefact.manifest import Precision
from yoloship.artefact.records import Target
from yoloship.export.onnx.half import FP16_MAX
from yoloship.export.quantise.histogram import STEPS, Range

FP8 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
LARGEST_CODE = {"int8": 127, "fp8": 448}
LARGEST_BIAS_CODE = 2**30
MIN_SCALE = {"cpu": 1e-12, "tensorrt": float(np.finfo(np.float16).smallest_normal)}


class Grid(NamedTuple):
    """value = (code - zero_point) * scale. The zero point has the codes' type."""

    scale: np.ndarray
    zero_point: np.ndarray


def activation_grid(ranges: list[Range], precision: Precision, target: Target) -> Grid:
    """One grid that covers all of `ranges`."""
    if target == "cpu":  # its kernels take a zero point, which almost doubles the resolution
        low, high = min(each.low for each in ranges), max(each.high for each in ranges)
        scale = _storable((high - low) / STEPS, target)
        return Grid(scale, np.array(np.rint(-low / scale), np.uint8))
    reach = max(each.bound if precision == "int8" else each.peak for each in ranges)
    return _symmetric(reach / LARGEST_CODE[precision], precision, target)


def weight_grid(
    weights: np.ndarray, precision: Precision, target: Target, min_scale: np.ndarray | float = 0
) -> Grid:
    """A scale for each output channel."""
    rows = np.moveaxis(weights, 1, -1).reshape(len(weights), -1)  # in the order that kernels read
    reach = np.abs(rows).max(axis=1)
    if target == "cpu" and weights.shape[1] > 1:
        # Without VNNI, x86 adds the products of two neighbours in 16 bits and saturates. Keeping
        # each pair's sum within 128 rules that out, at less cost than 7-bit weights.
        reach = np.maximum(reach, np.abs(rows[:, 1:] + rows[:, :-1]).max(axis=1))
    return _symmetric(np.maximum(reach / LARGEST_CODE[precision], min_scale), precision, target)


def quantise_weights(
    weights: np.ndarray, precision: Precision, target: Target, min_scale: np.ndarray | float = 0
) -> tuple[np.ndarray, Grid]:
    """Codes, and their `weight_grid`."""
    largest, grid = LARGEST_CODE[precision], weight_grid(weights, precision, target, min_scale)
    codes = np.clip(weights / per_channel(grid.scale, weights), -largest, largest)
    if precision == "int8":
        kernels = codes.reshape(*codes.shape[:2], -1).astype(np.float64)
        sums = kernels.sum(axis=2)
        totals = _rounded_to_sum(sums, np.rint(sums.sum(axis=1)))
        codes = _rounded_to_sum(kernels, totals).reshape(codes.shape)
    return codes.astype(grid.zero_point.dtype), grid


def quantise_bias(bias: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, Grid]:
    """On the grid of the convolution's own 32-bit sums."""
    return np.rint(bias / scale).astype(np.int32), Grid(scale, np.zeros(len(bias), np.int32))


def per_channel(scale: np.ndarray, values: np.ndarray) -> np.ndarray:
    return scale.reshape(-1, *[1] * (values.ndim - 1))


def _rounded_to_sum(values: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Round each value up or down, largest remainders up, so that each row adds up to its total.

    Neighbouring inputs are alike, so errors that cancel in the weights cancel in the result.
    """
    floors = np.floor(values)
    rank = (floors - values).argsort(axis=-1, kind="stable").argsort(axis=-1)
    return floors + (rank < (totals - floors.sum(axis=-1))[..., None])


def _symmetric(scale: np.ndarray | float, precision: Precision, target: Target) -> Grid:
    # The zero point is always written: without one, ONNX means unsigned codes.
    zero_point = np.zeros(np.shape(scale), np.int8 if precision == "int8" else FP8)
    return Grid(_storable(scale, target), zero_point)


def _storable(scale: np.ndarray | float, target: Target) -> np.ndarray:
    """For TensorRT the scales that fit end up in FP16, so the codes are made with those values."""
    floored = np.maximum(scale, MIN_SCALE[target])
    halved = target == "tensorrt" and floored.max() <= FP16_MAX
    return np.array(floored.astype(np.float16) if halved else floored, np.float32)
