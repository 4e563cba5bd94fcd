"""Convolutions and pools."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from parigrad.arrays import elementwise as ew
from parigrad.arrays.array import Array
from parigrad.arrays.coordinates import ravel_multi_index, unravel_index
from parigrad.arrays.creation import arange, zeros
from parigrad.core.dtypes import float32, int64, is_float, widened
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape, ceil_div
from parigrad.frontends.onnx.rules.shapes import padded
from parigrad.frontends.onnx.rules.table import Flag, rule
from parigrad.frontends.onnx.values import Numbers
from parigrad.library.max_pool.op import MAX_POOL
from parigrad.library.windows.op import FOLD, WINDOW_SUM, Slide, Slides
from parigrad.nn import functional as F

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]
Widths = list[tuple[int, int]]


def _halves(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def _given_widths(pads: Shape, rank: int) -> Widths:
    return list(zip(pads[:rank], pads[rank:], strict=True)) if pads else [(0, 0)] * rank


def _sliding(
    x: Array, kernel: Shape, strides: Shape, dilations: Shape, pads: Shape, auto_pad: AutoPad, ceil_mode: int = 0
) -> tuple[Slides, Widths]:
    rank, slides = x.ndim - 2, []
    widths = _given_widths(pads, rank)
    for axis, (extent, taps, stride, dilation) in enumerate(
        zip(x.shape[2:], kernel, strides or [1] * rank, dilations or [1] * rank, strict=True)
    ):
        span = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            widths[axis] = _halves(max((ceil_div(extent, stride) - 1) * stride + span - extent, 0), auto_pad)
        before, after = widths[axis]
        rounds_up = bool(ceil_mode) and auto_pad == "NOTSET"
        windows = (extent + before + after - span + (stride - 1) * rounds_up) // stride + 1
        if rounds_up and (windows - 1) * stride >= extent + before:  # No window starts in the padding at the end.
            windows -= 1
        if windows < 1:
            raise ShapeError(f"a window spans {span} elements, which is more than {x.shape} has with its padding.")
        slides.append(Slide(taps, windows, stride, dilation, before))
    return tuple(slides), widths


def _convolution(name: str, x: Array, weight: Array, kernel_shape: Shape) -> Any:
    if not 3 <= x.ndim <= 5:
        raise ShapeError(f"a convolution needs 1 to 3 spatial axes, and its input has shape {x.shape}.")
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise ShapeError(f"kernel_shape is {kernel_shape}, but the weights have shape {weight.shape}.")
    return getattr(F, f"{name}{x.ndim - 2}d")


@rule("Conv")
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Shape = (),
    group: int = 1,
    kernel_shape: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Array:
    convolve = _convolution("conv", x, weight, kernel_shape)
    widths = _sliding(x, weight.shape[2:], strides, dilations, pads, auto_pad)[1]
    shared = [min(pair) for pair in widths]
    x = padded(x, [(before - n, after - n) for (before, after), n in zip(widths, shared, strict=True)])
    return convolve(x, weight, bias, strides or 1, shared, dilations or 1, group)


@rule("ConvTranspose")
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Shape = (),
    group: int = 1,
    kernel_shape: Shape = (),
    output_padding: Shape = (),
    output_shape: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Array:
    convolve, rank = _convolution("conv_transpose", x, weight, kernel_shape), x.ndim - 2
    full = convolve(x, weight, None, strides or 1, 0, 0, group, dilations or 1)
    widths, extras = _given_widths(pads, rank), output_padding or [0] * rank
    if output_shape or auto_pad.startswith("SAME"):
        wanted: Sequence[int] = output_shape[-rank:] or [
            extent * stride for extent, stride in zip(x.shape[2:], strides or [1] * rank, strict=True)
        ]
        totals = [n + extra - want for n, extra, want in zip(full.shape[2:], extras, wanted, strict=True)]
        widths = [_halves(total, auto_pad) if total > 0 else (0, total) for total in totals]
    result = padded(full, [(-before, extra - after) for (before, after), extra in zip(widths, extras, strict=True)])
    return result if bias is None else result + bias.reshape((-1, *[1] * rank))


@rule("MaxPool", outputs=2)
def max_pool(
    x: Array,
    *,
    kernel_shape: Shape,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Shape = (),
    pads: Shape = (),
    storage_order: Flag = 0,
    strides: Shape = (),
    outputs: int,
) -> Any:
    slides = _sliding(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)[0]
    values, winners = map(Array, MAX_POOL.all((x if is_float(x.dtype) else x.astype(float32))._value, slides=slides))
    if outputs == 1:
        return values.astype(x.dtype)
    extents, places = x.shape[2:], winners.astype(int64)
    if storage_order:
        places = ravel_multi_index(unravel_index(places, extents)[::-1], extents[::-1])
    planes = arange(x.shape[0] * x.shape[1]).reshape((*x.shape[:2], *[1] * len(extents)))
    return values.astype(x.dtype), planes * math.prod(extents) + places


def _window_sums(x: Array, slides: Slides) -> Array:
    return Array(WINDOW_SUM(x._value, slides=slides))


@rule("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: Shape,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Array:
    slides, widths = _sliding(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    count: Any = 1
    for axis, (slide, (before, after)) in enumerate(zip(slides, widths, strict=True), 2):
        places = arange(slide.windows)[:, None] * slide.stride + arange(slide.taps) * slide.dilation - before
        counted = (places >= -before * count_include_pad) & (places < x.shape[axis] + after * count_include_pad)
        count = count * counted.sum(1).reshape((slide.windows, *[1] * (x.ndim - 1 - axis)))
    return (_window_sums(x, slides) / count.astype(widened(x.dtype))).astype(x.dtype)


@rule("LpPool")
def lp_pool(
    x: Array,
    *,
    kernel_shape: Shape,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Shape = (),
    p: int = 2,
    pads: Shape = (),
    strides: Shape = (),
) -> Array:
    slides = _sliding(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)[0]
    return (_window_sums(ew.abs(x.astype(widened(x.dtype))) ** p, slides) ** (1 / p)).astype(x.dtype)


@rule("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@rule("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@rule("GlobalLpPool")
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    powers = ew.abs(x.astype(widened(x.dtype))) ** p
    return (powers.sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)).astype(x.dtype)


@rule("Col2Im")
def columns_to_image(
    x: Array, extents: Numbers, kernel: Numbers, *, dilations: Shape = (), pads: Shape = (), strides: Shape = ()
) -> Array:
    image = zeros((x.shape[0], x.shape[1] // math.prod(kernel), *extents), x.dtype)
    slides = _sliding(image, tuple(kernel), strides, dilations, pads, "NOTSET")[0]
    patches = x.reshape((*image.shape[:2], *kernel, *(slide.windows for slide in slides)))
    node = (patches if is_float(x.dtype) else patches.astype("float64"))._value
    return Array(FOLD(node, slides=slides, extents=tuple(extents))).astype(x.dtype)
