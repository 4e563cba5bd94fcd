"""Functions of Python floats that give the same bits on every machine, as those of the C library need not.

They serve in every mode, so that a model or a schedule made before `pg.exact()` is entered is as good as any.
"""

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from decimal import Context

_BITS = 96  # Of the fixed-point sums, which leaves over 40 to spare.
_LOG_TWO = 0.6931471805599453
_SATURATED_ERF = 6


@functools.cache
def _decimals() -> "Context":
    import decimal

    return decimal.Context(30, decimal.ROUND_HALF_EVEN, -999_999, 999_999, traps=[])


def power(base: float, exponent: float) -> float:
    if exponent == 0 or base == 1:
        return 1.0
    return _power(float(base), float(exponent))


@functools.lru_cache(64)  # An optimizer asks for the last step's again.
def _power(base: float, exponent: float) -> float:
    context = _decimals()
    return float(context.power(*map(context.create_decimal_from_float, (base, exponent))))


def cos(x: float) -> float:
    """Of an angle of a few radians."""
    square, total = int(math.ldexp(x, _BITS)) ** 2 >> _BITS, 0
    term, n = 1 << _BITS, 0
    while term:
        total, n = total - term if n & 2 else total + term, n + 2
        term = (term * square >> _BITS) // (n * n - n)
    return total / (1 << _BITS)


def erf(x: float) -> float:
    """Within a few units in the last place."""
    if not abs(x) < _SATURATED_ERF:
        return math.copysign(1.0, x)
    square, total = int(math.ldexp(x, _BITS)) ** 2 >> _BITS, 0
    term, n = 1 << _BITS, 0
    while term:
        total, n = total + (-1) ** n * (term // (2 * n + 1)), n + 1
        term = (term * square >> _BITS) // n
    return total / (1 << _BITS) * x * (2 / math.sqrt(math.pi))


def powers(bases: np.ndarray, exponent: float) -> np.ndarray:
    """Of bases from 0 to 1 and a positive exponent: far quicker than `power`, and good to about 14 digits."""
    fraction, twos = np.frexp(bases)
    ratio, series = (fraction - 1) / (fraction + 1), np.zeros_like(bases)
    for n in range(37, 0, -2):  # The logarithm is twice the inverse hyperbolic tangent of the ratio.
        series = series * ratio * ratio + 1 / n
    logs = (2 * ratio * series / _LOG_TWO + twos) * exponent
    rest, series = (logs - np.rint(logs)) * _LOG_TWO, np.ones_like(bases)
    for n in range(16, 0, -1):
        series = series * rest / n + 1
    return np.where((bases == 0) | (bases == 1), bases, np.ldexp(series, np.rint(logs).astype(np.int32)))
