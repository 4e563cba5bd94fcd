"""The elementwise primitives in the IR. Low-precision floats are float32 values here, rounded after each op."""

import operator
from collections.abc import Callable
from typing import Any

from parigrad.core.dtypes import (
    LOW_PRECISION_FLOATS,
    DType,
    bool_,
    is_float,
    uint8,
    unsigned_like,
)
from parigrad.ir.casts import cast
from parigrad.ir.elementary import ELEMENTARY, exact, floats
from parigrad.ir.elementary.fast_math import FAST_MATH
from parigrad.ir.kernel import Value
from parigrad.ir.low_precision import rounded
from parigrad.ops.random import threefry


def _wrapping(op: str) -> Callable[..., Value]:
    def emit(*args: Value) -> Value:
        builder, dtype = args[0].builder, args[0].dtype
        if is_float(dtype):
            return builder.apply(op, *args)
        return builder.apply(op, *(arg.bitcast(unsigned_like(dtype)) for arg in args)).bitcast(dtype)

    return emit


add, _subtract, _multiply, _negate = (_wrapping(op) for op in ("add", "sub", "mul", "neg"))


def _ordered(op: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: a.builder.apply(op, *(x.convert(uint8) if x.dtype is bool_ else x for x in (a, b)))


def _extreme(keeps_left: Callable[[Value, Value], Value], for_bool: str) -> Callable[[Value, Value], Value]:
    def emit(a: Value, b: Value) -> Value:
        if a.dtype is bool_:
            return a.builder.apply(for_bool, a, b)
        return (keeps_left(a, b) | a.differs(a) if is_float(a.dtype) else keeps_left(a, b)).select(a, b)

    return emit


maximum, minimum = _extreme(operator.gt, "or"), _extreme(operator.lt, "and")


def _floor_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    if is_float(a.dtype):
        return exact.floor_divmod(a, b)
    # Hardware traps on a zero divisor, and on the least integer over -1.
    zero = b.equals(0)
    if a.dtype.kind == "u":
        safe = zero.select(1, b)
        return zero.select(0, a // safe), a % safe
    safe = (zero | b.equals(-1)).select(1, b)
    quotient, remainder = a // safe, a % safe
    inexact = remainder.differs(0) & ((remainder ^ safe) < 0)
    quotient = b.equals(-1).select(_negate(a), _subtract(quotient, inexact.convert(a.dtype)))
    return zero.select(0, quotient), inexact.select(add(remainder, safe), remainder)


def _shift(left: bool) -> Callable[[Value, Value], Value]:
    def emit(a: Value, count: Value) -> Value:
        unsigned, most = unsigned_like(a.dtype), 8 * a.dtype.itemsize - 1
        count = count.bitcast(unsigned)
        if not left and a.dtype.kind == "i":
            return a >> count.minimum(most).bitcast(a.dtype)
        shifted = a.builder.apply("shl" if left else "shr", a.bitcast(unsigned), count & most)
        return (count > most).select(0, shifted).bitcast(a.dtype)

    return emit


def _abs(x: Value) -> Value:
    return x.builder.apply("abs", x) if is_float(x.dtype) else (x < 0).select(_negate(x), x)


_EXACT: dict[str, Callable[..., Value]] = {
    "copy": lambda x: x,
    "where": lambda condition, a, b: condition.select(a, b),
    "negative": _negate,
    "abs": _abs,
    "floor": lambda x: x.builder.apply("floor", x),
    "round": lambda x: x.builder.apply("rint", x),
    "maximum": maximum,
    "minimum": minimum,
    "less": _ordered("lt"),
    "less_equal": _ordered("le"),
    "equal": _ordered("eq"),
    "not_equal": _ordered("ne"),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": _shift(left=True),
    "right_shift": _shift(left=False),
    "signbit": floats.signbit,
    "copysign": floats.copysign,
    "fmod": exact.fmod,
}
_ROUNDING: dict[str, Callable[..., Value]] = {
    "add": add,
    "subtract": _subtract,
    "multiply": _multiply,
    "divide": operator.truediv,
    "floor_divide": lambda a, b: _floor_divmod(a, b)[0],
    "remainder": lambda a, b: _floor_divmod(a, b)[1],
    "chain": lambda a, b: a.equals(0).select(0, a * b),
    "sqrt": lambda x: x.builder.apply("sqrt", x),
    **ELEMENTARY,
}


def has_kernel(op: str) -> bool:
    """Whether `apply_elementwise` knows this op."""
    return op in _EXACT or op in _ROUNDING or op in ("cast", "bitcast", "threefry", "fma", "nextafter")


def apply_elementwise(op: str, args: list[Value], dtype: DType, attr: Any) -> Value:
    if op in _EXACT:
        return _EXACT[op](*args)
    if op == "bitcast":
        assert dtype not in LOW_PRECISION_FLOATS
        return args[0].bitcast(dtype)
    if op == "fma":
        return rounded(exact.fma(args[0], args[1], args[2], dtype), dtype)
    if op == "nextafter":
        return exact.nextafter(args[0], args[1], dtype)
    if attr == "fast_math":
        return FAST_MATH[op](*args)
    if op == "threefry":
        return threefry(args[:2], args[2], args[3])[attr]
    return rounded(cast(args[0], dtype) if op == "cast" else _ROUNDING[op](*args), dtype)
