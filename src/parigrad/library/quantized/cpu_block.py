"""One packed block in a processor's registers."""

from functools import cached_property

from parigrad.core.blocks import BitField, BlockFormat, paired_factors
from parigrad.core.dtypes import DType, float16, float32, int8, int16, int32, uint8, uint16, uint32
from parigrad.ir.combine import fold_lanes
from parigrad.ir.kernel import Memory, Value
from parigrad.ir.low_precision import widen

LANES = 8
_MIN_MAGNITUDE = 1e-36  # Below this, 127 over a run's largest would overflow.


def rounded_to_bytes(values: Value) -> tuple[Value, Value]:
    """Signed bytes, and the scale that restores them, which carries an infinity or a NaN to the result."""
    builder = values.builder
    sizes = values.bitcast(int32) & 0x7FFFFFFF  # As integers they keep their order, and a NaN is the largest.
    largest = fold_lanes("max", sizes).bitcast(float32).maximum(_MIN_MAGNITUDE)
    steps = builder.apply("rint", values * (127 / largest))
    return steps.equals(steps).select(steps, 0).convert(int8), largest / 127


def dot_bytes(left: Value, right: Value) -> Value:
    """Sums the products in fours. On 64 bytes, which needs AVX-512, `left` must be unsigned."""
    builder, lanes = left.builder, left.lanes // 4
    if lanes == LANES:
        return builder.pure("dot_bytes", (left, right), int32, lanes)
    pairs = builder.pure("dot_pairs", (left, right), int16, 2 * lanes)
    return builder.pure("dot_pairs", (pairs, builder.const(1, int16, 2 * lanes)), int32, lanes)


def viewed_as(value: Value, dtype: DType) -> Value:
    """The same bits, in lanes of another size."""
    return value.builder.pure("bitcast", (value,), dtype, value.lanes * value.dtype.itemsize // dtype.itemsize)


class PackedBlock:
    def __init__(self, memory: Memory, start: Value, form: BlockFormat) -> None:
        self.builder, self.memory, self.start, self.form = start.builder, memory, start, form

    def _bytes(self, offset: int, lanes: int = 1) -> Value:
        return self.builder.load(self.memory, self.start + offset, lanes, fixed=True)

    def _half(self, offset: int) -> Value:
        bits = self._bytes(offset).convert(uint16) | (self._bytes(offset + 1).convert(uint16) << 8)  # LLVM loads once.
        return widen(bits.splat(LANES) if self.builder.native_widening else bits, float16).splat(LANES)

    def _bits(self, field: BitField, first: int, lanes: int, dtype: DType, shift: int = 0) -> Value:
        builder = self.builder
        if field.span == 1:  # Neighbours share a byte.
            spread = self._bytes(field.byte_of(first), lanes // 8).shuffle([lane // 8 for lane in range(lanes)])
            masks = builder.pack([builder.const(1 << lane % 8, dtype) for lane in range(lanes)])
            return (spread.convert(dtype) & masks).equals(masks).select(builder.const(1 << shift, dtype), 0)
        packed = self._bytes(field.byte_of(first), min(lanes, field.span))
        if lanes <= field.span:
            bits = field.plane(packed.convert(dtype), field.plane_of(first))
        else:  # Both planes at once. Only whole words can each be shifted by their own amount.
            places = range(first, first + lanes, 4)
            words = viewed_as(packed, uint32).shuffle([at % field.span // 4 for at in places])
            words >>= builder.pack([builder.const(field.plane_of(at) * field.bits, uint32) for at in places])
            bits = viewed_as(words & 0x01010101 * ((1 << field.bits) - 1), uint8).convert(dtype)
        return bits << shift if shift else bits

    def codes(self, first: int, lanes: int, dtype: DType = uint8) -> Value:
        """Those of `lanes` values from `first` on. Signed codes are always int8."""
        form = self.form
        if form.zero is None:
            return self._bytes(form.codes.byte_of(first), lanes).bitcast(int8)
        low = self._bits(form.codes, first, lanes, dtype)
        return low | self._bits(form.high, first, lanes, dtype, form.codes.bits) if form.high else low

    @cached_property
    def _of_groups(self) -> list[Value]:
        """The scales and, if there are any, the minima. Lane `g` has those of group `g`."""
        form, builder = self.form, self.builder
        halves = [self._half(at) for at in (form.scale, form.minimum) if at is not None]
        if form.factors is None:
            return halves
        if form.minimum is None:
            factors = self._bytes(form.factors, form.groups).bitcast(int8).convert(float32)
            return [factors * halves[0].shuffle([0] * form.groups)]
        a, b, c = (self._bytes(form.factors + at, 4).shuffle([0, 1, 2, 3] * 2).convert(int32) for at in (0, 4, 8))
        pair = paired_factors(a, b, c, builder.pack([builder.const(group // 4, int32) for group in range(8)]))
        return [half * factor.convert(float32) for half, factor in zip(halves, pair, strict=True)]

    def scales(self, first: int, count: int) -> list[Value]:
        """The scale and any minimum of `count` values from `first` on, which share `LANES` lanes equally."""
        if self.form.groups == 1:
            return self._of_groups
        groups = [(first + lane * count // LANES) // self.form.group for lane in range(LANES)]
        return [part.shuffle(groups) for part in self._of_groups]
