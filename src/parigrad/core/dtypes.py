"""The dtypes, which are NumPy's own dtype objects, and how they promote."""

import functools
from collections.abc import Sequence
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
float8_e4m3fn: DType = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

SIGNED = (int8, int16, int32, int64)
UNSIGNED = (uint8, uint16, uint32, uint64)
INTEGERS = SIGNED + UNSIGNED
HALF_FLOATS = (bfloat16, float16)
BYTE_FLOATS = (float8_e4m3fn, float8_e5m2)
LOW_PRECISION_FLOATS = HALF_FLOATS + BYTE_FLOATS
FLOATS = (float32, *LOW_PRECISION_FLOATS, float64)
NUMBERS = FLOATS + INTEGERS  # The real ones. An op on them may have a `complex_form` too.
ORDERED = (*NUMBERS, bool_)
COMPLEXES = (complex64, complex128)
ALL_DTYPES = ORDERED + COMPLEXES

_CANONICAL = {dtype: dtype for dtype in ALL_DTYPES}
_BY_IDENTITY = {id(dtype): dtype for dtype in ALL_DTYPES}
_PYTHON_TYPES = {bool: bool_, int: int64, float: float32, complex: complex64}
_FLOAT_SET = frozenset(FLOATS)
LOW_PRECISION_SET = frozenset(LOW_PRECISION_FLOATS)


def as_dtype(value: Any) -> DType:
    """The one object that stands for this dtype, so that dtypes can be compared with `is`."""
    if (known := _BY_IDENTITY.get(id(value))) is not None:
        return known
    if value is not None:  # NumPy would take it for float64.
        try:
            return _PYTHON_TYPES.get(value) or _CANONICAL[np.dtype(value).newbyteorder("=")]
        except (KeyError, TypeError, ValueError, SyntaxError):
            pass
    if type(value) is int:
        raise DTypeError(f"{value} is not a supported dtype. Give a shape as one tuple, as in pg.zeros((2, 3)).")
    names = ", ".join(dtype.name for dtype in ALL_DTYPES)
    raise DTypeError(f"{value!r} is not a supported dtype. Use one of: {names}.")


def is_float(dtype: DType) -> bool:
    """Whether it is a real floating-point dtype."""
    return dtype in _FLOAT_SET


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: DType) -> bool:
    """Whether it is floating-point, real or complex, and so can have a derivative."""
    return dtype in _FLOAT_SET or dtype.kind == "c"


def part_dtype(dtype: DType) -> DType:
    """The dtype of the real part."""
    return float32 if dtype is complex64 else float64 if dtype is complex128 else dtype


def complex_dtype(dtype: DType) -> DType:
    """The complex dtype to which this one promotes."""
    return complex128 if dtype is float64 or dtype is complex128 else complex64


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def widened(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done."""
    return float32 if dtype in LOW_PRECISION_SET else dtype


def unsigned_like(dtype: DType) -> DType:
    return UNSIGNED[dtype.itemsize.bit_length() - 1]


def limits(dtype: DType) -> tuple[Scalar, Scalar]:
    """The least and the greatest value."""
    if dtype is float8_e4m3fn:  # It has no infinity.
        return -448.0, 448.0
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype is bool_:
        return False, True
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def is_in_range(number: Scalar, dtype: DType) -> bool:
    """Whether a low-precision float dtype has a value for it that is zero or not finite only if the number is."""
    info = ml_dtypes.finfo(dtype)
    size = abs(number)
    return size == 0 or float(info.smallest_subnormal) / 2 < size <= float(info.max) or size == limits(dtype)[1]


def promote(a: DType, b: DType) -> DType:
    """Within a kind as in the Array API standard; across kinds the higher kind wins, as in PyTorch."""
    if a is b:
        return a
    if is_complex(a) or is_complex(b):
        return complex_dtype(promote(part_dtype(a), part_dtype(b)))
    if is_float(a) != is_float(b):
        return a if is_float(a) else b
    if is_float(a):
        return float32 if a.itemsize == b.itemsize else max(a, b, key=lambda dtype: dtype.itemsize)
    result = as_dtype(np.promote_types(a, b))
    if is_float(result):
        raise DTypeError(f"no integer dtype holds both {a} and {b}. Cast one operand with astype.")
    return result


def promote_weak(dtype: DType, scalar: Scalar | complex) -> DType:
    """A Python scalar changes the dtype only if it is of a higher kind."""
    if isinstance(scalar, float):
        return dtype if is_inexact(dtype) else float32
    if isinstance(scalar, complex):
        return complex_dtype(dtype)
    return int64 if dtype is bool_ and not isinstance(scalar, bool) else dtype


def common_dtype(dtypes: Sequence[DType], scalars: Sequence[Scalar | complex]) -> DType:
    """The dtype to which arrays of these dtypes and these Python scalars promote, in whatever order they come."""
    if len(dtypes) > 2:  # The highest first: two lower ones may have no common dtype, or a needlessly wide one.
        dtypes = sorted(dtypes, key=lambda dtype: (is_inexact(dtype), dtype.itemsize), reverse=True)
    return functools.reduce(promote_weak, scalars, functools.reduce(promote, dtypes, bool_))


def rounded_once(values: np.ndarray, dtype: DType) -> np.ndarray:
    """Real values as a low-precision float dtype, correctly rounded."""
    nearest = values.astype(float32)
    if values.dtype.itemsize >= 4 and values.dtype != float32:
        # Some releases of ml_dtypes round twice, through float32. A sticky last bit there makes that harmless.
        exact = values.astype(np.longdouble if is_integer(values.dtype) else float64)
        toward_zero = nearest.view(uint32) - (np.abs(nearest) > np.abs(exact))
        nearest = np.asarray(toward_zero | (nearest != exact), uint32).view(float32)
    return nearest.astype(dtype)
