"""Ops that only rearrange elements. They become index arithmetic in the kernel that reads them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.core.dtypes import DType, Scalar
from parigrad.core.errors import ArgumentError, AxisError, IndexingError, ShapeError
from parigrad.core.shapes import Shape, replaced
from parigrad.graph.op import Node, along_next_axis, define_op
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import AXES, AXIS, OFFSET, SHAPE, SIZE, STEP, check_axis, check_same_dtype, hull

_MAX_CONCAT_INPUTS = 16  # One kernel reads them all, and a kernel's arguments are limited.


def _reshape_type(x: Node, shape: Shape) -> tuple[Shape, DType]:
    if math.prod(shape) != math.prod(x.shape):
        raise ShapeError(f"reshape: cannot turn {x.shape} into {shape}. Give a shape of {x.size} elements.")
    return shape, x.dtype


RESHAPE = define_op(
    "reshape",
    "view",
    _reshape_type,
    operands="x",
    attrs={"shape": SHAPE},
    reference=lambda x, shape: x.reshape(shape),
    vjp=lambda grad, out, x, shape: (grad.reshape(x.shape),),
    batch=lambda x, shape: x.reshape((x.shape[0], *shape)),
    samples=[sample(values(2, 6), shape=(3, 4)), sample(values(1), shape=()), sample(values(0, 3), shape=(3, 0))],
)


def _check_permutation(x: Node, axes: tuple[int, ...]) -> None:
    if sorted(axes) != list(range(x.ndim)):
        raise AxisError(f"permute: axes {axes} must name each axis of {x.type} once.")


PERMUTE = define_op(
    "permute",
    "view",
    lambda x, axes: (tuple(map(x.shape.__getitem__, axes)), x.dtype),
    operands="x",
    attrs={"axes": AXES},
    check=_check_permutation,
    reference=lambda x, axes: x.transpose(axes),
    vjp=lambda grad, out, x, axes: (grad.permute(*(axes.index(axis) for axis in range(x.ndim))),),
    batch=lambda x, axes: x.permute(0, *(axis + 1 for axis in axes)),
    samples=[sample(values(19, 35), axes=(1, 0)), sample(values(2, 3, 4, 16), axes=(2, 0, 1, 3))],
)


def _broadcast_type(x: Node, shape: Shape) -> tuple[Shape, DType]:
    own = x.shape
    if own and (len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False))):
        raise ShapeError(f"cannot broadcast {x.shape} to {shape}. Only extents of 1 and new leading axes can grow.")
    return shape, x.dtype


def sum_to(x: Node, shape: Shape) -> Node:
    """Sums over the axes along which `shape` was broadcast."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum([axis for axis in range(x.ndim) if padded[axis] != x.shape[axis]], keepdims=True).reshape(shape)


def _broadcast_batch(x: Node, shape: Shape) -> Node:
    count, *example = x.shape
    return x.reshape((count, *[1] * (len(shape) - len(example)), *example)).broadcast_to((count, *shape))


BROADCAST = define_op(
    "broadcast",
    "view",
    _broadcast_type,
    operands="x",
    attrs={"shape": SHAPE},
    reference=lambda x, shape: np.broadcast_to(x, shape),
    vjp=lambda grad, out, x, shape: (sum_to(grad, x.shape),),
    batch=_broadcast_batch,
    samples=[sample(values(3, 1), shape=(2, 3, 21)), sample(values(), shape=(5,)), sample(values(1), shape=(0,))],
)


def flipped(x: Node, axis: int) -> Node:
    return x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1) if x.shape[axis] > 1 else x


def pad(x: Node, axis: int, before: int, after: int, fill: Scalar = 0) -> Node:
    left, right = (x.filled(fill, replaced(x.shape, axis, extent)) for extent in (before, after))
    return concat([left, x, right], axis)


def unslice(x: Node, extent: int, axis: int, start: int, step: int) -> Node:
    """Zeros of the given extent along `axis`, with `x` where a slice of that start and step would read."""
    length = x.shape[axis]
    if length == 0:
        return x.filled(0, replaced(x.shape, axis, extent))
    if step < 0:
        x, start, step = flipped(x, axis), start + (length - 1) * step, -step
    span = (length - 1) * step + 1
    if step > 1:
        spaced = pad(x.reshape(replaced(x.shape, axis, length, 1)), axis + 1, 0, step - 1)
        x = spaced.reshape(replaced(x.shape, axis, length * step)).slice(axis, 0, span)
    return pad(x, axis, start, extent - start - span)


def is_at_an_end(part: range, extent: int) -> bool:
    """Whether a slice is like `x[:n]`, `x[1:]` or `x[1:-1]`, whose offsets seldom change. Few offsets are so."""
    if len(part) < 2:
        return len(part) == extent
    low, high = sorted((part[0], part[-1]))
    return low == 0 or (2 * (high + 1 - low) >= extent and extent - high <= 3)


def _check_slice(x: Node, axis: int, start: int, length: int, step: int) -> None:
    check_axis("slice", x, axis)
    last, extent = start + (length - 1) * step, x.shape[axis]
    if not 0 < abs(step) <= max(extent, 1):
        raise ArgumentError(f"slice: an axis of size {extent} cannot be read with step {step}.")
    if length and not (0 <= start < extent and 0 <= last < extent):
        raise IndexingError(f"slice: it reads from {start} to {last} of an axis of size {extent}.")


SLICE = define_op(
    "slice",
    "view",
    lambda x, axis, start, length, step: (replaced(x.shape, axis, length), x.dtype),
    operands="x",
    attrs={"axis": AXIS, "start": OFFSET, "length": SIZE, "step": STEP},
    check=_check_slice,
    reference=lambda x, axis, start, length, step: x.take(start + step * np.arange(length), axis),
    vjp=lambda grad, out, x, axis, start, length, step: (unslice(grad, x.shape[axis], axis, start, step),),
    batch=along_next_axis("slice"),
    samples=[
        sample(values(4, 40), axis=1, start=3, length=33, step=1),
        sample(values(4, 40), axis=1, start=38, length=13, step=-3),
        sample(values(7, 16), axis=0, start=1, length=3, step=2),
        sample(values(7), axis=0, start=0, length=0, step=1),
    ],
)


def _concat_type(*parts: Node, axis: int) -> tuple[Shape, DType]:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        shape[axis] += part.shape[axis]
    return tuple(shape), parts[0].dtype


def _check_sides(parts: Sequence[Node], axis: int) -> None:
    first = parts[0].shape
    for part in parts[1:]:
        own = part.shape
        if len(own) != len(first) or own[:axis] != first[:axis] or own[axis + 1 :] != first[axis + 1 :]:
            raise ShapeError(f"concat: shapes {first} and {own} must agree on every axis but {axis}.")


def _check_concat(*parts: Node, axis: int) -> None:
    check_axis("concat", parts[0], axis)
    _check_sides(parts, axis)
    check_same_dtype("concat", *parts)
    if len(parts) > _MAX_CONCAT_INPUTS or not all(part.shape[axis] for part in parts):
        raise ShapeError(f"concat: one node joins at most {_MAX_CONCAT_INPUTS} arrays, and none that adds nothing.")


def _split_decomposition(x: Node, axis: int, sizes: Sequence[int]) -> tuple[Node, ...]:
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(x.slice(axis, start, size) for start, size in zip(starts, sizes, strict=False))


CONCAT = define_op(
    "concat",
    "index",
    _concat_type,
    operands="parts*",
    attrs={"axis": AXIS},
    check=_check_concat,
    value_range=lambda node, *parts: hull(*parts),
    reference=lambda *parts, axis: np.concatenate(parts, axis),
    vjp=lambda grad, out, *parts, axis: _split_decomposition(grad, axis, [part.shape[axis] for part in parts]),
    batch=along_next_axis("concat"),
    samples=[
        sample(values(2, 3), values(2, 20), values(2, 1), axis=1),
        sample(values(3, 32), values(3, 16), axis=1),
        sample(values(2, 17), values(3, 17), axis=0),
    ],
)


def concat(parts: Sequence[Node], axis: int) -> Node:
    _check_sides(parts, axis)
    parts = [part for part in parts if part.shape[axis]] or [parts[0]]
    while len(parts) > _MAX_CONCAT_INPUTS:
        runs = [parts[start : start + _MAX_CONCAT_INPUTS] for start in range(0, len(parts), _MAX_CONCAT_INPUTS)]
        parts = [CONCAT(*run, axis=axis) if len(run) > 1 else run[0] for run in runs]
    return CONCAT(*parts, axis=axis) if len(parts) > 1 else parts[0]


def _split_vjp(grads: Sequence[Node | None], outs: Sequence[Node], x: Node, axis: int, **_: Any) -> tuple[Node]:
    return (concat([out.filled(0) if grad is None else grad for grad, out in zip(grads, outs, strict=True)], axis),)


def _split_types(x: Node, axis: int, sizes: Shape) -> list[tuple[Shape, DType]]:
    check_axis("split", x, axis)
    if not sizes or sum(sizes) != x.shape[axis]:
        raise ShapeError(f"split: cannot cut {x.shape[axis]} elements into parts of sizes {sizes}.")
    return [(replaced(x.shape, axis, size), x.dtype) for size in sizes]


# Slices would do, but their derivative is a sum of padded arrays, where this is one concatenation.
SPLIT = define_op(
    "split",
    "composite",
    _split_types,
    operands="x",
    attrs={"axis": AXIS, "sizes": SHAPE},
    value_range=lambda node, x: x,
    reference=lambda x, axis, sizes: tuple(np.split(x, np.cumsum(sizes)[:-1], axis)),
    vjp=_split_vjp,
    decomposition=_split_decomposition,
    batch=along_next_axis("split"),
    samples=[sample(values(3, 24), axis=1, sizes=(16, 0, 8))],
)
