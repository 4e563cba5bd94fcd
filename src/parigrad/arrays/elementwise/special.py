"""Special functions, under the names that PyTorch and SciPy have for them."""

import math
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_float, wide_operands
from parigrad.core.errors import ArgumentError
from parigrad.core.shapes import as_integer, broadcast_shapes
from parigrad.ops import special as ops

__all__ = [
    "digamma", "erfc", "erfcx", "erfinv", "i0", "i0e", "i1", "i1e", "lgamma", "ndtr", "ndtri", "polygamma", "zeta",
]  # fmt: skip

_MAX_FACTORIAL = 170


def lgamma(x: Any, /) -> Array:
    """The logarithm of the gamma function's absolute value."""
    return Array(ops.LGAMMA(as_float(x)))


def digamma(x: Any, /) -> Array:
    """The derivative of `lgamma`."""
    return Array(ops.DIGAMMA(as_float(x)))


def polygamma(n: int, x: Any, /) -> Array:
    """The `n`th derivative of `digamma`."""
    if not 0 <= (n := as_integer(n, "polygamma's order")) <= _MAX_FACTORIAL:
        raise ArgumentError(f"polygamma: the order is {n}. Give one from 0 to {_MAX_FACTORIAL}, and then the array.")
    node = as_float(x)
    if n < 2:
        return Array(ops.TRIGAMMA(node) if n else ops.DIGAMMA(node))
    total = ops.ZETA(node.wide().filled(n + 1), node.wide())
    return Array((total * float((-1) ** (n + 1) * math.factorial(n))).astype(node.dtype))


def zeta(s: Any, q: Any, /) -> Array:
    """Hurwitz's zeta function: the sum of `(q + k) ** -s` over all `k` from 0 on."""
    operands, dtype = wide_operands(s, q, floating=True)
    shape = broadcast_shapes("zeta", *(x.shape for x in operands))
    return Array(ops.ZETA(*(x.broadcast_to(shape) for x in operands)).astype(dtype))


def erfc(x: Any, /) -> Array:
    """`1 - erf(x)`, accurate also where that is tiny."""
    return Array(ops.ERFC(as_float(x)))


def erfcx(x: Any, /) -> Array:
    """`erfc(x) * exp(x * x)`, which does not underflow."""
    return Array(ops.ERFCX(as_float(x)))


def erfinv(x: Any, /) -> Array:
    return Array(ops.INVERSE_ERF(as_float(x)))


def ndtr(x: Any, /) -> Array:
    """The standard normal distribution function."""
    return Array(ops.NDTR(as_float(x)))


def ndtri(p: Any, /) -> Array:
    """The inverse of `ndtr`."""
    return Array(ops.NDTRI(as_float(p)))


def i0(x: Any, /) -> Array:
    """The modified Bessel function of the first kind and order 0."""
    return Array(ops.BESSEL_I(as_float(x), order=0, scaled=False))


def i0e(x: Any, /) -> Array:
    """`i0(x) * exp(-abs(x))`, which does not overflow."""
    return Array(ops.BESSEL_I(as_float(x), order=0, scaled=True))


def i1(x: Any, /) -> Array:
    """The modified Bessel function of the first kind and order 1."""
    return Array(ops.BESSEL_I(as_float(x), order=1, scaled=False))


def i1e(x: Any, /) -> Array:
    """`i1(x) * exp(-abs(x))`, which does not overflow."""
    return Array(ops.BESSEL_I(as_float(x), order=1, scaled=True))
