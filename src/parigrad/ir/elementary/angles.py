"""The inverse trigonometric functions, and the length that goes with atan2's angle."""

import math

from parigrad.ir.elementary import coefficients
from parigrad.ir.elementary.coefficients import PI
from parigrad.ir.elementary.floats import (
    format_of,
    like,
    multiply_add,
    pieces,
    polynomial,
    signbit,
    size_of,
    times_sign_of,
)
from parigrad.ir.elementary.pairs import Pair, ordered_sum
from parigrad.ir.kernel import Value


def _turned(eighths: Value, factor: Value, angle: Pair) -> Value:
    """`eighths * pi / 4 + factor * angle`, where the factor is a power of two of either sign."""
    high, low = pieces(PI / 4, eighths.dtype, spare_bits=2)
    total = ordered_sum(eighths * high, factor * angle.high)
    return total.high + multiply_add(factor, angle.low, multiply_add(eighths, low, total.low))


def _reduced_asin(size: Value) -> tuple[Value, Pair]:
    """Whether `size` is at most 1/2. If so its asin, else half of its acos."""
    is_near = size <= 0.5
    square = is_near.select(size * size, 0.5 - 0.5 * size)
    sine = is_near.select(size, size.builder.apply("sqrt", square))
    return is_near, Pair(sine, polynomial(square, coefficients.ASIN[size.dtype]) * square * sine)


def asin(x: Value) -> Value:
    is_near, angle = _reduced_asin(size_of(x))
    return times_sign_of(x, is_near.select(angle.rounded(), _turned(like(x, 2), like(x, -2), angle)))


def acos(x: Value) -> Value:
    is_near, angle = _reduced_asin(size_of(x))
    eighths = is_near.select(2, (x < 0).select(like(x, 4), 0))
    return _turned(eighths, times_sign_of(x, is_near.select(like(x, -1), 2)), angle)


def _first_quadrant(rise: Value, run: Value) -> tuple[Value, Value, Pair]:
    """The arguments of `_turned` for the angle of two sizes that are not both 0, both huge or both infinite."""
    is_steep = rise > run
    small, large = is_steep.select(run, rise), is_steep.select(rise, run)
    is_diagonal = small + small > large  # Then it is measured from the diagonal, and the difference is exact.
    slope = is_diagonal.select(small - large, small) / is_diagonal.select(small + large, large)
    square = slope * slope
    angle = Pair(slope, polynomial(square, coefficients.ATAN[rise.dtype]) * square * slope)
    return is_diagonal.select(1, is_steep.select(like(rise, 2), 0)), is_steep.select(like(rise, -1), 1), angle


def atan(x: Value) -> Value:
    return times_sign_of(x, _turned(*_first_quadrant(size_of(x), like(x, 1))))


def atan2(y: Value, x: Value) -> Value:
    rise, run = size_of(y), size_of(x)
    # So that their sum cannot overflow, nor their difference be a subnormal that a driver flushes.
    scale = ((rise > 1) ^ (run > 1)).select(1, (run > 1).select(like(x, 0.25), 2.0**30))
    is_level = rise.equals(run)  # Which takes in the two cases whose slope is no number.
    run = is_level.select(1, run * scale)
    rise = (is_level & (rise > 0)).select(1, rise * scale)
    eighths, factor, angle = _first_quadrant(rise, run)
    return times_sign_of(y, _turned(signbit(x).select(4 - eighths, eighths), times_sign_of(x, factor), angle))


def hypot(a: Value, b: Value) -> Value:
    a, b, bias = size_of(a), size_of(b), format_of(a).bias
    large, small = (a > b).select(a, b), (a > b).select(b, a)
    # Either scale brings its third of the range to where squares neither overflow nor lose bits.
    bound, scale = 2.0 ** (bias // 3), 2.0 ** (bias * 7 // 10)
    there, back = (
        (large > bound).select(1 / factor, (large < 1 / bound).select(like(a, factor), 1))
        for factor in (scale, 1 / scale)
    )
    large, small = large * there, small * there
    length = a.builder.apply("sqrt", multiply_add(large, large, small * small)) * back
    return (a.equals(math.inf) | b.equals(math.inf)).select(math.inf, length)
