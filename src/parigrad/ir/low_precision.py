"""Between float32 and the bits of low-precision floats, and loads and stores that convert on the way.

Without `native_narrowing` the conversions are integer code: LLVM's own call missing helpers on some processors and
flush subnormals on others.
"""

from typing import NamedTuple

from parigrad.core.dtypes import (
    HALF_FLOATS,
    LOW_PRECISION_FLOATS,
    DType,
    bfloat16,
    bool_,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    uint8,
    uint16,
    uint32,
    unsigned_like,
)
from parigrad.ir.kernel import IntLike, Memory, Value


class _LowPrecisionFormat(NamedTuple):
    """A float with fewer exponent bits than float32."""

    fraction_bits: int
    bias: int
    overflow: int  # The bits just past the greatest finite value: infinity, or NaN where there is no infinity.
    nan: int

    @property
    def rebias(self) -> int:
        return (127 - self.bias) << 23

    @property
    def min_subnormal(self) -> float:
        return 2.0 ** (1 - self.bias - self.fraction_bits)


_FORMATS = {
    float16: _LowPrecisionFormat(10, 15, 0x7C00, 0x7E00),
    float8_e5m2: _LowPrecisionFormat(2, 15, 0x7C, 0x7E),
    float8_e4m3fn: _LowPrecisionFormat(3, 7, 0x7F, 0x7F),
}


def _sign_bit(dtype: DType) -> int:
    return 1 << (8 * dtype.itemsize - 1)


def widen(bits: Value, dtype: DType) -> Value:
    builder, word = bits.builder, bits.convert(uint32)
    if dtype is bfloat16:
        value = (word << 16).bitcast(float32)
    elif dtype is float16 and builder.native_widening:
        value = builder.pure("widen", (bits,), float32, bits.lanes, dtype)
    else:
        form, sign = _FORMATS[dtype], _sign_bit(dtype)
        magnitude = word & (sign - 1)
        normal = (magnitude << (23 - form.fraction_bits)) + form.rebias
        subnormal = (magnitude.convert(float32) * form.min_subnormal).bitcast(uint32)
        beyond = (magnitude >= form.overflow).select(normal | 0x7F800000, normal)
        size = (magnitude < 1 << form.fraction_bits).select(subnormal, beyond)
        value = (size | ((word & sign) << (32 - 8 * dtype.itemsize))).bitcast(float32)
    builder.narrow_bits[value, dtype] = bits
    return value


def narrow(value: Value, dtype: DType) -> Value:
    """Rounds to nearest, ties to even."""
    builder = value.builder
    if (bits := builder.narrow_bits.get((value, dtype))) is not None:
        return bits
    if builder.native_narrowing and dtype in HALF_FLOATS:
        return builder.pure("narrow", (value,), uint16, value.lanes, dtype)
    word = value.bitcast(uint32)
    if dtype is bfloat16:
        return value.differs(value).select(0x7FC0, (word + 0x7FFF + ((word >> 16) & 1)) >> 16).convert(uint16)
    form, magnitude = _FORMATS[dtype], word & 0x7FFFFFFF
    cut, min_normal = 23 - form.fraction_bits, form.rebias + (1 << 23)
    normal = (magnitude - form.rebias + ((1 << (cut - 1)) - 1) + ((magnitude >> cut) & 1)) >> cut
    small = magnitude.minimum(min_normal).bitcast(float32)
    subnormal = builder.apply("rint", small * (1 / form.min_subnormal)).convert(uint32)
    size = (magnitude < min_normal).select(subnormal, normal.minimum(form.overflow))
    sign = (word >> (32 - 8 * dtype.itemsize)) & _sign_bit(dtype)
    return (value.differs(value).select(form.nan, size) | sign).convert(unsigned_like(dtype))


def rounded(value: Value, dtype: DType) -> Value:
    return widen(narrow(value, dtype), dtype) if dtype in LOW_PRECISION_FLOATS else value


def from_storage(stored: Value, dtype: DType) -> Value:
    if dtype in LOW_PRECISION_FLOATS:
        return widen(stored, dtype)
    return stored.differs(0) if dtype is bool_ else stored


def to_storage(value: Value, dtype: DType) -> Value:
    if dtype in LOW_PRECISION_FLOATS:
        return narrow(value, dtype)
    return value.convert(uint8) if dtype is bool_ else value


def write(memory: Memory, place: IntLike, value: Value, align: int = 1) -> None:
    value.builder.store(memory, place, to_storage(value, memory.dtype), align=align)


def read(memory: Memory, place: Value, lanes: int = 1, stride: int = 1, align: int = 1) -> Value:
    """`lanes` elements, `stride` apart, or one for each lane of a vector `place`."""
    builder = place.builder
    if place.lanes > 1:
        return from_storage(builder.load(memory, place), memory.dtype)
    if lanes > 1 and stride not in (0, 1):
        return from_storage(builder.load(memory, place + builder.lane_numbers(lanes) * stride), memory.dtype)
    return from_storage(builder.load(memory, place, lanes if stride else 1, align=align), memory.dtype).splat(lanes)
