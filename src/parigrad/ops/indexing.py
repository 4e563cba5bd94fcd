"""Ops whose indices are held in arrays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from parigrad.core.dtypes import ALL_DTYPES, INTEGERS, NUMBERS, DType, int32, int64, limits, uint64
from parigrad.core.errors import DTypeError, IndexingError, ShapeError
from parigrad.core.shapes import Shape, contiguous_strides, replaced
from parigrad.graph.op import Node, Op, define_op, shared
from parigrad.graph.samples import integers, sample, values
from parigrad.graph.schema import AXIS, BOOL, FLAG, MARK, SIZE, check_axis, check_dtype, check_type, hull
from parigrad.ops.batch_rules import unchanged
from parigrad.ops.complex_forms import on_each_part
from parigrad.ops.elementwise import WHERE
from parigrad.ops.sources import iota, positions

_MAX_SCATTERED = 1 << 31  # Some targets plan a step for every few thousand.


def _check_index_type(index: Node, size: int, wrap: bool) -> tuple[Shape, DType]:
    if index.dtype is not int64:
        check_dtype("check_index", index.dtype, (int64,))
    if size == 0 and index.size:
        raise IndexingError("cannot index an axis of size 0. Give the array at least one element along it.")
    return index.shape, int64


# Wraps negative indices if `wrap`, and forces the rest into range so that no kernel strays. The compiler adds an
# output that reports any index that had to be forced.
CHECK_INDEX = define_op(
    "check_index",
    "composite",
    _check_index_type,
    operands="index",
    attrs={"size": SIZE, "wrap": BOOL},
    value_range=lambda node, index: (0, node.attrs["size"] - 1),
    reference=lambda index, size, wrap: index % size,
    decomposition=lambda index, size, wrap: WHERE(index < 0, index + size, index).maximum(0).minimum(size - 1),
    batch=unchanged("check_index"),  # Its decomposition would report nothing.
    dtypes=(int64,),
    checks_indices=True,
    samples=[sample(integers((3, 21), -5, 5), size=5, wrap=True)],
)


def checked(index: Node, size: int, wrap: bool = True) -> Node:
    if index.dtype is not int64:
        if index.dtype not in INTEGERS:
            raise DTypeError(f"indices must be integers, not {index.dtype}. Cast them with astype(pg.int64).")
        if index.dtype is uint64:
            index = index.minimum(limits(int64)[1])  # Or it would wrap to a valid negative index.
        index = index.astype(int64)
    return CHECK_INDEX.on((index,), {"size": size, "wrap": wrap})


def _take_type(x: Node, index: Node, axis: int) -> tuple[Shape, DType]:
    return x.shape[:axis] + index.shape + x.shape[axis + 1 :], x.dtype


def _check_take(x: Node, index: Node, axis: int) -> None:
    check_axis("take", x, axis)
    check_dtype("take's index", index.dtype, (int64,))


def _indexes_axis(x: Node, *_: Node, axis: int) -> dict[str, int]:
    return {"index": x.shape[axis]}


def _with_examples_joined(x: Node, axis: int) -> Node:
    """Lays the examples of a batch end to end along their `axis`."""
    moved = x.permute(*range(1, axis + 1), 0, *range(axis + 1, x.ndim))
    return moved.reshape((*moved.shape[:axis], x.shape[0] * x.shape[axis + 1], *moved.shape[axis + 2 :]))


def _joined_indices(index: Node, extent: int) -> Node:
    return index + positions(index.shape, 0, index.device) * extent


def _to_front(x: Node, axis: int) -> Node:
    return x.permute(axis, *range(axis), *range(axis + 1, x.ndim))


def _take_batch(x: Node, index: Node, axis: int) -> Node:
    if (picks := shared(index)) is not None:
        return TAKE(x, picks, axis=axis + 1)
    if (table := shared(x)) is not None:
        return _to_front(TAKE(table, index, axis=axis), axis)
    return _to_front(TAKE(_with_examples_joined(x, axis), _joined_indices(index, x.shape[axis + 1]), axis=axis), axis)


def _scatter_batch(op: Op, x: Node, index: Node, updates: Node, axis: int) -> Node:
    if (places := shared(index)) is not None:
        return op(x, places, updates, axis=axis + 1)
    count, extent = x.shape[0], x.shape[axis + 1]
    moved = updates.permute(*range(1, axis + 1), 0, *range(axis + 1, updates.ndim))
    joined = op(_with_examples_joined(x, axis), _joined_indices(index, extent), moved, axis=axis)
    return _to_front(joined.reshape(replaced(joined.shape, axis, count, extent)), axis)


_TAKES = [((7, 20), (3, 4), 0), ((3, 9), (21,), 1), ((2, 5, 16), (), 1), ((4, 3), (0,), 0), ((3, 130), (70,), 0)]

# `take` and the scatters trust their indices: pass them through `checked`. A scatter that `may_skip`, which only the
# compiler makes, leaves out an update whose index is the length of the axis.
TAKE: Op = define_op(
    "take",
    "index",
    _take_type,
    operands="x index",
    attrs={"axis": AXIS},
    check=_check_take,
    trusted_indices=_indexes_axis,
    value_range=lambda node, x, index: x,
    reference=lambda x, index, axis: x.take(index, axis),
    vjp=lambda grad, out, x, index, axis: (SCATTER_ADD(x.filled(0), index, grad, axis=axis), None),
    batch=_take_batch,
    samples=[sample(values(*x), integers(index, 0, x[axis]), axis=axis) for x, index, axis in _TAKES],
)
_SCATTERS = [
    sample(values(*x), integers(index, 0, x[axis]), values(*replaced(x, axis, *index)), axis=axis)
    for x, index, axis in _TAKES
]


def _scattered(
    write: Callable[..., None], x: np.ndarray, index: np.ndarray, updates: np.ndarray, axis: int, may_skip: bool = False
) -> np.ndarray:
    result = np.pad(x, [(0, int(may_skip and each == axis)) for each in range(x.ndim)])
    write(result, (slice(None),) * axis + (index,), updates)
    return result[(slice(None),) * axis + (slice(x.shape[axis]),)]


def _scatter_type(
    name: str, dtypes: tuple[DType, ...], x: Node, index: Node, updates: Node, axis: int, may_skip: bool = False
) -> tuple[Shape, DType]:
    check_dtype(name, x.dtype, dtypes)
    check_axis(name, x, axis)
    check_dtype(f"{name}'s index", index.dtype, (int64, int32))
    check_type(name, "updates", updates, replaced(x.shape, axis, *index.shape), x.dtype)
    if index.size > _MAX_SCATTERED:
        raise ShapeError(f"{name}: it has more than 2**31 indices. Scatter them in parts.")
    return x.shape, x.dtype


# A kernel's call is `in_place` if the plan gives `x` and the result one address.
_SCATTER_ATTRS = {"axis": AXIS, "may_skip": FLAG.internal(), "in_place": MARK}
SCATTER_ADD: Op = define_op(
    "scatter_add",
    "opaque",
    functools.partial(_scatter_type, "scatter_add", NUMBERS),
    operands="x index updates",
    attrs=_SCATTER_ATTRS,
    trusted_indices=_indexes_axis,
    reference=functools.partial(_scattered, np.add.at),
    vjp=lambda grad, out, x, index, updates, axis: (grad, None, TAKE(grad, index, axis=axis)),
    batch=lambda *inputs, **attrs: _scatter_batch(SCATTER_ADD, *inputs, **attrs),
    complex_form=on_each_part,
    dtypes=NUMBERS,
    samples=_SCATTERS,
    accuracy="accumulated",
)


def _put_in_order(result: np.ndarray, key: tuple[Any, ...], updates: np.ndarray) -> None:
    *before, index = key
    for place in np.ndindex(index.shape):
        result[(*before, index[place])] = updates[(*before, *place)]


def _scatter_vjp(grad: Node, out: Node, x: Node, index: Node, updates: Node, axis: int) -> tuple[Any, ...]:
    order = iota(index.size, x.device).reshape(index.shape)
    last_writer = SCATTER(order.filled(-1, (x.shape[axis],)), index, order, axis=0)
    won = TAKE(last_writer, index, axis=0).equals(order).reshape(index.shape + (1,) * (x.ndim - axis - 1))
    return SCATTER(grad, index, updates.filled(0), axis=axis), None, WHERE(won, TAKE(grad, index, axis=axis), 0)


# The last duplicate wins.
SCATTER: Op = define_op(
    "scatter",
    "opaque",
    functools.partial(_scatter_type, "scatter", ALL_DTYPES),
    operands="x index updates",
    attrs=_SCATTER_ATTRS,
    trusted_indices=_indexes_axis,
    value_range=lambda node, x, index, updates: hull(x, updates),
    reference=functools.partial(_scattered, _put_in_order),
    vjp=_scatter_vjp,
    batch=lambda *inputs, **attrs: _scatter_batch(SCATTER, *inputs, **attrs),
    samples=_SCATTERS,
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
