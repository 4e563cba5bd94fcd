"""What sorting and searching share on all devices: unsigned keys that order as the values do, and their digits."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from parigrad.core.dtypes import DType, bool_, int64, is_float, uint32, uint64, unsigned_like
from parigrad.core.sizes import by_bit_length
from parigrad.ir.kernel import IntLike, Value
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor

DIGIT_BITS = 8


def key_bits(dtype: DType) -> int:
    return 1 if dtype is bool_ else 8 * dtype.itemsize


def key_dtype(dtype: DType) -> DType:
    return uint64 if dtype.itemsize == 8 else uint32


def _largest_magnitude(dtype: DType) -> int:
    """The bits of the largest float that is not NaN."""
    infinity = np.array(np.inf).astype(dtype)
    largest = infinity if infinity == infinity else np.array(ml_dtypes.finfo(dtype).max, dtype)
    return int(largest.view(unsigned_like(dtype)))


def read_key(tensor: Tensor, *coordinates: IntLike, descending: bool = False) -> Value:
    """Made from the stored bits alone, so subnormals and float64 keep their order on every device."""
    dtype = tensor.memory.dtype
    stored = tensor.builder.load(tensor.memory, tensor.place(*coordinates))
    bits = (stored.differs(0) if dtype is bool_ else stored.bitcast(unsigned_like(dtype))).convert(key_dtype(dtype))
    sign = 1 << (key_bits(dtype) - 1)
    greatest = 2 * sign - 1
    if not is_float(dtype):
        flipped = (sign if dtype.kind == "i" else 0) ^ (greatest if descending else 0)
        return bits ^ flipped if flipped else bits
    magnitude, is_negative = bits & (sign - 1), bits >> (key_bits(dtype) - 1)
    negation = is_negative - 1 if descending else -is_negative  # A mask, since a branch on the sign would mispredict.
    return (magnitude > _largest_magnitude(dtype)).select(greatest, (magnitude ^ negation) - negation + sign)


def digit_of(key: Value, call: Call) -> Value:
    """The digit by which a radix pass orders."""
    return (key >> call.attr("shift")).convert(uint32) & ((1 << call.attr("bits")) - 1)


def bisect(start: Value, end: Value, steps: IntLike, lies_before: Callable[[Value], Value]) -> Value:
    """The first place from `start` to `end` that does not lie before what is sought, found without branches.

    `steps` is at least the bit length of `end - start`, and is 0 if there is no place to look at.
    """
    builder = start.builder
    found = builder.variable(start)
    with builder.loop(0, steps) as step:
        leap = builder.lift(1) << (builder.lift(steps) - 1 - step)
        further = found.get() + leap.minimum(end - found.get())
        is_passed = lies_before((further - 1).maximum(start))
        found.set(found.get() + ((further - found.get()) & -is_passed.convert(builder.index_dtype)))
    return found.get()


def search(call: Call, table: Tensor, sought: Tensor, row: Value, column: Value) -> Value:
    """One result of searchsorted."""
    builder, length, key = table.builder, table.shape[1], read_key(sought, row, column)

    def lies_before(place: Value) -> Value:
        return builder.apply("le" if call.attr("right") else "lt", read_key(table, row, place), key)

    steps = by_bit_length(length, 24 if length < 1 << 24 else 48)
    return bisect(builder.lift(0), builder.lift(length), steps, lies_before).convert(int64)
