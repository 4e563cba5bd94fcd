"""Thread layouts for fused kernels on a GPU: maps and transposing maps."""

import itertools
import math

from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import constant_factor, divides, is_same, is_sized
from parigrad.ir.elementary import ELEMENTARY
from parigrad.ir.gpu.block_tiles import SIDE, block_tiles_kernel
from parigrad.ir.gpu.hardware import WARP, Gpu, power_of_two_above
from parigrad.ir.gpu.reductions import both, reduction_kernel
from parigrad.ir.gpu.thread_counts import BLOCK, widest_lanes
from parigrad.ir.indices import Index, coordinates
from parigrad.ir.kernel import Kernel
from parigrad.ir.layout import Layout
from parigrad.ir.specs import Fused
from parigrad.ir.terms import Terms
from parigrad.ir.transposes import Grain, transposed_views

_MANY_THREADS = 1 << 15  # About a block for each multiprocessor.


def fused_kernel(spec: Fused, gpu: Gpu) -> Kernel:
    row_tile = next((spec.terms[number].attr for number in spec.partial_column_sums), None)
    if row_tile is not None and row_tile <= 1:
        return fused_kernel(_without_sums(spec), gpu)
    terms = Terms(gpu.builder(spec), spec)
    if spec.space is None:
        return _map(terms, gpu) if (found := transposed_views(spec)) is None else _tiles(terms, *found)
    if row_tile is not None and _only_maps(spec) and SIDE <= row_tile <= SIDE:  # Unlike `==`, it guards both ways.
        return block_tiles_kernel(terms, spec.space[:2])
    return reduction_kernel(terms, spec.space, gpu)


def _only_maps(spec: Fused) -> bool:
    """Whether it has no value for each row, whatever it sums down its columns."""
    stored = set(spec.outputs) - set(spec.partial_column_sums)
    return not spec.phases() and all(spec.terms[number].size == spec.size for number in stored)


def _without_sums(spec: Fused) -> Fused:
    """For row tiles of one row, whose sums are the elements themselves."""
    terms = list(spec.terms)
    for number in spec.partial_column_sums:
        terms[number] = terms[number]._replace(op="view", size=spec.size, attr=Layout.contiguous((spec.size,)))
    return spec._replace(terms=tuple(terms), space=None if _only_maps(spec) else spec.space)


def _map(terms: Terms, gpu: Gpu) -> Kernel:
    builder, spec = terms.builder, terms.spec
    lanes = widest_lanes(spec)
    if not is_same(run := spec.run_length(), spec.size):
        lanes = constant_factor(lanes, run)
    if not is_sized(spec.size) and sum(term.op in ELEMENTARY for term in spec.terms) > 1:
        # Few elements leave most of a GPU idle, so the time is that of one thread's work. WGSL stores only words.
        narrowest = min(4, *[spec.terms[number].dtype.itemsize for number in spec.outputs])
        while lanes > (1 if gpu.has_tensor_cores else 4 // narrowest) and spec.size < lanes * _MANY_THREADS:
            lanes //= 2
    whole, tail = divmod(spec.size, lanes)
    count = whole + (tail if is_sized(tail) else tail > 0)
    threads = BLOCK if is_sized(count) else min(BLOCK, max(WARP, power_of_two_above(count)))
    vector = builder.program_id() * threads + builder.thread()
    if not is_same(whole, 0):
        with builder.when((divides(threads, whole) and is_same(tail, 0)) or vector < whole):
            terms.store(terms.outputs, Index.of(vector, whole) * lanes + Index.lane(lanes))
    if is_sized(tail):  # A thread for each of its elements.
        with builder.when((vector >= whole) & (vector < count)):
            terms.store(terms.outputs, Index.of(vector - whole, tail) + whole * lanes)
    elif tail:
        with builder.when(vector.equals(whole)):
            terms.store(terms.outputs, Index.lane(tail) + whole * lanes)
    return builder.finish("map", ceil_div(count, threads), threads)


def _tiles(terms: Terms, grain: Grain, views: list[int]) -> Kernel:
    """Each thread turns a small tile in its registers. A warp is 4 tiles down and 8 across, so that its reads
    and its writes both cover whole sectors of memory."""
    builder, spec = terms.builder, terms.spec
    height = constant_factor(widest_lanes(spec), 4, grain.rows)
    width = constant_factor(widest_lanes(spec), grain.columns, spec.run_length())
    rows, columns = grain.rows // height, grain.columns // width
    warps = (
        4 if is_sized(rows) else min(4, power_of_two_above(ceil_div(rows, 4))),
        2 if is_sized(columns) else min(2, ceil_div(columns, 8)),
    )
    high, wide = 4 * warps[0], 8 * warps[1]
    counts = grain.planes, ceil_div(rows, high), ceil_div(columns, wide)
    plane, block_down, block_across = coordinates(builder.program_id(), counts)
    group_across, down, across = coordinates(builder.thread(), (warps[1], high, 8))
    row, column = block_down * high + down, block_across * wide + group_across * 8 + across
    with builder.when(both(divides(high, rows) or row < rows, divides(wide, columns) or column < columns)):
        top, left = Index.of(row, rows) * height, Index.of(column, columns) * width
        indices = [grain.element(plane, top + n, left + Index.lane(width)) for n in range(height)]
        for view in views:
            strips = [terms.at(view, grain.element(plane, top + Index.lane(height), left + n)) for n in range(width)]
            for n, index in enumerate(indices):
                terms.supply(view, index, builder.pack([strip.splat(height).shuffle([n]) for strip in strips]))
        for index, number in itertools.product(indices, terms.outputs):  # All loads are in flight before a store.
            terms.at(number, index)
        for index in indices:
            terms.store(terms.outputs, index)
    return builder.finish("tiles", math.prod(counts), high * wide)
