# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, N803 - Triton reads annotations as kernel types, and capitals mark constants
"""The kernels. A tensor is a pointer and strides in elements, so it may be a slice of a concat."""

import triton
import triton.language as tl

_SIZES = ["height", "width", "out_height", "out_width", "stride", "padding"]


@triton.jit(do_not_specialize=[*_SIZES, "dilation", "silu"])
def convolution_kernel(
    source,
    image_stride,
    pixel_stride,
    channel_stride,
    weight,  # (out channels, depth), padded with zeros to whole tiles; depth is (y, x, channel)
    depth,
    bias,
    target,
    target_image_stride,
    target_pixel_stride,
    target_channel_stride,
    pixels,  # of the target: in the whole batch, or in one image if the grid's y counts images
    channels,
    out_channels,
    height,
    width,
    out_height,
    out_width,
    stride,
    padding,
    dilation,
    silu,
    slope,  # below zero, without `silu`; 1 is no activation
    KERNEL: tl.constexpr,
    POINTWISE: tl.constexpr,  # each target pixel reads the source pixel of its own number
    WHOLE_TILES: tl.constexpr,  # DEPTH divides the channels, so that a step reads one pixel
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Convolution as a matrix product of gathered pixels, then bias and activation in FP32."""
    # Neighbouring programs share their pixels, which therefore come from the cache.
    across = tl.cdiv(out_channels, CHANNELS)
    local = tl.program_id(0) // across * PIXELS + tl.arange(0, PIXELS)
    out_channel = tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS)
    pixel = tl.program_id(1) * pixels + tl.minimum(local, pixels - 1)
    lane = tl.arange(0, DEPTH)

    if POINTWISE:
        origin = source + pixel.to(tl.int64) * pixel_stride
    else:
        y = pixel // out_width % out_height * stride - padding
        x = pixel % out_width * stride - padding
        image = (pixel // (out_width * out_height)).to(tl.int64)
        origin = source + image * image_stride + (y * width + x).to(tl.int64) * pixel_stride
    filters = weight + out_channel[None, :] * depth + lane[:, None]
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    shift = tl.load(bias + out_channel)

    steps_per_tap = channels // DEPTH
    for step in range(tl.cdiv(KERNEL * KERNEL * channels, DEPTH)):
        if POINTWISE:
            values = tl.load(origin[:, None] + (step * DEPTH + lane)[None, :])
        elif WHOLE_TILES:
            tap = step // steps_per_tap
            down, right = tap // KERNEL * dilation, tap % KERNEL * dilation
            inside = _inside(y + down, height) & _inside(x + right, width)
            offset = (down * width + right) * pixel_stride + (step - tap * steps_per_tap) * DEPTH
            values = tl.load(origin[:, None] + (offset + lane)[None, :], inside[:, None], 0.0)
        else:
            taps = (step * DEPTH + lane[None, :]) // channels
            downs, rights = taps // KERNEL * dilation, taps % KERNEL * dilation
            offsets = (downs * width + rights) * pixel_stride
            offsets += (step * DEPTH + lane[None, :] - taps * channels) * channel_stride
            used = _inside(y[:, None] + downs, height) & _inside(x[:, None] + rights, width)
            values = tl.load(origin[:, None] + offsets, used & (taps < KERNEL * KERNEL), 0.0)
        total = tl.dot(values, tl.load(filters + step * DEPTH), total)

    total += shift[None, :]
    if silu:
        total = tl.fdiv(total, 1 + tl.exp(-total))
    else:
        total = tl.where(total < 0, total * slope, total)
    target += tl.program_id(1).to(tl.int64) * target_image_stride
    tl.store(
        target
        + local[:, None].to(tl.int64) * target_pixel_stride
        + out_channel[None, :] * target_channel_stride,
        total.to(target.dtype.element_ty),
        (local < pixels)[:, None] & (out_channel < out_channels)[None, :],
    )


@triton.jit(do_not_specialize=[*_SIZES, "factor"])
def window_kernel(
    source,
    pixel_stride,
    target,
    target_pixel_stride,
    pixels,
    channels,
    height,
    width,
    out_height,
    out_width,
    stride,
    padding,
    factor,
    KERNEL: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The maximum of a window. With KERNEL 1 it copies, or enlarges by `factor`."""
    across = tl.cdiv(channels, CHANNELS)
    pixel = tl.program_id(0) // across * PIXELS + tl.arange(0, PIXELS)
    channel = tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS)
    wanted = (pixel < pixels)[:, None] & (channel < channels)[None, :]
    y = pixel // out_width % out_height * stride // factor - padding
    x = pixel % out_width * stride // factor - padding
    origin = (pixel // (out_width * out_height) * height + y).to(tl.int64) * width + x
    best = tl.full((PIXELS, CHANNELS), -float("inf"), target.dtype.element_ty)
    for tap in tl.static_range(KERNEL * KERNEL):
        inside = _inside(y + tap // KERNEL, height) & _inside(x + tap % KERNEL, width)
        row = source + (origin + tap // KERNEL * width + tap % KERNEL) * pixel_stride
        values = tl.load(row[:, None] + channel[None, :], wanted & inside[:, None], -float("inf"))
        best = tl.maximum(best, values, tl.PropagateNan.ALL).to(best.dtype)
    row = target + pixel.to(tl.int64) * target_pixel_stride
    tl.store(row[:, None] + channel[None, :], best, wanted)


@triton.jit
def _inside(position, size):  # noqa: ANN202
    return position.to(tl.uint32) < size.to(tl.uint32)  # a negative position wraps past any size
