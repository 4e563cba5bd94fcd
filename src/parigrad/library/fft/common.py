"""What Fourier kernels share: roots of unity, small transforms in registers, and the cutting of a length.

A transform of length `radix * rest` is one step and then `radix` transforms of length `rest`. In Stockham's order,
which needs no reversal of digits, the step reads [radix, rest, done], transforms along the first axis, multiplies
element (k, m) by the root of unity k * m / (radix * rest), and writes [rest, radix, done]. The steps of one kernel
are its stages; a kernel as a whole is a larger step, a pass.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from parigrad.core.dtypes import DType, float32, int32, int64
from parigrad.ir.indices import divide
from parigrad.ir.kernel import Operand, Value

PRIMES = (13, 11, 7, 5, 3, 2)  # A length is smooth if it has no other factor.


def small_factors(length: int) -> list[int]:
    """Largest first."""
    factors = []
    for prime in PRIMES:
        while length % prime == 0:
            factors.append(prime)
            length //= prime
    return factors


def is_smooth(length: int) -> bool:
    return math.prod(small_factors(length)) == length


def even_factors(length: int, most: int) -> list[int]:
    """A smooth length as few factors of about one size, largest first. Only a prime may exceed `most`."""
    for count in itertools.count(1):
        factors = [1] * count
        for prime in small_factors(length):
            factors[factors.index(min(factors))] *= prime
        if all(factor <= most or factor in PRIMES for factor in factors):
            break
    return sorted(factors, reverse=True)


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return self._times(other.real, other.imag)

    def _times(self, real: Operand, imag: Operand) -> Complex:
        fma = self.real.builder.fma
        return Complex(fma(self.real, real, -(self.imag * imag)), fma(self.real, imag, self.imag * real))

    def scaled(self, factor: float, plus: Complex | None = None) -> Complex:
        if plus is None:
            return self if factor == 1 else Complex(self.real * factor, self.imag * factor)
        fma = self.real.builder.fma
        return Complex(fma(self.real, factor, plus.real), fma(self.imag, factor, plus.imag))

    def swapped(self, swap: bool) -> Complex:
        """Swapping the parts before and after a transform makes it the inverse one."""
        return Complex(self.imag, self.real) if swap else self

    def turned(self, numerator: int, denominator: int) -> Complex:
        """Times a root of unity that is known already. Quarter turns cost nothing."""
        quarters, left = divmod(4 * numerator, denominator)
        angle = math.pi / 2 * left / denominator
        result = self._times(math.cos(angle), -math.sin(angle)) if left else self
        for _ in range(quarters % 4):
            result = Complex(result.imag, -result.real)
        return result


def root(numerator: Value, denominator: int, dtype: DType) -> Complex:
    """exp(-2 pi i numerator / denominator), within an ulp, for a numerator from 0 to the denominator."""
    fma = numerator.builder.fma
    # Whole quarter turns come off in integers, which leaves an eighth of a turn at most for Taylor's series.
    fourfold = numerator.convert(int32 if denominator <= 1 << 28 else int64) * 4
    quarters = divide(fourfold + denominator // 2, denominator)[0]
    left, unit = (quarters * denominator - fourfold).convert(dtype), math.pi / 2 / denominator
    angle = fma(left, unit, left * (unit - float(dtype.type(unit))))
    square = angle * angle

    def series(first: int) -> Value:
        powers = range(first, 11 if dtype is float32 else 18, 2)
        total = angle.builder.const((-1) ** (powers[-1] // 2) / math.factorial(powers[-1]), dtype)
        for power in reversed(powers[:-1]):
            total = fma(total, square, (-1) ** (power // 2) / math.factorial(power))
        return total

    cosine, sine = series(0), fma(angle * square, series(3), angle)
    is_odd, is_opposite = (quarters & 1).differs(0), (quarters & 2).differs(0)
    real, imag = is_odd.select(sine, cosine), is_odd.select(-cosine, sine)
    return Complex(is_opposite.select(-real, real), is_opposite.select(-imag, imag))


def transform(points: Sequence[Complex]) -> list[Complex]:
    """The forward transform of a smooth number of points, as straight-line code."""
    count = len(points)
    if count <= 2:
        return [*points] if count == 1 else [points[0] + points[1], points[0] - points[1]]
    if count in PRIMES:
        return _odd_transform(points)
    radix = 4 if count % 4 == 0 and count > 4 else small_factors(count)[-1]
    rest = count // radix
    firsts = [transform(points[m::rest]) for m in range(rest)]
    seconds = [transform([firsts[m][k].turned(m * k, count) for m in range(rest)]) for k in range(radix)]
    return [seconds[k % radix][k // radix] for k in range(count)]


def _odd_transform(points: Sequence[Complex]) -> list[Complex]:
    """Points j and -j share their cosines and have opposite sines, and so do results k and -k."""
    count, half = len(points), range(1, len(points) // 2 + 1)
    sums, differences = [points[j] + points[-j] for j in half], [points[j] - points[-j] for j in half]
    results = [sum(sums, points[0])] * count
    for k in half:
        even, odd = points[0], None
        for j in half:
            angle = 2 * math.pi * (math.remainder(j * k, count) / count)
            even, odd = sums[j - 1].scaled(math.cos(angle), even), differences[j - 1].scaled(math.sin(angle), odd)
        assert odd is not None
        results[k], results[-k] = even + odd.turned(1, 4), even - odd.turned(1, 4)
    return results
