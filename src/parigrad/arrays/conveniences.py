"""NumPy's everyday functions that the standard lacks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.arrays import elementwise, reductions
from parigrad.arrays.array import Array
from parigrad.arrays.contraction import vecdot
from parigrad.arrays.control import default_device
from parigrad.arrays.linalg import cross
from parigrad.arrays.manipulation import concat, flip, reshape, split, swapaxes
from parigrad.arrays.masks import true_positions
from parigrad.arrays.operands import as_node, comparable, device_among, promoted, wide_operands
from parigrad.arrays.writes import view_of
from parigrad.core import sizes
from parigrad.core.dtypes import bool_
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import Axes, Shape, as_axes, as_axis, as_integer

__all__ = [
    "append", "array_equal", "array_split", "atleast_1d", "atleast_2d", "atleast_3d", "column_stack",
    "concatenate", "copy", "cross", "dstack", "flatnonzero", "fliplr", "flipud", "hsplit", "hstack", "interp",
    "ndarray", "ndim", "ravel", "rot90", "select", "shape", "size", "vdot", "vsplit", "vstack",
]  # fmt: skip

concatenate, ndarray = concat, Array


def shape(x: Any, /) -> Shape:
    return as_node(x).shape


def ndim(x: Any, /) -> int:
    return as_node(x).ndim


def size(x: Any, /, axis: Axes = None) -> int:
    node = as_node(x)
    return math.prod(node.shape[n] for n in as_axes(axis, node.ndim))


def copy(x: Array, /) -> Array:
    return Array(as_node(x))


def ravel(x: Array, /) -> Array:
    return reshape(x, -1)


def _raised(shape: Shape, rank: int) -> Shape:
    if rank == 3 and len(shape) < 3:
        return (*_raised(shape, 2), 1)
    return (1,) * (rank - len(shape)) + shape


def _with_rank(arrays: Sequence[Any], rank: int) -> list[Array]:
    device = device_among(*arrays)
    nodes = [as_node(x, device) for x in arrays]
    return [view_of(Array(node.reshape(_raised(node.shape, rank))), x) for node, x in zip(nodes, arrays, strict=True)]


def _one_or_all(arrays: list[Array]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def atleast_1d(*arrays: Any) -> Any:
    return _one_or_all(_with_rank(arrays, 1))


def atleast_2d(*arrays: Any) -> Any:
    return _one_or_all(_with_rank(arrays, 2))


def atleast_3d(*arrays: Any) -> Any:
    return _one_or_all(_with_rank(arrays, 3))


def vstack(arrays: Sequence[Array], /) -> Array:
    return concat(_with_rank(arrays, 2), 0)


def hstack(arrays: Sequence[Array], /) -> Array:
    parts = _with_rank(arrays, 1)
    return concat(parts, int(any(part.ndim > 1 for part in parts)))


def dstack(arrays: Sequence[Array], /) -> Array:
    return concat(_with_rank(arrays, 3), 2)


def column_stack(arrays: Sequence[Array], /) -> Array:
    return concat([part.reshape(part.size, 1) if part.ndim == 1 else part for part in _with_rank(arrays, 1)], 1)


def append(x: Array, values: Any, /, axis: int | None = None) -> Array:
    return concat([x, values], axis)


def array_split(x: Array, indices_or_sections: int | Sequence[int], /, axis: int = 0) -> list[Array]:
    """As `split`, but where the parts cannot be equal the first ones are one longer."""
    if isinstance(indices_or_sections, Sequence) or np.ndim(indices_or_sections):
        return split(x, indices_or_sections, axis)
    node, count = as_node(x), as_integer(indices_or_sections, "indices_or_sections")
    if count < 1:
        raise ArgumentError(f"array_split: cannot make {count} parts. Ask for 1 or more.")
    least, longer = divmod(node.shape[as_axis(axis, node.ndim)], count)
    return split(x, [n * least + sizes.minimum(n, longer) for n in range(1, count)], axis)


def vsplit(x: Array, indices_or_sections: int | Sequence[int], /) -> list[Array]:
    return split(x, indices_or_sections, 0)


def hsplit(x: Array, indices_or_sections: int | Sequence[int], /) -> list[Array]:
    return split(x, indices_or_sections, int(ndim(x) > 1))


def flipud(x: Array, /) -> Array:
    return flip(x, 0)


def fliplr(x: Array, /) -> Array:
    return flip(x, 1)


def rot90(x: Array, /, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    """`k` quarter turns, from the first of `axes` towards the second."""
    plane, turns = as_axes(axes, ndim(x)), as_integer(k, "k") % 4
    if len(plane) != 2:
        raise ArgumentError(f"rot90: the axes are {axes}. Name two.")
    flipped = flip(x, ((), plane[1], plane, plane[0])[turns])
    return swapaxes(flipped, plane[0], plane[1]) if turns % 2 else flipped


def vdot(a: Array, b: Array, /) -> Array:
    first, second = (ravel(Array(node)) for node in promoted(a, b))
    return vecdot(first, second)


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Array:
    """For each element, the choice of the first condition that holds."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ArgumentError(f"select: {len(condlist)} conditions have {len(choicelist)} choices. Give some, in pairs.")
    with default_device(device_among(*condlist, *choicelist, default)):
        *choices, result = map(Array, promoted(*choicelist, default))
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = elementwise.where(condition, choice, result)
    return result


def flatnonzero(x: Array, /) -> Array:
    return Array(true_positions("flatnonzero", as_node(x).astype(bool_)))


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Array:
    """Linear interpolation at `x` between the points `(xp, fp)`, where `xp` is increasing."""
    nodes, dtype = wide_operands(x, xp, fp, floating=True)
    at, knots, heights = map(Array, nodes)
    if knots.ndim != 1 or knots.shape != heights.shape or not knots.size:
        raise ShapeError(f"interp: xp is {knots.shape} and fp is {heights.shape}. Give both one axis, of one length.")
    passed = knots.searchsorted(at, side="right")
    low, high = (elementwise.clip(index, 0, knots.size - 1) for index in (passed - 1, passed))
    slope = (heights[high] - heights[low]) / elementwise.where(low == high, 1, knots[high] - knots[low])
    values = elementwise.where(low == high, heights[low], heights[low] + slope * (at - knots[low]))
    for is_outside, fill in ((at < knots[0], left), (at > knots[-1], right), (at != at, at)):
        values = values if fill is None else elementwise.where(is_outside, fill, values)
    return values.astype(dtype)


def array_equal(a: Any, b: Any, equal_nan: bool = False) -> Array:
    a, b = map(Array, comparable(a, b)[0])
    if a.shape != b.shape:
        return Array(as_node(False, a.device))
    return reductions.all((a == b) | ((a != a) & (b != b)) if equal_nan else a == b)
