"""Max pooling, whose gradient goes to one element of each window."""

import functools
import math
import operator

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, int32, int64
from parigrad.core.errors import ArgumentError
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, Op, define_op
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import SHAPE, check_type
from parigrad.library.windows.op import (
    SAMPLE_SLIDES,
    SLIDES,
    WINDOWS,
    Slides,
    check_extents,
    check_reach,
    covering,
    flat_places,
    leading_axes,
    spread,
    windows_of,
    windows_reference,
)
from parigrad.ops.batch_rules import unchanged
from parigrad.ops.elementwise import WHERE
from parigrad.ops.indexing import TAKE, take_along_axis
from parigrad.ops.sources import iota

LARGEST_PLANE = 2**30  # Places are int32, and `first_largest` needs twice their range.


def _joined(x: Node, rank: int) -> Node:
    return x.reshape((*x.shape[:-rank], math.prod(x.shape[-rank:])))


def first_largest(candidates: Node, largest: Node, places: Node, inside: Node, axes: range) -> Node:
    """Among the `places` along `axes`, PyTorch's choice: that of the last NaN, or else of the first maximum."""
    rank = WHERE(candidates.differs(candidates), places + 1, WHERE(candidates.equals(largest), -places, -LARGEST_PLANE))
    best = WHERE(inside, rank, -LARGEST_PLANE).max(axes)
    return WHERE(best > 0, best - 1, WHERE(best > -LARGEST_PLANE, -best, 0))


def _max_pool_decomposition(x: Node, slides: Slides) -> tuple[Node, Node]:
    rank, first = len(slides), x.ndim - len(slides)
    flat, inside = iota(1, x.device, int32), []
    for axis, (slide, extent) in enumerate(zip(slides, x.shape[first:], strict=True)):
        taps = iota(slide.taps, x.device, int32).reshape((slide.taps, 1)) * slide.dilation
        places = taps + iota(slide.windows, x.device, int32) * slide.stride - slide.before
        flat = flat * extent + spread(places, axis, rank)
        inside.append(spread((places >= 0) & (places < extent), axis, rank))
    candidates, axes = WINDOWS(x.wide(), slides=slides, fill=-math.inf), range(first, x.ndim)
    largest = candidates.max(axes, keepdims=True)
    winners = first_largest(candidates, largest, flat, functools.reduce(operator.and_, inside), axes)
    return largest.reshape(winners.shape).astype(x.dtype), winners


def _max_pool_reference(x: np.ndarray, slides: Slides) -> tuple[np.ndarray, np.ndarray]:
    candidates, (flat, inside) = windows_reference(x, slides, -np.inf), flat_places(x.shape, slides)
    shape = x.shape[: -len(slides)] + windows_of(slides)
    largest, winners = np.full(shape, -np.inf, x.dtype), np.full(shape, -1, int32)
    for tap in np.ndindex(flat.shape[: len(slides)]):
        value = candidates[(..., *tap, *[slice(None)] * len(slides))]
        wins = inside[tap] & ((value > largest) | np.isnan(value) | (winners < 0))
        largest, winners = np.where(wins, value, largest), np.where(wins, flat[tap], winners)
    return largest, winners.clip(0).astype(int32)


def _unpool_decomposition(x: Node, winners: Node, slides: Slides, extents: Shape) -> Node:
    """Each element asks the few windows that hold it whether it won, so nothing is scattered."""
    rank, first, cover = len(slides), x.ndim - len(slides), covering(x, slides, extents)
    value, winner = (TAKE(_joined(table, rank), cover.window.astype(int64), axis=first) for table in (x, winners))
    won = cover.holds & winner.equals(iota(math.prod(extents), x.device, int32).reshape(extents))
    return WHERE(won, value, 0).sum(range(first, x.ndim))


def _unpool_reference(x: np.ndarray, winners: np.ndarray, slides: Slides, extents: Shape) -> np.ndarray:
    leading = x.shape[: -len(slides)]
    planes = np.zeros((*leading, math.prod(extents)), x.dtype)
    for plane in np.ndindex(leading):
        np.add.at(planes[plane], winners[plane], x[plane])
    return planes.reshape(leading + extents)


def picked(x: Node, winners: Node, rank: int) -> Node:
    """The elements at these flat places among the last `rank` axes."""
    places = _joined(winners, rank).astype(int64)
    return take_along_axis(_joined(x, rank), places, x.ndim - rank).reshape(winners.shape)


def _max_pool_types(x: Node, slides: Slides) -> list[tuple[Shape, DType]]:
    check_extents("max_pool", extents := x.shape[-len(slides) :], slides)
    for slide, extent in zip(slides, extents, strict=True):
        if not 0 <= slide.before < slide.span or (slide.windows - 1) * slide.stride - slide.before >= extent:
            raise ArgumentError(f"max_pool: {slide} has negative padding, or a window beyond the {extent} elements.")
    shape = leading_axes("max_pool", x, extents) + windows_of(slides)
    return [(shape, x.dtype), (shape, int32)]


def _unpool_type(x: Node, winners: Node, slides: Slides, extents: Shape) -> tuple[Shape, DType]:
    check_extents("unpool", extents, slides)
    check_type("unpool", "winners", winners, x.shape, int32)
    return leading_axes("unpool", x, windows_of(slides)) + extents, x.dtype


# The largest of each window, and its flat place among the pooled axes.
MAX_POOL: Op = define_op(
    "max_pool",
    "composite",
    _max_pool_types,
    operands="x",
    attrs={"slides": SLIDES},
    check=lambda x, slides: check_reach("max_pool", x.shape, slides, 2 * LARGEST_PLANE - 1),
    value_range=lambda node, x: (0, math.prod(node.inputs[0].shape[-len(node.attrs["slides"]) :]) - 1),
    reference=_max_pool_reference,
    vjp=lambda grads, outs, x, slides: (UNPOOL(grads[0], outs[1], slides=slides, extents=x.shape[-len(slides) :]),),
    decomposition=_max_pool_decomposition,
    batch=lambda x, slides: MAX_POOL.all(x, slides=slides),
    dtypes=FLOATS,
    samples=[sample(values(2, 5, 6), slides=SAMPLE_SLIDES)],
)
# Adds each value to the place of its window's winner.
UNPOOL: Op = define_op(
    "unpool",
    "composite",
    _unpool_type,
    operands="x winners",
    attrs={"slides": SLIDES, "extents": SHAPE},
    check=lambda x, winners, slides, extents: check_reach("unpool", extents, slides, 2 * LARGEST_PLANE - 1),
    trusted_indices=lambda x, winners, slides, extents: {"winners": math.prod(extents)},
    reference=_unpool_reference,
    vjp=lambda grad, out, x, winners, slides, extents: (picked(grad, winners, len(slides)), None),
    decomposition=_unpool_decomposition,
    batch=unchanged("unpool"),
    dtypes=FLOATS,
    samples=[
        sample(
            values(2, 3, 6),
            lambda generator, _: _max_pool_reference(generator.random((2, 5, 6)), SAMPLE_SLIDES)[1],
            slides=SAMPLE_SLIDES,
            extents=(5, 6),
        )
    ],
    accuracy="accumulated",
)
