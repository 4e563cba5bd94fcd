"""Depthwise convolution by tiles of results in registers: on a GPU, and with channels last, on a processor."""

import itertools
from collections.abc import Callable

from parigrad.core.dtypes import float32
from parigrad.core.sizes import is_same
from parigrad.ir.indices import divide
from parigrad.ir.kernel import Builder, IntLike, Kernel, Value
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor
from parigrad.library.depthwise.common import Filtering, unrolls_rows
from parigrad.library.windows.op import Slides
from parigrad.library.windows.stencils import Stencil
from parigrad.library.windows.tiles import Place, RegisterTiles, read_channels, read_pixel


def tile_shape(slides: Slides, lanes: int, transposed: bool = False) -> tuple[int, int]:
    """The rows and columns of a thread's results."""
    if not unrolls_rows(slides) or is_same(slides[0].taps, 1):
        return 1, 16 if lanes == 2 else 8
    return (2 if lanes > 1 else 4) // (1 if transposed or slides[0].stride == 1 else 2), 4


def pixel_reader(x: Tensor, image: Value, channel: Value, member: Value, outs: int, lanes: int) -> Callable[..., Value]:
    """Reads, at a row and a column, the input with this number in the group of each of the channels."""
    leading: list[IntLike] = [image, divide(channel, outs)[0], member]
    return lambda row, column: read_pixel(x, leading, row, column, lanes if outs == 1 else 1).splat(lanes)


def tiled_kernel(call: Call, builder: Builder, lanes: int) -> Kernel:
    slides, transposed = call.attr("slides"), call.attr("transposed")
    filtering = Filtering(builder, call)
    x, weight = filtering.x, filtering.weight
    batch, groups, ins, channels = x.shape[0], *map(int, (*x.shape[1:3], weight.shape[3]))
    rows, columns = (
        Stencil.even(slide, extent, most, transposed)
        for slide, extent, most in zip(slides, call.attr("extents"), tile_shape(slides, lanes, transposed), strict=True)
    )
    if not (is_unrolled := unrolls_rows(slides)):
        rows.size, rows.tiles = 1, rows.results
    tiles = RegisterTiles(builder, batch, channels, lanes, rows, columns, call.attr("channels_last"))

    def add(row: Place, uses: list[tuple[int, list[Value]]]) -> None:
        for offset, across in columns.uses.items():
            value = pixel(row, columns.source(tiles.column, offset))
            for (down, factors), (result, tap) in itertools.product(uses, across):
                totals[down, result].set(builder.fma(value, factors[tap], totals[down, result].get()))

    def filter_row(tap: IntLike) -> list[Value]:
        return [read_channels(weight, 3, [member, tap, at, tiles.channel], lanes) for at in range(columns.taps)]

    with tiles.active():
        totals = {at: builder.variable(builder.const(0, float32, lanes)) for at in tiles.each()}
        with builder.loop(0, ins) as member:
            pixel = pixel_reader(x, tiles.image, tiles.channel, member, channels // groups, lanes)
            if is_unrolled:
                filters = [filter_row(tap) for tap in range(rows.taps)]
                for offset, uses in rows.uses.items():
                    add(rows.source(tiles.row, offset), [(down, filters[tap]) for down, tap in uses])
            else:
                with builder.loop(0, rows.taps) as tap:
                    row, inside = rows.through(tiles.row, tap)
                    with builder.when(inside):
                        add((row, True), [(0, filter_row(tap))])
        tiles.store({at: total.get() for at, total in totals.items()}, filtering.finish)
    return tiles.finish("depthwise")
