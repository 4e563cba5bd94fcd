"""The functions that take or put by index."""

import sys
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.operands import SCALARS, as_node, converted, device_among
from parigrad.arrays.selection import assigned, valid_indices
from parigrad.arrays.writes import check_result_is_kept
from parigrad.core.dtypes import INTEGERS, int64, limits, uint64
from parigrad.core.errors import IndexingError, ShapeError
from parigrad.core.shapes import as_axis, as_integer, broadcast_shapes, replaced
from parigrad.core.sizes import is_sized
from parigrad.core.symbols import as_size
from parigrad.graph.op import Node
from parigrad.graph.schema import check_dtype
from parigrad.ops import indexing as ops
from parigrad.ops.elementwise import WHERE
from parigrad.ops.sources import iota

__all__ = [
    "dynamic_slice", "dynamic_update_slice", "put_along_axis", "scatter_add", "scatter_add_along_axis", "take",
    "take_along_axis",
]  # fmt: skip


def take(x: Array, indices: Any, /, axis: int | None = None) -> Array:
    node = as_node(x, device_among(x, indices))
    node, axis = (node.reshape((node.size,)), 0) if axis is None else (node, as_axis(axis, node.ndim))
    return Array(ops.TAKE(node, valid_indices(indices, node.shape[axis], node.device), axis=axis))


def _along_axis(x: Array, indices: Any, axis: int) -> tuple[Node, Node]:
    """The flattened array, and the flat positions that the indices name."""
    node = as_node(x, device_among(x, indices))
    axis = as_axis(axis, node.ndim)
    index = valid_indices(indices, node.shape[axis], node.device)
    if index.ndim != node.ndim:
        raise ShapeError(f"indices {index.shape} must have as many axes as the array {node.shape}. Add axes with None.")
    broadcast_shapes("indexing along an axis", replaced(node.shape, axis, 1), index.shape)
    return node.reshape((node.size,)), ops.flat_along_axis(node.shape, index, axis)


def take_along_axis(x: Array, indices: Any, /, axis: int = -1) -> Array:
    return Array(ops.TAKE(*_along_axis(x, indices, axis), axis=0))


def put_along_axis(x: Array, indices: Any, values: Any, axis: int) -> Array:
    """Returns a changed copy, and does not write to `x`. If an index is repeated, its last value wins."""
    flat, places = _along_axis(x, indices, axis)
    result = ops.SCATTER(flat, places, assigned(values, flat, places.shape), axis=0)
    check_result_is_kept("put_along_axis", sys._getframe(1))
    return Array(result.reshape(as_node(x).shape))


def scatter_add_along_axis(x: Array, indices: Any, values: Any, axis: int) -> Array:
    flat, places = _along_axis(x, indices, axis)
    return Array(_added(flat, places, values, 0).reshape(as_node(x).shape))


def scatter_add(x: Array, indices: Any, updates: Any, axis: int = 0) -> Array:
    """Adds slice `j` of `updates` to slice `indices[j]` of a copy of `x`."""
    node = as_node(x, device_among(x, indices, updates))
    axis = as_axis(axis, node.ndim)
    index = valid_indices(indices, node.shape[axis], node.device)
    return Array(_added(node, index, updates, axis))


def _added(x: Node, index: Node, updates: Any, axis: int) -> Node:
    total = x.wide() if updates.__class__ in SCALARS else x
    slices = assigned(updates, total, replaced(x.shape, axis, *index.shape))
    return ops.SCATTER_ADD(total, index, slices, axis=axis).astype(x.dtype)


def _window(name: str, node: Node, start: Any, size: int, axis: int) -> Node:
    """The valid indices of `size` elements from `start`, which counts from the end if it is negative."""
    extent, first = node.shape[axis], as_node(start := as_size(start), node.device)
    check_dtype(f"{name}'s start", first.dtype, (int64, *INTEGERS))
    if first.size != 1 or not 0 <= size <= extent:
        raise ShapeError(
            f"{name}: cannot place {size} elements at a start of shape {first.shape} on an axis of size {extent}. "
            f"Give one start, and from 0 to {extent} elements."
        )
    if not isinstance(start, Array):
        place = start if is_sized(start) else np.asarray(start).item()
        if not 0 <= place + extent * (place < 0) <= extent - size:
            raise IndexingError(
                f"{name}: {size} elements from {place} leave an axis of size {extent}. Start within it."
            )
    if first.dtype is uint64:
        first = first.minimum(limits(int64)[1])  # Or it would wrap to a valid negative start.
    first = first.astype(int64).reshape(())
    return ops.checked(WHERE(first < 0, first + extent, first) + iota(size, node.device), extent, wrap=False)


def dynamic_slice(x: Array, start: Any, size: int, axis: int = 0) -> Array:
    """`size` elements along `axis`, from `start` on. `start` may be an array, so a moving window compiles once."""
    node = as_node(x, device_among(x, start))
    axis = as_axis(axis, node.ndim)
    return Array(ops.TAKE(node, _window("dynamic_slice", node, start, as_integer(size, "the size"), axis), axis=axis))


def dynamic_update_slice(x: Array, update: Array, start: Any, axis: int = 0) -> Array:
    """A copy of `x` in which `update` replaces the elements along `axis` from `start` on."""
    node = as_node(x, device_among(x, update, start))
    axis, values = as_axis(axis, node.ndim), converted(update, node.dtype, node.device)
    if values.ndim != node.ndim:
        raise ShapeError(
            f"dynamic_update_slice: the update {values.shape} needs as many axes as {node.shape}. Add axes with None."
        )
    size = values.shape[axis]
    window = _window("dynamic_update_slice", node, start, size, axis)
    return Array(ops.SCATTER(node, window, values.broadcast_to(replaced(node.shape, axis, size)), axis=axis))
