"""NumPy's indexing and assignment: `x[key]` and `x[key] = value`."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays import creation
from parigrad.arrays.array import Array
from parigrad.arrays.in_place import copy_rows, watch_slice, write_in_place
from parigrad.arrays.masks import true_positions
from parigrad.arrays.operands import SCALARS, as_node, converted, holds_arrays, host_values
from parigrad.arrays.scopes import active
from parigrad.core.devices import Device
from parigrad.core.dtypes import bool_, int64, is_float
from parigrad.core.errors import IndexingError, ShapeError
from parigrad.core.modes import modes
from parigrad.core.ranges import IndexRange, SizedRange, index_range, length_of, sliced
from parigrad.core.shapes import Shape, as_index, broadcast_shapes, replaced
from parigrad.core.sizes import Size, expect_at_least, is_same, is_sized
from parigrad.core.symbols import as_size
from parigrad.graph.op import Node, Op, constant
from parigrad.library.sort.op import ARGSORT
from parigrad.ops import indexing as ops
from parigrad.ops.elementwise import ADD, MAXIMUM, MINIMUM, MULTIPLY, WHERE
from parigrad.ops.sources import PLACEHOLDER, iota
from parigrad.ops.views import RESHAPE, SLICE, concat, is_at_an_end, unslice
from parigrad.runtime.evaluate import upload

_MAX_LISTED = 1 << 22  # Positions of a region that the host lists for a scatter.
_LARGE, _SCATTER_COST = 1 << 16, 4  # In a large array, a scattered element costs as much as so many in a pass.
_SMALL_PART = 8  # A slice of less than an axis over this is seldom one of a few that split it.


def _out_of_range(index: int, size: int) -> IndexingError:
    cure = f"Use indices from {-size} to {size - 1}." if size else "Give the array an element along it."
    return IndexingError(f"index {index} is out of range for an axis of size {size}. {cure}")


def _position(index: int, size: int) -> int:
    if type(size) is Size or type(index) is Size:
        expect_at_least(size, -index if index < 0 else index + 1)
    if not -size <= index < size:
        raise _out_of_range(index, size)
    return index + size if index < 0 else index


def valid_indices(indices: Any, size: int, device: Device) -> Node:
    """Indices below `size`. Host values are checked now, and an array when it is computed. A node is trusted."""
    if isinstance(indices, Node):
        return indices
    if isinstance(indices, Array) or holds_arrays(indices):
        return ops.checked(as_node(indices), size)
    if type(indices := as_size(indices)) is Size or (type(size) is Size and isinstance(indices, int | np.integer)):
        return constant(_position(as_index(indices), size), int64, device)
    values = host_values(indices)
    if values.size and values.dtype.kind not in "iu":
        raise IndexingError(f"indices must be integers, not {values.dtype}. Cast them, or use a slice or a bool mask.")
    if type(size) is Size and values.size:
        _position(int(values.min()), size), _position(int(values.max()), size)
        node = upload(values.astype(int64), device)
        return node if values.min() >= 0 else WHERE(node < 0, node + size, node)
    if (bad := values[(values >= size) | (values < -size)]).size:
        raise _out_of_range(int(bad[0]), size)
    return upload(np.asarray(values.astype(int64) % max(size, 1)), device)


class _Selection(NamedTuple):
    """A key, as a slice of every axis, then the shape with new axes and without integer ones, then index arrays."""

    slices: list[IndexRange]
    shape: Shape
    arrays: dict[int, Any]  # By axis of `shape`.
    adjacent: bool


def _is_mask(item: Any) -> bool:
    return isinstance(item, Array | np.ndarray) and item.dtype == bool_


def _axes_used(item: Any) -> int:
    return 0 if item is None or item is Ellipsis else item.ndim if _is_mask(item) else 1


def _as_item(item: Any) -> Any:
    if holds_arrays(item):
        return creation.asarray(item)
    return host_values(item) if isinstance(item, list | tuple | range | bool | np.bool_) else item


def _entries(key: Any, shape: Shape) -> list[Any]:
    """The key with lists and bools as arrays, and an ellipsis followed by the slices that it stands for."""
    items: list[Any] = [_as_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    used, ellipses = sum(map(_axes_used, items)), sum(item is Ellipsis for item in items)
    if used > len(shape) or ellipses > 1:
        raise IndexingError(f"too many indices for shape {shape}. Use at most {len(shape)}, and one ellipsis.")
    entries: list[Any] = []
    items += [] if ellipses else [...]
    for item in items:
        if _is_mask(item):
            axis = sum(map(_axes_used, entries))
            if item.shape != shape[axis : axis + item.ndim]:
                raise IndexingError(f"a mask of shape {item.shape} does not match shape {shape} from axis {axis} on.")
        entries += [..., *[slice(None)] * (len(shape) - used)] if item is Ellipsis else [item]
    return entries


def _true_places(mask: Array | np.ndarray) -> Any:
    """The flat positions of the true elements."""
    return true_positions("x[mask]", mask._value) if isinstance(mask, Array) else np.flatnonzero(mask)


def _whole(size: int) -> IndexRange:
    return index_range(0, size)


def _select(entries: list[Any], shape: Shape) -> _Selection:
    has_arrays = any(isinstance(entry, Array | np.ndarray) for entry in entries)
    slices: list[IndexRange] = []
    kept: list[int] = []
    arrays, places = {}, []
    for place, entry in enumerate(entries):
        if entry is None or entry is Ellipsis:
            kept += [1] * (entry is None)
            continue
        if _is_mask(entry):  # Its axes become one, which is new if it has none.
            arrays[len(kept)] = _true_places(entry)
            places.append(place)
            slices += map(_whole, entry.shape)
            kept.append(entry.size)
            continue
        size = shape[len(slices)]
        try:
            if isinstance(entry, slice):
                slices.append(sliced(entry, size))
            elif has_arrays:  # Beside an index array, an integer counts as one.
                arrays[len(kept)] = entry if isinstance(entry, Array | np.ndarray) else as_index(entry)
                places.append(place)
                slices.append(_whole(size))
            else:
                slices.append(index_range(_position(as_index(entry), size), 1))
                continue
        except (TypeError, ValueError) as error:
            if type(error) not in (TypeError, ValueError):
                raise
            raise IndexingError(
                f"cannot index with {entry!r} ({error}). Use integers, slices, None, ... or arrays."
            ) from None
        kept.append(length_of(slices[-1]))
    return _Selection(slices, tuple(kept), arrays, not places or places[-1] - places[0] < len(places))


def _along(node: Node, axis: int, part: IndexRange) -> Node:
    if type(part) is SizedRange or type(node.shape[axis]) is Size:
        # To ask whether it is the whole axis just now would take a guard.
        if is_same(length := length_of(part), node.shape[axis]) and part.step == 1:
            return node
        return SLICE(node, axis=axis, start=part.start, length=length, step=part.step)
    assert type(part) is range
    is_small = node.tapes and 0 < _SMALL_PART * len(part) < node.shape[axis]
    if is_small and active.tracer is None and not is_at_an_end(part, node.shape[axis]):
        # The derivative of a slice is padding, whose shapes would change with the offset.
        return ops.TAKE(node, upload(_listed(part), node.device), axis=axis)
    return node.slice(axis, part.start, len(part), part.step)


def _listed(part: range) -> np.ndarray:
    return np.arange(part.start, part.stop, part.step, dtype=int64)


def _region(node: Node, selection: _Selection) -> Node:
    """What the slices, integers and new axes select."""
    for axis, part in enumerate(selection.slices):
        node = _along(node, axis, part)
    return node.reshape(selection.shape)


def _scattered_along(node: Node, axes: range, places: Node, values: Node) -> Node:
    """`places` are flat positions among these axes."""
    shape, first, end = node.shape, axes.start, axes.stop
    merged = node.reshape((*shape[:first], math.prod(shape[first:end]), *shape[end:]))
    values = values.reshape(replaced(merged.shape, first, places.size))
    return ops.SCATTER(merged, places, values, axis=first).reshape(shape)


def _scattered_region(node: Node, slices: list[Any], values: Node) -> Node | None:
    """The write as a scatter, whose positions are data. `None` if a pass over the whole array serves better."""
    shape = node.shape
    if is_sized(*shape) or SizedRange in map(type, slices):
        return None
    cut = [axis for axis, part in enumerate(slices) if part != range(shape[axis])]
    if not (cut and values.size) or (2 * values.size >= node.size and all(map(is_at_an_end, slices, shape))):
        return None
    if node.size > _LARGE and _SCATTER_COST * values.size >= node.size:
        return None
    axes = range(cut[0], cut[-1] + 1)
    if math.prod(map(len, slices[axes.start : axes.stop])) > _MAX_LISTED:
        return None
    places = _listed(slices[axes[0]])
    for axis in axes[1:]:
        places = np.add.outer(places * shape[axis], _listed(slices[axis])).ravel()
    return _scattered_along(node, axes, upload(places, node.device), values)


def _is_in_memory(node: Node) -> bool:
    """Then a scatter can write into it, and no fusion is lost."""
    while node.inputs and node.op in (RESHAPE, ops.SCATTER, ops.SCATTER_ADD):
        node = node.inputs[0]
    return node.op is PLACEHOLDER


def _traced_scatter(node: Node, slices: list[IndexRange], values: Node) -> Node | None:
    """Likewise in a trace, for a small part of a large array. The plan works out the positions."""
    if not (_is_in_memory(node) and node.size > _LARGE and 0 < _SMALL_PART * values.size < node.size):
        return None
    cut = [axis for axis, part in enumerate(slices) if part.step != 1 or length_of(part) < node.shape[axis]]
    axes, places = range(cut[0], cut[-1] + 1), constant(0, int64, node.device)
    for axis in axes:
        part = slices[axis]
        along = iota(length_of(part), node.device) * part.step + part.start
        places = places.reshape((*places.shape, 1)) * node.shape[axis] + along
    return _scattered_along(node, axes, places.reshape((places.size,)), values)


def _with_region(node: Node, selection: _Selection, values: Node) -> Node:
    scatter = _scattered_region if active.tracer is None else _traced_scatter
    if (scattered := scatter(node, selection.slices, values)) is not None:
        return scattered
    values = values.reshape(tuple(map(length_of, selection.slices)))
    inside = constant(True, bool_, node.device).broadcast_to(values.shape)
    for axis, part in enumerate(selection.slices):
        values, inside = (unslice(item, node.shape[axis], axis, part.start, part.step) for item in (values, inside))
    replaces_all = is_same(math.prod(selection.shape), node.size) and values.device is node.device
    return values if replaces_all else WHERE(inside, values, node)


class _Picks(NamedTuple):
    """The index arrays as one, `places`, into the `axis` that their axes make once the region is put in `order`."""

    order: tuple[int, ...]
    merged: Node
    axis: int
    places: Node


def _picks(region: Node, selection: _Selection) -> _Picks:
    axes = list(selection.arrays)
    indices = [valid_indices(selection.arrays[axis], region.shape[axis], region.device) for axis in axes]
    try:
        broadcast_shapes("index arrays", *(index.shape for index in indices))
    except ShapeError as error:
        raise IndexingError(str(error)) from None
    flat = indices[0]
    for axis, index in zip(axes[1:], indices[1:], strict=True):
        flat = flat * region.shape[axis] + index
    first = axes[0] if selection.adjacent else 0
    others = [axis for axis in range(region.ndim) if axis not in axes]
    order, end = (*others[:first], *axes, *others[first:]), first + len(axes)
    moved = region.permute(*order)
    merged = moved.reshape((*moved.shape[:first], math.prod(moved.shape[first:end]), *moved.shape[end:]))
    return _Picks(order, merged, first, flat)


def _leading(key: Any, shape: Shape) -> tuple[IndexRange, Shape] | None:
    """The rows and the shape that the commonest keys select: a valid integer, or a slice between two integers."""
    if shape and type(shape[0]) is int:
        if type(key) is int and -shape[0] <= key < shape[0]:
            return range(key % shape[0], key % shape[0] + 1), shape[1:]
        if type(key) is slice and type(key.start) is type(key.stop) is int and key.step is None:
            return (part := sliced(key, shape[0])), (len(part), *shape[1:])
    return None


def get_item(x: Array, key: Any) -> Array:
    whole = x._value
    if type(key) is Array and (index := key._value).dtype is int64 and whole.shape and index.device is whole.device:
        index = ops.checked(index, whole.shape[0])
        node = ops.TAKE.on((whole, index), {"axis": 0}, index.source)
    elif (rows := _leading(key, whole.shape)) is not None:
        node = _along(whole, 0, rows[0]).reshape(rows[1])
    elif type(key) in (Array, np.ndarray) and key.dtype.kind == "i" and whole.shape:
        node = ops.TAKE(whole, valid_indices(key, whole.shape[0], whole.device), axis=0)
    else:
        selection = _select(_entries(key, whole.shape), whole.shape)
        node = _region(whole, selection)
        if selection.arrays:
            _, merged, axis, index = _picks(node, selection)
            node = ops.TAKE(merged, index, axis=axis)
    result = Array(node)
    if "slices" in whole.attrs:
        watch_slice(whole, result)
    return result


def set_item(x: Array, key: Any, value: Any) -> None:
    """No variable here may hold the array's old node, which would then count as shared."""
    if active.scope is not None or active.tracer is not None or active.mappings or modes.holds_backlog:
        x._value = updated(x._value, key, value)
        return
    if "slices" in x._node.attrs and (rows := _leading(key, x._node.shape)) is not None:
        values = converted(value, x._node.dtype, x._node.device)
        if values.shape == rows[1] and copy_rows(x, rows[0].start, values):
            return
        x._value = _with_rows(x._node, *rows, values, None)
        del values
    else:
        x._value = updated(x._node, key, value)
    write_in_place(x)


def _without_leading_ones(node: Node, rank: int) -> Node:
    while node.ndim > rank and node.shape[0] == 1:
        node = node.reshape(node.shape[1:])
    return node


def _fitted(values: Node, shape: Shape) -> Node:
    return _without_leading_ones(values, len(shape)).broadcast_to(shape)


def _as_values(value: Any, like: Node) -> Node:
    return converted(value, like.dtype, like.device)


def assigned(value: Any, like: Node, shape: Shape) -> Node:
    return _fitted(_as_values(value, like), shape)


def _blended(node: Node, entries: list[Any], values: Node, combine: Op | None) -> Node | None:
    """Assignment through one mask, without counting it, where all of its true elements get the same values."""
    arrays = [place for place, entry in enumerate(entries) if isinstance(entry, Array | np.ndarray)]
    if len(arrays) != 1 or not _is_mask(mask := entries[place := arrays[0]]):
        return None
    later = sum(entry is None or isinstance(entry, slice) for entry in entries[place + 1 :])
    if (values := _without_leading_ones(values, later)).ndim > later:
        return None
    selection = _select([*entries[:place], *[slice(None)] * mask.ndim, *entries[place + 1 :]], node.shape)
    chosen = as_node(mask, node.device).reshape(mask.shape + (1,) * later)
    region, values = _region(node, selection), values.broadcast_to(selection.shape)
    return _with_region(node, selection, WHERE(chosen, combine(region, values) if combine else values, region))


def _scattered(x: Node, places: Node, values: Node, axis: int, combine: Op | None) -> Node:
    """Without a kernel for `combine`, repeats are sorted together and merged by doubling, so the last has them all."""
    if combine is None or combine is ADD:
        return (ops.SCATTER_ADD if combine else ops.SCATTER)(x, places, values, axis=axis)
    count = places.size
    order = ARGSORT(places := places.reshape((count,)), axis=0)
    values = ops.TAKE(values.reshape(replaced(x.shape, axis, count)), order, axis=axis)
    places = ops.TAKE(places, order, axis=0)
    for distance in itertools.takewhile(lambda n: n < count, (1 << n for n in itertools.count())):
        earlier, later = (values.slice(axis, start, count - distance) for start in (0, distance))
        repeats = places.slice(0, 0, count - distance).equals(places.slice(0, distance, count - distance))
        merged = WHERE(repeats.reshape(repeats.shape + (1,) * (x.ndim - axis - 1)), combine(earlier, later), later)
        values = concat([values.slice(axis, 0, distance), merged], axis)
    return ops.SCATTER(x, places, combine(ops.TAKE(x, places, axis=axis), values), axis=axis)


def _written(node: Node, selection: _Selection, values: Node, combine: Op | None) -> Node:
    if not selection.arrays:
        values = _fitted(values, selection.shape)
        return _with_region(node, selection, combine(_region(node, selection), values) if combine else values)
    order, merged, axis, places = _picks(_region(node, selection), selection)
    values = _fitted(values, replaced(merged.shape, axis, *places.shape))
    merged = _scattered(merged, places, values, axis, combine)
    moved = merged.reshape(tuple(selection.shape[n] for n in order))
    return _with_region(node, selection, moved.permute(*map(order.index, range(len(order)))))


def _with_rows(node: Node, rows: IndexRange, shape: Shape, values: Node, combine: Op | None) -> Node:
    return _written(node, _Selection([rows, *map(_whole, node.shape[1:])], shape, {}, True), values, combine)


def updated(node: Node, key: Any, value: Any, combine: Op | None = None) -> Node:
    if combine is not None and value.__class__ in SCALARS and (wide := node.wide()) is not node:
        return updated(wide, key, value, combine).astype(node.dtype)
    if key is ... and combine is None and isinstance(value, Array) and value.device is node.device and node.size:
        return assigned(value, node, node.shape)  # As an optimizer writes each of its moments.
    if (rows := _leading(key, node.shape)) is not None:
        return _with_rows(node, *rows, _as_values(value, node), combine)
    entries, values = _entries(key, node.shape), _as_values(value, node)
    return _blended(node, entries, values, combine) or _written(node, _select(entries, node.shape), values, combine)


class At:
    """The part of an array that a key selects. Its methods leave the array as it is."""

    __iter__ = None  # Or Python would iterate by indexing, without end.

    def __init__(self, node: Node, key: Any = ()) -> None:
        self._node, self._key = node, key

    def __getitem__(self, key: Any) -> "At":
        return At(self._node, key)

    def get(self) -> Array:
        return Array(self._node)[self._key]

    def set(self, values: Any) -> Array:
        return Array(updated(self._node, self._key, values))

    def add(self, values: Any) -> Array:
        """Repeated indices accumulate, unlike in `x[key] += values`."""
        return Array(updated(self._node, self._key, values, ADD))

    def subtract(self, values: Any) -> Array:
        is_number = values.__class__ in SCALARS and is_float(self._node.dtype)
        return self.add(-values if is_number else Array(-_as_values(values, self._node)))

    def multiply(self, values: Any) -> Array:
        return Array(updated(self._node, self._key, values, MULTIPLY))

    def min(self, values: Any) -> Array:
        return Array(updated(self._node, self._key, values, MINIMUM))

    def max(self, values: Any) -> Array:
        return Array(updated(self._node, self._key, values, MAXIMUM))
