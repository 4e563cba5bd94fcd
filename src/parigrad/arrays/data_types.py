"""Dtypes, and questions about them."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.operands import SCALARS
from parigrad.core import dtypes
from parigrad.core.dtypes import DType, bool_, complex64, complex128, float8_e4m3fn, float8_e5m2
from parigrad.core.errors import ArgumentError, DTypeError

__all__ = [
    "bool_", "can_cast", "complex64", "complex128", "finfo", "float8_e4m3fn", "float8_e5m2", "iinfo", "isdtype",
    "promote_types", "result_type",
]  # fmt: skip

KINDS: dict[str, tuple[DType, ...]] = {
    "bool": (dtypes.bool_,),
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGERS,
    "real floating": dtypes.FLOATS,
    "complex floating": dtypes.COMPLEXES,
    "numeric": dtypes.NUMBERS + dtypes.COMPLEXES,
}


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    smallest_subnormal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's name for `smallest_normal`."""
        return self.smallest_normal


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(value: Any) -> DType:
    return dtypes.as_dtype(value.dtype if isinstance(value, Array | np.ndarray | np.generic) else value)


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating-point dtype, or of an array's. For a complex one, those of its parts."""
    dtype = dtypes.part_dtype(_dtype_of(type))
    if not dtypes.is_float(dtype):
        raise DTypeError(f"finfo: {dtype} is not a floating-point dtype. For integers, use iinfo.")
    info = ml_dtypes.finfo(dtype)
    eps, most, least = float(info.eps), float(info.max), float(info.smallest_normal)
    return FloatInfo(8 * dtype.itemsize, eps, most, -most, least, float(info.smallest_subnormal), dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype, or of an array's."""
    dtype = _dtype_of(type)
    if not dtypes.is_integer(dtype):
        raise DTypeError(f"iinfo: {dtype} is not an integer dtype. For floats, use finfo.")
    least, most = dtypes.limits(dtype)
    return IntegerInfo(8 * dtype.itemsize, int(most), int(least), dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of `kind`: a dtype, a name such as "real floating", or a tuple of those."""
    if isinstance(kind, tuple):
        return True in [isdtype(dtype, each) for each in kind]
    if not isinstance(kind, str):
        return dtypes.as_dtype(dtype) is dtypes.as_dtype(kind)
    if kind not in KINDS:
        raise ArgumentError(f"isdtype: {kind!r} is not a kind of dtype. Use one of: {', '.join(map(repr, KINDS))}.")
    return dtypes.as_dtype(dtype) in KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype to which these arrays, dtypes and Python scalars promote."""
    if not arrays_and_dtypes:
        raise ArgumentError("result_type: there is nothing to promote. Pass at least one array or dtype.")
    strong = [_dtype_of(x) for x in arrays_and_dtypes if x.__class__ not in SCALARS]
    return dtypes.common_dtype(strong, [x for x in arrays_and_dtypes if x.__class__ in SCALARS])


def promote_types(first: Any, second: Any, /) -> DType:
    return dtypes.promote(dtypes.as_dtype(first), dtypes.as_dtype(second))


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promoting `from_` with `to` gives `to`. Only a promotion from integers to floats can round."""
    source, target = _dtype_of(from_), dtypes.as_dtype(to)
    try:
        return dtypes.promote(source, target) is target
    except DTypeError:
        return False
