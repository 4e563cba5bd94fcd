"""Powers of floats and of integers."""

import math

from parigrad.core.dtypes import is_float, unsigned_like
from parigrad.ir.elementary.exponentials import fine_exp
from parigrad.ir.elementary.floats import is_finite, like, rarely, size_of, times_sign_of
from parigrad.ir.elementary.logarithms import fine_log
from parigrad.ir.elementary.pairs import Pair
from parigrad.ir.kernel import Value

_ORDINARY_BITS = 4  # Of an integer exponent. Any others take a loop.


def _is_whole(x: Value) -> Value:
    return x.builder.apply("floor", x).equals(x)


def _is_odd(x: Value) -> Value:
    return _is_whole(x) ^ (_is_whole(x) & _is_whole(0.5 * x))


def float_power(base: Value, exponent: Value, low: Value | None = None) -> Value:
    """`base ** (exponent + low)`, with the special cases of C's pow."""
    size, is_whole, is_odd = size_of(base), _is_whole(exponent), _is_odd(exponent)
    if low is not None:
        is_whole = is_whole & _is_whole(low)
        is_odd = is_whole & (is_odd ^ _is_odd(low))
    result = fine_exp(fine_log(size).times(exponent if low is None else Pair(exponent, low)))
    is_ordinary = (size > 0) & is_finite(size) & is_finite(exponent)
    limit = ((size > 1) ^ (exponent > 0)).select(like(base, 0), math.inf)
    result = size.equals(1).select(1, is_ordinary.select(result, limit))
    is_real = is_whole | (base >= 0) | base.equals(-math.inf)
    result = (is_real & base.equals(base) & exponent.equals(exponent)).select(result, math.nan)
    return (exponent.equals(0) | base.equals(1)).select(1, is_odd.select(times_sign_of(base, result), result))


def _take_bit(result: Value, square: Value, exponent: Value) -> tuple[Value, Value, Value]:
    return (exponent & 1).equals(0).select(result, result * square), square * square, exponent >> 1


def _take_other_bits(*state: Value) -> list[Value]:
    builder = state[0].builder
    variables = [builder.variable(value) for value in state]
    with builder.loop(_ORDINARY_BITS, 8 * state[0].dtype.itemsize, _ORDINARY_BITS):
        for variable, value in zip(variables, _take_bits(*(variable.get() for variable in variables)), strict=True):
            variable.set(value)
    return [variable.get() for variable in variables]


def _take_bits(*state: Value) -> tuple[Value, ...]:
    for _ in range(_ORDINARY_BITS):
        state = _take_bit(*state)
    return state


def _integer_power(base: Value, exponent: Value) -> Value:
    unsigned = unsigned_like(base.dtype)
    state = _take_bits(base.builder.const(1, unsigned), base.bitcast(unsigned), exponent.bitcast(unsigned))
    result = rarely(state[2].differs(0), _take_other_bits, *state)[0].bitcast(base.dtype)
    if base.dtype.kind == "u":
        return result
    return ((exponent < 0) & base.differs(1) & base.differs(-1)).select(0, result)


def power(base: Value, exponent: Value) -> Value:
    return float_power(base, exponent) if is_float(base.dtype) else _integer_power(base, exponent)
