"""Running sums, products and extremes on a GPU."""

import itertools
import math

from parigrad.core.shapes import ceil_div
from parigrad.ir.gpu.hardware import VECTOR_BYTES, WARP, Gpu, barrier, power_of_two_above
from parigrad.ir.indices import divide
from parigrad.ir.kernel import Kernel, Value
from parigrad.ir.specs import Call
from parigrad.library.cumulative.common import Scan
from parigrad.library.impl import define_impl

_BLOCK = 256
_HELD = 16  # Elements of a row that a thread has in flight.
_ROWS_AT_ONCE = 8


def scan_kernel(call: Call, gpu: Gpu) -> Kernel:
    scan = Scan(gpu.builder(call), call)
    max_lanes = min(4, VECTOR_BYTES // scan.narrowest_bytes)
    if scan.inner == 1 and not call.attr("ordered"):
        return _rows(scan, math.gcd(max_lanes, scan.length))
    return _columns(scan, math.gcd(max_lanes, scan.inner))


def _across_threads(scan: Scan, total: Value, threads: int) -> tuple[Value, Value]:
    """Among so many neighbours in a warp, the total of those before this thread, and of all."""
    builder, before, bit = scan.builder, scan.neutral(), 1
    while bit < threads:
        other = builder.emit("warp_shuffle", (total,), total.dtype, 1, bit)
        is_later = (builder.thread() & bit).differs(0)
        before, total = is_later.select(scan.combine(other, before), before), scan.combine(other, total)
        bit *= 2
    return before, total


def _rows(scan: Scan, lanes: int) -> Kernel:
    """A chunk goes tile by tile. Each warp scans a stretch of the tile, in coalesced trips, and then they meet."""
    builder, segments = scan.builder, scan.outer * scan.chunks
    vectors = scan.chunk // lanes
    per_row = min(_BLOCK, power_of_two_above(max(min(vectors, WARP), ceil_div(scan.chunk, _HELD))))
    trips = min(_HELD // lanes, ceil_div(vectors, per_row))
    width, tile = min(per_row, WARP), per_row * trips * lanes
    threads = max(per_row, WARP, min(_BLOCK, power_of_two_above(segments) * per_row))
    rows_per_block, warps = threads // per_row, per_row // width
    programs = ceil_div(segments, rows_per_block)
    is_ragged = bool(segments % rows_per_block or scan.length % tile)
    row_in_block, thread = divide(builder.thread(), per_row)
    warp, place = divide(thread, width)
    # Backwards, because the pass that totalled the chunks left the last ones in the cache.
    segment = (programs - 1 - builder.program_id()) * rows_per_block + row_in_block
    row, chunk = divide(segment.minimum(segments - 1), scan.chunks)
    carry = builder.variable(scan.carried(row, chunk))
    with builder.loop(0, scan.chunk, tile) as start:
        first = chunk * scan.chunk + start + (warp * (trips * width) + place) * lanes
        steps = [first + trip * width * lanes for trip in range(trips)]
        # What a thread reads past the end comes after every result, so it does no harm.
        loaded = [scan.read(row, step.minimum(scan.length - lanes) if is_ragged else step, 0, lanes) for step in steps]
        stretch, scanned = scan.neutral(), []
        for vector in loaded:
            own = list(itertools.accumulate((vector.shuffle([lane]) for lane in range(lanes)), scan.combine))
            before, total = _across_threads(scan, own[-1], width)
            own = [scan.neutral(), *own[:-1]] if scan.exclusive else own
            scanned.append((scan.combine(stretch, before), builder.pack(own)))
            stretch = scan.combine(stretch, total)
        stretches = [stretch]
        if warps > 1:
            shared = builder.shared_memory(scan.dtype, threads // WARP)
            with builder.when(place.equals(0)):
                builder.store(shared, row_in_block * warps + warp, stretch)
            barrier(builder)
            stretches = [builder.load(shared, row_in_block * warps + other) for other in range(warps)]
            if tile < scan.chunk:
                barrier(builder)
        offset = earlier = carry.get()
        for other, total in enumerate(itertools.accumulate(stretches, scan.combine)):
            offset = (warp > other).select(scan.combine(earlier, total), offset)
        carry.set(scan.combine(earlier, total))
        for step, (before, own_lanes) in zip(steps, scanned, strict=True):
            with builder.when(not is_ragged or (segment < segments) & (step < scan.length)):
                scan.write(row, step, 0, scan.combine(scan.combine(offset, before), own_lanes))
    return builder.finish("scan_rows", programs, threads)


def _columns(scan: Scan, lanes: int) -> Kernel:
    """Each thread walks down one chunk of a few columns, reading several rows before it writes any."""
    builder = scan.builder
    count, at_once = scan.outer * scan.chunks * scan.inner // lanes, min(_ROWS_AT_ONCE, scan.chunk)
    threads = min(_BLOCK // 2, max(WARP, power_of_two_above(count)))
    number = builder.program_id() * threads + builder.thread()
    is_ragged = bool(scan.length % at_once)
    with builder.when(count % threads == 0 or number < count):
        segment, vector = divide(number, scan.inner // lanes)
        outer_index, chunk = divide(segment, scan.chunks)
        total, start = builder.variable(scan.carried(outer_index, chunk, vector * lanes, lanes)), chunk * scan.chunk
        with builder.loop(start, (start + scan.chunk).minimum(scan.length), at_once) as first:
            steps = [first + row for row in range(at_once)]
            inside = [step.minimum(scan.length - 1) if is_ragged else step for step in steps]
            rows = [scan.read(outer_index, step, vector * lanes, lanes) for step in inside]
            running = list(itertools.accumulate(rows, scan.combine, initial=total.get()))
            total.set(running[-1])
            for step, value in zip(steps, running[not scan.exclusive :], strict=False):
                with builder.when(not is_ragged or step < scan.length):
                    scan.write(outer_index, step, vector * lanes, value)
    return builder.finish("scan_columns", ceil_div(count, threads), threads)


define_impl("running", "gpu", scan_kernel)
