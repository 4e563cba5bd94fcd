"""What the templates need to know of a GPU, and the ops by which its threads work together."""

from collections.abc import Callable
from typing import NamedTuple

from parigrad.core.dtypes import int32, int64
from parigrad.core.errors import DeviceError
from parigrad.core.sizes import hint, is_sized
from parigrad.ir.kernel import Builder, Value
from parigrad.ir.specs import Spec

WARP = 32
VECTOR_BYTES = 16


class Gpu(NamedTuple):
    shared_bytes: int  # The most that one block may use.
    has_tensor_cores: bool  # Tensor cores for low-precision floats, with native conversions and asynchronous copies.
    max_threads: int = 1024  # In a block: a power of two, 256 or more.
    widens_float16: bool = True
    has_long_indices: bool = True
    fused_products: bool = True  # Whether `fma` is sure to round once.
    has_wgmma: bool = False  # Hopper's tensor cores, which a warpgroup drives.
    # Programmatic dependent launch: a kernel may start, and prefetch, before those that it waits for have ended.
    has_dependent_launch: bool = False

    def builder(self, spec: Spec) -> Builder:
        is_short = spec.largest < 2**31 - 2**24  # Much cheaper. The margin is for threads that overshoot the end.
        if not is_short and not self.has_long_indices:
            raise DeviceError(f"this device cannot index {spec.largest} elements. Keep arrays under 2**31, or use cpu.")
        abilities = self.has_tensor_cores, self.widens_float16, self.fused_products
        multiplies = is_short and self.has_long_indices
        return Builder(int32 if is_short else int64, *abilities, is_gpu=True, multiplies_to_divide=lambda: multiplies)


def power_of_two_above(count: int) -> int:
    """The least that is `count` or more. A run-time size is guarded to lie between two powers."""
    power = 1 << (hint(count) - 1).bit_length()
    if is_sized(count):
        is_between = count <= power and count > power // 2
        assert is_between
    return power


def barrier(builder: Builder) -> None:
    builder.emit("barrier")


def across_threads(value: Value, combine: Callable[[Value, Value], Value], first: int, end: int) -> Value:
    """Combines the threads of a warp whose numbers differ only in the bits from `first` up to `end`.

    Either may be a run-time size, which costs the shuffles of all bits.
    """
    builder, bit = value.builder, 1 if is_sized(first) else first
    while bit < (WARP if is_sized(end) else min(end, WARP)):
        joined = combine(value, builder.emit("warp_shuffle", (value,), value.dtype, value.lanes, bit))
        if is_sized(first, end):
            joined = ((builder.lift(first) <= bit) & (builder.lift(end) > bit)).select(joined, value)
        value, bit = joined, bit * 2
    return value
