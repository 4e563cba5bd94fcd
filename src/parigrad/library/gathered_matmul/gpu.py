"""Products whose matrices, or rows, are picked as the kernel runs. Low-precision floats multiply on tensor cores."""

import math

from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import constant_factor, divides, is_at_least
from parigrad.graph.op import Node
from parigrad.ir.gpu.hardware import VECTOR_BYTES, Gpu, barrier
from parigrad.ir.gpu.pipeline import Pipeline
from parigrad.ir.gpu.tiles import COLUMNS, ROWS, Fragments, SharedTile, TensorCoreTiles, uses_tensor_cores
from parigrad.ir.gpu.warpgroups import PANEL, WgmmaTiles
from parigrad.ir.indices import Index, coordinates, divide
from parigrad.ir.kernel import Builder, IntLike, Kernel, Memory, Value
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor
from parigrad.library.impl import define_impl
from parigrad.library.lowered import is_ordered
from parigrad.library.matmul.common import Product
from parigrad.library.matmul.gpu import matmul_kernel
from parigrad.library.target import Target

_SIDE, _LANES = 128, VECTOR_BYTES // 2
_THREE_STAGES_BYTES = 112 << 10
_SMALL_RESULT = 32 * 32  # The other template has a tile of this size.


class LineProduct(Product):
    """Reads each factor by lines, which are its rows, or its columns if those are contiguous."""

    def __init__(self, builder: Builder, call: Call, by_rows: tuple[bool | None, ...] = (None, None)) -> None:
        super().__init__(builder, call)
        self.factors, self.along_k = [], []
        for number, given in enumerate(by_rows):
            layout = call.operands[number].layout
            *batch, row, column = range(len(layout.shape))
            is_row = layout.strides[column] == 1 or layout.strides[row] != 1 if given is None else given
            layout = layout if is_row else layout.permuted((*batch, column, row))
            self.factors.append(Tensor(builder, layout, self.memories[number]))
            self.along_k.append(is_row == (number == 0))

    def line(self, operand: int, matrix: Index, number: Value) -> tuple[Value, Value | bool]:
        """Which of the factor's lines to read for this one, and whether it exists."""
        count = self.factors[operand].shape[-2]
        return (number, True) if divides(_SIDE, count) else (number.minimum(count - 1), number < count)

    def place(self, operand: int, matrix: Index, line: Value, at: Value, lanes: int) -> tuple[Value, Value | bool]:
        """Where to read elements of a line from `at` on, and whether they exist."""
        factor, (line, exists) = self.factors[operand], self.line(operand, matrix, line)
        if not divides(PANEL if self.along_k[operand] else _SIDE, length := factor.shape[-1]):
            at, exists = at.minimum(length - lanes), at < length if exists is True else (at < length) & exists
        return self.origin(operand, matrix) + line * factor.strides[-2] + at * factor.strides[-1], exists


def tensor_core_matmul(name: str, product: LineProduct, gpu: Gpu) -> Kernel:
    """Two blocks share a multiprocessor, so that one multiplies while the other starts or ends."""
    builder, dtype, along_k = product.builder, product.call.operands[0].dtype, product.along_k
    height = _SIDE // 2 if is_at_least(_SIDE // 2, product.m) else _SIDE
    tiles = (
        WgmmaTiles(builder, gpu, dtype, height // ROWS)
        if gpu.has_wgmma
        else TensorCoreTiles(builder, gpu, dtype, 4, height // (4 * ROWS))
    )
    grid = product.batch, ceil_div(product.m, height), ceil_div(product.n, _SIDE)
    position, row_block, column_block = coordinates(builder.program_id(), grid)
    matrix, corner = Index.of(position, product.batch), (row_block * height, column_block * _SIDE)
    stages = 3 if gpu.shared_bytes >= _THREE_STAGES_BYTES else 2
    left, right = (
        tiles.shared(*((side, PANEL) if is_along else (PANEL, side)), stages)
        for side, is_along in zip((height, _SIDE), along_k, strict=True)
    )

    def load_factor(operand: int, tile: SharedTile, k: IntLike) -> None:
        factor, (first, skipped) = product.factors[operand], (corner[operand], k)[:: 1 if along_k[operand] else -1]
        lanes = factor.vector_lanes(_LANES)

        def copy(line: Value, vector: Value) -> None:
            source, exists = product.place(operand, matrix, line + first, vector * lanes + skipped, lanes)
            tiles.copy(tile.memory, tile.place(line, vector * lanes), factor, source, lanes, exists)

        tiles.for_each_vector(tile.rows, tile.width // lanes, copy)

    def load(k: IntLike, stage: IntLike) -> None:
        for operand, tile in enumerate((left, right)):
            load_factor(operand, tile.stage(stage), k)

    pipeline, totals = Pipeline(tiles, stages, *product.steps(matrix), PANEL, load), tiles.zeros(_SIDE)
    pipeline.begin()
    with pipeline.turns() as (_, stage, fetch):
        rows = (tiles.left_of_tile if along_k[0] else tiles.left_of_columns)(left.stage(stage))
        tiles.multiply(totals, rows, right.stage(stage), along_k[1])
        fetch()
    tiles.await_copies()
    _finish(product, tiles, totals, left.memory, matrix, corner)
    return builder.finish(name, math.prod(grid), tiles.threads, min_blocks_per_sm=2)


def _finish(
    product: Product,
    tiles: TensorCoreTiles,
    totals: Fragments,
    spare: Memory,
    matrix: Index,
    corner: tuple[Value, Value],
) -> None:
    """A low-precision product passes through shared memory, so that each thread of the epilogue has whole vectors."""
    builder, m, n, stride = product.builder, product.m, product.n, _SIDE + _LANES
    is_staged = product.dtype is spare.dtype
    lanes = constant_factor(_LANES if is_staged else 2, n)

    def finish(row: Value, column: Value, value: Value) -> None:
        row, vector = row + corner[0], divide(column + corner[1], lanes)[0]
        with builder.when((divides(tiles.rows, m) and divides(_SIDE, n)) or (row < m) & (vector < n // lanes)):
            product.finish(matrix, row, Index.of(vector, n // lanes) * lanes + Index.lane(lanes), value)

    for strip, fragments in enumerate(totals):
        for number, total in enumerate(fragments):
            for at in range(0, 4, count := 2 if is_staged else lanes):
                row, column = tiles.row + (strip * ROWS + at // 2 * 8), tiles.column + (number * COLUMNS + at % 2)
                value = total.get().shuffle(range(at, at + count))
                write(spare, row * stride + column, value, 2) if is_staged else finish(row, column, value)
    if is_staged:
        barrier(builder)
        first, vector = divide(builder.thread(), across := _SIDE // lanes)
        with builder.loop(0, tiles.rows, tiles.threads // across, unroll=2) as skipped:
            row, column = first + skipped, vector * lanes
            finish(row, column, read(spare, row * stride + column, lanes, align=lanes))


def suits_tensor_cores(node: Node, target: Target) -> bool:
    return target.gpu is not None and uses_tensor_cores(target.gpu, node.inputs[0].dtype) and not is_ordered(node)


def _on_tensor_cores(call: Call, gpu: Gpu) -> Kernel:
    return tensor_core_matmul("gathered_matmul", LineProduct(gpu.builder(call), call), gpu)


def _fills_tiles(node: Node, target: Target) -> bool:
    return suits_tensor_cores(node, target) and node.shape[1] * node.shape[2] > _SMALL_RESULT


define_impl("gathered_matmul", "gpu", _on_tensor_cores, name="tensor cores", priority=1, supports=_fills_tiles)
define_impl("gathered_matmul", "gpu", matmul_kernel)
