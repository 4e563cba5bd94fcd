"""Elementary functions of float32, written once in the IR so that they vectorise and agree on every device.

Each is within 2 ULP over its whole range. The coefficients are minimax fits, lowest power first.
"""

import math
from collections.abc import Sequence

from parigrad.core.dtypes import float32, int32, uint32
from parigrad.kernels.ir import Value

_LN2_HIGH = 0.693145751953125  # Few enough bits that a multiple of it by an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.
_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.041668266, 0.008368676, 0.0013820743)
_LOG = (-0.5, 0.3333333, -0.25000823, 0.2000125, -0.16623315, 0.1420126, -0.13160165, 0.12764932, -0.076385595)
_TANH = (-0.33333284, 0.13331486, -0.053743172, 0.020649709, -0.005716203)
_ERF = (0.12837917, -0.3761263, 0.11283618, -0.026855126, 0.005190734, -0.00080307614, 7.920368e-05)
_LOG_ERFC = (-0.12869716, -0.6349583, -0.10654902, 0.024025403, -0.0037645958, 0.00035231313, -1.41316605e-05)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.builder.const(coefficients[-1], float32)
    for coefficient in coefficients[-2::-1]:
        total = x.builder.fma(total, x, coefficient)
    return total


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """exp(x) as a factor near 1, and a word whose low bits hold the power of two."""
    fma = x.builder.fma
    shifted = fma(x, math.log2(math.e), _ROUNDER)
    power = shifted - _ROUNDER
    return _polynomial(fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x)), _EXP), shifted.bitcast(uint32)


def _two_to(power: Value) -> Value:
    return ((power << 23) + (127 << 23)).bitcast(float32)


def _exp_normal(x: Value) -> Value:
    """For x from -87 to 88, where the result is a normal number."""
    factor, power = _exp_parts(x)
    return factor * _two_to(power)


def exp(x: Value) -> Value:
    # Lanes that give 0 compute exp(0) instead: underflow takes a slow path on x86, and masks make it common.
    vanishes = x < -104
    factor, power = _exp_parts(vanishes.select(0, x.minimum(89)))
    half = power >> 1  # Two steps, so that subnormal results round once and large ones reach infinity.
    return vanishes.select(0, factor * _two_to(half) * _two_to(power - half))


def exp_of_weight(x: Value) -> Value:
    """A cheaper exp for softmax weights: x is at most about 0, and results below 1e-37 become 0."""
    vanishes = x < -87
    return vanishes.select(0, _exp_normal(vanishes.select(0, x)))


def log(x: Value) -> Value:
    fma = x.builder.fma
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**23, x).bitcast(uint32)
    exponent = (bits - 0x3F3504F3).bitcast(int32) >> 23  # Leaves a fraction from sqrt(1/2) to sqrt(2).
    f = (bits - (exponent.bitcast(uint32) << 23)).bitcast(float32) - 1
    power = subnormal.select(exponent - 23, exponent).convert(float32)
    result = fma(power, _LN2_HIGH, fma(power, _LN2_LOW, fma(_polynomial(f, _LOG) * f, f, f)))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def _with_sign_of(x: Value, size: Value) -> Value:
    return (size.bitcast(uint32) | (x.bitcast(uint32) & 0x80000000)).bitcast(float32)


def tanh(x: Value) -> Value:
    size = x.builder.apply("abs", x).minimum(10)
    square = size * size
    near = x.builder.fma(_polynomial(square, _TANH) * square, size, size)
    return _with_sign_of(x, (size < 0.625).select(near, 1 - 2 / (_exp_normal(size + size) + 1)))


def erf(x: Value) -> Value:
    fma = x.builder.fma
    size = x.builder.apply("abs", x).minimum(4)
    near = fma(_polynomial(size * size, _ERF), size, size)
    far = 1 - _exp_normal(fma(_polynomial(size, _LOG_ERFC), size, -size))
    return _with_sign_of(x, (size < 1).select(near, far))


def sigmoid(x: Value) -> Value:
    fma = x.builder.fma
    small = exp(-x.builder.apply("abs", x))
    top, inverse = (x < 0).select(small, 1), 1 / (1 + small)
    guess = top * inverse
    # One correction by the residual top - guess * (1 + small), which undoes the rounding of that sum.
    return fma(fma(-guess, small, top - guess), inverse, guess)
