"""A packed, cache-blocked GEMM on a processor, with a fused epilogue.

Every result is one chain of fused multiply-adds in K order, so it depends on neither the tiling nor the threads.
Exact mode has a chain for each chunk of a long K.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from parigrad.core.dtypes import DType, int64, widened
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import divides, if_at_least, is_at_least, is_sized
from parigrad.ir.cpu.fused import LANES
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.cpu.tiles import even_size, multiply_accumulate, read_padded, tile_variables, transposed
from parigrad.ir.indices import Index, coordinates, divide
from parigrad.ir.kernel import Builder, IntLike, Kernel, Value
from parigrad.ir.low_precision import read
from parigrad.ir.specs import Call
from parigrad.library.impl import define_impl
from parigrad.library.matmul.common import Product
from parigrad.library.matmul.cpu_bfloat16 import PairedGemm, suits_pairs
from parigrad.library.matmul.cpu_blocks import MIN_PROGRAM_PRODUCTS, Side, block_size, sides_of, thread_shares
from parigrad.library.matmul.cpu_thin import finish_row, thin_template

_MAX_DEPTH = 512  # A strip of the left operand this deep stays in the level-1 cache.
_MAX_PACKED_DEPTH = 128  # With both operands packed, this leaves room in the cache for the next blocks too.
_WIDEST_TOTALS = 512  # Columns of a block whose totals wait in the cache for the next steps of K.
_CACHED_ELEMENTS = 1 << 16  # A right operand this small gains nothing from prefetching.
_UNROLL = 4
_LINE = 16  # Floats in a cache line.


class Blocking(NamedTuple):
    tile_rows: int
    tile_columns: int
    rows: int
    columns: int
    depth: int


def choose_blocking(product: Product, dtype: DType, packs_left: bool, processor: Processor) -> Blocking:
    """Cuts the product into programs whose packed blocks fit the level-2 cache."""
    batch, m, n, k = product.batch, product.m, product.n, product.depth
    lanes = processor.lanes * 4 // dtype.itemsize
    # A run-time extent may be short, which would leave a wide tile mostly empty. Its rows each need an address.
    vectors = 2 if is_sized(n) else min(4 if processor.registers == 32 else 2, ceil_div(n, lanes))
    tile_columns = vectors * lanes
    max_rows = min(8 if is_sized(m) else 12, (processor.registers - vectors - 2) // vectors)
    tile_rows = even_size(m, max_rows)
    depth = _MAX_PACKED_DEPTH if packs_left else _MAX_DEPTH
    if not is_sized(k) and product.chunk is None:
        depth = min(k, round_up(ceil_div(k, ceil_div(k, depth)), LANES))
    budget = processor.cache_bytes // (2 * dtype.itemsize)  # Floats in half of the cache.
    column_unit = math.lcm(tile_columns, LANES)
    if is_sized(batch, m, n, k):
        widest = budget // depth if is_at_least(depth, k) else min(budget // depth, _WIDEST_TOTALS)
        tallest = 2 * budget // (depth if is_at_least(depth, k) else max(depth, widest))
        down, across = thread_shares(product, column_unit, processor.threads)
        rows, columns = block_size(m, tallest, tile_rows, down), block_size(n, widest, column_unit, across)
        return Blocking(tile_rows, tile_columns, rows, columns, depth)
    threads = max(1, min(processor.threads, batch * m * n * k // MIN_PROGRAM_PRODUCTS))
    # In programs. Among many threads one is always late, and the others can take over only what it has not begun.
    lateness = min(max(threads - 2, 0), 16) / 128

    def cuts(extent: int, unit: int) -> list[int]:
        parts = [*range(1, 17), *(threads << power for power in range(20))]
        return sorted({round_up(ceil_div(extent, count), unit) for count in parts}, reverse=True)

    def cost(rows: int, columns: int) -> float:
        # In multiply-adds: packing an element costs about as much as a vector of them, and a plain read half that.
        work = rows * columns + lanes * (columns + rows * (1 if packs_left else 0.5))
        # Equal shares only; a last, smaller program would otherwise look free.
        return (ceil_div(batch * ceil_div(m, rows) * ceil_div(n, columns), threads) + lateness) * work

    fitting = [
        (rows, columns)
        for rows in cuts(m, tile_rows)
        for columns in cuts(n, column_unit)
        if columns * depth <= budget
        and (not packs_left or rows * depth <= 2 * budget)
        and (depth == k or rows * columns <= 2 * budget)
    ]
    return Blocking(tile_rows, tile_columns, *min(fitting, key=lambda pair: cost(*pair)), depth)


class Panels:
    """A block of one operand in scratch: panels [depth, width], widened and padded with zeros."""

    def __init__(self, side: Side, first: Value, span: int, width: int, depth: int, lanes: int) -> None:
        self.side, self.first, self.span, self.width, self.lanes = side, first, span, width, lanes
        self.builder, self.dtype = first.builder, widened(side.memory.dtype)
        self.count = (side.extent - first).minimum(span)
        # An odd number of cache lines apart, or the panels would all fall into one set of the cache.
        self.spacing = round_up(depth * width, 2 * _LINE) + _LINE
        self.memory = self.builder.shared_memory(self.dtype, span // width * self.spacing)
        self.pieces = [(start, min(lanes, width - start)) for start in range(0, width, lanes)]

    def place(self, panel: Value, k: Value) -> Value:
        return panel * self.spacing + k * self.width

    def pack(self, k0: Value, depth: Value) -> None:
        if self.side.depth_stride == 1 and self.side.stride != 1:
            self._over_panels(lambda panel, valid: self._transpose(panel, valid, k0, depth))
        else:
            with self.builder.loop(0, depth) as k:
                self._over_panels(lambda panel, valid: self._copy_row(panel, valid, k0, k))

    def _over_panels(self, visit: Callable[[Value, IntLike], None]) -> None:
        whole, extent = self.count // self.width, self.side.extent
        if not is_at_least(self.width - 1, extent):
            with self.builder.loop(0, whole) as panel:
                visit(panel, self.width)
        if is_sized(tail := extent % self.width):
            left = self.count - whole * self.width
            with self.builder.when(left > 0):
                visit(whole, left)
        elif tail:
            with self.builder.when((self.first + self.count).equals(extent)):
                visit(whole, tail)

    def _copy_row(self, panel: Value, valid: IntLike, k0: Value, k: Value) -> None:
        side = self.side
        for start, size in self.pieces:
            place = side.place(self.first + panel * self.width + start, k0 + k)
            value = read_padded(side.memory, place, valid - start, size, side.stride)
            self.builder.store(self.memory, self.place(panel, k) + start, value)

    def _transpose(self, panel: Value, valid: IntLike, k0: Value, depth: Value) -> None:
        builder, side, lanes = self.builder, self.side, self.lanes

        def line(corner: Value, number: int) -> Value:
            if isinstance(valid, Value):  # The last line is read again, for results that are not used.
                return read(side.memory, corner + (valid - 1).minimum(number) * side.stride, lanes)
            return read_padded(side.memory, corner + number * side.stride, lanes * (number < valid), lanes)

        for start, size in self.pieces:
            with builder.loop(0, depth - (lanes - 1), lanes) as k:
                corner = side.place(self.first + panel * self.width, k0 + k)
                rows = [line(corner, start + row) for row in range(size)]
                rows += [builder.const(0, self.dtype, lanes)] * (lanes - size)
                for step, value in enumerate(transposed(rows)):
                    place = self.place(panel, k) + (step * self.width + start)
                    builder.store(self.memory, place, value.shuffle(range(size)))
        if not divides(lanes, side.depth):
            with builder.loop(depth & -lanes, depth) as k:
                self._copy_row(panel, valid, k0, k)

    def prefetch_slice(self, first: Value, k0: Value, number: Value, step: Value) -> None:
        """Asks for one line of a panel's source. A tile's trips cover one slice, and `width / _UNROLL` slices all."""
        side, number = self.side, number.minimum(ceil_div(self.width, _UNROLL) - 1)
        if side.stride == 1:
            line, k = divide(number, _UNROLL)
            self.builder.prefetch(side.memory, side.place(first + line * _LINE, k0 + k) + step * side.depth_stride)
        elif side.depth_stride == 1:
            turn = divide(step, _UNROLL)[0] & (_UNROLL - 1)
            self.builder.prefetch(side.memory, side.place(first + number * _UNROLL, k0) + (turn * side.stride + step))

    def prefetch_next(self, next_k0: Value, depth: int, tile: Value, tiles: int, trip: Value | None) -> None:
        """Each register tile of this block asks for its share of the next: a cache line at each trip, or all now."""
        side, line = self.side, _LINE * 4 // self.side.memory.dtype.itemsize
        if 1 not in (side.stride, side.depth_stride):
            return
        runs, length, stride = (
            (depth, self.span, side.depth_stride) if side.stride == 1 else (self.span, depth, side.stride)
        )
        share = ceil_div(runs, tiles)
        corner = side.place(self.first, next_k0) + (tile * share).minimum(runs - 1) * stride
        if trip is None:
            with self.builder.loop(0, share) as run, self.builder.loop(0, length, line) as within:
                self.builder.prefetch(side.memory, corner + run * stride + within)
            return
        lines = 1 << (ceil_div(length, line) - 1).bit_length()
        run, within = divide(trip.minimum(share * lines - 1), lines)
        self.builder.prefetch(side.memory, corner + run * stride + within * line)


class GemmProgram:
    """One block of the result, made strip by strip. A strip's epilogue runs while its totals are in the cache."""

    def __init__(self, call: Call, processor: Processor, right_panels: Callable[..., Panels] = Panels) -> None:
        self.builder = builder = Builder(int64)
        self.product = product = Product(builder, call)
        a, self.dtype = call.operands[0], widened(call.operands[0].dtype)
        self.m, self.n, self.k = m, n, _ = product.m, product.n, product.k
        self.lanes = processor.lanes * 4 // self.dtype.itemsize
        # A wide left operand with contiguous rows is read where it lies, one broadcast element at a time.
        packs_left = a.dtype is not self.dtype or a.layout.strides[-1] != 1
        self.blocking = blocking = choose_blocking(product, self.dtype, packs_left, processor)
        tile_rows, tile_columns, rows, columns, depth = blocking
        self.grid = (product.batch, ceil_div(m, rows), ceil_div(n, columns))
        matrix, row_block, self.column_block = coordinates(builder.program_id(), self.grid)
        self.matrix, self.row0 = Index.of(matrix, self.grid[0]), row_block * rows
        self.left, right = sides_of(product, self.matrix)
        self.right = right_panels(right, self.column_block * columns, columns, tile_columns, depth, self.lanes)
        self.packed_left = Panels(self.left, self.row0, rows, tile_rows, depth, self.lanes) if packs_left else None
        self.start, self.stop = product.steps(self.matrix)
        # With several blocks of K, each strip keeps its totals between them. Otherwise all use the same memory.
        self.is_deep = not is_at_least(depth, product.depth)
        self.totals = builder.shared_memory(self.dtype, (rows if self.is_deep else tile_rows) * columns)
        self.sums = builder.shared_memory(self.dtype, rows * columns) if product.chunk else self.totals  # Of chunks.

    def emit(self) -> None:
        builder, m, k = self.builder, self.m, self.k
        tile_rows, tile_columns, rows, columns, depth = self.blocking
        with builder.loop(self.start, self.stop if self.is_deep else self.start + 1, depth) as k0:
            is_even = divides(depth, k) and divides(depth, self.product.depth)
            k_count = builder.lift(depth) if is_even else (self.stop - k0).minimum(depth)
            for panels in filter(None, (self.right, self.packed_left)):
                panels.pack(k0, k_count)
            with builder.loop(0, ((m - self.row0).minimum(rows) + (tile_rows - 1)) // tile_rows) as strip:
                # Read in place, a last strip that would stick out moves back, and its first rows are not used.
                start = self.row0 + strip * tile_rows
                top = start if self.packed_left or is_sized(m) else start.minimum(m - tile_rows)
                totals = strip * if_at_least(self.product.depth, depth + 1, tile_rows * columns, 0)
                with builder.loop(0, (self.right.count + (tile_columns - 1)) // tile_columns) as panel:
                    self._multiply(strip, panel, top, totals, k0, k_count)
                with (
                    builder.when(not self.is_deep or k0 + depth >= self.stop),
                    builder.loop(start, (top + tile_rows).minimum(m)) as row,
                ):
                    first = totals + (row - top) * columns
                    finish_row(self.product, self.matrix, row, self.column_block, columns, self.sums, first)

    def _multiply(self, strip: Value, panel: Value, top: Value, totals: Value, k0: Value, k_count: Value) -> None:
        builder, lanes, right, packed_left = self.builder, self.lanes, self.right, self.packed_left
        tile_rows, tile_columns, rows, columns, depth = self.blocking
        tile = tile_variables(builder, tile_rows, tile_columns // lanes, lambda *_: builder.const(0, self.dtype, lanes))
        places = [
            (total, totals + panel * tile_columns + (row * columns + vector * lanes))
            for row, variables in enumerate(tile)
            for vector, total in enumerate(variables)
        ]
        chunk = self.product.chunk
        if self.is_deep and chunk != depth:
            with builder.when((k0 & (chunk - 1)).differs(0) if chunk else k0 > self.start):
                for total, place in places:
                    total.set(builder.load(self.totals, place, lanes))

        def left_at(row: int, step: Value) -> Value:
            if packed_left:
                return builder.load(packed_left.memory, packed_left.place(strip, step) + row)
            if is_sized(self.m):  # There may be fewer rows than a tile has, so the last one is read again.
                return builder.load(self.left.memory, self.left.place((top + row).minimum(self.m - 1), k0) + step)
            return builder.load(self.left.memory, self.left.place(top, k0) + step + row * self.left.stride)

        def right_at(step: Value, vector: int) -> Value:
            return builder.load(right.memory, right.place(panel, step) + vector * lanes, lanes)

        def prefetch_panels(trip: Value | None) -> None:
            assert packed_left is not None
            number, count = strip * (columns // tile_columns) + panel, rows // tile_rows * (columns // tile_columns)
            for panels in (right, packed_left):
                panels.prefetch_next(k0 + depth, depth, number, count, trip)

        def prefetch(first: Value) -> None:
            trip = first >> (unroll.bit_length() - 1)
            if not packed_left and unroll == _UNROLL and not is_at_least(_CACHED_ELEMENTS, self.n * self.k):
                self._prefetch_right(strip, panel, k0, first)
            if not self.is_deep:
                self._prefetch_epilogue(top, right.first + panel * tile_columns, trip)
            elif packed_left and not is_sized(rows, columns):
                prefetch_panels(trip)

        if self.is_deep and packed_left and is_sized(rows, columns):
            with builder.when(k0 + depth < self.stop):
                prefetch_panels(None)
        unroll = _UNROLL if is_sized(self.k) else math.gcd(_UNROLL, self.k)
        whole = k_count if divides(unroll, self.k) else k_count & -unroll
        multiply_accumulate(tile, whole, left_at, right_at, unroll, prefetch)
        if whole is not k_count:
            multiply_accumulate(
                tile, k_count - whole, lambda row, k: left_at(row, whole + k), lambda k, at: right_at(whole + k, at)
            )
        if chunk != depth:
            for total, place in places:
                builder.store(self.totals, place, total.get())
        if chunk:
            with builder.when(self.product.ends_chunk(k0 + depth)):
                for total, place in places:
                    earlier = (k0 >= chunk).select(builder.load(self.sums, place, lanes), 0)
                    builder.store(self.sums, place, earlier + total.get())

    def _prefetch_right(self, strip: Value, panel: Value, k0: Value, step: Value) -> None:
        """The last strips ask for the block that this thread packs next: further along K, or in the next program."""
        tile_rows, tile_columns, rows, columns, depth = self.blocking
        goes_on, first = k0 + depth < self.stop, self.right.first + panel * tile_columns
        strips_after = ((self.m - self.row0).minimum(rows) - 1) // tile_rows - strip
        corner = goes_on.select(first, first + columns), goes_on.select(k0 + depth, self.start)
        self.right.prefetch_slice(*corner, strips_after, step)

    def _prefetch_epilogue(self, top: Value, column: Value, trip: Value) -> None:
        """Asks for this tile of each whole array that the epilogue touches, to arrive while the core works."""
        lines = ceil_div(self.blocking.tile_columns, _LINE)
        row, line = divide(trip.minimum(self.blocking.tile_rows * lines - 1), lines)
        corner = (self.matrix.emit(self.builder) * self.m + top) * self.n + column
        for memory in self.product.whole_arrays():
            self.builder.prefetch(memory, corner + row * self.n + line * _LINE)


def matmul_kernel(call: Call, processor: Processor) -> Kernel:
    if thin := thin_template(call.operands[0].layout, call.operands[1].layout, call.attr("ordered", False)):
        return thin(call, processor)
    program = PairedGemm(call, processor) if suits_pairs(call, processor) else GemmProgram(call, processor)
    program.emit()
    return program.builder.finish("matmul", math.prod(program.grid))


define_impl("matmul", "cpu", matmul_kernel, is_reproducible=True, takes_epilogue=True)
define_impl("split_matmul", "cpu", matmul_kernel)
