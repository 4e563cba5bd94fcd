"""The values that flow between nodes, and the arithmetic that folds those of the host.

A value is an `Array` on the device, a NumPy array if it is a constant, or `FromShapes`. The last kind is kept apart
even if it holds plain ints, because a trace with run-time sizes must record the same work as one without them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.creation import asarray, full
from parigrad.arrays.masks import flat_numbers, read_sizes
from parigrad.core.dtypes import DType, as_dtype, is_float
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape
from parigrad.core.sizes import Size, as_number
from parigrad.core.symbols import Symbol, applied

MAX_FOLDED = 64  # Elements. Shapes, axes and pads are shorter, and longer work belongs in kernels.

# By their numbers in `TensorProto.DataType`.
DTYPES: dict[int, DType] = {
    number: as_dtype(name)
    for number, name in {
        1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16",
        11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16", 17: "float8_e4m3fn", 19: "float8_e5m2",
    }.items()
}  # fmt: skip


@dataclass(frozen=True)
class FromShapes:
    """A small tensor that was computed from arrays' shapes. NumPy would pin a size, so the elements are in a list."""

    items: list[Any]
    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return len(self.items)


Value: TypeAlias = Any


def as_array(value: Value) -> Array:
    """One element becomes a constant of the graph, which the compiler's patterns can read."""
    if isinstance(value, Array):
        return value
    if value.size == 1 and not (is_float(value.dtype) and value.dtype.itemsize == 1):
        return full(value.shape, as_numbers(value)[0], value.dtype)
    return asarray(value.items, value.dtype).reshape(value.shape) if type(value) is FromShapes else asarray(value)


def as_numbers(value: Value) -> list[Any]:
    """The elements in a flat list. For a value of the device, that is a read, at which `compile` splits its plan."""
    if type(value) is FromShapes:
        return value.items
    if isinstance(value, Array):
        return read_sizes("an operand is needed on the host", value._value)
    return flat_numbers(value)


def as_scalar(value: Value) -> Any:
    if value.size != 1:
        raise ShapeError(f"an operand must have one element, not shape {value.shape}.")
    return as_numbers(value)[0]


# A rule's annotation says in which form it takes an operand. These two are needed on the host.
Numbers: TypeAlias = Annotated[list[Any], as_numbers]
Number: TypeAlias = Annotated[Any, as_scalar]


def are_constants(*values: Value) -> bool:
    return all(value is None or type(value) is np.ndarray for value in values)


def _positions(values: Sequence[Value]) -> tuple[list[Any], list[np.ndarray]]:
    """All their elements in one list, and each value as positions in it."""
    pool: list[Any] = []
    positions = []
    for value in values:
        positions.append(np.arange(len(pool), len(pool) + value.size).reshape(value.shape))
        pool += as_numbers(value)
    return pool, positions


def moved(move: Callable[..., Any], *values: Value, folds: bool = True) -> Value:
    """Applies a function that only rearranges elements, and takes NumPy's arrays and ours alike."""
    if not folds or any(isinstance(value, Array) for value in values):
        return move(*map(as_array, values))
    if are_constants(*values):
        return np.asarray(move(*values))
    pool, positions = _positions(values)
    chosen = np.asarray(move(*positions))
    return FromShapes([pool[n] for n in chosen.ravel().tolist()], chosen.shape, values[0].dtype)


def can_fold(*values: Value) -> bool:
    if any(isinstance(value, Array) for value in values):
        return False
    return math.prod(np.broadcast_shapes(*(value.shape for value in values))) <= MAX_FOLDED


def _on_numbers(function: Callable[..., Any], dtypes: Sequence[DType], *numbers: Any) -> Any:
    with np.errstate(all="ignore"):
        return as_scalar(np.asarray(function(*map(np.asarray, numbers, dtypes))))


def folded(function: Callable[..., Any], on_sizes: Callable[..., Any] | None, *values: Value) -> Value:
    """Applies an elementwise function of NumPy's. `on_sizes` does the same to integers and keeps them general."""
    with np.errstate(all="ignore"):
        if are_constants(*values):
            return np.asarray(function(*values))
        dtypes = tuple(value.dtype for value in values)
        dtype = as_dtype(function(*(np.ones((), dtype) for dtype in dtypes)).dtype)
    on_numbers = functools.partial(_on_numbers, function, dtypes)

    def element(*numbers: Any) -> Any:
        if {Size, Symbol}.isdisjoint(map(type, numbers)):
            return on_numbers(*numbers)
        if on_sizes is not None and not any(map(is_float, dtypes)):
            return on_sizes(*numbers)
        result = applied(on_numbers, *map(as_number, numbers))
        return result if is_float(dtype) else bool(result) if dtype.kind == "b" else int(result)

    pool, positions = _positions(values)
    places = np.broadcast(*positions)
    return FromShapes([element(*(pool[n] for n in place)) for place in places], places.shape, dtype)
