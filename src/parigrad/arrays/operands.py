"""From what users pass to the nodes that ops take: conversion, promotion and autocast."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.borrowing import borrowing, from_producer
from parigrad.arrays.host_tables import host_table
from parigrad.arrays.joins import joined
from parigrad.arrays.scopes import active
from parigrad.backends import available, current_device
from parigrad.backends.allocator import Buffer
from parigrad.core.blocks import Packed
from parigrad.core.devices import CPU, Device
from parigrad.core.dtypes import (
    ALL_DTYPES,
    DType,
    as_dtype,
    bool_,
    common_dtype,
    complex64,
    complex128,
    float32,
    float64,
    is_complex,
    is_float,
    is_in_range,
    is_inexact,
    is_integer,
    uint64,
    widened,
)
from parigrad.core.errors import ArgumentError, DTypeError, Error
from parigrad.core.modes import modes
from parigrad.core.sizes import Size
from parigrad.core.symbols import Symbol
from parigrad.core.trees import flatten, unflatten
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, constant
from parigrad.ops.casts import CAST
from parigrad.ops.sources import transfer
from parigrad.runtime.evaluate import upload

# Look up `value.__class__` in it, and not `type(value)`, so that a symbol passes for its number.
SCALARS = (bool, int, float, complex)


def chosen_device(device: str | None) -> Device:
    return current_device() if device is None else available(device)


_named = functools.lru_cache(16)(available)


def _check_fits(source: DType, dtype: DType) -> None:
    """Only `astype` may drop an imaginary part."""
    if is_complex(source) and not is_complex(dtype) and dtype is not bool_:
        raise DTypeError(f"complex numbers do not fit in {dtype}. Use complex64, or pass real numbers.")


def _through_numpy(value: Any) -> np.ndarray:
    """Another library's array that NumPy refuses, for its dtype or its device, comes through DLPack."""
    try:
        return np.asarray(value)
    except (TypeError, RuntimeError) as refusal:
        if isinstance(refusal, Error):
            raise
        try:
            return np.array(from_producer(value, "cpu", copy=None))
        except (TypeError, RuntimeError, BufferError):
            raise DTypeError(f"cannot make an array of a {type(value).__name__}: {refusal}") from None


def host_values(value: Any, dtype: DType | None = None) -> np.ndarray:
    """NumPy's values keep their dtype. Python floats make float32, unless they are on their way to `dtype`."""
    try:
        values = _through_numpy(value)
        if values.dtype.kind in "OUSmM":
            raise DTypeError(
                f"cannot make an array of {value!r:.60}. Pass complex or real numbers that fit in 64 bits."
            )
        if dtype is not None:
            _check_fits(values.dtype, dtype)
        if not isinstance(value, list | tuple | range | int | float | complex) or isinstance(value, np.generic):
            return values
        if dtype is not None and is_integer(dtype) and (values.dtype.kind in "iu" or _are_wide_integers(value, values)):
            return np.asarray(value, dtype)
        if dtype is None and _are_wide_integers(value, values):
            return np.asarray(value, uint64)
    except (ValueError, OverflowError) as error:
        raise ArgumentError(f"cannot make an array: {error}. Use rows of one length, and a dtype that fits.") from None
    if dtype is None and values.dtype in (float64, complex128) and not isinstance(_first_item(value), np.ndarray):
        with np.errstate(over="ignore"):
            return values.astype(float32 if values.dtype == float64 else complex64)
    return values


def _are_wide_integers(value: Any, values: np.ndarray) -> bool:
    """NumPy rounds a list of integers to float64 if only some of them need uint64."""
    if values.dtype != float64 or not (values >= 2.0**63).any():
        return False
    return all(isinstance(leaf, int) for leaf in flatten(value)[0])


def _first_item(value: Any) -> Any:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value


def holds_arrays(value: Any) -> bool:
    """Such a list is stacked on the device. By way of NumPy, it would lose its gradients."""
    return isinstance(value, list | tuple) and any(isinstance(leaf, Array) for leaf in flatten(value)[0])


def asarray(obj: Any, /, dtype: Any = None, *, device: str | None = None, copy: bool | None = None) -> Array:
    """An array with a copy of `obj`'s values.

    With `copy=False`, an `Array` is returned as it is, and a cpu buffer's memory is shared.
    """
    if type(obj) is np.ndarray and dtype is None and copy is not False and obj.dtype.kind in "fiub":
        return Array(upload(obj, _named(device) if type(device) is str else chosen_device(device)))
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(obj, Packed):
        obj._refuse()
    if copy is False:
        return _shared(obj, dtype, device)
    if holds_arrays(obj):
        obj = _stacked(obj, dtype, chosen_device(device) if device else device_among(obj))
    if isinstance(obj, Array):
        node = obj._value if dtype is None else obj._value.astype(dtype)
        return Array(node if device is None else transfer(node, chosen_device(device)))
    if type(obj) is Symbol or type(obj) is Size:
        return Array(
            as_node(obj, chosen_device(device)) if dtype is None else converted(obj, dtype, chosen_device(device))
        )
    return Array(_uploaded(memoryview(obj) if type(obj) is bytes else obj, dtype, chosen_device(device)))


def on_host(value: Any, dtype: DType | None) -> np.ndarray:
    return host_values(value) if dtype is None else cast_on_host(host_values(value, dtype), dtype)


def _uploaded(value: Any, dtype: DType | None, device: Device) -> Node:
    if active.tracer is not None and type(value) in (list, tuple):
        leaves, tree = flatten(value)
        if not {Size, Symbol}.isdisjoint(map(type, leaves)) and all(x.__class__ in SCALARS for x in leaves):
            return host_table(lambda *numbers: on_host(unflatten(tree, numbers), dtype), *leaves, device=device)
    return upload(on_host(value, dtype), device)


def _shared(obj: Any, dtype: DType | None, device: str | None) -> Array:
    if isinstance(obj, Array):
        if (dtype is None or dtype is obj.dtype) and (device is None or chosen_device(device) is obj.device):
            return obj
        raise ArgumentError("asarray: another dtype or device needs a copy. Leave copy=False out.")
    try:
        values = np.asarray(obj if isinstance(obj, np.ndarray) else memoryview(obj))
    except TypeError:
        raise ArgumentError(f"asarray: a {type(obj).__name__} has no memory to share. Leave copy=False out.") from None
    shareable = values.flags.c_contiguous and values.flags.aligned and values.dtype in ALL_DTYPES
    if not (shareable and chosen_device(device) is CPU and (dtype is None or dtype == values.dtype)):
        raise ArgumentError("asarray: copy=False needs contiguous memory, its own dtype and device='cpu'.")
    buffer = Buffer(None, values.ctypes.data, values.nbytes, values)
    return borrowing(buffer, ArrayType(values.shape, as_dtype(values.dtype)), CPU)


def _stacked(items: Sequence[Any], dtype: DType | None, device: Device) -> Array:
    """Without a `dtype`, Python scalars among the items stay weak."""
    weak = SCALARS if dtype is None else ()
    nodes = promoted(*(item if item.__class__ in weak else asarray(item, dtype, device=device) for item in items))
    return Array(joined([node.reshape((1, *node.shape)) for node in nodes], 0))


def as_node(value: Any, device: Device | None = None) -> Node:
    """Anything but an `Array` is put on `device`."""
    if isinstance(value, Array):
        return value._value
    device = device or current_device()
    if value.__class__ in SCALARS or type(value) is Symbol:
        return constant(value, as_dtype(value.__class__), device)  # type: ignore[arg-type]
    if holds_arrays(value):
        return asarray(value)._value
    if type(value) is np.float32 or type(value) is np.float64:  # The compiler's patterns can read a constant.
        return constant(float(value), as_dtype(value.dtype), device)
    return _uploaded(value, None, device)


def converted(value: Any, dtype: DType, device: Device) -> Node:
    """The value in `dtype`. Python numbers go there directly, not by way of float32. An `Array` stays on its device."""
    if isinstance(value, Array):
        if (node := value._value).dtype is dtype:
            return node
        _check_fits(node.dtype, dtype)
        return node.astype(dtype)
    if value.__class__ in SCALARS:
        return constant(value, dtype, device)
    if holds_arrays(value):
        return asarray(value, dtype, device=device)._value
    return _uploaded(value, dtype, device)


def cast_on_host(values: np.ndarray, dtype: DType) -> np.ndarray:
    if values.dtype == dtype:
        return values
    assert CAST.reference is not None
    with np.errstate(all="ignore"):
        return np.asarray(CAST.reference(values.astype(values.dtype.newbyteorder("="), copy=False), dtype))


def device_among(*values: Any) -> Device:
    for value in values:
        if isinstance(value, Array):
            return value._value.device
    leaves = (leaf for value in values if holds_arrays(value) for leaf in flatten(value)[0])
    return next((leaf.device for leaf in leaves if isinstance(leaf, Array)), None) or current_device()


def _common(values: tuple[Any, ...], floating: bool) -> tuple[list[Any], DType, Device]:
    """The operands as nodes and Python scalars, and the dtype and device of their result."""
    if len(values) == 2 and type(values[0]) is Array and not floating:
        node, other = values[0]._value, values[1]
        if type(other) is int and node.dtype is not bool_:
            return [node, other], node.dtype, node.device
    device = device_among(*values)
    operands: list[Any] = [value if value.__class__ in SCALARS else as_node(value, device) for value in values]
    dtype = common_dtype([x.dtype for x in operands if type(x) is Node], [x for x in operands if type(x) is not Node])
    if floating and not is_inexact(dtype):
        dtype = float32
    if dtype is float64 or dtype is complex128:  # The floats of a list must not come by way of float32.
        operands = [
            converted(value, dtype, device) if isinstance(value, list | tuple) and x.dtype is not dtype else x
            for value, x in zip(values, operands, strict=True)
        ]
    return operands, dtype, device


def _in_dtype(operands: list[Any], dtype: DType, device: Device) -> list[Node]:
    return [x.astype(dtype) if type(x) is Node else constant(x, dtype, device) for x in operands]


def promoted(*values: Any, floating: bool = False) -> list[Node]:
    """The operands in their common dtype, in which Python scalars are weak. `floating` makes integers float32."""
    nodes: list[Node] = []
    for value in values:
        if type(value) is not Array:
            break
        nodes.append(node := value._value)
        if node.dtype is not nodes[0].dtype:
            break
    else:
        if nodes and is_float(node.dtype):
            return nodes
    return _in_dtype(*_common(values, floating))


def wide_operands(*values: Any, floating: bool = False) -> tuple[list[Node], DType]:
    """The operands in the dtype of their arithmetic, and their common dtype. No Python scalar loses precision."""
    operands, dtype, device = _common(values, floating)
    return _in_dtype(operands, widened(dtype), device), dtype


def arithmetic(op: Callable[..., Node], *values: Any, floating: bool = False) -> Array:
    """The op on promoted operands.

    A Python scalar meets a low-precision float in float32, and the result is rounded once.
    """
    operands, dtype, device = _common(values, floating)
    if widened(dtype) is dtype or all(type(x) is Node for x in operands):
        return Array(op(*_in_dtype(operands, dtype, device)))
    return Array(op(*_in_dtype(operands, float32, device)).astype(dtype))


def comparable(*values: Any, floating: bool = False) -> tuple[list[Node], DType]:
    """The operands of a comparison, and their common dtype.

    As in PyTorch and NumPy, 0.1 equals the low-precision float that was made from it. A scalar that would round to
    zero, infinity or NaN stands for no such float, and is compared in float32.
    """
    operands, dtype, device = _common(values, floating)
    is_held = widened(dtype) is dtype or all(type(x) is Node or is_in_range(x, dtype) for x in operands)
    return _in_dtype(operands, dtype if is_held else float32, device), dtype


def as_float(value: Any) -> Node:
    if type(value) is Array and is_float((node := value._value).dtype):
        return node
    return promoted(value, floating=True)[0]


def product_operands(*values: Any) -> list[Node]:
    """The inputs of a matmul or an attention: in low precision under `autocast`, and promoted."""
    if (low := modes.autocast) is not None:
        device = device_among(*values)
        nodes = [as_node(value, device) for value in values]
        nodes = [x.astype(low) if is_float(x.dtype) and x.dtype is not float64 else x for x in nodes]
        if all([x.dtype is low for x in nodes]):  # noqa: C419 - a generator costs more.
            return nodes
        values = tuple(map(Array, nodes))
    return promoted(*values)
