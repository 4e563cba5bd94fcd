"""The gamma, error and modified Bessel functions, as composites that fuse like any elementwise arithmetic."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.core.dtypes import float64
from parigrad.graph.op import Node, Op
from parigrad.graph.samples import positive, sample, values
from parigrad.graph.schema import BOOL, integer
from parigrad.ops import special_series as series
from parigrad.ops.elementary import FMA, TAN
from parigrad.ops.elementwise import ABS, COPYSIGN, ERF, EXP, FLOOR, LOG, LOG1P, POWER, ROUND, SIN, SQRT, WHERE, chained
from parigrad.ops.layers import define_layer
from parigrad.ops.sources import iota

# B(2), B(4) and so on.
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330
_SHIFT = 9  # From about here on, the series in those numbers are good to float64's precision.
_ERF_SLOPE = 2 / math.sqrt(math.pi)  # At zero.
_WINITZKI = 0.147  # The constant of his approximation to erfinv, which is good to 0.2%.


def _function(name: str, formula: Callable[..., Node], slope: Callable[..., Node], **rules: Any) -> Op:
    """`formula(x)` gets float32 or wider, and so does `slope(x)`, its derivative."""
    return define_layer(
        name,
        lambda x, **attrs: formula(x.wide(), **attrs).astype(x.dtype),
        operands="x",
        vjp=lambda grad, out, x, **attrs: (chained(grad, slope(x.wide(), **attrs)),),
        **rules,
    )


def _each(function: Callable[[float], float]) -> Callable[[np.ndarray], np.ndarray]:
    """A reference from a function of Python's, which raises outside its domain."""

    def total(x: float) -> float:
        try:
            return function(x)
        except (ValueError, OverflowError):
            return math.inf

    return np.vectorize(total, otypes=[float])


def _chebyshev(t: Node, terms: Sequence[float]) -> Node:
    """By Clenshaw's recurrence, without the terms that the dtype cannot see."""
    count = len(terms) if t.dtype is float64 else max(n for n, term in enumerate(terms) if abs(term) > 2**-27) + 1
    twice, total, previous = t * 2, t.filled(terms[count - 1]), t.filled(0)
    for term in terms[count - 2 : 0 : -1]:
        total, previous = twice * total + (term - previous), total
    return t * total - previous + terms[0]


def _of_positive(x: Node, terms: Sequence[float]) -> Node:
    return _chebyshev(WHERE(x.equals(math.inf), 1, (x - series.PIVOT) / (x + series.PIVOT)), terms)


def _bernoulli_sum(x: Node, divisor: Callable[[int], int]) -> Node:
    """The sum of B(n) / (divisor(n) * x ** (n - 2)) for n = 2, 4 and so on."""
    step, total = 1 / (x * x), x.filled(0)
    for n in range(2 * len(_BERNOULLI) if x.dtype is float64 else 8, 0, -2):
        total = total * step + _BERNOULLI[n // 2 - 1] / divisor(n)
    return total


def _lgamma(x: Node) -> Node:
    """A small argument is moved to within a half of 2, which keeps the zeros at 1 and 2 exact."""
    size = ABS(x)
    whole = ROUND(size)
    rest = size - whole
    product = WHERE(whole.equals(0), size * (1 + size), WHERE(whole.equals(1), size, 1))
    for k in range(2, _SHIFT):
        product = product * WHERE(whole > k, rest + k, 1)
    is_small = whole <= _SHIFT
    log = LOG(WHERE(is_small, product, size))
    small = rest * _chebyshev(rest * 2, series.LGAMMA) + WHERE(whole < 2, -log, log)
    large = (size - 0.5) * (log - 1) + (math.log(2 * math.pi) - 1) / 2
    of_size = WHERE(is_small, small, large + _bernoulli_sum(size, lambda n: n * (n - 1)) / size)
    reflected = -LOG(ABS(SIN(rest * math.pi)) / math.pi) - LOG(size) - of_size
    return WHERE(x < 0, WHERE(whole.equals(size), math.inf, reflected), of_size)


def _digamma(x: Node) -> Node:
    near = WHERE(x < 0, 1 - x, x)
    far = near + _SHIFT
    total = _bernoulli_sum(far, lambda n: n) / (far * far) + 0.5 / far
    for k in range(_SHIFT - 1, 0, -1):
        total = total + 1 / (near + k)
    result, rest = LOG(far) - total - 1 / near, x - ROUND(x)
    return WHERE(x < 0, WHERE(rest.equals(0), math.nan, result - math.pi / TAN(rest * math.pi)), result)


def _trigamma(x: Node) -> Node:
    """It is `zeta(2, x)` with no powers, since the gradients of entropies and divergences need it."""
    near = WHERE(x < 0, 1 - x, x)
    far = near + _SHIFT
    total = (1 + (0.5 + _bernoulli_sum(far, lambda n: 1) / far) / far) / far
    for k in reversed(range(_SHIFT)):
        total = total + 1 / ((near + k) * (near + k))
    pole = math.pi / SIN((x - ROUND(x)) * math.pi)
    return WHERE(x < 0, pole * pole - total, total)


def _zeta_of_positive(s: Node, q: Node) -> Node:
    """The first terms, and the Euler-Maclaurin formula for the rest."""
    steps = iota(_SHIFT, q.device).astype(q.dtype).reshape((_SHIFT, *[1] * q.ndim))
    far = q + _SHIFT
    factor, tail = s / far, far.filled(0.5)
    for n, number in enumerate(_BERNOULLI if q.dtype is float64 else _BERNOULLI[:5], 1):
        tail = tail + factor * (number / math.factorial(2 * n))
        factor = factor * ((s + (2 * n - 1)) / far) * ((s + 2 * n) / far)
    power = POWER(far, -s)
    integral = POWER(far, 1 - s) / (s - 1)  # Apart, since `power` underflows long before it does.
    return POWER(q + steps, -s).sum(0) + WHERE(power.equals(0), 0, power * tail) + integral


def _zeta(s: Node, q: Node) -> Node:
    """For a negative `q`, the terms before the first positive one are the difference of two other sums."""
    dtype, s, q = s.dtype, s.wide(), q.wide()
    below, is_negative = FLOOR(q), q <= 0
    total = _zeta_of_positive(s, WHERE(is_negative, q - below, q))
    before = _zeta_of_positive(s, ABS(below + 1 - q)) - _zeta_of_positive(s, ABS(1 - q))
    with_before = WHERE(FLOOR(s).equals(s), total + WHERE(FLOOR(s / 2).equals(s / 2), before, -before), math.nan)
    total = WHERE(is_negative, WHERE(below.equals(q), math.inf, with_before), total)
    return WHERE(s.equals(1), math.inf, WHERE(s < 1, math.nan, total)).astype(dtype)


ZETA = define_layer("zeta", _zeta, operands="s q")
TRIGAMMA = _function("trigamma", _trigamma, lambda x: ZETA(x.filled(3), x) * -2)
DIGAMMA = _function("digamma", _digamma, TRIGAMMA)
LGAMMA = _function("lgamma", _lgamma, DIGAMMA, reference=_each(math.lgamma), samples=[sample(positive(3, 37))])


def _exp_of_square(x: Node, scale: float) -> Node:
    """exp(scale * x²) for a power of two. The exponential would magnify the square's rounding, so that is undone."""
    x = ABS(x).minimum(64)
    square = x * x
    return EXP(square * scale) * (1 + FMA(x, x, -square) * scale)


def _erfcx_of_positive(x: Node) -> Node:
    return _of_positive(x, series.ERFCX) / (x + 0.5)


def _erfcx(x: Node) -> Node:
    tail = _erfcx_of_positive(ABS(x))
    return WHERE(x < 0, 2 * _exp_of_square(x, 1) - tail, tail)


def _erfc(x: Node) -> Node:
    tail = _erfcx_of_positive(ABS(x)) * _exp_of_square(x, -1)
    return WHERE(ABS(x) < 0.5, 1 - ERF(x), WHERE(x < 0, 2 - tail, tail))


def _ndtr(x: Node) -> Node:
    tail = _erfcx_of_positive(ABS(x) * math.sqrt(0.5)) * _exp_of_square(x, -0.5) / 2
    return WHERE(ABS(x) < 0.5, 0.5 + ERF(x * math.sqrt(0.5)) / 2, WHERE(x < 0, tail, 1 - tail))


def _erf_root(u: Node, tail: Node) -> Node:
    """The z with erf(z) = u and erfc(z) = tail, by Halley's method on whichever of the two is the smaller."""
    is_central, log_tail = u < 0.5, LOG(tail)
    w = -(LOG1P(u) + log_tail).minimum(0)
    middle = 2 / (math.pi * _WINITZKI) - w / 2
    z = SQRT(SQRT(middle * middle + w / _WINITZKI) - middle)
    z = WHERE(u < 0.05, u / _ERF_SLOPE, z)  # There the difference above cancels.
    for _ in range(2 if u.dtype is float64 else 1):
        scaled = _erfcx_of_positive(z)
        step = WHERE(is_central, (ERF(z) - u) * EXP(z * z), (z * z + log_tail - LOG(scaled)) * scaled) / _ERF_SLOPE
        z = z - step / (1 + step * WHERE(is_central, z, z - _ERF_SLOPE / 2 / scaled))
    return WHERE(tail.equals(0), math.inf, WHERE(tail < 0, math.nan, z))


def _ndtri(p: Node) -> Node:
    return COPYSIGN(_erf_root(ABS(2 * p - 1), 2 * p.minimum(1 - p)) * math.sqrt(2), p - 0.5)


_SAMPLES = [sample(values(3, 37, low=-5, high=5))]
ERFCX: Op = _function("erfcx", _erfcx, lambda x: 2 * x * ERFCX(x) - _ERF_SLOPE)
ERFC = _function("erfc", _erfc, lambda x: -_ERF_SLOPE * EXP(-x * x), reference=_each(math.erfc), samples=_SAMPLES)
NDTR = _function(
    "ndtr",
    _ndtr,
    lambda x: EXP(x * x * -0.5) / math.sqrt(2 * math.pi),
    reference=_each(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
    samples=_SAMPLES,
)
# The op `erfinv` is the cheaper one that turns uniform float32 numbers into normal ones.
INVERSE_ERF: Op = _function(
    "inverse_erf",
    lambda x: COPYSIGN(_erf_root(ABS(x), 1 - ABS(x)), x),
    lambda x: _exp_of_square(INVERSE_ERF(x), 1) / _ERF_SLOPE,
)
NDTRI: Op = _function("ndtri", _ndtri, lambda p: _exp_of_square(NDTRI(p), 0.5) * math.sqrt(2 * math.pi))


def _bessel_i(x: Node, order: int, scaled: bool) -> Node:
    size = ABS(x) if scaled else ABS(x).minimum(1000)  # Beyond that it overflows, and must not be 0 times infinity.
    result = _of_positive(size, series.I1E if order else series.I0E) / SQRT(size + series.PIVOT)
    if order:
        result = COPYSIGN(result * WHERE(size.equals(math.inf), 1, size / (size + 1)), x)
    half = EXP(size / 2)
    return result if scaled else result * half * half


def _bessel_i_slope(x: Node, order: int, scaled: bool) -> Node:
    zeroth, first = (BESSEL_I(x, order=n, scaled=scaled) for n in (0, 1))
    slope = zeroth - WHERE(x.equals(0), 0.5, first / x) if order else first
    own = first if order else zeroth
    return slope - WHERE(x > 0, own, WHERE(x < 0, -own, 0)) if scaled else slope


# The modified Bessel function of the first kind. If `scaled`, it is divided by exp(|x|).
BESSEL_I: Op = _function("bessel_i", _bessel_i, _bessel_i_slope, attrs={"order": integer(0, 1), "scaled": BOOL})
