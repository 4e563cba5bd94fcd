"""Sorting and searching on a GPU. The operands are [rows, length]; `lowering.py` defines the ops."""

from parigrad.core.dtypes import DType, int32, int64, limits
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import by_bit_length, is_sized
from parigrad.ir.gpu.hardware import Gpu, barrier
from parigrad.ir.indices import divide
from parigrad.ir.kernel import Kernel
from parigrad.ir.specs import Call
from parigrad.ir.tensors import declare_tensors
from parigrad.library.impl import define_impl
from parigrad.library.sort.common import key_dtype, read_key, search
from parigrad.library.sort.gpu_radix import count_digits_kernel, distribute_kernel

_BLOCK = 256
_LONGEST_NETWORK = 4096  # Its steps grow as the square of the logarithm, and here match radix passes.


def longest_network(dtype: DType, gpu: Gpu) -> int:
    """The longest row that one block can sort."""
    fitting = gpu.shared_bytes // (key_dtype(dtype).itemsize + int32.itemsize)
    return min(_LONGEST_NETWORK, 1 << (fitting.bit_length() - 1))


def argsort_kernel(call: Call, gpu: Gpu) -> Kernel:
    """A bitonic network in shared memory, over one row or several. Columns break ties, which makes it stable."""
    builder = gpu.builder(call)
    (x,), (out,) = declare_tensors(builder, call)
    (rows, length), dtype = x.shape, key_dtype(x.memory.dtype)
    slots, longest = 2 * _BLOCK, longest_network(x.memory.dtype, gpu)
    while slots < length:
        slots = min(4 * slots, longest) if is_sized(length) else 2 * slots
    merges, padded, rows_per_block = (
        by_bit_length(length - 1, slots.bit_length() - 1, of_bits)
        for of_bits in (int, lambda bits: 1 << bits, lambda bits: slots >> bits)
    )
    threads = min(gpu.max_threads, max(_BLOCK, slots // 8))
    keys, columns = builder.shared_memory(dtype, slots), builder.shared_memory(int32, slots)
    first_row, thread = builder.program_id() * rows_per_block, builder.thread()

    with builder.loop(0, slots, threads, unroll=4) as start:
        row, column = divide(start + thread, padded)
        inside = (first_row + row).minimum(rows - 1), column.minimum(length - 1)
        key = read_key(x, *inside, descending=call.attr("descending", False))
        builder.store(keys, start + thread, (column < length).select(key, limits(dtype)[1]))
        builder.store(columns, start + thread, column.convert(int32))
    barrier(builder)
    with builder.loop(0, merges) as merge, builder.loop(0, merge + 1) as step:
        distance = builder.lift(1) << (merge - step)
        # A merge starts by comparing mirrored places, so that every comparison can point the same way.
        partner = step.equals(0).select(2 * distance - 1, distance)
        with builder.loop(0, slots // 2, threads, unroll=4) as start:
            low = 2 * (start + thread) - ((start + thread) & (distance - 1))
            pair = low, low ^ partner
            (low_key, high_key), (low_column, high_column) = (
                [builder.load(memory, place) for place in pair] for memory in (keys, columns)
            )
            with builder.when((high_key < low_key) | (high_key.equals(low_key) & (high_column < low_column))):
                for place, key, column in zip(pair, (high_key, low_key), (high_column, low_column), strict=True):
                    builder.store(keys, place, key)
                    builder.store(columns, place, column)
        barrier(builder)
    with builder.loop(0, slots, threads, unroll=4) as start:
        row, column = divide(start + thread, padded)
        with builder.when((first_row + row < rows) & (column < length)):
            found = builder.load(columns, start + thread).convert(int64)
            builder.store(out.memory, out.place(first_row + row, column), found)
    return builder.finish("argsort", ceil_div(rows, rows_per_block), threads)


def searchsorted_kernel(call: Call, gpu: Gpu) -> Kernel:
    builder = gpu.builder(call)
    (table, sought), (out,) = declare_tensors(builder, call)
    rows, count = sought.shape
    place = builder.program_id() * _BLOCK + builder.thread()
    with builder.when(place < rows * count):
        builder.store(out.memory, place, search(call, table, sought, *divide(place, count)))
    return builder.finish(call.op, ceil_div(rows * count, _BLOCK), _BLOCK)


define_impl("argsort", "gpu", argsort_kernel)
define_impl("count_digits", "gpu", count_digits_kernel)
define_impl("distribute", "gpu", distribute_kernel)
define_impl("searchsorted", "gpu", searchsorted_kernel)
