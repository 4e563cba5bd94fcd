"""Between float32 and the bits of narrow floats, and loads and stores that convert on the way.

Without `native_narrowing` the conversions are integer code: LLVM's own call missing helpers on some processors and
flush subnormals on others.
"""

from parigrad.core.dtypes import NARROW_FLOATS, DType, bfloat16, bool_, float32, uint8, uint16, uint32
from parigrad.kernels.ir import Memory, Place, Value

_HALF_REBIAS = (127 - 15) << 23


def widen(bits: Value, dtype: DType) -> Value:
    builder, word = bits.builder, bits.convert(uint32)
    if dtype is bfloat16:
        value = (word << 16).bitcast(float32)
    elif builder.native_widening:
        value = builder.pure("widen", (bits,), float32, bits.lanes, dtype)
    else:
        magnitude = word & 0x7FFF
        normal = (magnitude << 13) + _HALF_REBIAS
        subnormal = (magnitude.convert(float32) * 2.0**-24).bitcast(uint32)
        size = (magnitude < 0x400).select(subnormal, (magnitude >= 0x7C00).select(normal + _HALF_REBIAS, normal))
        value = (size | ((word & 0x8000) << 16)).bitcast(float32)
    builder.narrow_bits[value, dtype] = bits
    return value


def narrow(value: Value, dtype: DType) -> Value:
    """Rounds to nearest, ties to even."""
    builder = value.builder
    if (bits := builder.narrow_bits.get((value, dtype))) is not None:
        return bits
    if builder.native_narrowing:
        return builder.pure("narrow", (value,), uint16, value.lanes, dtype)
    word = value.bitcast(uint32)
    if dtype is bfloat16:
        return value.differs(value).select(0x7FC0, (word + 0x7FFF + ((word >> 16) & 1)) >> 16).convert(uint16)
    magnitude = word & 0x7FFFFFFF
    normal = (magnitude - _HALF_REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    small = magnitude.minimum(113 << 23).bitcast(float32)
    subnormal = builder.apply("rint", small * 2.0**24).convert(uint32)
    size = (magnitude < (113 << 23)).select(subnormal, normal.minimum(0x7C00))
    return (value.differs(value).select(0x7E00, size) | ((word >> 16) & 0x8000)).convert(uint16)


def rounded(value: Value, dtype: DType) -> Value:
    return widen(narrow(value, dtype), dtype) if dtype in NARROW_FLOATS else value


def from_storage(stored: Value, dtype: DType) -> Value:
    if dtype in NARROW_FLOATS:
        return widen(stored, dtype)
    return stored.differs(0) if dtype is bool_ else stored


def to_storage(value: Value, dtype: DType) -> Value:
    if dtype in NARROW_FLOATS:
        return narrow(value, dtype)
    return value.convert(uint8) if dtype is bool_ else value


def write(memory: Memory, place: Place, value: Value, align: int = 1) -> None:
    value.builder.store(memory, place, to_storage(value, memory.dtype), align=align)


def read(memory: Memory, place: Value, lanes: int = 1, stride: int = 1, align: int = 1) -> Value:
    """`lanes` elements, `stride` apart, or one for each lane of a vector `place`."""
    builder = place.builder
    if place.lanes > 1:
        return from_storage(builder.load(memory, place), memory.dtype)
    if lanes > 1 and stride not in (0, 1):
        return from_storage(builder.load(memory, place + builder.lane_numbers(lanes) * stride), memory.dtype)
    return from_storage(builder.load(memory, place, lanes if stride else 1, align=align), memory.dtype).splat(lanes)
