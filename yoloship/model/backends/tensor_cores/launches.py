"""Call the kernels on (N, C, H, W) tensors that are channels-last, or channel slices of such."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv

from yoloship.model import ops
from yoloship.model.backends.tensor_cores.kernels import convolution_kernel, window_kernel
from yoloship.model.backends.tensor_cores.tiles import MAX_CHANNELS, MAX_DEPTH, Product, Tile
from yoloship.runtime.decode import Floats

WINDOW_PIXELS, WINDOW_CHANNELS = 32, 64


class Convolution(NamedTuple):
    """One ungrouped convolution, or several that read one input alike, and their activation."""

    op: ops.Conv
    activation: ops.Activation  # SiLU, or a leaky ReLU of any slope
    weight: Tensor
    bias: Tensor

    @classmethod
    def packed(
        cls,
        op: ops.Conv,
        activation: ops.Activation,
        weights: Sequence[Floats],
        biases: Sequence[Floats],
        device: torch.device,
    ) -> "Convolution":
        weight = torch.from_numpy(np.concatenate(weights)).permute(0, 2, 3, 1).flatten(1)
        spare = -len(weight) % MAX_CHANNELS
        weight = F.pad(weight, (0, -weight.shape[1] % MAX_DEPTH, 0, spare))
        bias = F.pad(torch.from_numpy(np.concatenate(biases)), (0, spare))
        return cls(op, activation, weight.to(device, torch.float16).contiguous(), bias.to(device))

    def product(self, source: Tensor, target: Tensor) -> Product:
        """Either tensor may instead be plain NCHW, as the network's input and outputs are."""
        images = 1 if is_channels_last(target) else len(target)
        pixels = target.numel() // target.shape[1] // images
        gathered = not is_channels_last(source)
        return Product(images, pixels, source.shape[1], target.shape[1], self.op.kernel, gathered)

    def launch(self, source: Tensor, target: Tensor, tile: Tile) -> None:
        op, size = self.op, self.product(source, target)
        whole_tiles = not size.gathered and size.channels % tile.depth == 0
        convolution_kernel[size.programs(tile) // size.images, size.images](
            *(source, *_strides(source), self.weight, self.weight.shape[1], self.bias),
            *(target, *_strides(target), size.pixels, size.channels, size.out_channels),
            *(*source.shape[2:], *target.shape[2:], op.stride, op.padding, op.dilation),
            *(int(self.activation.kind == "silu"), float(self.activation.slope)),
            KERNEL=op.kernel,
            POINTWISE=whole_tiles and (op.kernel, op.stride, op.padding) == (1, 1, 0),
            WHOLE_TILES=whole_tiles,
            PIXELS=tile.pixels,
            CHANNELS=tile.channels,
            DEPTH=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def launch_window(op: ops.MaxPool | ops.Upsample, source: Tensor, target: Tensor) -> None:
    pool, factor = (op, 1) if isinstance(op, ops.MaxPool) else (ops.MaxPool(1, 1), op.factor)
    channels = target.shape[1]
    pixels = target.numel() // channels
    window_kernel[(cdiv(pixels, WINDOW_PIXELS) * cdiv(channels, WINDOW_CHANNELS),)](
        *(source, source.stride(3), target, target.stride(3), pixels, channels),
        *(*source.shape[2:], *target.shape[2:], pool.stride, pool.pad_before, factor),
        KERNEL=pool.kernel,
        PIXELS=WINDOW_PIXELS,
        CHANNELS=WINDOW_CHANNELS,
        num_warps=8,
    )


def is_channels_last(tensor: Tensor) -> bool:
    """The second test tells a plain NCHW map of one pixel from a channels-last one."""
    images, pixels, channels = _strides(tensor)
    return channels == 1 and images == tensor.shape[2] * tensor.shape[3] * pixels


def _strides(tensor: Tensor) -> tuple[int, int, int]:
    """Of images, pixels and channels."""
    return tensor.stride(0), tensor.stride(3), tensor.stride(1)
