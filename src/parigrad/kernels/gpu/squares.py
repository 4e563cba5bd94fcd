"""Maps a matrix a square at a time, and sums the columns of each square if a bias needs that for its gradient."""

import math
from collections.abc import Callable

from parigrad.core.shapes import ceil_div
from parigrad.kernels.combine import combine
from parigrad.kernels.gpu.reductions import BLOCK, Folder, both, clamped, widest_lanes
from parigrad.kernels.indices import Index, divide
from parigrad.kernels.ir import Kernel, Value
from parigrad.kernels.terms import Terms

SIDE = 128  # Rows, and columns if they are narrow floats.
_ROWS_AT_ONCE = 4


def map_square(
    terms: Terms,
    shape: tuple[int, int],
    lanes: int,
    corner: tuple[Value, Value],
    supply: Callable[[Value, Value], None] = lambda row, column: None,
) -> None:
    """A block's square, whose `corner` counts squares. `supply` hears of each place in it, before that is computed."""
    builder, spec, (rows, columns), (band, strip) = terms.builder, terms.spec, shape, corner
    across = SIDE // 8
    down, (thread_down, thread_across) = BLOCK // across, divide(builder.thread(), across)
    vector, has_column = clamped(strip * across + thread_across, columns // lanes, across)
    column, stored = vector * lanes + Index.lane(lanes), terms.outputs_of_size(spec.size)
    totals = {n: builder.variable(builder.const(0, spec.terms[n].dtype, lanes)) for n in spec.band_sums}
    with builder.loop(0, SIDE, down * _ROWS_AT_ONCE) as first:
        made = []
        for within in (first + thread_down + skip * down for skip in range(_ROWS_AT_ONCE)):
            row, exists = clamped(band * SIDE + within, rows, SIDE)
            index = row * columns + column
            supply(within, thread_across * lanes)
            made.append(({number: terms.at(number, index) for number in stored}, index, both(exists, has_column)))
            for number, total in totals.items():
                value = terms.reduced_at(number, index)
                total.set(combine("sum", total.get(), exists.select(value, 0) if isinstance(exists, Value) else value))
        for values in made:  # Only now, since no load can move past a store.
            terms.write(*values)
    folder = Folder(builder, BLOCK, across, lanes)
    for number, total in totals.items():
        summed = folder.fold("sum", total.get())
        with builder.when(both(has_column, thread_down.equals(0))):
            builder.store(terms.outputs[number], band * columns + (vector * lanes).emit(builder), summed, align=lanes)


def squares_kernel(terms: Terms, shape: tuple[int, int]) -> Kernel:
    lanes = math.gcd(widest_lanes(terms.spec), shape[1], terms.spec.run_length())
    strips = ceil_div(shape[1] // lanes, SIDE // 8)
    map_square(terms, shape, lanes, divide(terms.builder.task(), strips))
    return terms.builder.finish("squares", ceil_div(shape[0], SIDE) * strips, BLOCK)
