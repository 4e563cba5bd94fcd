"""Scatter on a GPU, without atomics: by walking the indices if they are few, and else from their sorted order."""

import math
from collections.abc import Callable

from parigrad.core.dtypes import int32, uint32
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import constant_factor, is_at_least, is_sized, minimum
from parigrad.ir.arithmetic import add
from parigrad.ir.gpu.hardware import WARP, Gpu, barrier
from parigrad.ir.indices import coordinates, divide
from parigrad.ir.kernel import Kernel, Value
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor, declare_tensors
from parigrad.library.impl import define_impl
from parigrad.library.sort.common import bisect

_BLOCK = 128
_OWNERS = 4096  # Enough to fill a GPU. Each more reads every index once more.
_STRETCH = 256  # Indices that are looked through at a time.
_AT_ONCE = 8  # Updates whose loads are in flight together.
_FEW_UPDATES = 4  # One owner makes them sooner than many owners start.
_SHORT_RUN = 7
_RUNS_BLOCK = 256
GROUP = 256  # Sorted updates that are summed beforehand, so that no thread has a long run to add.


def scatter_kernel(call: Call, gpu: Gpu) -> Kernel:
    """Each warp owns some rows of the result. It lists the updates for them, and makes those in order.

    The operands are [outer, extent, inner], indices [count] and updates [outer, count, inner].
    """
    builder = gpu.builder(call)
    (base, indices, updates), (out,) = declare_tensors(builder, call)
    (outer, extent, inner), (count,) = base.shape, indices.shape
    lanes = constant_factor(4, inner)
    strips = ceil_div(inner, WARP * lanes)
    in_place, adds = call.attr("in_place", False), call.op == "scatter_add"
    # Rows are dealt out in turn, since a vocabulary's commonest tokens are neighbours.
    parts = 1 if in_place and is_at_least(_FEW_UPDATES, count) else minimum(extent, ceil_div(_OWNERS, outer * strips))
    owners, stretch = outer * parts * strips, _STRETCH if is_sized(count) else min(_STRETCH, round_up(count, WARP))
    warp, thread = divide(builder.thread(), WARP)
    owner = builder.program_id() * (_BLOCK // WARP) + warp
    outer_index, part, strip = coordinates(owner, (outer, parts, strips))
    column = (strip * WARP + thread) * lanes
    has_work = (owner < owners) & (column < inner)  # Idle threads still vote, which may take a barrier.
    listed, list_start = builder.shared_memory(int32, _BLOCK // WARP * stretch), warp * stretch

    def row_of(number: Value) -> Value:
        return read(indices.memory, indices.place(number)).convert(builder.index_dtype)

    def from_row(tensor: Tensor, row: Value) -> Value:
        place = tensor.place(outer_index, row, column)
        return read(tensor.memory, place, lanes, tensor.strides[2], tensor.vector_lanes(lanes))

    def to_row(row: Value, value: Value) -> None:
        write(out.memory, out.place(outer_index, row, column), value, lanes)

    def is_own(row: Value) -> Value:
        return (row >= 0) & (row < extent) & divide(row, parts)[1].equals(part)

    def list_own(start: Value) -> Value:
        numbers = [start + ahead + thread for ahead in range(0, stretch, WARP)]
        votes = [(number < count) & is_own(row_of(number.minimum(count - 1))) for number in numbers]
        hits, lower = builder.lift(0), (builder.const(1, uint32) << thread.convert(uint32)) - 1
        for number, vote in zip(numbers, votes, strict=True):
            bits = builder.emit("ballot", (vote,), uint32, 1)
            with builder.when(vote):
                builder.store(listed, list_start + hits + _count_bits(bits & lower), number.convert(int32))
            hits += _count_bits(bits)
        return hits

    def put_back() -> None:
        with builder.when(open_row.get() >= 0):
            to_row(open_row.get(), total.get())

    def add_to_row(row: Value, value: Value) -> None:
        """A row stays in registers until another is needed, so a common index does not wait for memory each time."""
        with builder.when(row.differs(open_row.get())):
            put_back()
            total.set(from_row(out, row))
            open_row.set(row)
        total.set(add(total.get(), value))

    if not in_place and is_sized(parts):  # A loop's step must be fixed.
        with builder.when(has_work), builder.loop(0, (extent - 1 - part) // parts + 1, unroll=4) as turn:
            to_row(turn * parts + part, from_row(base, turn * parts + part))
    elif not in_place:
        with builder.when(has_work), builder.loop(part, extent, parts, unroll=4) as row:
            to_row(row, from_row(base, row))
    if adds:
        open_row, total = (
            builder.variable(builder.lift(-1)),
            builder.variable(builder.const(0, out.memory.dtype, lanes)),
        )
    with builder.loop(0, count, stretch) as start:
        hits, at_once = list_own(start), _AT_ONCE if is_sized(count) else min(_AT_ONCE, count)
        barrier(builder)
        with builder.when(has_work), builder.loop(0, hits, at_once) as first:
            places = [list_start + (first + ahead).minimum(hits - 1) for ahead in range(at_once)]
            numbers = [builder.load(listed, place).convert(builder.index_dtype) for place in places]
            for ahead, update in enumerate([(row_of(number), from_row(updates, number)) for number in numbers]):
                with builder.when(first + ahead < hits):
                    (add_to_row if adds else to_row)(*update)
        if not is_at_least(stretch, count):
            barrier(builder)
    if adds:
        put_back()
    return builder.finish(call.op, ceil_div(owners, _BLOCK // WARP), _BLOCK)


def _count_bits(bits: Value) -> Value:
    return bits.builder.pure("count_bits", (bits,), int32, 1).convert(bits.builder.index_dtype)


def _add_run(total: Value, levels: list[Callable[[Value], Value]], start: Value, end: Value) -> None:
    """Adds the elements from `start` to `end` of the first level, taking whole groups from the next one's sums."""
    builder, (element, *coarser) = total.builder, levels

    def add_each(first: Value, stop: Value) -> None:
        with builder.loop(first, stop) as place:
            total.set(add(total.get(), element(place)))

    if not coarser:
        add_each(start, end)
        return
    first_group, end_group = divide(start + (GROUP - 1), GROUP)[0], divide(end, GROUP)[0]
    has_whole_groups = first_group < end_group
    add_each(start, has_whole_groups.select(first_group * GROUP, end))
    with builder.when(has_whole_groups):
        _add_run(total, coarser, first_group, end_group)
        add_each(end_group * GROUP, end)


def scatter_runs_kernel(call: Call, gpu: Gpu) -> Kernel:
    """Each thread finds the run of sorted updates for one element. lowering.py defines the op."""
    builder = gpu.builder(call)
    (base, keys, bounds, *levels), (out,) = declare_tensors(builder, call)
    span, size = call.attr("span"), math.prod(base.shape)
    place = builder.program_id() * _RUNS_BLOCK + builder.thread()
    with builder.when(place < size):
        outer_index, row, column = coordinates(place, base.shape)
        result = builder.variable(read(base.memory, base.place(outer_index, row, column)))
        start, end = (
            read(bounds.memory, bounds.place(divide(row, span)[0] + step)).convert(builder.index_dtype)
            for step in (0, 1)
        )
        if span > 1:

            def key_at(number: Value) -> Value:
                return read(keys.memory, keys.place(number)).convert(builder.index_dtype)

            start = bisect(start, end, _bit_length(end - start), lambda number: key_at(number) < row)
            near = (start + _SHORT_RUN).minimum(end)  # Most runs end by then, which spares a second long search.
            end = ((near < end) & (key_at(near.minimum(keys.shape[0] - 1)) <= row)).select(end, near)
            end = bisect(start, end, _bit_length(end - start), lambda number: key_at(number) <= row)

        def element_of(level: Tensor) -> Callable[[Value], Value]:
            return lambda number: read(level.memory, level.place(outer_index, number, column))

        if call.attr("adds"):
            _add_run(result, [*map(element_of, levels)], start, end)
        else:
            with builder.when(start < end):
                result.set(element_of(levels[0])(end - 1))
        write(out.memory, place, result.get())
    return builder.finish(call.op, ceil_div(size, _RUNS_BLOCK), _RUNS_BLOCK)


def _bit_length(count: Value) -> Value:
    """Of a count below 2**32."""
    bits = count.convert(uint32)
    for shift in (1, 2, 4, 8, 16):
        bits |= bits >> shift
    return _count_bits(bits)


define_impl("scatter", "gpu", scatter_kernel, is_reproducible=True, works_in_place=True)
define_impl("scatter_add", "gpu", scatter_kernel, is_reproducible=True, works_in_place=True)
define_impl("scatter_runs", "gpu", scatter_runs_kernel)
