"""Float operations that have one right answer: remainders, fused products and neighbours."""

import math

from parigrad.core.dtypes import DType, widened
from parigrad.ir.elementary.floats import (
    any_lane,
    bits_of,
    copysign,
    format_of,
    is_finite,
    like,
    rarely,
    scaled,
    size_of,
    split,
    times_sign_of,
    two_to,
)
from parigrad.ir.elementary.pairs import Pair, exact_product, exact_sum
from parigrad.ir.kernel import Value
from parigrad.ir.low_precision import narrow, widen


def _step_bits(dtype: DType) -> int:
    """Of a quotient, at a time. A float estimate of so many is off by less than 1."""
    return 20 if dtype.itemsize == 4 else 49


def _divide_further(rest: Value, gap: Value, divisor: Value) -> tuple[Value, Value]:
    """One step of long division of `rest * 2**gap`. The rest is signed, and ends smaller than the divisor."""
    form, builder = format_of(divisor), divisor.builder
    step = gap.minimum(_step_bits(divisor.dtype))
    digits = builder.apply("rint", rest.convert(divisor.dtype) / divisor * two_to(step, divisor.dtype))
    taken, whole = (x.convert(form.signed).bitcast(form.unsigned) for x in (digits, divisor))
    rest = (rest.bitcast(form.unsigned) << step.bitcast(form.unsigned)) - taken * whole  # Only the low bits remain.
    return rest.bitcast(form.signed), gap - step


def _divide_to_the_end(rest: Value, gap: Value, divisor: Value) -> tuple[Value, Value, Value]:
    builder, form = rest.builder, format_of(divisor)
    variables = builder.variable(rest), builder.variable(gap)
    widest = 2 * form.bias + form.fraction_bits
    with builder.loop(0, widest, _step_bits(divisor.dtype)), builder.when(any_lane(variables[1].get() > 0)):
        further = _divide_further(variables[0].get(), variables[1].get(), divisor)
        for variable, value in zip(variables, further, strict=True):
            variable.set(value)
    return variables[0].get(), variables[1].get(), divisor


def fmod(a: Value, b: Value) -> Value:
    form, size, bound = format_of(a), size_of(a), size_of(b)
    divides = (size >= bound) & is_finite(a) & (bound > 0)
    (top, top_power), (bottom, bottom_power) = (split(divides.select(x, 1)) for x in (size, bound))
    whole = 2.0**form.fraction_bits
    divisor = bottom * whole
    rest, gap = _divide_further((top * whole).convert(form.signed), top_power - bottom_power, divisor)
    rest = rarely(gap > 0, _divide_to_the_end, rest, gap, divisor)[0].convert(a.dtype)
    result = times_sign_of(a, scaled((rest < 0).select(rest + divisor, rest) * (1 / whole), bottom_power))
    return divides.select(result, (size < bound).select(a, math.nan))


def floor_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's steps and roundings, and NumPy's answers for a zero divisor."""
    rest = fmod(a, b)
    wraps = rest.differs(0) & ((rest < 0) ^ (b < 0))
    near = (a - rest) / b
    near = wraps.select(near - 1, near)
    floor = a.builder.apply("floor", near)
    floor = near.equals(0).select(
        times_sign_of(a, copysign(like(a, 0), b)), (near - floor > 0.5).select(floor + 1, floor)
    )
    return b.equals(0).select(a / b, floor), copysign(wraps.select(rest + b, rest), b)


def _rounded_to_odd(x: Pair) -> Value:
    """With the last bit set if any was lost, so that rounding it again is the same as rounding once."""
    bits, form = bits_of(x.high), format_of(x.high)
    is_inexact = (size_of(x.low) > 0) & is_finite(x.high)
    is_beyond = (bits ^ bits_of(x.low)) >> (form.sign_bit.bit_length() - 1)
    return is_inexact.select((bits - is_beyond) | 1, bits).bitcast(x.high.dtype)


def fma(a: Value, b: Value, c: Value, dtype: DType) -> Value:
    """For a low-precision `dtype`, a float32 that rounds to the right result."""
    is_low_precision = widened(dtype) is not dtype
    if a.builder.fused_products and not is_low_precision:
        return a.builder.fma(a, b, c)
    # Boldo and Melquiond's sum, scaled so that the product is near 1.
    (x, x_power), (y, y_power), (z, z_power) = (split(size_of(value)) for value in (a, b, c))
    power, reach = x_power + y_power, 2 * format_of(a).fraction_bits + 8  # Further off, a term only breaks ties.
    z = c.equals(0).select(0, times_sign_of(c, z * two_to((z_power - power).maximum(-reach).minimum(reach), z.dtype)))
    product = exact_product(times_sign_of(a, x), times_sign_of(b, y))
    total = exact_sum(product.high, z)
    limit = 2 * format_of(a).bias - 2
    power = power.maximum(-limit).minimum(limit)
    if is_low_precision:  # The product is exact. Scaling may lose bits too, if it gives a subnormal.
        odd = _rounded_to_odd(total)
        result = scaled(odd, power)
        result = _rounded_to_odd(Pair(result, odd - scaled(result, -power)))
    else:
        result = scaled(total.high + _rounded_to_odd(exact_sum(total.low, product.low)), power)
    result = (is_finite(c) & (c.equals(0) | (z_power - x_power - y_power < reach))).select(result, c)
    return (is_finite(a) & is_finite(b) & a.differs(0) & b.differs(0)).select(result, a * b + c)


def nextafter(a: Value, b: Value, dtype: DType) -> Value:
    is_low_precision = widened(dtype) is not dtype
    start = a.equals(0).select(copysign(a, b), a)
    bits = narrow(start, dtype) if is_low_precision else bits_of(start)
    bits = (a.equals(0) | ((a < b) ^ (a < 0))).select(bits + 1, bits - 1)
    moved = widen(bits, dtype) if is_low_precision else bits.bitcast(dtype)
    return a.equals(b).select(b, (a.differs(a) | b.differs(b)).select(math.nan, moved))
