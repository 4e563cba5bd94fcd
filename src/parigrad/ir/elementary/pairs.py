"""Twice the precision, from pairs of floats. Nothing here may overflow or underflow."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from parigrad.ir.elementary.floats import bits_of, format_of, like, multiply_add, pieces
from parigrad.ir.kernel import Value


class Pair(NamedTuple):
    """The number `high + low`, where `low` is far smaller."""

    high: Value
    low: Value

    def rounded(self) -> Value:
        return self.high + self.low

    def plus(self, other: Value | Pair) -> Pair:
        total = exact_sum(self.high, other.high if isinstance(other, Pair) else other)
        return Pair(total.high, total.low + (self.low + other.low if isinstance(other, Pair) else self.low))

    def times(self, other: Value | Pair) -> Pair:
        high = other.high if isinstance(other, Pair) else other
        product = exact_product(self.high, high)
        low = multiply_add(self.low, high, product.low)
        return Pair(product.high, multiply_add(self.high, other.low, low) if isinstance(other, Pair) else low)

    def over(self, other: Pair) -> Pair:
        inverse = 1 / other.high
        guess = self.high * inverse
        rest = multiply_add(-guess, other.low, residual(self.high, guess, other.high) + self.low)
        return Pair(guess, rest * inverse)

    def root(self) -> Pair:
        guess = self.high.builder.apply("sqrt", self.high)
        return Pair(guess, guess.equals(0).select(0, (residual(self.high, guess, guess) + self.low) / (guess + guess)))


def constant_pair(x: Value, number: Fraction) -> Pair:
    return Pair(*(like(x, piece) for piece in pieces(number, x.dtype)))


def ordered_sum(large: Value, small: Value) -> Pair:
    """Exact if `large` is 0 or has no smaller exponent."""
    total = large + small
    return Pair(total, small - (total - large))


def exact_sum(a: Value, b: Value) -> Pair:
    total = a + b
    from_b = total - a
    return Pair(total, (a - (total - from_b)) + (b - from_b))


def _halves(x: Value) -> Pair:
    form = format_of(x)
    high = (bits_of(x) & (2 * form.sign_bit - (1 << (form.fraction_bits + 1) // 2))).bitcast(x.dtype)
    return Pair(high, x - high)


def exact_product(a: Value, b: Value) -> Pair:
    product = a * b
    if a.builder.fused_products:
        return Pair(product, a.builder.fma(a, b, -product))
    x, y = _halves(a), _halves(b)  # Dekker's product: halves of a float32 multiply exactly.
    return Pair(product, x.high * y.high - product + x.high * y.low + x.low * y.high + x.low * y.low)


def residual(x: Value, a: Value, b: Value) -> Value:
    """`x - a * b` rounded once, where the two nearly cancel."""
    if x.builder.fused_products:
        return x.builder.fma(-a, b, x)
    product = exact_product(a, b)
    return x - product.high - product.low
