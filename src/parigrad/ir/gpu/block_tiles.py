"""Maps a matrix one 128 x 128 tile at a time, and sums each tile's columns if a bias's gradient needs that."""

from collections.abc import Callable
from functools import partial, reduce

from parigrad.core.dtypes import DType
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import constant_factor, is_sized
from parigrad.ir.combine import combine
from parigrad.ir.gpu.hardware import WARP, barrier
from parigrad.ir.gpu.reductions import both, clamped
from parigrad.ir.gpu.thread_counts import BLOCK, widest_lanes
from parigrad.ir.indices import Index, divide
from parigrad.ir.kernel import Kernel, Memory, Value
from parigrad.ir.terms import Terms

SIDE = 128  # Rows, and columns if they are low-precision floats.
_ROWS_AT_ONCE = 4
_DOWN = 16  # Threads, which decide the order of a column's sum.
_ACROSS = BLOCK // _DOWN


def map_block_tile(
    terms: Terms,
    shape: tuple[int, int],
    lanes: int,
    corner: tuple[Value, Value],
    supply: Callable[[Value, Value], None] = lambda row, column: None,
    across: int = _ACROSS,
) -> None:
    """One block tile, whose `corner` counts block tiles.

    `supply` hears of each place in it, before that is computed.
    """
    builder, spec, (rows, columns), (row_tile, strip) = terms.builder, terms.spec, shape, corner
    thread_down, thread_across = divide(builder.thread(), across)
    vector, has_column = clamped(strip * across + thread_across, columns // lanes, across)
    column, stored = vector * lanes + Index.lane(lanes), terms.outputs_of_size(spec.size)
    totals = {n: builder.variable(builder.const(0, spec.terms[n].dtype, lanes)) for n in spec.partial_column_sums}
    with builder.loop(0, SIDE, _DOWN * _ROWS_AT_ONCE) as first:
        made = []
        for within in (first + thread_down + skip * _DOWN for skip in range(_ROWS_AT_ONCE)):
            row, exists = clamped(row_tile * SIDE + within, rows, SIDE)
            index = row * columns + column
            supply(within, thread_across * lanes)
            made.append(({number: terms.at(number, index) for number in stored}, index, both(exists, has_column)))
            for number, total in totals.items():
                value = terms.reduced_at(number, index)
                total.set(combine("sum", total.get(), exists.select(value, 0) if isinstance(exists, Value) else value))
        for values in made:  # Only now, since no load can move past a store.
            terms.write(*values)
    if not totals:
        return
    # Each row of threads leaves its totals in shared memory, and then one thread adds up each column.
    shared: dict[DType, Memory] = {}
    own = strip * (width := across * lanes) + builder.thread()
    for number, total in totals.items():
        if (dtype := spec.terms[number].dtype) in shared:
            barrier(builder)
        else:
            shared[dtype] = builder.shared_memory(dtype, _DOWN * width)
        builder.store(shared[dtype], builder.thread() * lanes, total.get(), align=lanes)
        barrier(builder)
        with builder.when((builder.thread() < width) & (own < columns)):
            parts = [builder.load(shared[dtype], builder.thread() + row * width) for row in range(_DOWN)]
            pairs = map(partial(combine, "sum"), parts[::2], parts[1::2])
            builder.store(terms.outputs[number], row_tile * columns + own, reduce(partial(combine, "sum"), pairs))


def _threads_across(vectors: int) -> int:
    """So that few threads have no column, as in an image of 24 or 144 channels. It does not change the sums' order."""
    if is_sized(vectors):
        return _ACROSS
    strips = max((vectors + _ACROSS // 2) // _ACROSS, 1)
    return round_up(ceil_div(vectors, strips), WARP // _DOWN)


def block_tiles_kernel(terms: Terms, shape: tuple[int, int]) -> Kernel:
    lanes = constant_factor(widest_lanes(terms.spec), shape[1], terms.spec.run_length())
    strips = ceil_div(shape[1] // lanes, across := _threads_across(shape[1] // lanes))
    map_block_tile(terms, shape, lanes, divide(terms.builder.program_id(), strips), across=across)
    return terms.builder.finish("block_tiles", ceil_div(shape[0], SIDE) * strips, _DOWN * across)
