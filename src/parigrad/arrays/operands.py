"""From what users pass to the nodes that ops take: conversion, promotion and autocast."""

import functools
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.backends import available, current_device
from parigrad.core.devices import Device
from parigrad.core.dtypes import DType, as_dtype, bool_, float32, float64, is_float, promote, promote_weak
from parigrad.core.errors import ArgumentError, DTypeError
from parigrad.core.modes import modes
from parigrad.ops.registry import Node, constant
from parigrad.runtime.evaluate import upload

SCALARS = (bool, int, float)


def chosen_device(device: str | None) -> Device:
    return current_device() if device is None else available(device)


def host_values(value: Any, dtype: DType | None = None) -> np.ndarray:
    """NumPy's values keep their dtype; Python floats make float32."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    try:
        values = np.asarray(value)
        if values.dtype.kind in "OUS":
            raise DTypeError(
                f"cannot make an array of {value!r:.60}. Pass numbers that fit in 64 bits, or lists of them."
            )
        if dtype is not None and dtype.kind in "iu" and values.dtype.kind in "iu":
            return np.asarray(value, dtype)
    except (ValueError, OverflowError) as error:
        raise ArgumentError(
            f"cannot make an array: {error}. Use rows of equal length, and a dtype that fits."
        ) from None
    from_python = isinstance(value, list | tuple | float)
    with np.errstate(over="ignore"):
        return values.astype(float32) if values.dtype == float64 and dtype is None and from_python else values


def as_node(value: Any, device: Device | None = None) -> Node:
    """Anything but an `Array` is put on `device`."""
    if isinstance(value, Array):
        return value._value
    device = device or current_device()
    if type(value) in SCALARS:
        return constant(value, as_dtype(type(value)), device)
    return upload(host_values(value), device)


def device_among(*values: Any) -> Device:
    return next((value.device for value in values if isinstance(value, Array)), None) or current_device()


def promoted(*values: Any, floating: bool = False) -> list[Node]:
    """The operands in their common dtype, in which Python scalars are weak. `floating` makes it a float dtype."""
    device = device_among(*values)
    operands = [value if type(value) in SCALARS else as_node(value, device) for value in values]
    dtype = functools.reduce(promote, [x.dtype for x in operands if type(x) is Node], bool_)
    dtype = functools.reduce(promote_weak, [x for x in operands if type(x) is not Node], dtype)
    if floating and not is_float(dtype):
        dtype = float32
    return [x.astype(dtype) if type(x) is Node else constant(x, dtype, device) for x in operands]


def as_float(value: Any) -> Node:
    return promoted(value, floating=True)[0]


def product_operands(*values: Any) -> list[Node]:
    """The inputs of a matmul or an attention: narrowed under `autocast`, and promoted."""
    if (narrow := modes.autocast) is not None:
        nodes = [as_node(value, device_among(*values)) for value in values]
        values = tuple(Array(x.astype(narrow) if is_float(x.dtype) and x.dtype is not float64 else x) for x in nodes)
    return promoted(*values)
