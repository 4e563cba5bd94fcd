"""The exponential, and the functions that are made of it."""

import math

from parigrad.core.dtypes import float32, float64
from parigrad.ir.elementary import coefficients
from parigrad.ir.elementary.coefficients import LN2
from parigrad.ir.elementary.floats import (
    bits_of,
    format_of,
    like,
    multiply_add,
    pieces,
    polynomial,
    scaled,
    size_of,
    times_sign_of,
    two_to,
)
from parigrad.ir.elementary.pairs import Pair, constant_pair, ordered_sum
from parigrad.ir.kernel import Value

# The first piece has few enough bits that its multiple by an exponent is exact.
LN2_PIECES = {float32: pieces(LN2, float32, spare_bits=9), float64: pieces(LN2, float64, spare_bits=12)}
_VANISHES = {float32: -104, float64: -746}
_OVERFLOWS = {float32: 90, float64: 711}  # Even after halving.
_FLAT = {float32: 10, float64: 20}  # tanh is 1 from here on, and expm1 is -1 from twice as far down.

# Networks spend their time in these float32 functions, so they have minimax fits that are as short as can be.
_EXP = {
    float32: (1.0, 1.0, 0.49999994, 0.16666521, 0.041668266, 0.008368676, 0.0013820743),
    float64: (1.0, 1.0, *coefficients.EXP[float64]),
}
_TANH = {float32: (-0.33333284, 0.13331486, -0.053743172, 0.020649709, -0.005716203), **coefficients.TANH}
_ERF = {
    float32: (0.12837917, -0.3761263, 0.11283618, -0.026855126, 0.005190734, -0.00080307614, 7.920368e-05),
    **coefficients.ERF,
}
_LOG_ERFC = (-0.12869716, -0.6349583, -0.10654902, 0.024025403, -0.0037645958, 0.00035231313, -1.41316605e-05)


def _reduced(x: Value) -> tuple[Value, Value, Value]:
    """The multiple of ln 2 nearest to x, as a float and in the low bits of a word, and x less its first piece."""
    fma, rounder = x.builder.fma, format_of(x).rounder
    shifted = fma(x, math.log2(math.e), rounder)
    power = shifted - rounder
    return power, bits_of(shifted), fma(power, -LN2_PIECES[x.dtype][0], x)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """exp(x) as a factor near 1, and a word whose low bits hold the power of two."""
    power, word, rest = _reduced(x)
    return polynomial(x.builder.fma(power, -LN2_PIECES[x.dtype][1], rest), _EXP[x.dtype]), word


def _exp_normal(x: Value) -> Value:
    """Where the result is a normal number."""
    factor, power = _exp_parts(x)
    return factor * two_to(power, x.dtype)


def _fine_parts(x: Value, low: Value | None = None) -> tuple[Pair, Value]:
    """As `_exp_parts` for `x + low`, with the factor less 1, and to a fraction of a rounding error."""
    power, word, high = _reduced(x)
    low = x.builder.fma(power, -LN2_PIECES[x.dtype][1], 0 if low is None else low)
    rest = high + low
    return Pair(high, multiply_add(polynomial(rest, coefficients.EXP[x.dtype]) * rest, rest, low)), word


def _added(first: Value, rest: Pair) -> Value:
    total = ordered_sum(first, rest.high)
    return total.high + (total.low + rest.low)


def fine_exp(x: Pair) -> Value:
    """Exact where the result is a float. `low` may be anything when `high` is out of range."""
    vanishes, overflows = x.high < _VANISHES[x.high.dtype], x.high > _OVERFLOWS[x.high.dtype]
    outside = vanishes | overflows
    rest, power = _fine_parts(outside.select(0, x.high), outside.select(0, x.low))
    return vanishes.select(0, overflows.select(math.inf, scaled(_added(like(x.high, 1), rest), power)))


def exp(x: Value) -> Value:
    # Lanes that give 0 compute exp(0) instead: underflow takes a slow path on x86, and masks make it common.
    vanishes = x < _VANISHES[x.dtype]
    return vanishes.select(0, scaled(*_exp_parts(vanishes.select(0, x.minimum(_OVERFLOWS[x.dtype])))))


def exp_of_weight(x: Value) -> Value:
    """A cheaper float32 exp for softmax weights: x is at most about 0, and results below 1e-37 become 0."""
    vanishes = x < -87
    return vanishes.select(0, _exp_normal(vanishes.select(0, x)))


def exp2(x: Value) -> Value:
    return fine_exp(constant_pair(x, LN2).times(x))


def expm1(x: Value) -> Value:
    rest, power = _fine_parts(x.maximum(-2 * _FLAT[x.dtype]).minimum(_OVERFLOWS[x.dtype]))
    # 2**power * (1 - 2**-power + rest). For large powers the second term no longer counts.
    form = format_of(x)
    unit = (x > 4 * _FLAT[x.dtype]).select(0, two_to(-power, x.dtype))
    first = ordered_sum(like(x, 1), -unit)
    result = scaled(_added(first.high, Pair(rest.high, rest.low + first.low)), power)
    return (size_of(x) < 2.0 ** -(form.fraction_bits + 1)).select(x, result)


def _half_exp(size: Value) -> Value:
    rest, power = _fine_parts(size.minimum(_OVERFLOWS[size.dtype]))
    return scaled(_added(like(size, 1), rest), power - 1)


def cosh(x: Value) -> Value:
    half = _half_exp(size_of(x))
    return half + 0.25 / half


def sinh(x: Value) -> Value:
    size = size_of(x)
    half, square = _half_exp(size), size * size
    near = multiply_add(polynomial(square, coefficients.SINH[x.dtype]) * square, size, size)
    return times_sign_of(x, (size < 1).select(near, half - 0.25 / half))


def tanh(x: Value) -> Value:
    size = size_of(x).minimum(_FLAT[x.dtype])
    square = size * size
    near = x.builder.fma(polynomial(square, _TANH[x.dtype]) * square, size, size)
    return times_sign_of(x, (size < 0.625).select(near, 1 - 2 / (_exp_normal(size + size) + 1)))


def erf(x: Value) -> Value:
    fma = x.builder.fma
    size = size_of(x).minimum(4 if x.dtype is float32 else 6)
    near = fma(polynomial(size * size, _ERF[x.dtype]), size, size)
    if x.dtype is float32:
        complement = _exp_normal(fma(polynomial(size, _LOG_ERFC), size, -size))
    else:
        complement = _exp_normal(-(size * size)) * polynomial((size - 1) / (size + 3), coefficients.ERFC[x.dtype])
    return times_sign_of(x, (size < 1).select(near, 1 - complement))


def sigmoid(x: Value) -> Value:
    fma = x.builder.fma
    small = exp(-size_of(x))
    top, inverse = (x < 0).select(small, 1), 1 / (1 + small)
    guess = top * inverse
    # One correction by the residual top - guess * (1 + small), which undoes the rounding of that sum.
    return fma(fma(-guess, small, top - guess), inverse, guess)
