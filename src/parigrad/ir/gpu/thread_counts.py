"""How many threads share a row or a column of a fused reduction, which decides the order of its sums.

A row has `lanes * threads` totals. Element i joins total i modulo that, and the totals are then joined in pairs,
neighbours first. So the order depends on that product alone, which lets run-time sizes keep it with other lanes.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import constant_factor, if_at_least, is_at_least, is_sized
from parigrad.ir.gpu.hardware import VECTOR_BYTES, WARP, Gpu, power_of_two_above
from parigrad.ir.specs import AnySpace, Fused

BLOCK = 256
UNROLLED_TRIPS = 4  # A thread keeps this many vectors of a row in registers from pass to pass.
_ROW_TILE_TRIPS = 3  # Fewer, since the totals of its columns need registers too.
_COLUMN_THREADS = 8  # With 16 bytes each they read whole cache lines.
FEW_ROWS = 64
_FEW_ELEMENTS = 1 << 17  # They leave most of a GPU idle, so the time is that of one thread's work.
_MANY_ROWS, _HALF_A_CACHE = 256, 112 << 10  # Two for each multiprocessor, and half of its level-1 cache.


class RowThreads(NamedTuple):
    lanes: int  # Of one load.
    threads: int  # A power of two, which may be a run-time size.
    most: int  # A plain int that `threads` never passes.
    loads: int = 1  # Neighbouring ones by one thread, each with totals of its own.


def widest_lanes(spec: Fused) -> int:
    """Enough that the narrowest array in memory moves in whole vectors. A scalar, such as a flag, does not count."""
    moved = [term for number, term in enumerate(spec.terms) if term.op == "load" or number in spec.outputs]
    arrays = [term for term in moved if term.size > 1] or moved
    return min(8, VECTOR_BYTES // min(term.dtype.itemsize for term in arrays))


def _stepwise(size: int, bounds: Iterable[int], choose: Callable[[int], int]) -> int:
    """`choose(size)` as a formula, for a function of ints that changes only just above these bounds."""
    if not is_sized(size):
        return choose(size)
    ends = sorted(bounds)
    chosen = above = choose(2 * ends[-1])
    for end in reversed(ends):
        if (own := choose(end)) != above:
            chosen, above = if_at_least(end, size, own, chosen), own
    return chosen


def _by_alignment(lanes: int, runs: list[int], choose: Callable[[int], int]) -> int:
    """`choose(math.gcd(lanes, *runs))` as a formula."""
    if is_at_least(0, left := sum(run % lanes for run in runs)):
        return choose(lanes)
    return if_at_least(left, 1, _by_alignment(lanes // 2, runs, choose), choose(lanes))


def threads_across_columns(length: int) -> int:
    """How many vectors of columns a block takes. Its other threads share each column's rows."""

    def across(length: int) -> int:
        return max(_COLUMN_THREADS, BLOCK // power_of_two_above(ceil_div(length, UNROLLED_TRIPS)))

    return _stepwise(length, [UNROLLED_TRIPS << bit for bit in range(BLOCK.bit_length())], across)


def _threads(vectors: int, trips: int, most: int) -> int:
    return min(power_of_two_above(max(min(vectors, WARP), ceil_div(vectors, trips))), most)


def threads_for_row_tiles(spec: Fused, length: int, gpu: Gpu) -> RowThreads:
    """Each thread's columns are variables, so a run-time length is guarded to keep its lanes and threads."""
    lanes = widest_lanes(spec)
    while any(run % lanes for run in (length, *spec.runs(as_fixed=True))):
        lanes //= 2
    threads = _threads(length // lanes, _ROW_TILE_TRIPS, gpu.max_threads)
    return RowThreads(lanes, threads, threads)


def threads_for_rows(spec: Fused, space: AnySpace, gpu: Gpu) -> RowThreads:
    length, widest, has_passes = space.length, widest_lanes(spec), len(spec.phases()) > 1
    runs = [length, *space[3:], *spec.runs(as_fixed=True)]
    lanes = constant_factor(widest, length, *space[3:], *spec.runs())
    most_lanes = math.gcd(widest, *[run for run in runs if not is_sized(run)])
    cached = _HALF_A_CACHE // VECTOR_BYTES * widest
    # Two blocks then share a multiprocessor: one computes while the other reads.
    may_halve = has_passes and length > UNROLLED_TRIPS * gpu.max_threads * widest and space.outer >= _MANY_ROWS

    def layout(length: int, lanes: int, is_small: bool) -> tuple[int, int]:
        while is_small and lanes > 1 and lanes * WARP > length:
            lanes //= 2
        # With single elements, each thread's chain of additions would outgrow what the checker allows for.
        is_halved = may_halve and lanes == widest and length <= cached
        most = min(gpu.max_threads, 2 * BLOCK) if is_halved else gpu.max_threads
        return lanes, _threads(ceil_div(length, lanes), 1 if is_small else UNROLLED_TRIPS, most)

    if not is_sized(length) and lanes == most_lanes:
        lanes, threads = layout(length, lanes, spec.size <= _FEW_ELEMENTS)
        return RowThreads(lanes, threads, threads)

    def threads_if(is_small: bool) -> int:
        def with_lanes(lanes: int) -> int:
            bounds = [cached, *(1 << bit for bit in range(cached.bit_length() + 1))]
            return _stepwise(length, bounds, lambda n: max(1, math.prod(layout(n, lanes, is_small)) // most_lanes))

        return _by_alignment(most_lanes, runs, with_lanes)

    threads = if_at_least(_FEW_ELEMENTS, spec.size, threads_if(True), threads_if(False))
    # Few rows leave room for the largest blocks, which serve any length.
    most = gpu.max_threads if is_at_least(FEW_ROWS, space.outer) or length > BLOCK * most_lanes else BLOCK
    return RowThreads(lanes, threads, most if is_sized(threads) else threads, most_lanes // lanes)
