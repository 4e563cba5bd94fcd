"""Pooling: the largest or the mean of each window."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from parigrad.arrays.array import Array
from parigrad.core.dtypes import int32, int64
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import Shape, ceil_div
from parigrad.graph.op import OPS, Node
from parigrad.library.max_pool.op import LARGEST_PLANE, MAX_POOL, first_largest, picked
from parigrad.library.windows.op import WINDOW_SUM, Slide, Slides, spread, taps_of
from parigrad.nn.functional._sliding import Sizes, each_axis, floats, sliding
from parigrad.ops.elementwise import STOP_GRADIENT, WHERE
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import iota

OutputSize: TypeAlias = int | Sequence[int | None]


def _pool_slides(
    name: str, extents: Shape, kernel: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Slides:
    slides = sliding(name, extents, kernel, kernel if stride is None else stride, padding, dilation, bool(ceil_mode))
    if any(2 * slide.before > slide.taps for slide in slides):
        raise ArgumentError(f"{name}: padding {padding} is too wide for a kernel of {kernel}. Use at most half of it.")
    return tuple(map(_without_overhang, slides, extents)) if ceil_mode else slides


def _without_overhang(slide: Slide, extent: int) -> Slide:
    """A lone window may be far larger than the image, as a way to pool all of it."""
    if slide.span <= (padded := extent + 2 * slide.before):
        return slide
    return slide._replace(taps=ceil_div(padded, slide.dilation), stride=1)


def _planes(name: str, x: Array, rank: int) -> Node:
    node = floats(name, x, rank)
    if math.prod(node.shape[-rank:]) >= LARGEST_PLANE:
        raise ShapeError(f"{name}: the images of {node.shape} are too large. Pool pieces of under 2**30 elements.")
    return node


def _max_pool(
    rank: int,
    x: Array,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    indices: bool,
) -> Any:
    name = f"max_pool{rank}d"
    node = _planes(name, x, rank)
    slides = _pool_slides(name, node.shape[-rank:], kernel, stride, padding, dilation, ceil_mode)
    values, winners = MAX_POOL.all(node, slides=slides)
    return (Array(values), Array(winners.astype(int64))) if indices else Array(values)


def _avg_pool(
    rank: int,
    x: Array,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Array:
    name = f"avg_pool{rank}d"
    node = floats(name, x, rank)
    slides = _pool_slides(name, node.shape[-rank:], kernel, stride, padding, 1, ceil_mode)
    if divisor == 0:
        raise ArgumentError(f"{name}: divisor_override is 0. Give another number, or None for the mean.")
    total = WINDOW_SUM(node, slides=slides)
    count = total.scalar(divisor or 1)
    for axis, (slide, extent) in enumerate(zip(slides, node.shape[-rank:], strict=True) if divisor is None else ()):
        border = slide.before * counts_padding
        start = iota(slide.windows, node.device, int32) * slide.stride - slide.before
        inside = (start + slide.taps).minimum(extent + border) - start.maximum(-border)
        count = count * inside.astype(total.dtype).reshape((slide.windows, *[1] * (rank - 1 - axis)))
    return Array((total / count).astype(node.dtype))


def _output_extents(name: str, x: Node, size: OutputSize, rank: int) -> Shape:
    if isinstance(size, Sequence) and len(size) == rank:
        size = [extent if wanted is None else wanted for wanted, extent in zip(size, x.shape[-rank:], strict=True)]
    return each_axis(name, "output_size", size, rank)


def _even_slides(x: Node, counts: Shape) -> Slides | None:
    """The adaptive windows, if they are all alike."""
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    if any(extent % count for extent, count in pairs):
        return None
    return tuple(Slide(extent // count, count, extent // count) for extent, count in pairs)


def _adaptive_places(x: Node, extent: int, count: int) -> tuple[Node, Node]:
    """[taps, count]: the places in each window, of which the last repeats to fill the table, and which are its own."""
    window, divide = iota(count, x.device), OPS["floor_divide"]
    start, end = divide(window * extent, count), divide((window + 1) * extent + (count - 1), count)
    taps = min(extent, ceil_div(extent, count) + (extent % count > 0))
    places = start + iota(taps, x.device).reshape((taps, 1))
    return places.minimum(end - 1), places < end


def averaged(x: Node, counts: Shape) -> Node:
    """The means of adaptive windows over the last axes."""
    first, total = x.ndim - len(counts), x.wide()
    if slides := _even_slides(x, counts):
        split = x.shape[:first] + tuple(n for slide in slides for n in (slide.windows, slide.taps))
        return (total.reshape(split).sum(range(first + 1, len(split), 2)) / math.prod(taps_of(slides))).astype(x.dtype)
    for axis, count in enumerate(counts, first):
        places, inside = _adaptive_places(x, x.shape[axis], count)
        inside = inside.reshape(inside.shape + (1,) * (x.ndim - 1 - axis))
        total = WHERE(inside, TAKE(total, places, axis=axis), 0).sum(axis) / inside.astype(total.dtype).sum(0)
    return total.astype(x.dtype)


def _adaptive_max_pool(rank: int, x: Array, size: OutputSize, indices: bool) -> Any:
    name = f"adaptive_max_pool{rank}d"
    node = _planes(name, x, rank)
    counts, first = _output_extents(name, node, size, rank), node.ndim - rank
    if slides := _even_slides(node, counts):
        values, winners = MAX_POOL.all(node, slides=slides)
    else:
        flat = iota(1, node.device)
        for axis, (extent, count) in enumerate(zip(node.shape[first:], counts, strict=True)):
            flat = flat * extent + spread(_adaptive_places(node, extent, count)[0], axis, rank)
        planes = STOP_GRADIENT(node).reshape((*node.shape[:first], math.prod(node.shape[first:])))
        candidates, axes = TAKE(planes, flat, axis=first), range(first, node.ndim)
        winners = first_largest(candidates, candidates.max(axes, keepdims=True), flat.astype(int32), flat >= 0, axes)
        values = picked(node, winners, rank)
    return (Array(values), Array(winners.astype(int64))) if indices else Array(values)


def max_pool1d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The gradient goes to a window's first maximum, or to its last NaN."""
    return _max_pool(1, x, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool1d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    return _avg_pool(1, x, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


def adaptive_avg_pool1d(x: Array, output_size: OutputSize) -> Array:
    node = floats("adaptive_avg_pool1d", x, 1)
    return Array(averaged(node, _output_extents("adaptive_avg_pool1d", node, output_size, 1)))


def adaptive_max_pool1d(x: Array, output_size: OutputSize, return_indices: bool = False) -> Any:
    return _adaptive_max_pool(1, x, output_size, return_indices)


def max_pool2d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The gradient goes to a window's first maximum, or to its last NaN."""
    return _max_pool(2, x, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool2d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    return _avg_pool(2, x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def adaptive_avg_pool2d(x: Array, output_size: OutputSize) -> Array:
    node = floats("adaptive_avg_pool2d", x, 2)
    return Array(averaged(node, _output_extents("adaptive_avg_pool2d", node, output_size, 2)))


def adaptive_max_pool2d(x: Array, output_size: OutputSize, return_indices: bool = False) -> Any:
    return _adaptive_max_pool(2, x, output_size, return_indices)


def max_pool3d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The gradient goes to a window's first maximum, or to its last NaN."""
    return _max_pool(3, x, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool3d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    return _avg_pool(3, x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def adaptive_avg_pool3d(x: Array, output_size: OutputSize) -> Array:
    node = floats("adaptive_avg_pool3d", x, 3)
    return Array(averaged(node, _output_extents("adaptive_avg_pool3d", node, output_size, 3)))


def adaptive_max_pool3d(x: Array, output_size: OutputSize, return_indices: bool = False) -> Any:
    return _adaptive_max_pool(3, x, output_size, return_indices)
