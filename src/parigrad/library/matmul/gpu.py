"""A tiled GEMM on a GPU, with a fused epilogue, for what no vendor library does.

A block brings K-tiles of both operands through shared memory as [k, position], and each thread keeps 8 x 8 results in
registers. The next K-tile is fetched into registers while this one is multiplied. Every result is one chain of fused
multiply-adds in K order, or in exact mode one for each chunk of a long K, as on a processor.
"""

import math
from collections.abc import Callable

from parigrad.core.dtypes import float32, widened
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import constant_factor, divides, is_at_least
from parigrad.graph.op import Node
from parigrad.ir.gpu import block_tiles
from parigrad.ir.gpu.hardware import Gpu, barrier
from parigrad.ir.indices import Index, coordinates, divide
from parigrad.ir.kernel import IntLike, Kernel, Memory, Value
from parigrad.ir.low_precision import read
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor
from parigrad.library.impl import define_impl
from parigrad.library.lowered import is_ordered
from parigrad.library.matmul import vendor
from parigrad.library.matmul.common import Product, all_within
from parigrad.library.matmul.gpu_wgmma import suits_wgmma, wgmma_matmul_kernel
from parigrad.library.target import CUBLAS, Target

_DEPTH = 16
_LARGE_TILES = 600  # With fewer tiles of 128 x 128, part of a GPU would idle for long at the end.
_UNROLLED_EPILOGUE = 6
_MUCH_WORK = 1 << 27  # Multiply-adds, from which longer code is worth the time to compile it.


class KTile:
    """One operand as [position, k], where position runs along M or N. A thread moves a square of 4 x 4."""

    def __init__(self, product: Product, number: int, matrix: Index, first: Value, side: int) -> None:
        builder, operand, swap = product.builder, product.call.operands[number], number == 1
        self.builder, self.first, self.side, self.stride = builder, first, side, side + 4
        shape, strides, _ = operand.layout
        self.extent, self.depth = shape[:-3:-1] if swap else shape[-2:]
        axes = (*range(len(shape) - 2), *((-1, -2) if swap else (-2, -1)))
        self.along_k = strides[axes[-1]] == 1
        # The contiguous axis goes last, where `vector_lanes` looks for it.
        order = axes if self.along_k else (*axes[:-2], axes[-1], axes[-2])
        self.tensor = Tensor(builder, operand.layout.permuted(order), product.memories[number])
        self.origin = product.origin(number, matrix)
        self.shared = builder.shared_memory(widened(operand.dtype), _DEPTH * self.stride)
        self.held = [builder.variable(builder.const(0, self.shared.dtype, 4)) for _ in range(4)]
        self.padding = 0.0 if swap else -0.0  # Their product leaves any total as it is, even a negative zero.

    def corner(self, mover: Value) -> tuple[Value, Value]:
        """The square's first position and k. Neighbouring threads read neighbouring memory."""
        position, k = divide(mover, _DEPTH // 4) if self.along_k else divide(mover, self.side // 4)[::-1]
        return position * 4, k * 4

    def fetch(self, mover: Value, k0: IntLike) -> None:
        position, k = self.corner(mover)
        position, k = position + self.first, k + k0
        lanes = 4 if self.tensor.vector_lanes(4) == 4 else 1

        def at(line: int, step: int) -> Value:
            here, now = (position + line, k + step) if self.along_k else (position + step, k + line)
            inside, (room, k_room) = now < self.depth, (1, lanes) if self.along_k else (lanes, 1)
            here = here if divides(self.side, self.extent) else here.minimum(self.extent - room)
            now = now if divides(_DEPTH, self.depth) else now.minimum(self.depth - k_room)
            outer, inner = (here, now) if self.along_k else (now, here)
            place = self.origin + outer * self.tensor.strides[-2] + inner * self.tensor.strides[-1]
            value = read(self.tensor.memory, place, lanes, align=lanes)
            return value if divides(_DEPTH, self.depth) else inside.select(value, self.padding)

        for line, held in enumerate(self.held):
            held.set(at(line, 0) if lanes == 4 else self.builder.pack([at(line, step) for step in range(4)]))

    def publish(self, mover: Value) -> None:
        position, k = self.corner(mover)
        lines = [held.get() for held in self.held]
        if self.along_k:
            lines = [self.builder.pack([line.shuffle([step]) for line in lines]) for step in range(4)]
        for step, line in enumerate(lines):
            self.builder.store(self.shared, (k + step) * self.stride + position, line, align=4)

    def halves(self, k: Value, thread: Value) -> list[Value]:
        """A thread's eight positions are two runs of four, half a tile apart, so that reads spread over the banks."""
        return [
            self.builder.load(self.shared, k * self.stride + thread * 4 + skip, 4, align=4)
            for skip in (0, self.side // 2)
        ]


def _tile_side(product: Product, gpu: Gpu, itemsize: int) -> int:
    batch, m, n = product.batch, product.m, product.n
    fits = gpu.shared_bytes >= (2 * _DEPTH * 132 + (128 * 128 if product.chunk else 0)) * itemsize
    tiles = batch * ceil_div(m, 128) * ceil_div(n, 128)
    if fits and all_within((tiles, _LARGE_TILES, None), (m, 65, None), (n, 65, None)):
        return 128
    return 32 if is_at_least(32, m) and is_at_least(32, n) else 64


def _add_chunk(sums: Memory, totals: list[Value], threads: int, is_first: Value, is_last: Value) -> None:
    """Adds a chunk's totals to those of the earlier ones, which wait in shared memory for want of registers."""
    builder = is_first.builder
    for number, total in enumerate(totals):
        place = (builder.thread() + number * threads) * 4
        added = is_first.select(0, builder.load(sums, place, 4, align=4)) + total.get()
        builder.store(sums, place, added, align=4)
        total.set(is_last.select(added, 0))


def tiled_matmul(
    name: str,
    product: Product,
    gpu: Gpu,
    right_k_tile: Callable[..., KTile] = KTile,
    left_k_tile: Callable[..., KTile] = KTile,
) -> Kernel:
    builder, batch, m, n = product.builder, product.batch, product.m, product.n
    is_much = batch * m * n * product.depth >= _MUCH_WORK
    dtype = widened(product.call.operands[0].dtype)
    side = _tile_side(product, gpu, dtype.itemsize)
    threads, grid = (side // 8) ** 2, (batch, ceil_div(m, side), ceil_div(n, side))
    position, row_block, column_block = coordinates(builder.program_id(), grid)
    matrix = Index.of(position, batch)
    left = left_k_tile(product, 0, matrix, row_block * side, side)
    right = right_k_tile(product, 1, matrix, column_block * side, side)
    threads = max(threads, side)  # A K-tile is `side` squares.
    # Where there are threads enough, the two operands are moved by different ones.
    movers = [(left, builder.thread()), (right, builder.thread() - (threads - side))]
    if threads > side:
        right.held = left.held
    # Two neighbours share their columns, and every other thread its rows. Hardware serves such reads twice as fast.
    pair, across, which = coordinates(builder.thread() & ((side // 8) ** 2 - 1), (side // 16, side // 8, 2))
    down = pair * 2 + which
    totals = [[builder.variable(builder.const(0, dtype, 4)) for _ in range(2)] for _ in range(8)]

    def move(action: Callable[[KTile, Value], None]) -> None:
        for k_tile, mover in movers:
            with builder.when(threads == side or (mover >= 0) & (mover < side)):
                action(k_tile, mover)

    start, stop = product.steps(matrix)
    move(lambda k_tile, mover: k_tile.fetch(mover, start))
    with builder.loop(start, stop, _DEPTH) as k0:
        move(lambda k_tile, mover: k_tile.publish(mover))
        barrier(builder)
        if not is_at_least(_DEPTH, product.depth):
            with builder.when(k0 + _DEPTH < stop):
                move(lambda k_tile, mover: k_tile.fetch(mover, k0 + _DEPTH))
        with builder.loop(0, _DEPTH, unrolled := _DEPTH if is_much else 4) as first:
            for step in range(unrolled):
                rows, columns = left.halves(first + step, down), right.halves(first + step, across)
                for row, halves in enumerate(totals):
                    for total, vector in zip(halves, columns, strict=True):
                        total.set(builder.fma(rows[row // 4].shuffle([row % 4]), vector, total.get()))
        barrier(builder)
        if product.chunk:
            sums, flat = builder.shared_memory(dtype, threads * 64), [total for pair in totals for total in pair]
            with builder.when(product.ends_chunk(k0 + _DEPTH)):
                _add_chunk(sums, flat, threads, k0 < product.chunk, k0 + _DEPTH >= stop)

    lanes = constant_factor(4, n)
    pieces = [
        total.get().shuffle(range(at, at + lanes)) for pair in totals for total in pair for at in range(0, 4, lanes)
    ]

    def finish(piece: Value, value: Value) -> None:
        row_half, row, column_half, at = coordinates(piece, (2, 4, 2, 4 // lanes))
        row = left.first + down * 4 + (row_half * (side // 2) + row)
        vector = divide(right.first + across * 4 + column_half * (side // 2), lanes)[0] + at
        is_whole = divides(side, m) and divides(side, n) and threads == (side // 8) ** 2
        with builder.when(is_whole or (row < m) & (vector < n // lanes) & (builder.thread() < (side // 8) ** 2)):
            product.finish(matrix, row, Index.of(vector, n // lanes) * lanes + Index.lane(lanes), value)

    # Registers cannot be indexed, so a loop must choose among them. That is slower, but compiles sooner than copies.
    is_light = len(product.terms.spec.terms) <= _UNROLLED_EPILOGUE
    copies = 1 if not is_much else len(pieces) if is_light else 4
    with builder.loop(0, len(pieces), copies) as first:
        for copy in range(copies):
            chosen = pieces[copy]
            for number in range(copies, len(pieces), copies):
                chosen = first.equals(number).select(pieces[number + copy], chosen)
            finish(first + copy, chosen)
    return builder.finish(name, math.prod(grid), threads, 2 if side == 128 and dtype.itemsize == 4 else 0)


def matmul_kernel(call: Call, gpu: Gpu) -> Kernel:
    return tiled_matmul("matmul", Product(gpu.builder(call), call), gpu)


def _suits_tiles(node: Node, target: Target) -> bool:
    """An ordered matmul is never a vendor's."""
    return is_ordered(node) or (target.matmul_epilogues and widened(node.dtype) is float32)


define_impl(
    "matmul", "gpu", None, name=CUBLAS, priority=2, supports=vendor.suits_cublas, reads_layout=vendor.reads_layout
)
define_impl(
    "matmul",
    "gpu",
    wgmma_matmul_kernel,
    name="wgmma",
    priority=1,
    supports=suits_wgmma,
    takes_epilogue=True,
    epilogue_row_tile=block_tiles.SIDE,
)
define_impl("matmul", "gpu", matmul_kernel, supports=_suits_tiles, is_reproducible=True, takes_epilogue=True)
define_impl("split_matmul", "gpu", matmul_kernel)
