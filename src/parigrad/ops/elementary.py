"""The elementary functions that no other op is built from.

Derivatives are arranged so that no step overflows or cancels unless the derivative itself does.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from parigrad.core.dtypes import FLOATS, float64
from parigrad.graph.op import Node, Op
from parigrad.graph.samples import positive, sample, values
from parigrad.ops.complex_forms import as_holomorphic
from parigrad.ops.elementwise import CHAIN, EXP, SIGMOID, SQRT, WHERE, chained, define_elementwise, elementwise_samples


def _function(
    name: str,
    reference: Callable[..., Any],
    slope: Callable[[Node, Node], Node],
    draw: Callable[..., Any] = values,
    complex_form: Any = as_holomorphic,
) -> Op:
    """`slope(out, x)` is its derivative."""
    return define_elementwise(
        name,
        1,
        reference,
        FLOATS,
        vjp=lambda grad, out, x: (chained(grad, slope(out.wide(), x.wide())),),
        samples=elementwise_samples(1, draw),
        accuracy="elementary",
        complex_form=complex_form,
    )


_within_one = functools.partial(values, low=-0.9, high=0.9)
_above_one = functools.partial(values, low=1.25, high=4.0)

EXP2 = _function("exp2", np.exp2, lambda out, x: out * math.log(2), complex_form=None)
EXPM1 = _function("expm1", np.expm1, lambda out, x: EXP(x))
LOG2 = _function("log2", np.log2, lambda out, x: math.log2(math.e) / x, positive)
LOG10 = _function("log10", np.log10, lambda out, x: math.log10(math.e) / x, positive)
TAN = _function("tan", np.tan, lambda out, x: 1 + out * out, _within_one)
ASIN = _function("asin", np.arcsin, lambda out, x: 1 / SQRT((1 - x) * (1 + x)), _within_one)
ACOS = _function("acos", np.arccos, lambda out, x: -1 / SQRT((1 - x) * (1 + x)), _within_one)
ATAN = _function("atan", np.arctan, lambda out, x: _over_squared_length(1, x, 1))
SINH: Op = _function("sinh", np.sinh, lambda out, x: COSH(x))
COSH: Op = _function("cosh", np.cosh, lambda out, x: SINH(x))
ASINH = _function("asinh", np.arcsinh, lambda out, x: 1 / HYPOT(x, 1))
ACOSH = _function("acosh", np.arccosh, lambda out, x: 1 / SQRT(x - 1) / SQRT(x + 1), _above_one)
ATANH = _function("atanh", np.arctanh, lambda out, x: 1 / ((1 - x) * (1 + x)), _within_one)


def _hypot_vjp(grad: Node, out: Node, a: Node, b: Node) -> tuple[Node, Node]:
    length = WHERE(out.equals(0), 1, out)  # The gradient is 0 at the origin, as for `abs`.
    return CHAIN(grad, a / length), CHAIN(grad, b / length)


def _over_squared_length(top: Node | float, a: Node, b: Node | float) -> Node:
    length = HYPOT(a, b)
    return top / length / length


def _atan2_vjp(grad: Node, out: Node, y: Node, x: Node) -> tuple[Node, Node]:
    y, x = y.wide(), x.wide()
    safe = WHERE(y.equals(0) & x.equals(0), 1, x)  # The gradient is 0 at the origin, as for `hypot`.
    return chained(grad, _over_squared_length(x, safe, y)), chained(grad, _over_squared_length(-y, safe, y))


def _logaddexp_vjp(grad: Node, out: Node, a: Node, b: Node) -> tuple[Node, Node]:
    lead = WHERE(a.equals(b) & (a - b).differs(0), 0, a - b)  # Equal infinities share it.
    return CHAIN(grad, SIGMOID(lead)), CHAIN(grad, SIGMOID(-lead))


HYPOT: Op = define_elementwise("hypot", 2, np.hypot, FLOATS, vjp=_hypot_vjp, accuracy="elementary")
ATAN2 = define_elementwise("atan2", 2, np.arctan2, FLOATS, vjp=_atan2_vjp, accuracy="elementary")
LOGADDEXP = define_elementwise(
    "logaddexp",
    2,
    np.logaddexp,
    FLOATS,
    vjp=_logaddexp_vjp,
    samples=elementwise_samples(2, positive),
    accuracy="elementary",
)


def _exact_fma(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b) and a and b):
        return a * b + c
    if not math.isfinite(c):
        return c
    from fractions import Fraction

    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


FMA = define_elementwise(
    "fma",
    3,
    lambda *operands: np.vectorize(_exact_fma, otypes=[float])(*(x.astype(float64) for x in operands)),
    FLOATS,
    vjp=lambda grad, out, a, b, c: (CHAIN(grad, b), CHAIN(grad, a), grad),
    samples=[sample(*[values(*shape)] * 3) for shape in [(3, 37), (), (0, 4)]],
)
