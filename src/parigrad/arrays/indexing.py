"""NumPy's indexing and assignment, and the functions that take or put by index."""

import math
import operator
import sys
import warnings
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.operands import SCALARS, as_node, converted, device_among, host_values
from parigrad.core.devices import Device
from parigrad.core.dtypes import bool_, int64
from parigrad.core.errors import IndexingError, ShapeError
from parigrad.core.shapes import Shape, as_axis, broadcast_shapes, replaced
from parigrad.ops import indexing as ops
from parigrad.ops.elementwise import WHERE
from parigrad.ops.registry import Node, constant
from parigrad.ops.sources import iota
from parigrad.ops.views import unslice
from parigrad.runtime.evaluate import read, upload

__all__ = ["put_along_axis", "scatter_add", "scatter_add_along_axis", "take", "take_along_axis"]


def _out_of_range(index: int, size: int) -> IndexingError:
    cure = f"Use indices from {-size} to {size - 1}." if size else "Give the array an element along it."
    return IndexingError(f"index {index} is out of range for an axis of size {size}. {cure}")


def valid_indices(indices: Any, size: int, device: Device) -> Node:
    """Indices from 0 to `size` - 1. Those on the host are checked now, and those in an array when it is computed."""
    if isinstance(indices, Array):
        return ops.checked(indices._value, size)
    values = host_values(indices)
    if values.size and values.dtype.kind not in "iu":
        raise IndexingError(f"indices must be integers, not {values.dtype}. Cast them, or use a slice or a bool mask.")
    if (bad := values[(values >= size) | (values < -size)]).size:
        raise _out_of_range(int(bad[0]), size)
    return upload(np.asarray(values.astype(int64) % max(size, 1)), device)


class _Selection(NamedTuple):
    """A key, as a slice of every axis, then the shape with new axes and without integer ones, then index arrays."""

    slices: list[range]
    shape: Shape
    arrays: dict[int, Any]  # By axis of `shape`.
    adjacent: bool


def _holds_bools(item: Any) -> bool:
    return isinstance(item, Array | np.ndarray) and item.dtype == bool_


def _is_mask(item: Any) -> bool:
    return _holds_bools(item) and item.ndim > 0


def _entries(key: Any, shape: Shape) -> list[Any]:
    """The key with masks as index arrays, and an ellipsis followed by the slices that it stands for."""
    items = [
        host_values(item) if isinstance(item, list | tuple | range) else item
        for item in (key if isinstance(key, tuple) else (key,))
    ]
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not Ellipsis for item in items)
    ellipses = sum(item is Ellipsis for item in items)
    if used > len(shape) or ellipses > 1:
        raise IndexingError(f"too many indices for shape {shape}. Use at most {len(shape)}, and one ellipsis.")
    entries: list[Any] = []
    for item in items if ellipses else [*items, ...]:
        if item is Ellipsis:
            entries += [..., *[slice(None)] * (len(shape) - used)]
        elif _is_mask(item):
            axis = sum(entry is not None and entry is not Ellipsis for entry in entries)
            if item.shape != shape[axis : axis + item.ndim]:
                raise IndexingError(f"a mask of shape {item.shape} does not match shape {shape} from axis {axis} on.")
            entries += np.nonzero(read(item._value) if isinstance(item, Array) else item)
        else:
            entries.append(item)
    return entries


def _sliced(entry: slice, size: int) -> range:
    """An unused start or step, which may be of any size, is dropped."""
    part = range(size)[entry]
    return part if len(part) > 1 else range(part[0], part[0] + 1) if part else range(0)


def _select(key: Any, shape: Shape) -> _Selection:
    entries = _entries(key, shape)
    has_arrays = any(isinstance(entry, Array | np.ndarray) for entry in entries)
    slices: list[range] = []
    kept: list[int] = []
    arrays, places = {}, []
    for place, entry in enumerate(entries):
        if entry is None or entry is Ellipsis:
            kept += [1] * (entry is None)
            continue
        size = shape[len(slices)]
        try:
            if isinstance(entry, bool | np.bool_):
                raise TypeError("a lone bool")
            if isinstance(entry, slice):
                slices.append(_sliced(entry, size))
            elif has_arrays:  # Beside an index array, an integer counts as one.
                arrays[len(kept)] = entry if isinstance(entry, Array | np.ndarray) else operator.index(entry)
                places.append(place)
                slices.append(range(size))
            else:
                index = operator.index(entry)
                if not -size <= index < size:
                    raise _out_of_range(index, size)
                slices.append(range(index % size, index % size + 1))
                continue
        except (TypeError, ValueError) as error:
            if type(error) not in (TypeError, ValueError):
                raise
            raise IndexingError(
                f"cannot index with {entry!r} ({error}). Use integers, slices, None, ... or arrays."
            ) from None
        kept.append(len(slices[-1]))
    return _Selection(slices, tuple(kept), arrays, not places or places[-1] - places[0] < len(places))


def _gathered(node: Node, selection: _Selection) -> Node:
    for axis, part in enumerate(selection.slices):
        node = node.narrow(axis, part.start, len(part), part.step)
    node = node.reshape(selection.shape)
    if not selection.arrays:
        return node
    axes = list(selection.arrays)
    indices = [valid_indices(selection.arrays[axis], node.shape[axis], node.device) for axis in axes]
    try:
        broadcast_shapes("index arrays", *(index.shape for index in indices))
    except ShapeError as error:
        raise IndexingError(str(error)) from None
    flat = indices[0]
    for axis, index in zip(axes[1:], indices[1:], strict=True):
        flat = flat * node.shape[axis] + index
    first = axes[0] if selection.adjacent else 0
    others = [axis for axis in range(node.ndim) if axis not in axes]
    node = node.permute(*others[:first], *axes, *others[first:])
    end = first + len(axes)
    merged = (*node.shape[:first], math.prod(node.shape[first:end]), *node.shape[end:])
    return ops.TAKE(node.reshape(merged), flat, axis=first)


def get_item(x: Array, key: Any) -> Array:
    result = Array(_gathered(x._value, _select(key, x.shape)))
    caller = sys._getframe(2)
    result._indexed_at = (caller.f_code, caller.f_lineno, caller.f_lasti)
    return result


def _is_chained(x: Array) -> bool:
    """Whether `x` is the unnamed result of indexing in the statement that now assigns to it."""
    made, caller = getattr(x, "_indexed_at", None), sys._getframe(3)
    if made is None or made[:2] != (caller.f_code, caller.f_lineno) or made[2] > caller.f_lasti:
        return False
    return not any(value is x for value in caller.f_locals.values())


def _assigned(value: Any, like: Node, shape: Shape) -> Node:
    node = converted(value, like.dtype, like.device)
    while node.ndim > len(shape) and node.shape[0] == 1:
        node = node.reshape(node.shape[1:])
    return node.broadcast_to(shape)


def _is_one_value(value: Any) -> bool:
    return type(value) in SCALARS or (value if isinstance(value, Array) else host_values(value)).size == 1


def set_item(x: Array, key: Any, value: Any) -> None:
    if _is_chained(x):
        warnings.warn("x[i][j] = v changes a copy of x[i], not x. Write x[i, j] = v.", stacklevel=3)
    node = x._value
    if _holds_bools(key) and key.shape == node.shape[: key.ndim] and _is_one_value(value):
        mask = as_node(key, node.device).reshape(key.shape + (1,) * (node.ndim - key.ndim))
        x._value = WHERE(mask, _assigned(value, node, ()), node)
        return
    selection = _select(key, node.shape)
    if selection.arrays:
        places = _gathered(iota(node.size, node.device).reshape(node.shape), selection)
        flat = ops.SCATTER(node.reshape((node.size,)), places, _assigned(value, node, places.shape), axis=0)
        x._value = flat.reshape(node.shape)
        return
    values = _assigned(value, node, selection.shape).reshape(tuple(map(len, selection.slices)))
    inside = constant(True, bool_, node.device).broadcast_to(values.shape)
    for axis, part in enumerate(selection.slices):
        values, inside = (unslice(item, node.shape[axis], axis, part.start, part.step) for item in (values, inside))
    replaces_all = math.prod(selection.shape) == node.size and values.device is node.device
    x._value = values if replaces_all else WHERE(inside, values, node)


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
    """A new array, in which the last duplicate wins."""
    flat, places = _along_axis(x, indices, axis)
    return Array(ops.SCATTER(flat, places, _assigned(values, flat, places.shape), axis=0).reshape(np.shape(x)))


def scatter_add_along_axis(x: Array, indices: Any, values: Any, axis: int) -> Array:
    flat, places = _along_axis(x, indices, axis)
    return Array(ops.SCATTER_ADD(flat, places, _assigned(values, flat, places.shape), axis=0).reshape(np.shape(x)))


def scatter_add(x: Array, indices: Any, updates: Any, axis: int = 0) -> Array:
    """Adds slice `j` of `updates` to slice `indices[j]` of a copy of `x`."""
    node = as_node(x, device_among(x, indices, updates))
    axis = as_axis(axis, node.ndim)
    index = valid_indices(indices, node.shape[axis], node.device)
    slices = _assigned(updates, node, replaced(node.shape, axis, *index.shape))
    return Array(ops.SCATTER_ADD(node, index, slices, axis=axis))
