"""Scatter on a processor. Each program owns some rows of the result and walks all the indices, so their order holds."""

from collections.abc import Callable

from parigrad.core.dtypes import int64, uint64
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import constant_factor, is_at_least, is_same, is_sized, minimum
from parigrad.ir.arithmetic import add
from parigrad.ir.cpu.fused import LANES
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.indices import coordinates
from parigrad.ir.kernel import Builder, IntLike, Kernel, Value
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import declare_tensors
from parigrad.library.impl import define_impl

_PROGRAM_ELEMENTS = 1 << 15
_BATCH = 8192  # Indices that a program sifts at a time.
_LOOKAHEAD = 32  # Updates between asking for a row and needing it: about as many as a core has misses in flight.


def scatter_kernel(call: Call, processor: Processor) -> Kernel:
    """The operands are [outer, extent, inner], indices [count] and updates [outer, count, inner]."""
    builder = Builder(int64)
    (base, indices, updates), (out,) = declare_tensors(builder, call)
    (outer, extent, inner), (count,) = base.shape, indices.shape
    # Spare programs even out the load, but with short rows their walks would be most of the work.
    programs = processor.threads * (2 if is_sized(inner) or inner >= LANES else 1)
    copied = 0 if call.attr("in_place") else extent
    wanted = minimum(ceil_div(programs, outer), ceil_div((copied + count) * inner, _PROGRAM_ELEMENTS))
    rows = ceil_div(extent, wanted)
    outer_index, part = coordinates(builder.program_id(), (outer, ceil_div(extent, rows)))
    first, end = part * rows, (part * rows + rows).minimum(extent)

    def over_row(visit: Callable[[IntLike, int], None]) -> None:
        if is_sized(inner) or inner >= LANES:
            with builder.loop(0, inner - LANES + 1, LANES) as column:
                visit(column, LANES)
        if is_sized(left := inner % LANES):
            with builder.loop(inner - left, inner, lanes := constant_factor(LANES, inner)) as column:
                visit(column, lanes)
        elif left:
            visit(inner - left, left)

    def copy(row: Value, column: IntLike, lanes: int, stride: int) -> None:
        write(
            out.memory,
            out.place(outer_index, row, column),
            read(base.memory, base.place(outer_index, row, column), lanes, stride),
        )

    def row_of(number: Value) -> Value:
        return read(indices.memory, indices.place(number)).convert(int64)

    def update_all(length: IntLike, number_at: Callable[[Value], Value]) -> None:
        def update(column: IntLike, lanes: int) -> None:
            value = read(updates.memory, updates.place(outer_index, number, column), lanes, updates.strides[2])
            place = out.place(outer_index, row, column)
            write(out.memory, place, add(read(out.memory, place, lanes), value) if call.op == "scatter_add" else value)

        with builder.loop(0, length) as turn:
            if is_at_least(LANES, inner) and rows * inner * out.memory.dtype.itemsize > processor.cache_bytes:
                builder.prefetch(
                    out.memory, out.place(outer_index, row_of(number_at((turn + _LOOKAHEAD).minimum(length - 1))))
                )
            number = number_at(turn)
            row = row_of(number)
            over_row(update)

    def sift_and_update() -> None:
        owned = builder.shared_memory(int64, _BATCH)
        with builder.loop(0, count, _BATCH) as start:
            found = builder.variable(builder.lift(0))
            with builder.loop(start, (start + _BATCH).minimum(count)) as number:
                builder.store(owned, found.get(), number)  # Kept only if the count moves on, which takes no branch.
                is_owned = (row_of(number) - first).bitcast(uint64) < (end - first).bitcast(uint64)
                found.set(found.get() + is_owned.convert(int64))
            update_all(found.get(), lambda turn: builder.load(owned, turn))

    if copied:
        rest = first
        if inner == 1:
            rest = end - ((end - first) & (LANES - 1))
            with builder.loop(first, rest, LANES) as row:
                copy(row, 0, LANES, base.strides[1])
        with builder.loop(rest, end) as row:
            over_row(lambda column, lanes: copy(row, column, lanes, base.strides[2]))
    if call.attr("may_skip") or is_at_least(extent, rows + 1):
        sift_and_update()
    elif is_same(rows, extent):
        update_all(count, lambda turn: turn)
    else:
        with builder.when(builder.lift(rows) < extent):
            sift_and_update()
        with builder.when(builder.lift(rows) >= extent):
            update_all(count, lambda turn: turn)
    return builder.finish(call.op, outer * ceil_div(extent, rows))


define_impl("scatter", "cpu", scatter_kernel, is_reproducible=True, works_in_place=True)
define_impl("scatter_add", "cpu", scatter_kernel, is_reproducible=True, works_in_place=True)
