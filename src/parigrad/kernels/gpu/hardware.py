"""What the templates need to know of a GPU, and the ops by which its threads work together."""

from collections.abc import Callable
from typing import NamedTuple

from parigrad.core.dtypes import int32, int64
from parigrad.kernels.ir import Builder, Value
from parigrad.kernels.specs import Spec

SUBGROUP = 32
VECTOR_BYTES = 16


class Gpu(NamedTuple):
    shared_bytes: int  # The most that one block may use.
    has_tiles: bool  # Tensor cores for narrow floats, with native conversions and asynchronous copies.

    def builder(self, spec: Spec) -> Builder:
        # 32-bit indices are much cheaper. The margin is for threads that overshoot the end.
        return Builder(int32 if spec.largest < 2**30 else int64, native_narrowing=self.has_tiles)


def power_of_two_above(count: int) -> int:
    """The least that is `count` or more."""
    return 1 << (count - 1).bit_length()


def barrier(builder: Builder) -> None:
    builder.emit("barrier")


def across_threads(value: Value, combine: Callable[[Value, Value], Value], first: int, end: int) -> Value:
    """Combines the threads of a subgroup whose numbers differ only in the bits from `first` up to `end`."""
    while first < end:
        value = combine(value, value.builder.emit("exchange", (value,), value.dtype, value.lanes, first))
        first *= 2
    return value
