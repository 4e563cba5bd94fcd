"""Maps a matrix one 128 x 128 tile at a time, and sums each tile's columns if a bias's gradient needs that."""

from collections.abc import Callable

from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import constant_factor
from parigrad.ir.combine import combine
from parigrad.ir.gpu.reductions import BlockReducer, both, clamped
from parigrad.ir.gpu.thread_counts import BLOCK, widest_lanes
from parigrad.ir.indices import Index, divide
from parigrad.ir.kernel import Kernel, Value
from parigrad.ir.terms import Terms

SIDE = 128  # Rows, and columns if they are low-precision floats.
_ROWS_AT_ONCE = 4


def map_block_tile(
    terms: Terms,
    shape: tuple[int, int],
    lanes: int,
    corner: tuple[Value, Value],
    supply: Callable[[Value, Value], None] = lambda row, column: None,
    across: int = SIDE // 8,
) -> None:
    """One block tile, whose `corner` counts block tiles.

    `supply` hears of each place in it, before that is computed.
    """
    builder, spec, (rows, columns), (row_tile, strip) = terms.builder, terms.spec, shape, corner
    down, (thread_down, thread_across) = BLOCK // across, divide(builder.thread(), across)
    vector, has_column = clamped(strip * across + thread_across, columns // lanes, across)
    column, stored = vector * lanes + Index.lane(lanes), terms.outputs_of_size(spec.size)
    totals = {n: builder.variable(builder.const(0, spec.terms[n].dtype, lanes)) for n in spec.partial_column_sums}
    at_once = min(_ROWS_AT_ONCE, SIDE // down)
    with builder.loop(0, SIDE, down * at_once) as first:
        made = []
        for within in (first + thread_down + skip * down for skip in range(at_once)):
            row, exists = clamped(row_tile * SIDE + within, rows, SIDE)
            index = row * columns + column
            supply(within, thread_across * lanes)
            made.append(({number: terms.at(number, index) for number in stored}, index, both(exists, has_column)))
            for number, total in totals.items():
                value = terms.reduced_at(number, index)
                total.set(combine("sum", total.get(), exists.select(value, 0) if isinstance(exists, Value) else value))
        for values in made:  # Only now, since no load can move past a store.
            terms.write(*values)
    reducer = BlockReducer(builder, BLOCK, across, lanes)
    for number, total in totals.items():
        summed = reducer.fold("sum", total.get())
        with builder.when(both(has_column, thread_down.equals(0))):
            builder.store(
                terms.outputs[number], row_tile * columns + (vector * lanes).emit(builder), summed, align=lanes
            )


def block_tiles_kernel(terms: Terms, shape: tuple[int, int]) -> Kernel:
    lanes = constant_factor(widest_lanes(terms.spec), shape[1], terms.spec.run_length())
    # In a narrow matrix, such as an image with few channels, more of the threads go down the rows.
    across = next((count for count in (4, 8) if shape[1] <= 8 * count), SIDE // 8)
    strips = ceil_div(shape[1] // lanes, across)
    map_block_tile(terms, shape, lanes, divide(terms.builder.program_id(), strips), across=across)
    return terms.builder.finish("block_tiles", ceil_div(shape[0], SIDE) * strips, BLOCK)
