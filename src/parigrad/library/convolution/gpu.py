"""Convolution on a GPU: an implicit GEMM, whose right tiles are gathered from the image."""

import math
from typing import Any

from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import constant_factor, divides, is_sized
from parigrad.ir.gpu.hardware import VECTOR_BYTES, Gpu
from parigrad.ir.gpu.tiles import COLUMNS, ROWS, current, make_tiles, uses_tensor_cores
from parigrad.ir.indices import Index, coordinates, divide
from parigrad.ir.kernel import IntLike, Kernel, Value
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor
from parigrad.library.convolution.common import Patches, last_run, split_patches
from parigrad.library.convolution.vendor import LIBRARY_CONVOLUTION
from parigrad.library.impl import define_impl
from parigrad.library.matmul.common import Product
from parigrad.library.matmul.gpu import KTile, tiled_matmul
from parigrad.library.target import CUDNN
from parigrad.library.windows.common import offset_of

_DEPTH, _WIDTH, _WARPS = 32, 64, 4
_LONG_RUN = 1 << 10  # A guess at an extent or a stride that is known only at run time.


def _runs_along_depth(patches: Patches) -> bool:
    """Whether neighbouring threads should take neighbouring steps of the depth, to read neighbouring memory."""
    down, across = (
        (_LONG_RUN if is_sized(extent) else extent) / (_LONG_RUN if is_sized(stride) else max(abs(stride), 1))
        for extent, stride in map(last_run, patches)
    )
    return down > across


def _gather(product: Product, patches: Patches, origin: Value, k: Value, column: Value) -> Value:
    """Zero past the end of the depth. Past the last column it repeats that, for results that are not stored."""
    place = origin + offset_of(column.minimum(product.n - 1), patches.columns)
    value = read(product.memories[1], place + offset_of(k.minimum(product.k - 1), patches.depth))
    return value if divides(_DEPTH, product.k) else (k < product.k).select(value, 0)


class _PatchKTile(KTile):
    def __init__(self, patches: Patches, product: Product, *arguments: Any) -> None:
        super().__init__(product, *arguments)
        self.product, self.patches, self.along_k = product, patches, _runs_along_depth(patches)

    def fetch(self, mover: Value, k0: IntLike) -> None:
        position, k = self.corner(mover)
        for line, held in enumerate(self.held):
            skips = [(step, line) if self.along_k else (line, step) for step in range(4)]
            places = [(k + k0 + down, self.first + position + across) for down, across in skips]
            held.set(self.builder.pack([_gather(self.product, self.patches, self.origin, *at) for at in places]))


def tensor_core_kernel(call: Call, gpu: Gpu) -> Kernel:
    """While one stage of the tiles is multiplied, the next weights are copied and the next patches are in flight."""
    builder, (plain, patches) = gpu.builder(call), split_patches(call)
    product = Product(builder, plain)
    m, n, k, weights = product.m, product.n, product.k, plain.operands[0]
    tiles = make_tiles(builder, gpu, weights.dtype, _WARPS, 2 if m > _WARPS * ROWS else 1)
    depth = _DEPTH * 2 // tiles.dtype.itemsize  # Wider tiles must fit the same shared memory.
    grid = (product.batch, ceil_div(n, _WIDTH), ceil_div(m, tiles.rows))
    position, column_block, row_block = coordinates(builder.program_id(), grid)
    matrix, top, first = Index.of(position, product.batch), row_block * tiles.rows, column_block * _WIDTH
    along_depth, tensor = _runs_along_depth(patches), Tensor(builder, weights.layout, product.memories[0])
    left = tiles.shared(tiles.rows, depth, stages=2)
    right = tiles.shared(*((_WIDTH, depth) if along_depth else (depth, _WIDTH)), stages=2)
    line, within = divide(builder.thread(), right.width)
    lines = [line + skip for skip in range(0, right.rows, tiles.threads // right.width)]

    def fetch(k0: Value, stage: Value) -> list[Value]:
        lanes = tensor.vector_lanes(VECTOR_BYTES // tiles.dtype.itemsize)
        row, vector = divide(builder.thread(), depth // lanes)
        step = k0 + vector * lanes
        corner = product.origin(0, matrix) + step.minimum(k - lanes) * tensor.strides[-1]
        for skip in range(0, tiles.rows, tiles.threads * lanes // depth):
            source = corner + (top + row + skip).minimum(m - 1) * tensor.strides[-2]
            tiles.copy(
                left.memory, left.stage(stage).place(row + skip, vector * lanes), tensor, source, lanes, step < k
            )
        places = [(within, line) if along_depth else (line, within) for line in lines]
        return [_gather(product, patches, product.origin(1, matrix), k0 + down, first + at) for down, at in places]

    def publish(values: list[Value], stage: Value) -> None:
        for line, value in zip(lines, values, strict=True):
            write(right.memory, right.stage(stage).place(line, within), value)

    totals, zero = tiles.zeros(_WIDTH), builder.lift(0)
    publish(fetch(zero, zero), zero)
    with builder.loop(0, ceil_div(k, depth)) as trip:
        tiles.await_copies()
        stage = trip & 1
        ahead = fetch(trip * depth + depth, 1 - stage)
        tiles.multiply(totals, tiles.left_of_tile(left.stage(stage)), right.stage(stage), along_depth)
        publish(ahead, 1 - stage)
    tiles.await_copies()

    lanes = constant_factor(2, n)
    for strip, fragments in enumerate(current(totals)):
        for number, fragment in enumerate(fragments):
            for lane in range(0, 4, lanes):
                row = top + tiles.row + (strip * ROWS + 8 * (lane // 2))
                vector = divide(first + tiles.column + (number * COLUMNS + lane % 2), lanes)[0]
                with builder.when((row < m) & (vector < n // lanes)):
                    column = Index.of(vector, n // lanes) * lanes + Index.lane(lanes)
                    product.finish(matrix, row, column, fragment.shuffle(range(lane, lane + lanes)))
    return builder.finish("convolution", math.prod(grid), tiles.threads)


def patch_matmul_kernel(call: Call, gpu: Gpu) -> Kernel:
    if uses_tensor_cores(gpu, call.operands[0].dtype):
        return tensor_core_kernel(call, gpu)
    plain, patches = split_patches(call)
    product = Product(gpu.builder(call), plain)
    return tiled_matmul("convolution", product, gpu, lambda *arguments: _PatchKTile(patches, *arguments))


define_impl("patch_matmul", "gpu", patch_matmul_kernel)
define_impl(
    LIBRARY_CONVOLUTION,
    "gpu",
    None,
    name=CUDNN,
    reads_layout=lambda node, position, layout: layout.is_whole(layout.size),
)
