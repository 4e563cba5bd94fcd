"""The dtypes, which are NumPy's own dtype objects, and how they promote."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from parigrad.core.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Scalar: TypeAlias = bool | int | float

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")

SIGNED = (int8, int16, int32, int64)
UNSIGNED = (uint8, uint16, uint32, uint64)
INTEGERS = SIGNED + UNSIGNED
NARROW_FLOATS = (bfloat16, float16)
FLOATS = (float32, *NARROW_FLOATS, float64)
NUMBERS = FLOATS + INTEGERS
ALL_DTYPES = (*NUMBERS, bool_)

_CANONICAL = {dtype: dtype for dtype in ALL_DTYPES}
_PYTHON_TYPES = {bool: bool_, int: int64, float: float32}
_FLOAT_SET = frozenset(FLOATS)


def as_dtype(value: Any) -> DType:
    """The one object that stands for this dtype, so that dtypes can be compared with `is`."""
    if value is not None:  # NumPy would take it for float64.
        try:
            return _PYTHON_TYPES.get(value) or _CANONICAL[np.dtype(value).newbyteorder("=")]
        except (KeyError, TypeError, ValueError, SyntaxError):
            pass
    names = ", ".join(dtype.name for dtype in ALL_DTYPES)
    raise DTypeError(f"{value!r} is not a supported dtype. Use one of: {names}.")


def is_float(dtype: DType) -> bool:
    return dtype in _FLOAT_SET


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def widened(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done."""
    return float32 if dtype is bfloat16 or dtype is float16 else dtype


def unsigned_like(dtype: DType) -> DType:
    return UNSIGNED[dtype.itemsize.bit_length() - 1]


def limits(dtype: DType) -> tuple[Scalar, Scalar]:
    """The least and the greatest value."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype is bool_:
        return False, True
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def promote(a: DType, b: DType) -> DType:
    """Within a kind as in the Array API standard; across kinds the higher kind wins, as in PyTorch."""
    if a is b:
        return a
    if is_float(a) != is_float(b):
        return a if is_float(a) else b
    if is_float(a):
        return float32 if a.itemsize == b.itemsize else max(a, b, key=lambda dtype: dtype.itemsize)
    result = as_dtype(np.promote_types(a, b))
    if is_float(result):
        raise DTypeError(f"no integer dtype holds both {a} and {b}. Cast one operand with astype.")
    return result


def promote_weak(dtype: DType, scalar: Scalar) -> DType:
    """A Python scalar changes the dtype only if it is of a higher kind."""
    if isinstance(scalar, float):
        return dtype if is_float(dtype) else float32
    return int64 if dtype is bool_ and not isinstance(scalar, bool) else dtype
