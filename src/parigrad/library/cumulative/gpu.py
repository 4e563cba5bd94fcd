"""Running sums, products and extremes on a GPU."""

import itertools
import math
from typing import Any

from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import by_bit_length, constant_factor, divides, is_at_least, is_sized, minimum
from parigrad.ir.gpu.hardware import VECTOR_BYTES, WARP, Gpu, barrier, power_of_two_above
from parigrad.ir.indices import divide
from parigrad.ir.kernel import Kernel, Value
from parigrad.ir.specs import Call
from parigrad.library.cumulative.common import Scan
from parigrad.library.impl import define_impl

_BLOCK = 256
_HELD = 16  # Elements of a row that a thread has in flight.
_ROWS_AT_ONCE = 8
_LENGTH_RANGES = (16, 512, 2048)  # Run-time lengths up to each of these share a kernel.


def scan_kernel(call: Call, gpu: Gpu) -> Kernel:
    scan = Scan(gpu.builder(call), call)
    max_lanes = min(4, VECTOR_BYTES // scan.narrowest_bytes)
    if scan.inner == 1 and not call.attr("ordered"):
        return _rows(scan, max_lanes)
    return _columns(scan, constant_factor(max_lanes, scan.inner))


def _across_threads(scan: Scan, total: Value, threads: int) -> tuple[Value, Value]:
    """Among so many neighbours in a warp, the total of those before this thread, and of all."""
    builder, before, bit = scan.builder, scan.neutral(), 1
    while bit < threads:
        other = builder.emit("warp_shuffle", (total,), total.dtype, 1, bit)
        is_later = (builder.thread() & bit).differs(0)
        before, total = is_later.select(scan.combine(other, before), before), scan.combine(other, total)
        bit *= 2
    return before, total


def _lane_choices(length: int, most: int) -> list[int]:
    """What the greatest common divisor of the two may be, from the least."""
    known = constant_factor(most, length)
    return [lanes for lanes in (1, 2, 4) if known <= lanes <= most] if is_sized(length) else [known]


def _trips(chunk: int, lanes: int, per_row: int) -> int:
    return minimum(_HELD // lanes, ceil_div(chunk, lanes * per_row))


def _rows(scan: Scan, max_lanes: int) -> Kernel:
    """A chunk goes tile by tile. Each warp scans a stretch of the tile, in coalesced trips, and then they meet.

    The lanes and the trips decide the order of the arithmetic, so a run-time length picks those that it would have if
    it were fixed. Spare threads and warps change nothing.
    """
    builder, segments, choices = scan.builder, scan.outer * scan.chunks, _lane_choices(scan.length, max_lanes)
    longest = scan.chunk
    if is_sized(longest):
        longest = next((length for length in _LENGTH_RANGES if scan.chunk <= length), _BLOCK * _HELD)
    per_row = min(_BLOCK, power_of_two_above(max(min(longest // choices[0], WARP), ceil_div(longest, _HELD))))
    threads = _BLOCK if is_sized(segments) else max(per_row, WARP, min(_BLOCK, power_of_two_above(segments) * per_row))
    rows_per_block, width = threads // per_row, min(per_row, WARP)
    programs, warps = ceil_div(segments, rows_per_block), per_row // width
    row_in_block, thread = divide(builder.thread(), per_row)
    warp, place = divide(thread, width)
    # Backwards, because the pass that totalled the chunks left the last ones in the cache.
    segment = (programs - 1 - builder.program_id()) * rows_per_block + row_in_block
    row, chunk = divide(segment.minimum(segments - 1), scan.chunks)

    def in_vectors(lanes: int) -> None:
        used = trips = _trips(longest, lanes, per_row)
        if is_sized(scan.chunk) and warps > 1:
            trips, span = _HELD // lanes, minimum(scan.chunk, longest) - 1
            needed = by_bit_length(span // (WARP * _HELD), warps.bit_length(), lambda bits: WARP << bits)
            used = _trips(scan.chunk, lanes, needed)
        uses: list[Any] = [is_at_least(used, trip + 1) or builder.lift(used) > trip for trip in range(trips)]
        tile, scan.extent_factor = per_row * trips * lanes, math.lcm(scan.extent_factor, lanes)
        is_ragged = is_sized(scan.chunk) or not (divides(rows_per_block, segments) and divides(tile, scan.length))
        carry = builder.variable(scan.carried(row, chunk))
        with builder.loop(0, scan.chunk, tile) as start:
            first = chunk * scan.chunk + start + (warp * (used * width) + place) * lanes
            steps = [first + trip * width * lanes for trip in range(trips)]
            # What a thread reads past the end comes after every result, so it does no harm.
            loaded = [
                scan.read(row, step.minimum(scan.length - lanes) if is_ragged else step, 0, lanes) for step in steps
            ]
            stretch, scanned = scan.neutral(), []
            for trip, vector in enumerate(loaded):
                own = list(itertools.accumulate((vector.shuffle([lane]) for lane in range(lanes)), scan.combine))
                before, total = _across_threads(scan, own[-1], width)
                own = [scan.neutral(), *own[:-1]] if scan.exclusive else own
                scanned.append((scan.combine(stretch, before), builder.pack(own)))
                is_used, longer = uses[trip], scan.combine(stretch, total)
                stretch = longer if is_used is True else is_used.select(longer, stretch)
            stretches = [stretch]
            if warps > 1:
                shared = builder.shared_memory(scan.dtype, threads // WARP)
                with builder.when(place.equals(0)):
                    builder.store(shared, row_in_block * warps + warp, stretch)
                barrier(builder)
                stretches = [builder.load(shared, row_in_block * warps + other) for other in range(warps)]
                if not is_at_least(tile, scan.chunk):
                    barrier(builder)
            offset = earlier = carry.get()
            for other, total in enumerate(itertools.accumulate(stretches, scan.combine)):
                offset = (warp > other).select(scan.combine(earlier, total), offset)
            carry.set(scan.combine(earlier, total))
            for step, is_used, (before, own_lanes) in zip(steps, uses, scanned, strict=True):
                with builder.when(is_used), builder.when(not is_ragged or (segment < segments) & (step < scan.length)):
                    scan.write(row, step, 0, scan.combine(scan.combine(offset, before), own_lanes))

    for lanes in choices:
        is_multiple = lanes == choices[0] or (builder.lift(scan.length) & (lanes - 1)).equals(0)
        is_greatest = lanes == choices[-1] or (builder.lift(scan.length) & lanes).differs(0)
        with builder.when(is_multiple), builder.when(is_greatest):
            in_vectors(lanes)
    return builder.finish("scan_rows", programs, threads)


def _columns(scan: Scan, lanes: int) -> Kernel:
    """Each thread walks down one chunk of a few columns, reading several rows before it writes any."""
    builder = scan.builder
    count = scan.outer * scan.chunks * scan.inner // lanes
    at_once = _ROWS_AT_ONCE if is_sized(scan.chunk) else min(_ROWS_AT_ONCE, scan.chunk)
    threads = _BLOCK // 2 if is_sized(count) else min(_BLOCK // 2, max(WARP, power_of_two_above(count)))
    number = builder.program_id() * threads + builder.thread()
    is_ragged = not divides(at_once, scan.length)
    with builder.when(divides(threads, count) or number < count):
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
