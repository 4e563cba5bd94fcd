"""sin, cos and tan, with an exact reduction of any argument by multiples of pi / 2."""

import math

from parigrad.core.dtypes import float32, float64, int32, uint32, uint64
from parigrad.ir.elementary import coefficients
from parigrad.ir.elementary.coefficients import PI, TWO_OVER_PI
from parigrad.ir.elementary.floats import (
    bits_of,
    format_of,
    is_finite,
    like,
    multiply_add,
    pieces,
    polynomial,
    rarely,
    size_of,
    times_sign_of,
    to_float,
)
from parigrad.ir.elementary.pairs import Pair, constant_pair, exact_product, exact_sum, ordered_sum, residual
from parigrad.ir.kernel import Value

_HUGE = {float32: 2.0**16, float64: 2.0**40}  # Below it, three floats hold enough of pi / 2.
_LIMB = 24  # Bits. A limb is exact as a float32, and sums of products of two fit in 64 bits.
_LIMB_MASK = (1 << _LIMB) - 1
# Limbs of 2 / pi: for the argument's digits, the result's, and the zeros that can lead it (30 and 62 at most).
_WINDOW = {float32: 4, float64: 8}
_LEADING_ZERO_LIMBS = 2  # Before the point, where the window starts for the least of the huge arguments.


def _window(start: Value, count: int, last_start: int) -> list[Value]:
    """`count` limbs of 2 / pi from bit `start` on, the most significant first."""
    first, shift = start // _LIMB, start % _LIMB
    limbs = [start.builder.const(limb, uint32) for limb in (0,) * _LEADING_ZERO_LIMBS + TWO_OVER_PI]
    limbs = limbs[: last_start // _LIMB + count + 1]
    for step in (1 << bit for bit in reversed(range((last_start // _LIMB).bit_length()))):
        moves = (first & step).differs(0)  # A barrel shifter, since the IR has no tables.
        limbs = [
            moves.select(limbs[n + step], limb) if n + step < len(limbs) else limb
            for n, limb in enumerate(limbs[: step + count])
        ]
    return [((limbs[n] << shift) | (limbs[n + 1] >> (_LIMB - shift))) & _LIMB_MASK for n in range(count)]


def _reduced_in_integers(size: Value) -> tuple[Value, Value, Value]:
    """Payne and Hanek's method: only a window of the bits of 2 / pi matters to `size * 2 / pi` modulo 4."""
    form, count = format_of(size), _WINDOW[size.dtype]
    bits, offset = bits_of(size), _LEADING_ZERO_LIMBS * _LIMB - 2 - form.fraction_bits - form.bias
    start = (bits >> form.fraction_bits).convert(uint32).maximum(-offset) - -offset
    window = [limb.convert(uint64) for limb in reversed(_window(start, count, 2 * form.bias + offset))]
    whole = ((bits & ((1 << form.fraction_bits) - 1)) | (1 << form.fraction_bits)).convert(uint64)
    digits = [(whole >> shift) & _LIMB_MASK for shift in range(0, form.fraction_bits + 1, _LIMB)]
    carry, limbs = size.builder.const(0, uint64), []
    for place in range(count):
        for n, digit in enumerate(digits[: place + 1]):
            carry = carry + digit * window[place - n]
        limbs.append(carry.convert(int32) & _LIMB_MASK)
        carry = carry >> _LIMB
    top = limbs.pop()
    quadrant = (top + (1 << (_LIMB - 3))) >> (_LIMB - 2)
    turns = Pair(to_float(top - (quadrant << (_LIMB - 2)), size.dtype) * 2.0 ** (2 - _LIMB), like(size, 0))
    for place, limb in enumerate(reversed(limbs), 2):
        turns = turns.plus(to_float(limb, size.dtype) * 2.0 ** (2 - place * _LIMB))
    return *turns.times(constant_pair(size, PI / 2)), quadrant.convert(form.unsigned)


def _reduced(size: Value) -> tuple[Pair, Value]:
    """What is left, up to about pi / 4 either way, and a word whose low bits count the quarter turns taken off."""
    fma, rounder = size.builder.fma, format_of(size).rounder
    first, second, third = (like(size, piece) for piece in pieces(PI / 2, size.dtype, 3))
    shifted = fma(size, 2 / math.pi, rounder)
    turns = shifted - rounder
    taken = exact_product(turns, -second)
    rest = exact_sum(residual(size, turns, first), taken.high)
    low = fma(turns, -third, taken.low) + rest.low
    is_huge = (size >= _HUGE[size.dtype]) & is_finite(size)
    # The branch finds the argument in the place of the rest.
    state = is_huge.select(size, rest.high), low, bits_of(shifted)
    high, low, quadrant = rarely(is_huge, lambda huge, *_: _reduced_in_integers(huge), *state)
    return Pair(high, low), quadrant


def _sine(angle: Pair, quadrant: Value) -> Value:
    (high, low), form = angle, format_of(angle.high)
    square = high * high
    sine = high + multiply_add(polynomial(square, coefficients.SIN[high.dtype]) * square, high, low)
    cosine = 1 + multiply_add(polynomial(square, coefficients.COS[high.dtype]), square, -(high * low))
    sign = (quadrant & 2) << (form.sign_bit.bit_length() - 2)
    return (bits_of((quadrant & 1).equals(0).select(sine, cosine)) ^ sign).bitcast(high.dtype)


def sin(x: Value) -> Value:
    return times_sign_of(x, _sine(*_reduced(size_of(x))))


def cos(x: Value) -> Value:
    angle, quadrant = _reduced(size_of(x))
    return _sine(angle, quadrant + 1)


def tan(x: Value) -> Value:
    (high, low), quadrant = _reduced(size_of(x))
    square = high * high
    tail = polynomial(square, coefficients.TAN[x.dtype]) * square
    tangent = ordered_sum(high, multiply_add(tail, high, multiply_add(low, square, low)))
    cotangent = Pair(like(x, -1), like(x, 0)).over(tangent).rounded()
    return times_sign_of(x, (quadrant & 1).equals(0).select(tangent.high, cotangent))
