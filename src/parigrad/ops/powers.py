"""Powers whose exponent is a Python number, which is never rounded to the base's dtype."""

import math
import operator
from fractions import Fraction

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, float32, float64, is_float, widened
from parigrad.core.sizes import as_number
from parigrad.core.symbols import applied
from parigrad.graph.op import Node, Op
from parigrad.graph.samples import positive, sample, values
from parigrad.graph.schema import check_dtype
from parigrad.ops.elementwise import CHAIN, COPYSIGN, LOG, POWER, SQRT, WHERE, define_elementwise

_MAX_MULTIPLIED = 3  # More factors would gather over 2 ULP of rounding errors.
_MAX_MULTIPLIED_WITH_ROOM = 64  # For a low-precision float, whose factors are float32, and for a complex number.
_SATURATING, _VANISHING = 2**40, 1e-30  # Beyond these, the size of an exponent no longer changes a float32 power.


def _split_power_vjp(grad: Node, out: Node, base: Node, high: Node, low: Node) -> tuple[Node, Node, Node]:
    less = high - 1
    taken = less - high
    lost = (high - (less - taken)) - (1 + taken)
    by_exponent = CHAIN(grad, CHAIN(out, LOG(base)))
    return CHAIN(grad, CHAIN(high + low, SPLIT_POWER(base, less, low + lost))), by_exponent, by_exponent


def _split_power(base: np.ndarray, high: np.ndarray, low: np.ndarray) -> np.ndarray:
    return np.power(base.astype(np.longdouble), high.astype(np.longdouble) + low).astype(base.dtype)


# `base ** (high + low)`, where `low` is far smaller than `high`. An exponent's rounding error is multiplied by the
# logarithm of the result, so one float32 would cost up to 88 ULP.
SPLIT_POWER: Op = define_elementwise(
    "split_power",
    3,
    _split_power,
    (float32, float64),
    vjp=_split_power_vjp,
    samples=[sample(positive(3, 37), positive(3, 37), values(3, 37, low=-1e-8, high=1e-8))],
    accuracy="elementary",
)


def whole_power(base: Node, exponent: int) -> Node:
    result = None
    while exponent:
        if exponent & 1:
            result = base if result is None else result * base
        base, exponent = base * base, exponent >> 1
    return base.filled(1) if result is None else result


def _in_two_parts(exponent: Fraction, dtype: DType) -> tuple[float, float]:
    high = float(dtype.type(float(exponent)))
    return high, float(exponent - Fraction(high))


def _bounded(exponent: int | float) -> Fraction:
    size = Fraction(max(abs(exponent), _VANISHING))
    size = min(size, _SATURATING + size % 2)
    return size if exponent > 0 else -size


def _fraction_power(base: Node, exponent: Fraction) -> Node:
    parts = applied(_in_two_parts, exponent, base.dtype)
    high, low = (applied(operator.getitem, parts, n) for n in range(2))
    return SPLIT_POWER(base, high, low) if low else POWER(base, high)


def number_power(base: Node, exponent: int | float) -> Node:
    """For a float or a complex base."""
    wide, is_real = base.wide(), is_float(base.dtype)
    has_room = not is_real or widened(base.dtype) is not base.dtype
    if exponent % 1 == 0 and -1 <= exponent <= (_MAX_MULTIPLIED_WITH_ROOM if has_room else _MAX_MULTIPLIED):
        result = 1 / wide if exponent < 0 else whole_power(wide, int(exponent))
    elif is_real and abs(exponent) == 0.5:
        root = SQRT(WHERE(wide.equals(-math.inf), math.inf, wide + 0.0))  # Unlike roots, powers drop these two signs.
        result = 1 / root if exponent < 0 else root
    elif wide.dtype is not float32 or not abs(exponent) < math.inf:
        result = POWER(wide, exponent)
    else:
        result = _fraction_power(wide, applied(_bounded, as_number(exponent)))
    return result.astype(base.dtype)


def length_root(total: Node, order: float = 2) -> Node:
    """The root of a sum of powers. Its derivatives at 0 are 0, as for `abs`, where the plain root's are infinite."""
    is_zero = total.equals(0)
    safe = WHERE(is_zero, 1, total)
    return WHERE(is_zero, 0, SQRT(safe) if order == 2 else number_power(safe, 1 / order))


def cube_root(x: Node) -> Node:
    check_dtype("cbrt", x.dtype, FLOATS)
    wide = x.wide()
    # Not `abs`, whose slope at 0 would hide the infinite one of the root.
    return COPYSIGN(_fraction_power(COPYSIGN(wide, 1), Fraction(1, 3)), wide).astype(x.dtype)
