"""The fields of a float, and the small tools that all the elementary functions use."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from parigrad.core.dtypes import DType, float16, float32, float64, int32, int64, uint32, uint64
from parigrad.ir.kernel import Operand, Value


class FloatFormat(NamedTuple):
    fraction_bits: int
    bias: int
    signed: DType
    unsigned: DType

    @property
    def sign_bit(self) -> int:
        return 1 << (8 * self.unsigned.itemsize - 1)

    @property
    def rounder(self) -> float:
        """Adding it leaves the nearest integer in the low bits."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def tiny(self) -> float:
        """The square of anything smaller is lost beside 1."""
        return 2.0 ** -(self.fraction_bits // 2 + 1)


_FORMATS = {float32: FloatFormat(23, 127, int32, uint32), float64: FloatFormat(52, 1023, int64, uint64)}


def format_of(x: Value) -> FloatFormat:
    return _FORMATS[x.dtype]


def like(x: Value, number: float) -> Value:
    return x.builder.const(number, x.dtype)


def bits_of(x: Value) -> Value:
    return x.bitcast(format_of(x).unsigned)


def size_of(x: Value) -> Value:
    return x.builder.apply("abs", x)


def is_finite(x: Value) -> Value:
    return size_of(x) < math.inf


def _signed_bits(x: Value) -> Value:
    """Bits whose first is the sign. A GPU's own widening of float16 drops that of a NaN."""
    half = x.builder.narrow_bits.get((x, float16))
    return bits_of(x) if half is None else half.convert(uint32) << 16


def signbit(x: Value) -> Value:
    return _signed_bits(x) >= format_of(x).sign_bit


def times_sign_of(x: Value, value: Value) -> Value:
    return (bits_of(value) ^ (_signed_bits(x) & format_of(x).sign_bit)).bitcast(x.dtype)


def copysign(value: Value, x: Value) -> Value:
    return times_sign_of(x, size_of(value))


def to_float(number: Value, dtype: DType) -> Value:
    """For an integer that fits in 32 bits. Most processors have no vector conversion from 64."""
    return number.convert(int32).convert(dtype)


def two_to(power: Value, dtype: DType) -> Value:
    """For a normal result. Only the low bits of `power` count."""
    form = _FORMATS[dtype]
    return ((power.bitcast(form.unsigned) << form.fraction_bits) + (form.bias << form.fraction_bits)).bitcast(dtype)


def scaled(x: Value, power: Value) -> Value:
    """`x * 2**power`, in two steps, so that subnormal results round once and large ones reach infinity."""
    half = power >> 1
    return x * two_to(half, x.dtype) * two_to(power - half, x.dtype)


def split(x: Value, least: float = 1.0) -> tuple[Value, Value]:
    """A positive finite x as a factor from `least` to twice that, and a signed power of two."""
    form = format_of(x)
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = bits_of(subnormal.select(x * 2.0**form.fraction_bits, x))
    power = (bits - x.dtype.type(least).view(form.unsigned).item()).bitcast(form.signed) >> form.fraction_bits
    factor = (bits - (power.bitcast(form.unsigned) << form.fraction_bits)).bitcast(x.dtype)
    return factor, subnormal.select(power - form.fraction_bits, power)


def pieces(number: Fraction, dtype: DType, count: int = 2, spare_bits: int = 0) -> list[float]:
    """Floats that add up to `number`. The first ends in `spare_bits` zeros, so that small multiples of it are exact."""
    unit = Fraction(2) ** (math.frexp(number)[1] - 1 - _FORMATS[dtype].fraction_bits + spare_bits)
    found = [float(round(number / unit) * unit)]
    while len(found) < count:
        found.append(float(dtype.type(float(number - sum(map(Fraction, found))))))
    return found


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power comes first."""
    total = like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = x.builder.fma(total, x, coefficient)
    return total


def multiply_add(a: Value, b: Operand, c: Operand) -> Value:
    """One rounding where the device promises it, else two. No driver can regroup it with what follows."""
    return a.builder.fma(a, b, c) if a.builder.fused_products else a * b + c


def any_lane(condition: Value) -> Value:
    votes = condition.convert(uint32).padded(1 << (condition.lanes - 1).bit_length())
    while votes.lanes > 1:
        half = votes.lanes // 2
        votes = votes.shuffle(range(half)) | votes.shuffle(range(half, 2 * half))
    return votes.differs(0)


def rarely(needed: Value, revise: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
    """`revise(*state)` in the lanes where it is `needed`, else `state`. It costs nothing unless some lane needs it.

    `revise` must take its values from its arguments, or the builder moves their work out of the branch.
    """
    builder = needed.builder
    lanes = max(value.lanes for value in (needed, *state))
    variables = [builder.variable(value.splat(lanes)) for value in state]
    with builder.when(any_lane(needed)):
        before = [variable.get() for variable in variables]
        for variable, old, new in zip(variables, before, revise(*before), strict=True):
            variable.set(needed.select(new, old))
    return [variable.get() for variable in variables]
