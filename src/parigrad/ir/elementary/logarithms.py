"""Logarithms, and the functions that are made of them."""

import math
from fractions import Fraction

from parigrad.core.dtypes import float32
from parigrad.ir.elementary import coefficients
from parigrad.ir.elementary.coefficients import LN2, LN10
from parigrad.ir.elementary.exponentials import LN2_PIECES, fine_exp
from parigrad.ir.elementary.floats import (
    format_of,
    is_finite,
    like,
    multiply_add,
    pieces,
    polynomial,
    size_of,
    split,
    times_sign_of,
    to_float,
)
from parigrad.ir.elementary.pairs import Pair, constant_pair, exact_product, exact_sum, ordered_sum
from parigrad.ir.kernel import Value

# log(1 + f) = f + f**2 P(f): a minimax fit, which spares float32 a division.
_LOG = (-0.5, 0.3333333, -0.25000823, 0.2000125, -0.16623315, 0.1420126, -0.13160165, 0.12764932, -0.076385595)


def _reduced(x: Value) -> tuple[Value, Value]:
    """The f and the power of x = (1 + f) * 2**power, with 1 + f from sqrt(1/2) to sqrt(2)."""
    factor, power = split(x, math.sqrt(0.5))
    return factor - 1, to_float(power, x.dtype)


def _slope(f: Value) -> Value:
    """The t of log(1 + f) = f + t * f."""
    if f.dtype is float32:
        return polynomial(f, _LOG) * f
    s = f / (2 + f)  # log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    square = s * s
    return multiply_add(polynomial(square, coefficients.ATANH[f.dtype]) * square, 1 - s, -s)


def _with_ends(x: Value, result: Value) -> Value:
    """`result` where x is positive and finite, else the logarithm of x."""
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log(x: Value) -> Value:
    fma, (f, power), (high, low) = x.builder.fma, _reduced(x), LN2_PIECES[x.dtype]
    return _with_ends(x, fma(power, high, fma(power, low, fma(_slope(f), f, f))))


def _log_to_base(x: Value, log_of_base: Fraction) -> Value:
    fma, (f, power) = x.builder.fma, _reduced(x)
    high, low = pieces(LN2 / log_of_base, x.dtype, spare_bits=11)
    rest = Pair(f, _slope(f) * f).times(constant_pair(x, 1 / log_of_base))
    total = ordered_sum(power * high, rest.high)
    return _with_ends(x, total.high + (total.low + fma(power, low, rest.low)))


def log2(x: Value) -> Value:
    return _log_to_base(x, LN2)


def log10(x: Value) -> Value:
    return _log_to_base(x, LN10)


def _log_of_pair(x: Pair, doublings: Value | None = None) -> Pair:
    """The logarithm of `x * 2**doublings`, for a positive finite x."""
    fma, (f, power), (high, low) = x.high.builder.fma, _reduced(x.high), LN2_PIECES[x.high.dtype]
    power = power if doublings is None else power + doublings
    total = ordered_sum(power * high, f)
    return Pair(total.high, multiply_add(_slope(f), f, fma(power, low, x.low / x.high) + total.low))


def fine_log(x: Value) -> Pair:
    """For a positive finite x, with enough extra bits that any multiple of it in the range of exp is still accurate."""
    (f, power), (high, low) = _reduced(x), LN2_PIECES[x.dtype]
    s = Pair(f, like(x, 0)).over(ordered_sum(like(x, 2), f))  # log(1 + f) = 2 atanh(s)
    square, third = s.times(s), constant_pair(x, Fraction(1, 3))
    series = ordered_sum(third.high, polynomial(square.high, coefficients.FINE_ATANH[x.dtype]) * square.high)
    tail = square.times(s).times(Pair(series.high, series.low + third.low))
    atanh = ordered_sum(s.high, tail.high)
    total = Pair(power * high, like(x, 0)).plus(Pair(2 * atanh.high, 2 * (atanh.low + s.low + tail.low)))
    return ordered_sum(total.high, x.builder.fma(power, low, total.low))


def log1p(x: Value) -> Value:
    total = exact_sum(like(x, 1), x)
    return x.equals(0).select(x, _with_ends(total.high, _log_of_pair(total).rounded()))


def logaddexp(a: Value, b: Value) -> Value:
    large, small = (a > b).select(a, b), (a > b).select(b, a)
    gap = exact_sum(small, -large)
    result = _log_of_pair(ordered_sum(like(a, 1), fine_exp(gap))).plus(large).rounded()
    unordered = a.differs(a) | b.differs(b)
    return unordered.select(math.nan, (is_finite(large) & is_finite(gap.high)).select(result, large + 0))


def _log_of_sum_with_root(x: Value, offset: int) -> Value:
    """log(x + sqrt(x**2 + offset)), for x of 0 or more."""
    is_huge = x > 2 / format_of(x).tiny  # Then it is log(2 x), and the square may overflow.
    square = exact_product(x, x).plus(like(x, offset))
    total = ordered_sum(*ordered_sum(*square).root().plus(x))
    total = Pair(is_huge.select(x, total.high), is_huge.select(0, total.low))
    return (x < math.inf).select(_log_of_pair(total, is_huge.select(like(x, 1), 0)).rounded(), x)


def asinh(x: Value) -> Value:
    size = size_of(x)
    return (size < format_of(x).tiny).select(x, times_sign_of(x, _log_of_sum_with_root(size, 1)))


def acosh(x: Value) -> Value:
    return (x >= 1).select(_log_of_sum_with_root(x, -1), math.nan)


def atanh(x: Value) -> Value:
    size, one = size_of(x), like(x, 1)
    ratio = ordered_sum(*ordered_sum(one, size).over(ordered_sum(one, -size)))
    result = (size < 1).select(0.5 * _log_of_pair(ratio).rounded(), size.equals(1).select(like(x, math.inf), math.nan))
    return (size < format_of(x).tiny).select(x, times_sign_of(x, result))
