"""`GridSample`: a weighted sum of the elements around each point of a grid."""

import functools
import itertools
import math
from typing import Any, Literal

from parigrad.arrays import elementwise as ew
from parigrad.arrays.array import Array
from parigrad.arrays.indexing import take_along_axis
from parigrad.core.dtypes import float32, int32, is_float, widened
from parigrad.frontends.onnx.rules.table import Flag, rule

_CUBIC_A = -0.75


def _reflected(places: Array, least: float, most: float) -> Array:
    span = most - least
    return places * 0 if span == 0 else most - ew.abs((places - least) % (2 * span) - span)


def _neighbours(places: Array, mode: str) -> list[tuple[Array, Any]]:
    """Each with its weight."""
    if mode == "nearest":
        return [(ew.round(places), 1)]
    first, a = ew.floor(places), _CUBIC_A
    t = places - first
    if mode.endswith("linear"):
        return [(first, 1 - t), (first + 1, t)]
    near = [((a + 2) * gap - (a + 3)) * gap * gap + 1 for gap in (t, 1 - t)]
    far = [a * (((gap - 5) * gap + 8) * gap - 4) for gap in (t + 1, 2 - t)]
    return [(first - 1, far[0]), (first, near[0]), (first + 1, near[1]), (first + 2, far[1])]


@rule("GridSample")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: Flag = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Array:
    (batch, channels, *extents), count = x.shape, math.prod(grid.shape[1:-1])
    points, axes = grid.astype(widened(grid.dtype)).reshape((batch, 1, count, len(extents))), []
    for axis, extent in enumerate(extents):
        least, most = (0, extent - 1) if align_corners else (-0.5, extent - 0.5)
        places, taps = (points[..., -1 - axis] + 1) * (most - least) / 2 + least, []
        for place, weight in _neighbours(places, mode):
            place = _reflected(place, least, most) if padding_mode == "reflection" else place
            index = ew.clip(place.astype(int32), 0, extent - 1)
            taps.append((index * math.prod(extents[axis + 1 :]), weight, index == place))
        axes.append(taps)
    wide = x if mode == "nearest" else x.astype(widened(x.dtype) if is_float(x.dtype) else float32)
    planes, terms = wide.reshape((batch, channels, math.prod(extents))), []
    for corner in itertools.product(*axes):
        indices, weights, inside = zip(*corner, strict=True)
        values = take_along_axis(planes, sum(indices), 2)
        if padding_mode == "zeros":
            values = ew.where(functools.reduce(ew.logical_and, inside), values, 0)
        terms.append(values * math.prod(weights))
    return functools.reduce(ew.add, terms).astype(x.dtype).reshape((batch, channels, *grid.shape[1:-1]))
