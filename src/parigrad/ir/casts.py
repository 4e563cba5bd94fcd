"""Conversions between dtypes in the IR. A result that is a low-precision float still needs its rounding."""

from parigrad.core.dtypes import (
    LOW_PRECISION_FLOATS,
    DType,
    bool_,
    float32,
    float64,
    is_float,
    is_integer,
    limits,
    uint32,
    unsigned_like,
    widened,
)
from parigrad.ir.kernel import Value


def _rounded_to_odd(x: Value) -> Value:
    """float64 as float32, with the last bit set if any was lost. Rounding that again is the same as rounding once."""
    nearest = x.convert(float32)
    back, bits = nearest.convert(float64), nearest.bitcast(uint32)
    toward_zero = bits - (x.builder.apply("abs", back) > x.builder.apply("abs", x)).convert(uint32)
    return (toward_zero | back.differs(x).convert(uint32)).bitcast(float32)


def _integer_rounded_to_odd(x: Value) -> Value:
    """The same for an integer. Whole bytes are cut, to leave 17 to 24 bits, which float32 holds exactly."""
    bits = x.bitcast(unsigned_like(x.dtype))
    size = (x < 0).select(-bits, bits)
    lost = x.builder.const(0, size.dtype)
    for cut in range(8, 8 * x.dtype.itemsize - 16, 8):
        lost = (size >= 1 << (16 + cut)).select((1 << cut) - 1, lost)
    kept = (size & lost).equals(0).select(size, ((size | lost) ^ lost) | (lost + 1)).convert(float32)
    return (x < 0).select(-kept, kept)


def cast(x: Value, dtype: DType) -> Value:
    if dtype in LOW_PRECISION_FLOATS and x.dtype is not float32 and x.dtype.itemsize >= 4:
        return _rounded_to_odd(x) if x.dtype is float64 else _integer_rounded_to_odd(x)
    if dtype is bool_:
        return x if x.dtype is bool_ else x.differs(0)
    if not (is_float(x.dtype) and is_integer(dtype)):
        return x.convert(widened(dtype))
    least, most = limits(dtype)
    low, high = x <= float(least), x >= float(most + 1)  # Both bounds are zero or powers of two, so exact.
    inside = (low | high | x.differs(x)).select(0, x).convert(dtype)
    return high.select(most, low.select(least, inside))
