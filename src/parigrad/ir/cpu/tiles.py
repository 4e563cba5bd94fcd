"""Register tiles on a processor: their sizes, the multiply-accumulate loop, short reads and the transpose."""

import itertools
from collections.abc import Callable
from typing import TypeAlias

from parigrad.core.dtypes import float32, widened
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import if_at_least, is_sized
from parigrad.ir.kernel import Builder, IntLike, Memory, Value
from parigrad.ir.low_precision import read

Tile: TypeAlias = list[list[Value]]


def even_size(extent: int, most: int) -> int:
    """Of the fewest equal tiles, of `most` at most, that cover an extent."""
    return most if is_sized(extent) else ceil_div(extent, ceil_div(extent, most))


def shares_along(extent: int, other: int, programs: int) -> int:
    """The divisor of `programs` by which to cut one of two extents, so that blocks are as near to squares as can be."""
    pairs = itertools.pairwise(divisor for divisor in range(1, programs + 1) if programs % divisor == 0)
    return 1 + sum(if_at_least(extent * programs, other * low * high + 1, high - low, 0) for low, high in pairs)


def tile_variables(builder: Builder, rows: int, vectors: int, initial: Callable[[int, int], Value]) -> Tile:
    return [[builder.variable(initial(row, vector)) for vector in range(vectors)] for row in range(rows)]


def zero_tile(builder: Builder, rows: int, vectors: int, lanes: int) -> Tile:
    return tile_variables(builder, rows, vectors, lambda row, vector: builder.const(0, float32, lanes))


def multiply_accumulate(
    tile: Tile,
    depth: IntLike,
    left: Callable[[int, Value], Value],
    right: Callable[[Value, int], Value],
    unroll: int = 1,
    each_trip: Callable[[Value], None] | None = None,
) -> None:
    """For each k below `depth` in order, adds the scalar `left(row, k)` times the vector `right(k, vector)`.

    `unroll` must divide `depth`.
    """
    builder = tile[0][0].builder
    with builder.loop(0, depth, unroll) as first:
        if each_trip is not None:
            each_trip(first)
        for step in range(unroll):
            vectors = [right(first + step, vector) for vector in range(len(tile[0]))]
            for row, totals in enumerate(tile):
                scalar = left(row, first + step)
                for total, vector in zip(totals, vectors, strict=True):
                    total.set(builder.fma(scalar, vector, total.get()))


def read_padded(memory: Memory, place: Value, count: IntLike, lanes: int, stride: int = 1) -> Value:
    """A vector of up to `count` elements, and zeros after them. The count may be known only at run time."""
    builder = place.builder
    zeros = builder.const(0, widened(memory.dtype), lanes)
    if type(count) is int:
        return read(memory, place, min(lanes, count), stride).padded(lanes) if count > 0 else zeros
    vector = builder.variable(zeros)
    with builder.masked(count, lanes):
        assert builder.mask is not None
        vector.set(builder.mask.select(read(memory, place, lanes, stride), zeros))
    return vector.get()


def joined(pieces: list[Value]) -> Value:
    """One vector of a power of two of equal pieces, end to end."""
    if pieces[0].lanes == 1:
        return pieces[0].builder.pack(pieces)
    while len(pieces) > 1:
        pieces = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def transposed(rows: list[Value]) -> list[Value]:
    """Transposes a square of vectors by swapping one bit of the row and lane numbers at a time."""
    size, bit = len(rows), 1
    rows = list(rows)
    while bit < size:
        low = [lane - bit + size if lane & bit else lane for lane in range(size)]
        high = [lane + size if lane & bit else lane + bit for lane in range(size)]
        for row in range(size):
            if not row & bit:
                a, b = rows[row], rows[row + bit]
                rows[row], rows[row + bit] = a.shuffle(low, b), a.shuffle(high, b)
        bit *= 2
    return rows
