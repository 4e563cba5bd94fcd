"""The elementwise functions of the Array API standard, and the few more that have ops of their own."""

import functools
import math
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.autocast import sensitive_float
from parigrad.arrays.elementwise.shortcuts import with_binary_shortcut, with_unary_shortcut
from parigrad.arrays.operands import arithmetic, as_float, as_node, comparable, device_among, promoted
from parigrad.arrays.writes import view_of
from parigrad.core.dtypes import (
    INTEGERS,
    LOW_PRECISION_FLOATS,
    bool_,
    int64,
    is_complex,
    is_float,
    is_inexact,
    is_integer,
    limits,
    uint64,
)
from parigrad.core.errors import ArgumentError
from parigrad.core.modes import modes
from parigrad.core.shapes import as_integer
from parigrad.graph.op import Node, Op
from parigrad.graph.schema import check_dtype
from parigrad.ops import complex as parts
from parigrad.ops import complex_functions, elementary
from parigrad.ops import elementwise as ops
from parigrad.ops.powers import number_power, whole_power

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "ceil", "clip", "conj", "copysign", "cos",
    "cosh", "divide", "equal", "erf", "exp", "exp2", "expm1", "floor", "floor_divide", "fma", "greater",
    "greater_equal", "hypot", "imag", "isfinite", "isinf", "isnan", "less", "less_equal", "log", "log1p", "log2",
    "log10", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply",
    "negative", "nextafter", "not_equal", "positive", "pow", "real", "reciprocal", "remainder", "round", "rsqrt",
    "sigmoid", "sign", "signbit", "sin", "sinh", "sqrt", "square", "stop_gradient", "subtract", "tan", "tanh", "trunc",
    "where",
]  # fmt: skip


def _named(function: Callable[..., Array], op: Op) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = op.name
    return function


def _unary(op: Op, floating: bool = True) -> Callable[[Any], Array]:
    general = _named(lambda x, /: Array(op(*promoted(x, floating=floating))), op)
    return general if op is ops.SIGNBIT else with_unary_shortcut(op, general)


def _sensitive(op: Op) -> Callable[[Any], Array]:
    return with_unary_shortcut(op, _named(lambda x, /: Array(op(sensitive_float(x))), op), widens=True)


def _binary(op: Op, floating: bool = False) -> Callable[[Any, Any], Array]:
    return _named(lambda x1, x2, /: arithmetic(op, x1, x2, floating=floating), op)


def _extreme(op: Op) -> Callable[[Any, Any], Array]:
    def choose(x1: Any, x2: Any, /) -> Array:
        operands, dtype = comparable(x1, x2)
        return Array(op(*operands).astype(dtype))

    return _named(choose, op)


def _comparison(op: Op) -> Callable[[Any, Any], Array]:
    def compare(x1: Any, x2: Any, /) -> Array:
        # A Python integer that the array's dtype cannot hold still has an answer, as in `bytes < 256`.
        for array, number in ((x1, x2), (x2, x1)):
            if isinstance(array, Array) and type(number) is int and is_integer(array.dtype):
                least, most = limits(array.dtype)
                if not least <= number <= most:
                    assert op.reference is not None
                    answer = op.reference(*(0.0 if x is array else math.copysign(1, number) for x in (x1, x2)))
                    return Array(array._value.astype(bool_).filled(bool(answer)))
        return Array(op(*comparable(x1, x2)[0]))

    return _named(compare, op)


def _also_for_bool(op: Op, for_bool: Op) -> Callable[[Any, Any], Array]:
    def apply(a: Node, b: Node) -> Node:
        return (for_bool if a.dtype is bool_ else op)(a, b)

    return _named(lambda x1, x2, /: arithmetic(apply, x1, x2), op)


add = with_binary_shortcut(ops.ADD, _also_for_bool(ops.ADD, ops.BITWISE_OR))
multiply = with_binary_shortcut(ops.MULTIPLY, _also_for_bool(ops.MULTIPLY, ops.BITWISE_AND))
subtract = with_binary_shortcut(ops.SUBTRACT, _binary(ops.SUBTRACT))
divide = with_binary_shortcut(ops.DIVIDE, _binary(ops.DIVIDE, floating=True))
maximum, minimum = _extreme(ops.MAXIMUM), _extreme(ops.MINIMUM)
bitwise_and, bitwise_or, bitwise_xor = _binary(ops.BITWISE_AND), _binary(ops.BITWISE_OR), _binary(ops.BITWISE_XOR)
bitwise_left_shift, bitwise_right_shift = _binary(ops.LEFT_SHIFT), _binary(ops.RIGHT_SHIFT)
less, less_equal = _comparison(ops.LESS), _comparison(ops.LESS_EQUAL)
equal, not_equal = _comparison(ops.EQUAL), _comparison(ops.NOT_EQUAL)
negative, abs = _unary(ops.NEGATIVE, floating=False), _unary(ops.ABS, floating=False)
sqrt, exp, log = _unary(ops.SQRT), _sensitive(ops.EXP), _sensitive(ops.LOG)
tanh, erf, sigmoid = _unary(ops.TANH), _unary(ops.ERF), _unary(ops.SIGMOID)
sin, cos, log1p = _unary(ops.SIN), _unary(ops.COS), _sensitive(ops.LOG1P)
exp2, expm1 = _sensitive(elementary.EXP2), _sensitive(elementary.EXPM1)
log2, log10 = _sensitive(elementary.LOG2), _sensitive(elementary.LOG10)
tan, sinh, cosh = _sensitive(elementary.TAN), _sensitive(elementary.SINH), _sensitive(elementary.COSH)
asin, acos, atan = _sensitive(elementary.ASIN), _sensitive(elementary.ACOS), _unary(elementary.ATAN)
asinh, acosh, atanh = _unary(elementary.ASINH), _unary(elementary.ACOSH), _unary(elementary.ATANH)
atan2, hypot = _binary(elementary.ATAN2, floating=True), _binary(elementary.HYPOT, floating=True)
logaddexp, signbit = _binary(elementary.LOGADDEXP, floating=True), _unary(ops.SIGNBIT)
floor_divide, remainder = _binary(ops.FLOOR_DIVIDE), _binary(ops.REMAINDER)
copysign = _binary(ops.COPYSIGN, floating=True)


def stop_gradient(x: Any, /) -> Array:
    return view_of(Array(ops.STOP_GRADIENT(as_node(x))), x)


def greater(x1: Any, x2: Any, /) -> Array:
    return less(x2, x1)


def greater_equal(x1: Any, x2: Any, /) -> Array:
    return less_equal(x2, x1)


def nextafter(x1: Any, x2: Any, /) -> Array:
    start, goal = promoted(x1, x2, floating=True)
    if (
        x2.__class__ in (int, float) and start.dtype in LOW_PRECISION_FLOATS
    ):  # It only gives the direction, and may not fit.
        (here, there), _ = comparable(Array(start), x2)
        least, most = (start.scalar(end) for end in limits(start.dtype))
        goal = ops.WHERE(there > here, most, ops.WHERE(there < here, least, goal))
    return Array(ops.NEXTAFTER(start, goal))


def fma(x1: Any, x2: Any, x3: Any, /) -> Array:
    """`x1 * x2 + x3`, rounded once."""
    return arithmetic(_multiply_add, x1, x2, x3)


def _multiply_add(a: Node, b: Node, c: Node) -> Node:
    return elementary.FMA(a, b, c) if is_float(a.dtype) else add(multiply(Array(a), Array(b)), Array(c))._value


def positive(x: Any, /) -> Array:
    return Array(as_node(x))


def square(x: Any, /) -> Array:
    return pow(x, 2)


def reciprocal(x: Any, /) -> Array:
    return Array(1 / sensitive_float(x))


def rsqrt(x: Any, /) -> Array:
    node = sensitive_float(x)
    return Array((1 / ops.SQRT(node.wide())).astype(node.dtype))


def pow(x1: Any, x2: Any, /) -> Array:
    """Integer powers wrap. With a negative exponent in an array they are 0, unless the base is 1 or -1."""
    if modes.autocast is not None:
        x1, x2 = (Array(x._value.wide()) if isinstance(x, Array) else x for x in (x1, x2))
    x2 = x2.item() if isinstance(x2, np.integer) else x2
    if x2.__class__ not in (int, float):
        return arithmetic(lambda base, exponent: ops.POWER(_counted(base), _counted(exponent)), x1, x2)
    # Only its kind counts in promotion: the exponent need not fit the base's dtype.
    base = _counted(promoted(x1, x2.__class__())[0])
    if not is_integer(base.dtype):
        return Array(number_power(base, x2))
    if x2 < 0:
        raise ArgumentError("pow: an integer base needs an exponent of 0 or more. Cast it to a float.")
    return Array(whole_power(base, int(x2)))


def _counted(x: Node) -> Node:
    return x.astype(int64) if x.dtype is bool_ else x


def _rounding(round_float: Callable[[Node], Node], x: Any) -> Array:
    node = as_node(x)
    return Array(round_float(node) if is_inexact(node.dtype) else node)


def floor(x: Any, /) -> Array:
    return _rounding(ops.FLOOR, x)


def ceil(x: Any, /) -> Array:
    return _rounding(lambda node: -ops.FLOOR(-node), x)


def trunc(x: Any, /) -> Array:
    return _rounding(lambda node: ops.WHERE(node < 0, -ops.FLOOR(-node), ops.FLOOR(node)), x)


def round(x: Any, /, decimals: int = 0) -> Array:
    """Ties go to even. As in NumPy, other `decimals` scale by a power of ten, round, and scale back."""
    node, decimals = as_node(x), as_integer(decimals, "round: decimals")
    if decimals == 0 or (decimals > 0 and not is_inexact(node.dtype)):
        return _rounding(ops.ROUND, Array(node))
    if is_complex(node.dtype):
        re, im = (round(Array(part(node)), decimals)._value for part in (parts.real, parts.imag))
        return Array(parts.complex_of(re, im))
    if not is_float(node.dtype):
        return _to_multiple(Array(node), 10 ** min(-decimals, 20))
    wide = Array(node.wide())
    scale = float(10 ** min(decimals if decimals > 0 else -decimals, int(math.log10(np.finfo(wide.dtype).max))))
    rounded = round(wide * scale) / scale if decimals > 0 else round(wide / scale) * scale
    return where(isfinite(wide * scale) if decimals > 0 else True, rounded, stop_gradient(wide)).astype(node.dtype)


def _to_multiple(x: Array, unit: int) -> Array:
    wide = x if x.dtype is uint64 else x.astype(int64)
    if unit > limits(wide.dtype)[1]:
        return Array(x._value.filled(0))
    count, rest = wide // unit, wide % unit
    goes_up = (rest > unit // 2) | ((rest == unit // 2) & (count % 2 == 1))
    return ((count + goes_up) * unit).astype(x.dtype)


def sign(x: Any, /) -> Array:
    node = as_node(x)
    if is_complex(node.dtype):
        return Array(complex_functions.sign(node))
    node = ops.STOP_GRADIENT(node)
    rest = node if node.dtype.kind == "u" else ops.WHERE(node < 0, -1, node)
    return Array(ops.WHERE(node > 0, 1, ops.WHERE(node.equals(0), 0, rest)))


def real(x: Any, /) -> Array:
    return view_of(Array(parts.real(as_node(x))), x)


def imag(x: Any, /) -> Array:
    return view_of(Array(parts.imag(as_node(x))), x)


def conj(x: Any, /) -> Array:
    return Array(parts.conj(as_node(x)))


def isnan(x: Any, /) -> Array:
    return not_equal(x, x)


def _sizes_of_parts(x: Any) -> list[Node]:
    node = as_float(x).wide()  # One float8 has no infinity to compare with.
    return [ops.ABS(part) for part in ((parts.real(node), parts.imag(node)) if is_complex(node.dtype) else (node,))]


def isinf(x: Any, /) -> Array:
    return Array(functools.reduce(ops.BITWISE_OR, [size.equals(math.inf) for size in _sizes_of_parts(x)]))


def isfinite(x: Any, /) -> Array:
    return Array(functools.reduce(ops.BITWISE_AND, [size < math.inf for size in _sizes_of_parts(x)]))


def bitwise_invert(x: Any, /) -> Array:
    node = as_node(x)
    check_dtype("bitwise_invert", node.dtype, (int64, *INTEGERS, bool_))
    return Array(~node)


def _logical(op: Op, x1: Any, x2: Any) -> Array:
    return Array(op(*(as_node(x, device_among(x1, x2)).astype(bool_) for x in (x1, x2))))


def logical_and(x1: Any, x2: Any, /) -> Array:
    return _logical(ops.BITWISE_AND, x1, x2)


def logical_or(x1: Any, x2: Any, /) -> Array:
    return _logical(ops.BITWISE_OR, x1, x2)


def logical_xor(x1: Any, x2: Any, /) -> Array:
    return _logical(ops.BITWISE_XOR, x1, x2)


def logical_not(x: Any, /) -> Array:
    return Array(~as_node(x).astype(bool_))


@overload
def where(condition: Any, /) -> tuple[Array, ...]: ...
@overload
def where(condition: Any, x1: Any, x2: Any, /) -> Array: ...
def where(condition: Any, x1: Any = None, x2: Any = None, /) -> Any:
    """Given only the condition, it is the same as `nonzero`."""
    if x1 is None and x2 is None:
        return Array(as_node(condition)).nonzero()
    chosen = as_node(condition, device_among(x1, x2, condition)).astype(bool_)
    _, a, b = promoted(Array(chosen), x1, x2)
    return Array(ops.WHERE(chosen, a, b))


def clip(x: Any, /, min: Any = None, max: Any = None) -> Array:
    """The gradient passes wherever `x` lies within the bounds, ends included."""
    result = Array(as_node(x))
    if is_integer(result.dtype):  # A bound beyond the dtype's range holds already, as in `clip(bytes, 0, 256)`.
        least, most = limits(result.dtype)
        min = None if min.__class__ is int and min < least else min
        max = None if max.__class__ is int and max > most else max
    for bound, beyond in ((min, less), (max, greater)):
        if bound is not None:
            outside = beyond(result, bound)
            result = where(outside if bound.__class__ is int else outside | (bound != bound), bound, result)
    return result
