"""Ops whose indices are held in arrays."""

from typing import Any

import numpy as np

from parigrad.core.dtypes import ALL_DTYPES, INTEGERS, NUMBERS, DType, int64, limits, uint64
from parigrad.core.errors import DTypeError, IndexingError
from parigrad.core.shapes import Shape, contiguous_strides, replaced
from parigrad.ops.elementwise import WHERE
from parigrad.ops.registry import Node, Op, check_dtype, define_op
from parigrad.ops.samples import integers, sample, values
from parigrad.ops.sources import iota, positions

# Wraps negative indices if `wrap`, and forces the rest into range so that no kernel strays. The compiler adds an
# output that reports any index that had to be forced.
CHECK_INDEX = define_op(
    "check_index",
    "composite",
    lambda index, size, wrap: (index.shape, int64),
    reference=lambda index, size, wrap: index % size,
    twin=lambda index, size, wrap: WHERE(index < 0, index + size, index).maximum(0).minimum(size - 1),
    dtypes=(int64,),
    samples=[sample(integers((3, 21), -5, 5), size=5, wrap=True)],
)


def checked(index: Node, size: int, wrap: bool = True) -> Node:
    if index.dtype not in INTEGERS:
        raise DTypeError(f"indices must be integers, not {index.dtype}. Cast them with astype(pg.int64).")
    if size == 0 and index.size:
        raise IndexingError("cannot index an axis of size 0. Give the array at least one element along it.")
    if index.dtype is uint64:
        index = index.minimum(limits(int64)[1])  # Or it would wrap to a valid negative index.
    return CHECK_INDEX(index.astype(int64), size=size, wrap=wrap)


def _take_type(x: Node, index: Node, axis: int) -> tuple[Shape, DType]:
    return replaced(x.shape, axis, *index.shape), x.dtype


_TAKES = [((7, 20), (3, 4), 0), ((3, 9), (21,), 1), ((2, 5, 16), (), 1), ((4, 3), (0,), 0), ((3, 130), (70,), 0)]

# `take` and the scatters trust their indices: pass them through `checked`.
TAKE = define_op(
    "take",
    "index",
    _take_type,
    reference=lambda x, index, axis: x.take(index, axis),
    vjp=lambda grad, out, x, index, axis: (SCATTER_ADD(x.filled(0), index, grad, axis=axis), None),
    samples=[sample(values(*x), integers(index, 0, x[axis]), axis=axis) for x, index, axis in _TAKES],
)
_SCATTERS = [
    sample(values(*x), integers(index, 0, x[axis]), values(*replaced(x, axis, *index)), axis=axis)
    for x, index, axis in _TAKES
]


def _scatter_add_reference(x: np.ndarray, index: np.ndarray, updates: np.ndarray, axis: int) -> np.ndarray:
    result = x.copy()
    np.add.at(result, (slice(None),) * axis + (index,), updates)  # type: ignore[arg-type]
    return result


def _scatter_add_type(x: Node, index: Node, updates: Node, axis: int) -> tuple[Shape, DType]:
    check_dtype("scatter_add", x.dtype, NUMBERS)
    return x.type


SCATTER_ADD: Op = define_op(
    "scatter_add",
    "opaque",
    _scatter_add_type,
    reference=_scatter_add_reference,
    vjp=lambda grad, out, x, index, updates, axis: (grad, None, TAKE(grad, index, axis=axis)),
    dtypes=NUMBERS,
    samples=_SCATTERS,
    accuracy="accumulated",
)


def _scatter_reference(x: np.ndarray, index: np.ndarray, updates: np.ndarray, axis: int) -> np.ndarray:
    result = x.copy()
    for place in np.ndindex(index.shape):
        result[(slice(None),) * axis + (index[place],)] = updates[(slice(None),) * axis + place]
    return result


def _scatter_vjp(grad: Node, out: Node, x: Node, index: Node, updates: Node, axis: int) -> tuple[Any, ...]:
    order = iota(index.size, x.device).reshape(index.shape)
    last_writer = SCATTER(order.filled(-1, (x.shape[axis],)), index, order, axis=0)
    won = TAKE(last_writer, index, axis=0).equals(order).reshape(index.shape + (1,) * (x.ndim - axis - 1))
    return SCATTER(grad, index, updates.filled(0), axis=axis), None, WHERE(won, TAKE(grad, index, axis=axis), 0)


# The last duplicate wins.
SCATTER = define_op(
    "scatter",
    "opaque",
    lambda x, index, updates, axis: x.type,
    reference=_scatter_reference,
    vjp=_scatter_vjp,
    samples=_SCATTERS,
)

ARGSORT = define_op(
    "argsort",
    "opaque",
    lambda x, axis: (x.shape, int64),
    reference=lambda x, axis: np.argsort(x, axis, kind="stable"),
    dtypes=ALL_DTYPES,
    samples=[sample(values(3, 37), axis=1)],
)


def flat_along_axis(shape: Shape, index: Node, axis: int) -> Node:
    """The flat positions that a valid `index` names along `axis` of an array of this shape."""
    strides = contiguous_strides(shape)
    flat = index * strides[axis]
    for other in range(len(shape)):
        if other != axis:
            flat = flat + positions(shape, other, index.device) * strides[other]
    return flat


def take_along_axis(x: Node, index: Node, axis: int) -> Node:
    return TAKE(x.reshape((x.size,)), flat_along_axis(x.shape, index, axis), axis=0)
