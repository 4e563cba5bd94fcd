"""NumPy's everyday functions that the standard lacks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.arrays import elementwise, reductions
from parigrad.arrays.array import Array
from parigrad.arrays.manipulation import concat, reshape, split
from parigrad.arrays.masks import true_positions
from parigrad.arrays.operands import as_node, device_among, promoted
from parigrad.core.dtypes import bool_
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import Shape, as_axis, as_integer

__all__ = [
    "append", "array_equal", "array_split", "atleast_1d", "atleast_2d", "atleast_3d", "column_stack",
    "concatenate", "copy", "dstack", "flatnonzero", "hstack", "interp", "ravel", "vstack",
]  # fmt: skip

concatenate = concat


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
    return [Array(node.reshape(_raised(node.shape, rank))) for node in nodes]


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
    size, longer = divmod(node.shape[as_axis(axis, node.ndim)], count)
    return split(Array(node), [n * size + min(n, longer) for n in range(1, count)], axis)


def flatnonzero(x: Array, /) -> Array:
    return Array(true_positions("flatnonzero", as_node(x).astype(bool_)))


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Array:
    """At `x`, the broken line through the points `(xp, fp)`, where `xp` rises."""
    nodes = promoted(x, xp, fp, floating=True)
    at, knots, heights = (Array(node.wide()) for node in nodes)
    if knots.ndim != 1 or knots.shape != heights.shape or not knots.size:
        raise ShapeError(f"interp: xp is {knots.shape} and fp is {heights.shape}. Give both one axis, of one length.")
    passed = knots.searchsorted(at, side="right")
    low, high = (elementwise.clip(index, 0, knots.size - 1) for index in (passed - 1, passed))
    slope = (heights[high] - heights[low]) / elementwise.where(low == high, 1, knots[high] - knots[low])
    values = elementwise.where(low == high, heights[low], heights[low] + slope * (at - knots[low]))
    for is_outside, fill in ((at < knots[0], left), (at > knots[-1], right), (at != at, at)):
        values = values if fill is None else elementwise.where(is_outside, fill, values)
    return values.astype(nodes[0].dtype)


def array_equal(a: Any, b: Any, equal_nan: bool = False) -> Array:
    a, b = map(Array, promoted(a, b))
    if a.shape != b.shape:
        return Array(as_node(False, a.device))
    return reductions.all((a == b) | ((a != a) & (b != b)) if equal_nan else a == b)
