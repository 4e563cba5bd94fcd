"""Functions that make arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.arrays import manipulation
from parigrad.arrays.array import Array
from parigrad.arrays.operands import SCALARS, as_node, cast_on_host, chosen_device, device_among, host_values
from parigrad.core.devices import CPU, Device
from parigrad.core.dtypes import ALL_DTYPES, DType, as_dtype, float32, float64, int64, is_float, is_integer
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.shapes import as_integer, as_shape
from parigrad.core.trees import flatten
from parigrad.ops.elementwise import WHERE
from parigrad.ops.registry import constant
from parigrad.ops.sources import iota, positions, transfer
from parigrad.runtime.evaluate import borrow, upload

__all__ = [
    "arange", "asarray", "astype", "empty", "empty_like", "eye", "full", "full_like", "linspace", "ones", "ones_like",
    "tril", "triu", "zeros", "zeros_like",
]  # fmt: skip


def asarray(obj: Any, /, dtype: Any = None, *, device: str | None = None, copy: bool | None = None) -> Array:
    """An array with a snapshot of `obj`'s values. With `copy=False` it shares a NumPy array's memory on the cpu."""
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(obj, list | tuple) and any(isinstance(leaf, Array) for leaf in flatten(obj)[0]):
        obj = _stacked(obj, dtype, chosen_device(device) if device else device_among(*flatten(obj)[0]))
    if isinstance(obj, Array):
        node = obj._value if dtype is None else obj._value.astype(dtype)
        return Array(node if device is None else transfer(node, chosen_device(device)))
    values, place = host_values(obj, dtype), chosen_device(device)
    if copy is False:
        shareable = values is obj and values.flags.c_contiguous and values.flags.aligned and values.dtype in ALL_DTYPES
        if not (shareable and place is CPU and (dtype is None or dtype == values.dtype)):
            raise ArgumentError("asarray: copy=False needs a contiguous NumPy array, its own dtype and device='cpu'.")
        return Array(borrow(values))
    return Array(upload(values if dtype is None else cast_on_host(values, dtype), place))


def _stacked(items: Sequence[Any], dtype: DType | None, device: Device) -> Array:
    """Without a `dtype`, Python scalars among the items stay weak."""
    weak = SCALARS if dtype is None else ()
    return manipulation.stack([item if type(item) in weak else asarray(item, dtype, device=device) for item in items])


def restore(values: np.ndarray, device: str) -> Array:
    """Pickles call this by name, so it must stay here."""
    return asarray(values, device=device)


def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: str | None = None) -> Array:
    return asarray(Array(as_node(x)), dtype, device=device)


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: str | None = None) -> Array:
    if type(fill_value) not in SCALARS:
        return Array(asarray(fill_value, dtype, device=device)._value.broadcast_to(as_shape(shape)))
    dtype = as_dtype(type(fill_value) if dtype is None else dtype)
    return Array(constant(fill_value, dtype, chosen_device(device)).broadcast_to(as_shape(shape)))


def zeros(shape: Any, dtype: Any = None, *, device: str | None = None) -> Array:
    return full(shape, 0.0, dtype, device=device)


def ones(shape: Any, dtype: Any = None, *, device: str | None = None) -> Array:
    return full(shape, 1.0, dtype, device=device)


def empty(shape: Any, dtype: Any = None, *, device: str | None = None) -> Array:
    return zeros(shape, dtype, device=device)


def full_like(x: Array, /, fill_value: Any, dtype: Any = None, *, device: str | None = None) -> Array:
    like = as_node(x)
    return full(like.shape, fill_value, like.dtype if dtype is None else dtype, device=device or like.device)


def zeros_like(x: Array, /, dtype: Any = None, *, device: str | None = None) -> Array:
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Array, /, dtype: Any = None, *, device: str | None = None) -> Array:
    return full_like(x, 1, dtype, device=device)


def empty_like(x: Array, /, dtype: Any = None, *, device: str | None = None) -> Array:
    return zeros_like(x, dtype, device=device)


def arange(
    start: float, /, stop: float | None = None, step: float = 1, dtype: Any = None, *, device: str | None = None
) -> Array:
    given = (0, start, step) if stop is None else (start, stop, step)
    bounds = [x.item() if isinstance(x, np.generic) else x for x in given]
    if not all(isinstance(x, int | float) for x in bounds):
        raise DTypeError(f"arange: the bounds must be Python numbers, not {bounds}.")
    start, stop, step = bounds
    if step == 0 or not all(map(math.isfinite, bounds)):
        raise ArgumentError(
            f"arange: cannot step from {start} to {stop} by {step}. Use finite bounds and a nonzero step."
        )
    whole = all(isinstance(x, int) for x in bounds)
    count = max(0, int(-((start - stop) // step)) if whole else math.ceil((stop - start) / step))
    values = iota(as_shape(count)[0], chosen_device(device)).astype(int64 if whole else float64)
    if (start, step) != (0, 1):
        values = values * step + start
    return Array(values.astype(as_dtype(dtype) if dtype is not None else int64 if whole else float32))


def linspace(
    start: float, stop: float, /, num: int, *, dtype: Any = None, device: str | None = None, endpoint: bool = True
) -> Array:
    dtype = float32 if dtype is None else as_dtype(dtype)
    if as_integer(num, "linspace's count") < 0 or not (is_float(dtype) or is_integer(dtype)):
        raise ArgumentError(f"linspace: cannot make {num} values of {dtype}. Use 0 or more, and a number dtype.")
    values = np.linspace(start, stop, num, endpoint=endpoint)
    return asarray(values if is_float(dtype) else np.floor(values), dtype, device=device)


def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: str | None = None
) -> Array:
    shape, place = as_shape((n_rows, n_rows if n_cols is None else n_cols)), chosen_device(device)
    diagonal = positions(shape, 1, place).equals(positions(shape, 0, place) + as_integer(k, "k"))
    return Array(diagonal.astype(float32 if dtype is None else as_dtype(dtype)))


def _triangle(x: Array, k: int, lower: bool) -> Array:
    node = as_node(x)
    if node.ndim < 2:
        raise ShapeError(f"a triangle needs at least two axes, not shape {node.shape}.")
    column = positions(node.shape, -1, node.device)
    diagonal = positions(node.shape, -2, node.device) + as_integer(k, "k")
    return Array(WHERE(column <= diagonal if lower else column >= diagonal, node, 0))


def tril(x: Array, /, k: int = 0) -> Array:
    return _triangle(x, k, lower=True)


def triu(x: Array, /, k: int = 0) -> Array:
    return _triangle(x, k, lower=False)
