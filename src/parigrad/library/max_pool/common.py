"""Max pooling and its derivative by tiles of results in registers, in vectors of up to `most` channels."""

import functools
import itertools
import math

from parigrad.core.dtypes import float32, int32
from parigrad.ir.indices import Index
from parigrad.ir.kernel import Builder, Kernel, Value
from parigrad.ir.low_precision import write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor, declare_tensors
from parigrad.library.windows.stencils import Stencil, both
from parigrad.library.windows.tiles import RegisterTiles, read_pixel


def _tiles(builder: Builder, call: Call, most: int, sizes: tuple[int, int], transposed: bool) -> RegisterTiles:
    (batch, channels, *extents), channels_last = call.operands[0].shape, call.attr("channels_last")
    axes = zip(call.attr("slides"), call.attr("extents", extents), sizes, strict=True)
    rows, columns = (Stencil.even(*axis, transposed) for axis in axes)
    lanes = math.gcd(channels, most) if channels_last else 1
    return RegisterTiles(builder, batch, channels, lanes, rows, columns, channels_last)


def _write(out: Tensor, index: Index, value: Value) -> None:
    first = index.first_lane()
    write(out.memory, first.emit(out.builder), value, first.alignment())


def pool_tiles_kernel(call: Call, builder: Builder, most: int) -> Kernel:
    (x,), outs = declare_tensors(builder, call)
    tiles = _tiles(
        builder, call, most, (2, 2) if math.prod(s.taps for s in call.attr("slides")) <= 9 else (1, 1), False
    )
    rows, columns, lanes = tiles.rows, tiles.columns, tiles.lanes

    def first_inside(stencil: Stencil, tile: Value, number: int) -> Value:
        """It wins where all are minus infinity. A dilated window may hold only padding, and then this is negative."""
        first = builder.lift(-1)
        for offset in reversed(stencil.uses):
            place, inside = stencil.source(tile, offset)
            if inside is not False and number in stencil.needing(offset):
                first = place if inside is True else inside.select(place, first)
        return first

    with tiles.active():
        largest, winners = dict.fromkeys(tiles.each(), builder.const(-math.inf, float32, lanes)), {}
        for at in tiles.each():
            top, left = first_inside(rows, tiles.row, at[0]), first_inside(columns, tiles.column, at[1])
            winners[at] = (top.minimum(left) < 0).select(0, top * columns.sources + left).convert(int32).splat(lanes)
        for down, across in itertools.product(rows.uses, columns.uses):
            row, column = rows.source(tiles.row, down), columns.source(tiles.column, across)
            value = read_pixel(x, [tiles.image, tiles.channel], row, column, lanes, -math.inf)
            place = (row[0] * columns.sources + column[0]).convert(int32)
            for at in itertools.product(rows.needing(down), columns.needing(across)):
                wins = (value > largest[at]) | value.differs(value)
                largest[at], winners[at] = wins.select(value, largest[at]), wins.select(place, winners[at])
        for out, tile in zip(outs, (largest, winners), strict=True):
            tiles.store(tile, functools.partial(_write, out))
    return tiles.finish("max_pool")


def unpool_tiles_kernel(call: Call, builder: Builder, most: int) -> Kernel:
    """Each element asks the few windows that hold it whether it won."""
    (x, winners), (out,) = declare_tensors(builder, call)
    tiles = _tiles(builder, call, most, (2, 4) if math.prod(s.taps for s in call.attr("slides")) <= 9 else (1, 1), True)
    rows, columns, lanes = tiles.rows, tiles.columns, tiles.lanes
    with tiles.active():
        totals = dict.fromkeys(tiles.each(), builder.const(0, float32, lanes))
        for down, across in itertools.product(rows.uses, columns.uses):
            window = rows.source(tiles.row, down), columns.source(tiles.column, across)
            if both(window[0][1], window[1][1]) is False:
                continue
            value, winner = (read_pixel(each, [tiles.image, tiles.channel], *window, lanes) for each in (x, winners))
            for at in itertools.product(rows.needing(down), columns.needing(across)):
                place = rows.result(tiles.row, at[0])[0] * columns.results + columns.result(tiles.column, at[1])[0]
                totals[at] += winner.equals(place.convert(int32)).select(value, 0)
        tiles.store(totals, functools.partial(_write, out))
    return tiles.finish("unpool")
