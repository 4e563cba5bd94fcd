"""Sampling images at the points of a grid: a weighted sum of the pixels around each point."""

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, int64, widened
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, define_op
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import BOOL, check_dtype, misfit, one_of
from parigrad.ops.elementwise import ABS, FLOOR, FMOD, ROUND, WHERE
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import positions

TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}  # Along each axis.
PADDINGS = ("zeros", "border", "reflection")
CUBIC_SLOPE = -0.75  # Keys' parameter, as PyTorch and OpenCV set it.


def cubic_weights(gap: Any, slope: float = CUBIC_SLOPE) -> tuple[Any, Any]:
    """Keys' filter for a gap of up to 1, and for one from 1 to 2. It takes any kind of array."""
    return 1 + gap * gap * ((slope + 2) * gap - (slope + 3)), slope * (gap - 1) * (gap - 2) * (gap - 2)


def _within(place: Node, extent: int, padding: str, align_corners: bool) -> Node:
    """The place that the padding repeats. As in PyTorch, one on the border has no gradient."""
    if padding == "zeros":
        return place
    if padding == "reflection" and extent != 1:
        edge, span = (0, place.filled(extent - 1)) if align_corners else (-0.5, place.filled(extent))
        folded = FMOD(ABS(place - edge), span * 2)
        place = WHERE(folded > span, span * 2 - folded, folded) + edge
    return WHERE(place <= 0, 0, WHERE(place >= extent - 1, extent - 1, place))


def _neighbours(point: Node, tap: Node, extent: int, mode: str, padding: str, align_corners: bool) -> tuple[Node, Node]:
    """Along one axis, the place and the weight of the point's neighbour that has the number `tap`."""
    place = (point + 1) * (point.filled(extent - 1 if align_corners else extent) / 2)
    place = place if align_corners else place - 0.5
    if mode != "bicubic":
        place = _within(place, extent, padding, align_corners)
    if mode == "nearest":
        return ROUND(place), place.filled(1)
    offset = tap.astype(point.dtype) + (1 - TAPS[mode] // 2)
    places, fraction = FLOOR(place) + offset, place - FLOOR(place)
    gap = WHERE(offset > 0, offset - fraction, fraction - offset)  # `abs` would have no slope on a pixel.
    if mode == "bilinear":
        return places, 1 - gap
    return _within(places, extent, padding, align_corners), WHERE(ABS(offset - 0.5) < 1, *cubic_weights(gap))


def _grid_sample(x: Node, grid: Node, mode: str, padding: str, align_corners: bool) -> Node:
    """It takes all of a pixel's channels at once, so the image's gradient is one scatter of rows."""
    (batch, channels, *extents), rank = x.shape, x.ndim - 2
    count = math.prod(grid.shape[1:-1])
    points, shape = grid.reshape((batch, count, rank)), (*[TAPS[mode]] * rank, batch, count)

    def along(axis: int) -> Node:
        return positions(shape, axis, x.device).broadcast_to(shape)  # Work of one shape becomes one kernel.

    row, weights, insides = along(rank), [], []
    for axis, extent in enumerate(extents):
        point = points.slice(2, rank - 1 - axis, 1).reshape((batch, count)).broadcast_to(shape).astype(widened(x.dtype))
        place, weight = _neighbours(point, along(axis), extent, mode, padding, align_corners)
        inside = (place >= 0) & (place < extent)
        row = row * extent + WHERE(inside, place, 0).astype(int64).maximum(0).minimum(extent - 1)
        weights.append(weight)
        insides.append(inside)
    pixels = x.permute(0, *range(2, x.ndim), 1).reshape((batch * math.prod(extents), channels))
    taken, each_channel = TAKE(pixels.wide(), row, axis=0), (*row.shape, 1)
    if padding == "zeros":
        taken = WHERE(functools.reduce(operator.and_, insides).reshape(each_channel), taken, 0)
    total = (taken * functools.reduce(operator.mul, weights).reshape(each_channel)).sum(range(rank))
    return total.astype(x.dtype).permute(0, 2, 1).reshape((batch, channels, *grid.shape[1:-1]))


def _reference(x: np.ndarray, grid: np.ndarray, mode: str, padding: str, align_corners: bool) -> np.ndarray:
    def padded(place: np.ndarray, extent: int) -> np.ndarray:
        least, most = (0, extent - 1) if align_corners else (-0.5, extent - 0.5)
        if padding == "reflection" and extent > 1:
            place = most - np.abs((place - least) % (2 * (most - least)) - (most - least))
        return place if padding == "zeros" else place.clip(0, extent - 1)

    def taps(point: np.ndarray, extent: int) -> list[tuple[np.ndarray, Any]]:
        place = (point + 1) * (extent - 1) / 2 if align_corners else ((point + 1) * extent - 1) / 2
        if mode == "bicubic":
            gaps = {n: np.abs(np.floor(place) + n - place) for n in range(-1, 3)}
            return [(padded(np.floor(place) + n, extent), cubic_weights(gaps[n])[n in (-1, 2)]) for n in gaps]
        first = np.floor(place := padded(place, extent))
        return [(np.rint(place), 1)] if mode == "nearest" else [(first, first + 1 - place), (first + 1, place - first)]

    framed = np.pad(np.moveaxis(x, 1, -1), [(0, 0), *[(0, 1)] * (x.ndim - 2), (0, 0)])  # Index -1 is a zero.
    total, examples = np.zeros((*grid.shape[:-1], x.shape[1])), np.indices(grid.shape[:-1])[0]
    for corner in itertools.product(*map(taps, np.moveaxis(grid, -1, 0)[::-1], x.shape[2:])):
        places, weights = zip(*corner, strict=True)
        key = [np.where((at >= 0) & (at < n), at, -1).astype(int) for at, n in zip(places, x.shape[2:], strict=True)]
        total += framed[(examples, *key)] * np.expand_dims(math.prod(weights), -1)
    return np.moveaxis(total, -1, 1)


def _grid_sample_type(x: Node, grid: Node, **_: Any) -> tuple[Shape, DType]:
    check_dtype("grid_sample", x.dtype, FLOATS)
    check_dtype("grid_sample's grid", grid.dtype, (x.dtype, widened(x.dtype)))
    fits = x.ndim == grid.ndim > 2 and x.shape[0] == grid.shape[0] and grid.shape[-1] == x.ndim - 2
    if not fits or 0 in x.shape[2:]:
        raise misfit("grid_sample", (x, grid), "[batch, channels, *pixels] and [batch, *points, axes], with pixels")
    return (*x.shape[:2], *grid.shape[1:-1]), x.dtype


def _sample(x: Shape, points: Shape, mode: str, padding: str, align_corners: bool) -> Any:
    grid = values(x[0], *points, len(points), low=-1.6, high=1.6)
    return sample(values(*x), grid, mode=mode, padding=padding, align_corners=align_corners)


GRID_SAMPLE = define_op(
    "grid_sample",
    "composite",
    _grid_sample_type,
    operands="x grid",
    attrs={"mode": one_of(*TAPS), "padding": one_of(*PADDINGS), "align_corners": BOOL},
    reference=_reference,
    decomposition=_grid_sample,
    dtypes=FLOATS,
    samples=[
        _sample((2, 3, 4, 5), (3, 7), "bilinear", "zeros", False),
        _sample((1, 2, 3, 1, 4), (2, 3, 2), "nearest", "border", True),
        _sample((2, 2, 4, 3), (2, 5), "bicubic", "reflection", False),
    ],
    accuracy="accumulated",
)
