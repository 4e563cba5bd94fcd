"""Depthwise convolution and its gradients on a GPU, with a tile of results in each thread's registers."""

import itertools
import math
import operator

from parigrad.core.dtypes import float32
from parigrad.core.shapes import ceil_div
from parigrad.ir.gpu.hardware import WARP, Gpu, across_threads
from parigrad.ir.indices import coordinates, divide
from parigrad.ir.kernel import Kernel, Value
from parigrad.ir.low_precision import write
from parigrad.ir.specs import Call
from parigrad.library.depthwise.common import WarpShare, gradient_tensors, thread_lanes, unrolls_rows
from parigrad.library.depthwise.tiled import pixel_reader, tile_shape, tiled_kernel
from parigrad.library.impl import define_impl
from parigrad.library.windows.stencils import Stencil, both
from parigrad.library.windows.tiles import THREADS, Place, read_pixel


def depthwise_kernel(call: Call, gpu: Gpu) -> Kernel:
    groups, channels = int(call.operands[0].shape[1]), int(call.operands[1].shape[3])
    lanes = thread_lanes(call.attr("slides"), channels, channels // groups, call.attr("channels_last"))
    if channels == groups and not unrolls_rows(call.attr("slides")):
        lanes = min(lanes, 2)  # Arithmetic limits a large filter, and a longer tile converts fewer operands for it.
    return tiled_kernel(call, gpu.builder(call), lanes)


def weight_gradient_kernel(call: Call, gpu: Gpu) -> Kernel:
    """A thread adds up the products of its tiles for each tap, and then its warp adds the threads' totals."""
    builder, slides, channels_last = gpu.builder(call), call.attr("slides"), call.attr("channels_last")
    x, grad, out = gradient_tensors(builder, call)
    batch, groups, ins, channels, parts = x.shape[0], *map(int, (*x.shape[1:3], grad.shape[1])), out.shape[0]
    lanes, width, warps = WarpShare.of(slides, channels, ins, channels // groups, channels_last)
    rows, columns = map(Stencil, slides, x.shape[3:], tile_shape(slides, lanes))
    warp, thread = divide(builder.program_id() * THREADS + builder.thread(), WARP)
    part, block, member, tap_row = coordinates(warp, (parts, *warps))
    slot, vector = divide(thread, width)
    vector += block * width
    channel, slots = vector.minimum(channels // lanes - 1) * lanes, WARP // width
    grid = (batch, columns.tiles, rows.tiles) if channels_last else (batch, rows.tiles, columns.tiles)
    share = ceil_div(math.prod(grid), parts)
    taps = list(itertools.product(range(rows.taps // warps[2]), range(columns.taps)))
    totals = {tap: builder.variable(builder.const(0, float32, lanes)) for tap in taps}

    def add(sources: list[tuple[Place, list[tuple[int, int]]]]) -> None:
        pixel = pixel_reader(x, image, channel, member, channels // groups, lanes)
        products: dict[tuple[int, int], list[tuple[tuple[int, int], Value]]] = {}
        for (source, downs), (offset, acrosses) in itertools.product(sources, columns.uses.items()):
            value = pixel(source, columns.source(column, offset))
            for (down, tap_down), (across, tap_across) in itertools.product(downs, acrosses):
                products.setdefault((down, across), []).append(((tap_down, tap_across), value))
        windows = {at: (rows.result(row, at[0]), columns.result(column, at[1])) for at in sorted(products)}
        pulls = {at: read_pixel(grad, [image, channel], *window, lanes) for at, window in windows.items()}
        for at, window in windows.items():
            if (exists := both(window[0][1], window[1][1])) is not False:
                with builder.when(exists):  # A zero would not do: it may meet an infinity.
                    for tap, value in products[at]:
                        totals[tap].set(builder.fma(value, pulls[at], totals[tap].get()))

    with builder.loop(part * share + slot, (part * share + share).minimum(math.prod(grid)), slots) as tile:
        image, *places = coordinates(tile, grid)
        row, column = places[::-1] if channels_last else places
        if unrolls_rows(slides):
            add([(rows.source(row, offset), uses) for offset, uses in rows.uses.items()])
        else:
            source, inside = rows.through(row, tap_row)
            with builder.when(inside):
                add([((source, True), [(0, 0)])])
    sums = {tap: across_threads(total.get(), operator.add, width, WARP) for tap, total in totals.items()}
    with builder.when(slot.equals(0) & (vector < channels // lanes) & (part < parts)):
        for (down, across), total in sums.items():
            place = out.place(part, channel, member, tap_row + down, across)
            if channels_last:
                write(out.memory, place, total, lanes)
            else:
                for lane in range(lanes):
                    write(out.memory, place + lane * out.strides[1], total.shuffle([lane]))
    return builder.finish("depthwise_weights", ceil_div(parts * math.prod(warps) * WARP, THREADS), THREADS, 2)


define_impl("depthwise", "gpu", depthwise_kernel, takes_epilogue=True)
define_impl("depthwise_weights", "gpu", weight_gradient_kernel)
