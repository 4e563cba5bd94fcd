"""Running sums, products and extremes on a processor."""

from parigrad.core.dtypes import int64
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import is_same, is_sized, maximum, minimum
from parigrad.ir.cpu.fused import LANES, PROGRAM_ELEMENTS, column_span, over_block
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.indices import Index, divide
from parigrad.ir.kernel import Builder, Kernel, Value
from parigrad.ir.specs import Call, Space
from parigrad.library.cumulative.common import Scan
from parigrad.library.impl import define_impl


def scan_kernel(call: Call, processor: Processor) -> Kernel:
    scan = Scan(Builder(int64), call)
    return _rows(scan) if scan.inner == 1 and not call.attr("ordered") else _columns(scan, processor.threads)


def _shifted(value: Value, distance: int, fill: Value) -> Value:
    lanes = value.lanes
    return fill.splat(lanes).shuffle([lanes + n - distance if n >= distance else n for n in range(lanes)], value)


def _rows(scan: Scan) -> Kernel:
    """Scans each vector in its register, so that only one combination a vector waits for the one before."""
    builder, segments = scan.builder, scan.outer * scan.chunks
    per_program = minimum(segments, maximum(1, PROGRAM_ELEMENTS // scan.chunk))
    whole, tail = divmod(scan.length, LANES)

    def advance(step: Value | int, lanes: int) -> None:
        running, distance = scan.read(row, step, 0, lanes).padded(LANES), 1
        while distance < lanes:
            running, distance = scan.combine(_shifted(running, distance, scan.neutral()), running), 2 * distance
        before = carry.get()
        running = scan.combine(before, running)
        scan.write(row, step, 0, (_shifted(running, 1, before) if scan.exclusive else running).shuffle(range(lanes)))
        carry.set(running.shuffle([LANES - 1] * LANES))

    def advance_tail() -> None:
        if not is_sized(tail):
            advance(whole * LANES, tail)
            return
        # A mask keeps the lanes that are first in memory. In reverse, neutral ones then precede them in the scan.
        with builder.masked(tail, LANES):
            advance(scan.length - LANES if scan.reverse else whole * LANES, LANES)

    first = builder.program_id() * per_program
    with builder.loop(first, (first + per_program).minimum(segments)) as segment:
        row, chunk = divide(segment, scan.chunks)
        carry = builder.variable(scan.carried(row, chunk).splat(LANES))
        if not is_same(whole, 0):
            start = chunk * scan.chunk
            with builder.loop(start, (start + scan.chunk).minimum(whole * LANES), LANES) as step:
                advance(step, LANES)
        if not is_same(tail, 0):
            with builder.when(is_same(scan.chunks, 1) or chunk.equals(scan.chunks - 1)):
                advance_tail()
    return builder.finish("scan_rows", ceil_div(segments, per_program))


def _columns(scan: Scan, threads: int) -> Kernel:
    """Streams rows through running totals in scratch, which reads memory in order."""
    builder, segments, inner = scan.builder, scan.outer * scan.chunks, scan.inner
    span = column_span(Space(segments, scan.chunk, inner), threads)
    blocks, per_program = ceil_div(inner, span), minimum(segments, maximum(1, PROGRAM_ELEMENTS // (scan.chunk * inner)))
    group, block = divide(builder.program_id(), blocks)
    totals = builder.shared_memory(scan.dtype, span)

    def begin(columns: Index) -> None:
        column = columns.first_lane().emit(builder)
        builder.store(totals, column - block * span, scan.carried(outer_index, chunk, column, columns.lanes))

    def advance(columns: Index) -> None:
        column = columns.first_lane().emit(builder)
        before = builder.load(totals, column - block * span, columns.lanes)
        after = scan.combine(before, scan.read(outer_index, step, column, columns.lanes))
        builder.store(totals, column - block * span, after)
        scan.write(outer_index, step, column, before if scan.exclusive else after)

    with builder.loop(group * per_program, (group * per_program + per_program).minimum(segments)) as segment:
        outer_index, chunk = divide(segment, scan.chunks)
        over_block(builder, inner, block, span, begin)
        with builder.loop(chunk * scan.chunk, (chunk * scan.chunk + scan.chunk).minimum(scan.length)) as step:
            over_block(builder, inner, block, span, advance)
    return builder.finish("scan_columns", ceil_div(segments, per_program) * blocks)


define_impl("running", "cpu", scan_kernel)
