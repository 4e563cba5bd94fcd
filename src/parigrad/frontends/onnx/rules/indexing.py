"""Ops that take or put by index, and those whose results' sizes depend on values."""

from typing import Any, Literal

import numpy as np

from parigrad.arrays import elementwise as ew
from parigrad.arrays import indexing, manipulation, sorting
from parigrad.arrays.array import Array
from parigrad.arrays.coordinates import argwhere
from parigrad.arrays.creation import arange
from parigrad.core.dtypes import int64, is_float
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape, as_axis
from parigrad.frontends import common
from parigrad.frontends.onnx.rules.shapes import along
from parigrad.frontends.onnx.rules.table import Flag, rule
from parigrad.frontends.onnx.values import Number, Value, are_constants, as_array, as_scalar, moved

Reduction = Literal["none", "add", "mul", "max", "min"]
_UPDATES = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


def positions_along(shape: Shape, axis: int) -> Array:
    """The positions along one axis, in a shape that broadcasts to this one."""
    return arange(shape[axis]).reshape((shape[axis], *[1] * (len(shape) - 1 - axis)))


@rule("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    if are_constants(indices) and indices.ndim == 0:
        return moved(lambda x: along(x, axis, as_scalar(indices)), x)
    if are_constants(indices) and not isinstance(x, Array):
        return moved(lambda x: np.take(x, indices, axis), x)
    return indexing.take(as_array(x), as_array(indices), axis)


@rule("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return common.gather_elements(x, indices, axis)


@rule("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    batch = [positions_along(indices.shape[:-1], axis) for axis in range(batch_dims)]
    return x[(*batch, *manipulation.unstack(indices, axis=-1))]


@rule("ScatterElements")
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    if updates.shape != indices.shape:
        raise ShapeError(f"the updates {updates.shape} must have the shape of the indices, {indices.shape}.")
    return common.scatter_elements(x, indices, updates, axis, _UPDATES[reduction])


@rule("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    return getattr(x.at[tuple(manipulation.unstack(indices, axis=-1))], _UPDATES[reduction])(updates)


@rule("TensorScatter")
def tensor_scatter(
    cache: Array,
    update: Array,
    starts: Array | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Array:
    axis = as_axis(axis, cache.ndim)
    places = positions_along(update.shape, axis)
    places = places if starts is None else places + starts.reshape((-1, *[1] * (cache.ndim - 1)))
    places = places % cache.shape[axis] if mode == "circular" else places
    return scatter_elements(cache, manipulation.broadcast_to(places, update.shape), update, axis=axis)


@rule("OneHot")
def one_hot(indices: Array, depth: Number, values: Array, *, axis: int = -1) -> Array:
    depth, axis = depth if isinstance(depth, int) else int(depth), as_axis(axis, indices.ndim + 1)
    indices = manipulation.expand_dims(indices.astype(int64), axis)
    classes = arange(depth).reshape((depth, *[1] * (indices.ndim - 1 - axis)))
    return ew.where(ew.where(indices < 0, indices + depth, indices) == classes, values[1], values[0])


@rule("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: Flag = 1, time_axis: Flag = 0) -> Array:
    times, lengths = positions_along(x.shape, time_axis), lengths.reshape((-1, *[1] * (x.ndim - 1 - batch_axis)))
    places = ew.where(times < lengths, lengths - 1 - times, times)
    return indexing.take_along_axis(x, manipulation.broadcast_to(places, x.shape), time_axis)


@rule("TopK", outputs=2)
def top_k(x: Array, k: Number, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1) -> Any:
    """With `sorted=0` any order is allowed, so the sorted one serves."""
    indices = sorting.topk(x if largest else -x if is_float(x.dtype) else ~x, k, axis)[1]
    return indexing.take_along_axis(x, indices, axis), indices


@rule("NonZero")
def non_zero(x: Array) -> Array:
    return argwhere(x).T


@rule("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return indexing.take(x, sorting.nonzero(condition)[0], axis)


@rule("Unique", outputs=4)
def unique(x: Array, *, sorted: Flag = 1) -> Any:
    values, firsts, inverse, counts = sorting.unique_all(x.ravel())
    if sorted:
        return values, firsts, inverse, counts
    order = sorting.argsort(firsts)
    return values[order], firsts[order], sorting.argsort(order)[inverse], counts[order]
