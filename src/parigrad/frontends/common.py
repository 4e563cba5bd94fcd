"""Indexing along an axis, as both PyTorch and ONNX define it."""

from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.coordinates import indices
from parigrad.arrays.creation import zeros
from parigrad.arrays.indexing import take_along_axis
from parigrad.core.shapes import as_axis, replaced


def at_axis(x: Any, axis: int, key: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * as_axis(axis, x.ndim), key)


def gather_elements(x: Array, index: Array, axis: int) -> Array:
    """The index may be smaller than the array on any axis, and is never broadcast."""
    if index.size == 0:
        return zeros(index.shape, x.dtype)
    axis = as_axis(axis, x.ndim)
    return take_along_axis(x[tuple(map(slice, replaced(index.shape, axis, x.shape[axis])))], index, axis)


def scatter_elements(x: Array, index: Array, updates: Array, axis: int, how: str) -> Array:
    """`how` names a method of `Array.at`. The index may be smaller than the array on any axis."""
    if index.size == 0:
        return x
    key = list(indices(index.shape, sparse=True))
    key[as_axis(axis, x.ndim)] = index
    return getattr(x.at[tuple(key)], how)(updates)
