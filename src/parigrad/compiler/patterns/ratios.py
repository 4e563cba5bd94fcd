"""Numbers that follow run-time sizes, such as the divisor of a mean, for patterns to compare without pinning them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from parigrad.core.sizes import divides, is_sized
from parigrad.core.symbols import pinned

_ROUNDING = 2.0**-53  # Of a Python float.
_WIDEST_FACTOR = 2.0**20  # Within it, no product with sizes overflows.


class Ratio:
    """Passes for a positive float that is `factor * above / below`, to within the relative `error`.

    A comparison takes a guard that it is well clear of the other number. Only if it is not, or for `float`, are the
    sizes pinned: `exact` then gives the very number that the fixed graph has.
    """

    def __init__(self, factor: float, above: int, below: int, error: float, exact: Callable[[], float]) -> None:
        if divides(below, above):
            above, below = above // below, 1
        elif divides(above, below):
            above, below = 1, below // above
        self.factor, self.above, self.below, self.error, self._exact = factor, above, below, error, exact

    def __float__(self) -> float:
        return self._exact()

    def rounded(self, error: float, exact: Callable[[], float]) -> Any:
        return Ratio(self.factor, self.above, self.below, self.error + error, exact)

    def __mul__(self, other: Any) -> Any:
        return _combined(operator.mul, self, other)

    def __truediv__(self, other: Any) -> Any:
        return _combined(operator.truediv, self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _combined(operator.truediv, other, self)

    __rmul__ = __mul__

    def _over(self, number: float) -> tuple[int, int]:
        """It divided by a positive number, as a numerator and a denominator."""
        quotient = Fraction(self.factor) / Fraction(number)
        return quotient.numerator * self.above, quotient.denominator * self.below

    def _is_clear_of(self, number: float, margin: float = 0) -> bool:
        if not 0 < number < math.inf:
            return True
        above, below = self._over(number)
        return abs(above - below) * int(0.5 / (self.error + margin)) > below

    def _beside(self, number: float) -> float:
        """A float that compares with the number as this does."""
        if not self._is_clear_of(number):
            return float(self)
        return 1.0 if not 0 < number < math.inf else number * (2 if operator.gt(*self._over(number)) else 0.5)

    def __lt__(self, number: float) -> bool:
        return self._beside(number) < number

    def __gt__(self, number: float) -> bool:
        return self._beside(number) > number

    def __ge__(self, number: float) -> bool:
        return self._beside(number) >= number

    def __eq__(self, number: Any) -> bool:
        return not self._is_clear_of(number) and float(self) == number

    def is_close(self, number: float, tolerance: float) -> bool:
        if not is_sized(self.above, self.below):
            above, below = self._over(number)
            if abs(above / below - 1) + self.error < tolerance:
                return True
        return not self._is_clear_of(number, tolerance) and math.isclose(float(self), number, rel_tol=tolerance)


def _as_ratio(x: Any) -> Ratio | None:
    if isinstance(x, Ratio):
        return x if 1 / _WIDEST_FACTOR <= x.factor <= _WIDEST_FACTOR else None
    if is_sized(x):
        return Ratio(1.0, x, 1, 0, lambda: float(x)) if x > 0 else None
    return _as_ratio(Ratio(x, 1, 1, 0, lambda: x))


def _combined(function: Callable[[float, float], float], left: Any, right: Any) -> Any:
    left, right = pinned(left), pinned(right)  # No guard is on both a size and a symbol.

    def exact() -> float:
        return function(float(left), float(right))

    if (a := _as_ratio(left)) is None or (b := _as_ratio(right)) is None:
        return exact()
    above, below = (b.above, b.below) if function is operator.mul else (b.below, b.above)
    return Ratio(function(a.factor, b.factor), a.above * above, a.below * below, a.error + b.error + _ROUNDING, exact)


def times_size(number: float, size: int) -> float:
    return _combined(operator.mul, number, size) if is_sized(size) else number * size
