"""NumPy's everyday elementwise functions that the standard lacks, and its names for those that it has."""

import math
from typing import Any

import ml_dtypes

from parigrad.arrays.array import Array
from parigrad.arrays.elementwise.standard import (
    abs,
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_right_shift,
    conj,
    divide,
    floor_divide,
    greater,
    imag,
    isfinite,
    isinf,
    isnan,
    less,
    maximum,
    pow,
    real,
    remainder,
    round,
    sign,
    trunc,
    where,
)
from parigrad.arrays.operands import arithmetic, as_float, as_node, comparable, promoted
from parigrad.core.dtypes import (
    is_complex,
    is_float,
    is_integer,
)
from parigrad.graph.op import Node, Op
from parigrad.ops import complex as parts
from parigrad.ops import elementwise as ops
from parigrad.ops.powers import cube_root

__all__ = [
    "absolute", "allclose", "angle", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "bitwise_not", "cbrt", "conjugate", "deg2rad", "degrees", "divmod", "fabs", "fix", "fmax", "fmin", "fmod",
    "heaviside", "invert", "isclose", "isneginf", "isposinf", "left_shift", "mod", "nan_to_num", "power", "rad2deg",
    "radians", "right_shift", "rint", "sinc", "true_divide",
]  # fmt: skip


def divmod(x1: Any, x2: Any, /) -> tuple[Array, Array]:
    return floor_divide(x1, x2), remainder(x1, x2)


def fmod(x1: Any, x2: Any, /) -> Array:
    """The remainder with the sign of `x1`, as in C."""
    return arithmetic(_truncated_remainder, x1, x2)


def _truncated_remainder(a: Node, b: Node) -> Node:
    if not is_integer(a.dtype):
        return ops.FMOD(a, b)
    rest = ops.REMAINDER(a, b)
    return ops.WHERE(rest.differs(0) & ((a ^ b) < 0), rest - b, rest)


def rint(x: Any, /) -> Array:
    return round(x)


def cbrt(x: Any, /) -> Array:
    return Array(cube_root(as_float(x)))


def fabs(x: Any, /) -> Array:
    return Array(ops.ABS(as_float(x)))


def angle(x: Any, /) -> Array:
    return atan2(imag(x), real(x))


def isposinf(x: Any, /) -> Array:
    return isinf(x) & greater(x, 0)


def isneginf(x: Any, /) -> Array:
    return isinf(x) & less(x, 0)


def fmax(x1: Any, x2: Any, /) -> Array:
    """The maximum, ignoring a NaN."""
    return _ignoring_nan(ops.MAXIMUM, x1, x2)


def fmin(x1: Any, x2: Any, /) -> Array:
    """The minimum, ignoring a NaN."""
    return _ignoring_nan(ops.MINIMUM, x1, x2)


def _ignoring_nan(op: Op, x1: Any, x2: Any) -> Array:
    (a, b), dtype = comparable(x1, x2)
    return Array(ops.WHERE(a.differs(a), b, ops.WHERE(b.differs(b), a, op(a, b))).astype(dtype))


def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Array:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    a, b = (Array(node.wide()) for node in comparable(a, b, floating=True)[0])
    close = (abs(a - b) <= atol + rtol * abs(b)) & isfinite(b) | (a == b)
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def allclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Array:
    return isclose(a, b, rtol, atol, equal_nan).all()


def nan_to_num(x: Any, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Array:
    """Unless told otherwise, infinities become the largest finite values."""
    x = Array(as_node(x))
    if is_complex(x.dtype):
        both = (nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf)._value for part in (real(x), imag(x)))
        return Array(parts.complex_of(*both))
    if not is_float(x.dtype):
        return x
    largest = float(ml_dtypes.finfo(x.dtype).max)
    ends = where(
        x > 0, Array(x._value.scalar(largest if posinf is None else posinf)), -largest if neginf is None else neginf
    )
    return where(isnan(x), nan, where(isinf(x), ends, x))


def heaviside(x1: Any, x2: Any, /) -> Array:
    """0 below zero, 1 above, and `x2` at zero."""
    x, at_zero = promoted(x1, x2, floating=True)
    return where(Array(x.equals(0)), Array(at_zero), maximum(sign(Array(x)), 0))


def _scaled(x: Any, factor: float) -> Array:
    node = as_float(x)
    return Array((node.wide() * factor).astype(node.dtype))


def deg2rad(x: Any, /) -> Array:
    return _scaled(x, math.pi / 180)


def rad2deg(x: Any, /) -> Array:
    return _scaled(x, 180 / math.pi)


def sinc(x: Any, /) -> Array:
    """`sin(pi * x) / (pi * x)`."""
    node = as_float(x)
    angle = node.wide() * math.pi
    # Near 0 the derivatives of the quotient cancel, and then overflow. There the series is as exact as the dtype.
    is_small = ops.ABS(angle) < float(ml_dtypes.finfo(angle.dtype).eps) ** (1 / 6)
    square = angle * angle
    return Array(ops.WHERE(is_small, 1 - square / 6 * (1 - square / 20), ops.SIN(angle) / angle).astype(node.dtype))


arcsin, arccos, arctan, arctan2, arcsinh, arccosh, arctanh = asin, acos, atan, atan2, asinh, acosh, atanh
absolute, power, mod, true_divide, fix = abs, pow, remainder, divide, trunc
invert, bitwise_not, left_shift, right_shift = bitwise_invert, bitwise_invert, bitwise_left_shift, bitwise_right_shift
radians, degrees, conjugate = deg2rad, rad2deg, conj
