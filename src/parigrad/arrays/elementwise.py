"""Elementwise functions. Operands broadcast and promote."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_float, as_node, device_among, promoted
from parigrad.core.dtypes import INTEGERS, bool_, float64, int64, is_float, is_integer, limits
from parigrad.core.errors import ArgumentError
from parigrad.ops import elementwise as ops
from parigrad.ops.registry import Node, Op, check_dtype

__all__ = [
    "abs", "add", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "ceil", "clip", "cos", "divide", "equal", "erf", "exp", "floor", "floor_divide", "greater",
    "greater_equal", "isfinite", "isinf", "isnan", "less", "less_equal", "log", "log1p", "logical_and", "logical_not",
    "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative", "not_equal", "pow", "reciprocal",
    "remainder", "round", "rsqrt", "sigmoid", "sign", "sin", "sqrt", "square", "stop_gradient", "subtract", "tanh",
    "where",
]  # fmt: skip

_SHORT_POWERS = (-1, -0.5, 0, 0.5, 1, 2, 3)
_MOST_MULTIPLIED_POWER = 64


def _named(function: Callable[..., Array], op: Op) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = op.name
    return function


def _unary(op: Op, floating: bool = True) -> Callable[[Any], Array]:
    return _named(lambda x, /: Array(op(*promoted(x, floating=floating))), op)


def _binary(op: Op, floating: bool = False) -> Callable[[Any, Any], Array]:
    return _named(lambda x1, x2, /: Array(op(*promoted(x1, x2, floating=floating))), op)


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
        return Array(op(*promoted(x1, x2)))

    return _named(compare, op)


def _arithmetic(op: Op, for_bool: Op) -> Callable[[Any, Any], Array]:
    def apply(x1: Any, x2: Any, /) -> Array:
        a, b = promoted(x1, x2)
        return Array((for_bool if a.dtype is bool_ else op)(a, b))

    return _named(apply, op)


add, multiply = _arithmetic(ops.ADD, ops.BITWISE_OR), _arithmetic(ops.MULTIPLY, ops.BITWISE_AND)
subtract, divide = _binary(ops.SUBTRACT), _binary(ops.DIVIDE, floating=True)
maximum, minimum = _binary(ops.MAXIMUM), _binary(ops.MINIMUM)
bitwise_and, bitwise_or, bitwise_xor = _binary(ops.BITWISE_AND), _binary(ops.BITWISE_OR), _binary(ops.BITWISE_XOR)
bitwise_left_shift, bitwise_right_shift = _binary(ops.LEFT_SHIFT), _binary(ops.RIGHT_SHIFT)
less, less_equal = _comparison(ops.LESS), _comparison(ops.LESS_EQUAL)
equal, not_equal = _comparison(ops.EQUAL), _comparison(ops.NOT_EQUAL)
negative, abs = _unary(ops.NEGATIVE, floating=False), _unary(ops.ABS, floating=False)
sqrt, exp, log = _unary(ops.SQRT), _unary(ops.EXP), _unary(ops.LOG)
tanh, erf, sigmoid = _unary(ops.TANH), _unary(ops.ERF), _unary(ops.SIGMOID)
sin, cos, log1p = _unary(ops.SIN), _unary(ops.COS), _unary(ops.LOG1P)
stop_gradient = _unary(ops.STOP_GRADIENT, floating=False)


def greater(x1: Any, x2: Any, /) -> Array:
    return less(x2, x1)


def greater_equal(x1: Any, x2: Any, /) -> Array:
    return less_equal(x2, x1)


def floor_divide(x1: Any, x2: Any, /) -> Array:
    return Array(ops.FLOOR_DIVIDE(*promoted(x1, x2)))


def remainder(x1: Any, x2: Any, /) -> Array:
    return Array(ops.REMAINDER(*promoted(x1, x2)))


def square(x: Any, /) -> Array:
    return pow(x, 2)


def reciprocal(x: Any, /) -> Array:
    return Array(1 / as_float(x))


def rsqrt(x: Any, /) -> Array:
    node = as_float(x)
    return Array((1 / ops.SQRT(node.wide())).astype(node.dtype))


def _whole_power(base: Node, exponent: int) -> Node:
    result = None
    while exponent:
        if exponent & 1:
            result = base if result is None else result * base
        base, exponent = base * base, exponent >> 1
    return base.filled(1) if result is None else result


def pow(x1: Any, x2: Any, /) -> Array:
    x2 = x2.item() if isinstance(x2, np.integer) else x2
    base, exponent = promoted(x1, x2)
    if not is_float(base.dtype):
        if type(x2) is not int or x2 < 0:
            raise ArgumentError(
                "pow: an integer base needs a Python integer exponent of 0 or more. Cast it to a float."
            )
        return Array(_whole_power(base.astype(int64) if base.dtype is bool_ else base, x2))
    if type(x2) not in (int, float):
        return Array(ops.POWER(base, exponent))
    # Repeated multiplication gathers rounding errors, which float64 keeps below the last place of a narrower result.
    if x2 in _SHORT_POWERS:
        wide = base.wide()
    elif base.dtype is not float64 and builtins.abs(x2) <= _MOST_MULTIPLIED_POWER and x2 % 1 == 0:
        wide = base.astype(float64)
    else:  # The exponent is not rounded to the base's dtype, where an odd one could become even.
        return Array(ops.POWER(base.astype(float64), x2).astype(base.dtype))
    result = ops.SQRT(wide) if x2 % 1 else _whole_power(wide, int(builtins.abs(x2)))
    return Array((1 / result if x2 < 0 else result).astype(base.dtype))


def _rounding(round_float: Callable[[Node], Node], x: Any) -> Array:
    node = as_node(x)
    return Array(round_float(node) if is_float(node.dtype) else node)


def floor(x: Any, /) -> Array:
    return _rounding(ops.FLOOR, x)


def ceil(x: Any, /) -> Array:
    return _rounding(lambda node: -ops.FLOOR(-node), x)


def round(x: Any, /) -> Array:
    """Ties go to even."""
    return _rounding(ops.ROUND, x)


def sign(x: Any, /) -> Array:
    node = ops.STOP_GRADIENT(as_node(x))
    return Array(ops.WHERE(node > 0, 1, node if node.dtype.kind == "u" else ops.WHERE(node < 0, -1, node)))


def isnan(x: Any, /) -> Array:
    return not_equal(x, x)


def isinf(x: Any, /) -> Array:
    return Array(ops.ABS(as_float(x)).equals(math.inf))


def isfinite(x: Any, /) -> Array:
    return Array(ops.ABS(as_float(x)) < math.inf)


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


def where(condition: Any, x1: Any, x2: Any, /) -> Array:
    chosen = as_node(condition, device_among(x1, x2, condition)).astype(bool_)
    _, a, b = promoted(Array(chosen), x1, x2)
    return Array(ops.WHERE(chosen, a, b))


def clip(x: Any, /, min: Any = None, max: Any = None) -> Array:
    """The gradient passes wherever `x` lies within the bounds, ends included."""
    result = Array(as_node(x))
    if is_integer(result.dtype):  # A bound beyond the dtype's range holds already, as in `clip(bytes, 0, 256)`.
        least, most = limits(result.dtype)
        min = None if type(min) is int and min < least else min
        max = None if type(max) is int and max > most else max
    for bound, beyond in ((min, less), (max, greater)):
        if bound is not None:
            outside = beyond(result, bound)
            result = where(outside if type(bound) is int else outside | (bound != bound), bound, result)
    return result
