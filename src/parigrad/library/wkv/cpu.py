"""RWKV-7's recurrence on a processor. Vectors lie across each sum, so no lanes are ever added together."""

import math
from collections.abc import Callable
from functools import partial

from parigrad.core.dtypes import float32, int64
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.cpu.tiles import transposed
from parigrad.ir.kernel import Builder, Kernel, Memory, Value
from parigrad.ir.specs import Call
from parigrad.library.impl import define_impl
from parigrad.library.wkv.common import SHARE_LANES, Columns, Sweep, advanced, pulled_back, read_along, shares_per_row

WIDTH_MULTIPLE = 8
_UNROLL = 4

# Advances the state's column at a place plus a number, and gives the two factors that it adds to each sum.
_Advance = Callable[[Value, int], list[tuple[Value, Value]]]


def _transpose(
    builder: Builder, width: int, read: Callable[[Value, Value], Value], memory: Memory, place: Callable[..., Value]
) -> None:
    side = WIDTH_MULTIPLE
    with builder.loop(0, width, side) as row, builder.loop(0, width, side) as column:
        for n, vector in enumerate(transposed([read(row + n, column) for n in range(side)])):
            builder.store(memory, place(column + n, row), vector)


def _sum_along(builder: Builder, width: int, count: int, lanes: int, advance: _Advance) -> list[Value]:
    totals = [builder.variable(builder.const(0, float32, lanes)) for _ in range(count)]
    with builder.loop(0, width, _UNROLL) as column:
        for n in range(_UNROLL):
            for total, pair in zip(totals, advance(column, n), strict=True):
                total.set(builder.fma(*pair, total.get()))
    return [total.get() for total in totals]


def _sum_as_on_gpu(builder: Builder, width: int, count: int, lanes: int, advance: _Advance) -> list[Value]:
    """Each share is a chain of its even columns plus one of its odd ones. Neighbouring shares then join in pairs."""
    shares = shares_per_row(width)
    kept = builder.shared_memory(float32, shares * count * lanes)
    with builder.loop(0, shares) as share:
        chains: dict[tuple[int, int], Value] = {}
        for column in (at + n for at in range(0, width, shares * SHARE_LANES) for n in range(SHARE_LANES)):
            for number, (x, y) in enumerate(advance(share * SHARE_LANES, column)):
                key = number, column % 2
                chains[key] = builder.fma(x, y, chains[key]) if key in chains else x * y
        for number in range(count):
            builder.store(kept, share * lanes + number * shares * lanes, chains[number, 0] + chains[number, 1])
    totals = [builder.load(kept, place * lanes, lanes) for place in range(count * shares)]
    while len(totals) > count:
        totals = [a + b for a, b in zip(totals[::2], totals[1::2], strict=True)]
    return totals


def sweep_kernel(call: Call, processor: Processor) -> Kernel:
    """A program is a head. It holds the state transposed, and takes a few vectors of rows through a chunk at a time."""
    sweep = Sweep(builder := Builder(int64), call)
    width, chunk, head = sweep.width, sweep.chunk, (sweep.example, sweep.head)
    lanes = math.gcd(processor.lanes, width)
    offsets = range(0, math.gcd(2 * lanes, width), lanes)
    state, carried = builder.shared_memory(float32, width * width), builder.shared_memory(float32, width)
    factors = [builder.shared_memory(float32, chunk * width) for _ in sweep.factors]
    zero = builder.const(0, float32, lanes)

    def held(column: Value, row: Value) -> Value:
        return builder.load(state, column * width + row, WIDTH_MULTIPLE)

    def advance(column: Value, n: int) -> list[tuple[Value, Value]]:
        decay, b, k, *probes = (builder.load(memory, step * width + column + n) for memory in factors)
        pairs = []
        for vector, at in enumerate(offsets):
            place = column * width + row + (n * width + at)
            new = advanced(builder.load(state, place, lanes), recalled[vector], v[vector], decay, b, k)
            builder.store(state, place, new)
            pairs += [(new, probe) for probe in probes]
        return pairs

    # A GPU takes more than one empty step first, which turns a row with an infinity into NaN.
    sum_rows, first_step = (_sum_as_on_gpu, -2) if call.attr("ordered") else (_sum_along, -1)
    first = partial(read_along, sweep.first, *head, lanes=WIDTH_MULTIPLE)
    _transpose(builder, width, first, state, lambda column, row: column * width + row)
    with builder.loop(0, width, lanes) as row:
        builder.store(carried, row, zero)
    with builder.loop(-chunk, sweep.chunks * chunk, chunk) as start:
        if sweep.kept is not None:
            with builder.when(start >= 0):
                _transpose(builder, width, held, sweep.kept.memory, partial(sweep.kept_place, start))
        skipped = (first_step - start).maximum(0)
        with builder.loop(skipped, chunk) as step, builder.loop(0, width, lanes) as column:
            for tensor, memory in zip(sweep.factors, factors, strict=True):
                value = sweep.read(tensor, sweep.time(tensor, start + step), column, lanes)
                builder.store(memory, step * width + column, value)
        with builder.loop(0, width, len(offsets) * lanes) as row, builder.loop(skipped, chunk) as step:
            for tensor in (*sweep.factors, sweep.v, *sweep.sums):
                sweep.prefetch(tensor, sweep.time(tensor, start + step + chunk), row)
            recalled = [builder.load(carried, row + at, lanes) for at in offsets]
            v = [sweep.read(sweep.v, sweep.time(sweep.v, start + step), row + at, lanes) for at in offsets]
            sums = iter(sum_rows(builder, width, len(offsets) * len(sweep.outputs), lanes, advance))
            for at in offsets:
                totals = [next(sums) for _ in sweep.outputs]
                builder.store(carried, row + at, totals[0])
                for output, total in zip(sweep.outputs, totals, strict=True):
                    if output is not None:
                        sweep.write(output, sweep.time(output, start + step), row + at, total)
    _transpose(builder, width, held, sweep.last.memory, partial(sweep.last.place, *head))
    return builder.finish("wkv_sweep", sweep.programs)


def columns_kernel(call: Call, processor: Processor) -> Kernel:
    """A program is a chunk.

    For one vector of columns at a time, it recomputes the chunk's states and walks them back.
    """
    part = Columns(builder := Builder(int64), call)
    width, chunk = part.width, part.chunk
    lanes = math.gcd(processor.lanes, width)
    by_row = [builder.shared_memory(float32, chunk * width) for _ in part.by_row]
    states, grads = (
        builder.shared_memory(float32, (chunk + 1) * width * lanes),
        builder.shared_memory(float32, width * lanes),
    )
    decays, state_size = builder.shared_memory(float32, chunk * lanes), width * lanes
    with builder.loop(0, chunk) as step, builder.loop(0, width, lanes) as row:
        for tensor in (*part.by_column, *part.results):
            part.prefetch(tensor, part.start + step, row)
        for tensor, memory in zip(part.by_row, by_row, strict=True):
            builder.store(memory, step * width + row, part.read(tensor, part.start + step, row, lanes))
    with builder.loop(0, width, lanes) as column:
        with builder.loop(0, width) as row:
            for memory, value in zip((states, grads), part.read_kept(row, column, lanes), strict=True):
                builder.store(memory, row * lanes, value)
        with builder.loop(0, chunk) as step:
            decay, b, k = (part.read(tensor, part.start + step, column, lanes) for tensor in part.by_column[:3])
            builder.store(decays, step * lanes, decay)
            with builder.loop(0, width, _UNROLL) as row:
                for n in range(_UNROLL):
                    recalled, v = (builder.load(memory, step * width + row + n) for memory in by_row[:2])
                    place = (step * width + row) * lanes + n * lanes
                    new = advanced(builder.load(states, place, lanes), recalled, v, decay, b, k)
                    builder.store(states, place + state_size, new)
        with builder.loop(0, chunk) as undone:
            step = chunk - 1 - undone
            decay = builder.load(decays, step * lanes, lanes)
            a, r = (part.read(tensor, part.start + step, column, lanes) for tensor in part.by_column[3:])
            r = undone.equals(0).select(0, r)
            totals = [builder.variable(builder.const(0, float32, lanes)) for _ in part.results]
            with builder.loop(0, width, _UNROLL) as row:
                for n in range(_UNROLL):
                    place, own = (step * width + row) * lanes + n * lanes, row * lanes + n * lanes
                    around = [builder.load(states, place + at, lanes) for at in (0, state_size)]
                    scalars = [builder.load(memory, step * width + row + n) for memory in by_row]
                    grad = pulled_back(builder.load(grads, own, lanes), around, scalars, (decay, a, r), totals)
                    builder.store(grads, own, grad)
            part.write_gradients(step, column, decay, [total.get() for total in totals])
    return builder.finish("wkv_columns", part.programs)


define_impl("wkv_sweep", "cpu", sweep_kernel)
define_impl("wkv_columns", "cpu", columns_kernel)
