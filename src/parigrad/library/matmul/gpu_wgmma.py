"""A GEMM of low-precision floats with an epilogue, on Hopper's tensor cores.

Alone it is slower than cuBLASLt's. With a short inner axis it makes up for that, by never storing what only the
epilogue reads. Two blocks share a multiprocessor, so that one multiplies while the other runs its epilogue.
"""

from parigrad.core.dtypes import HALF_FLOATS
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import is_sized
from parigrad.graph.op import Node, named_operands
from parigrad.ir.gpu.block_tiles import SIDE, map_block_tile
from parigrad.ir.gpu.hardware import WARP, Gpu, barrier
from parigrad.ir.gpu.pipeline import Pipeline
from parigrad.ir.gpu.thread_counts import BLOCK
from parigrad.ir.gpu.tiles import COLUMNS
from parigrad.ir.gpu.warpgroups import PANEL, WgmmaTiles
from parigrad.ir.indices import divide
from parigrad.ir.kernel import IntLike, Kernel, Value
from parigrad.ir.layout import Layout
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor
from parigrad.library.lowered import as_view, is_ordered
from parigrad.library.matmul.common import Product, all_within
from parigrad.library.target import Target

_LONGEST_INNER = 1024  # Beyond it cuBLASLt gains more than a pass over the result costs.
_MIN_BLOCK_TILES = 64
_STAGES, _LANES = 3, 8


def suits_wgmma(node: Node, target: Target) -> bool:
    has_wgmma, dtype = target.gpu is not None and target.gpu.has_wgmma, node.inputs[0].dtype
    if not has_wgmma or dtype not in HALF_FLOATS or node.dtype is not dtype or node.ndim != 2 or is_ordered(node):
        return False
    left, right = (as_view(operand)[1] for operand in node.inputs[:2])
    (rows, inner), columns = left.shape, right.shape[1]
    if left.strides[1] != 1 or 1 not in right.strides or (not is_sized(columns) and columns % SIDE):
        return False
    if not all_within((inner, PANEL, _LONGEST_INNER), (rows * columns, _MIN_BLOCK_TILES * SIDE**2, None)):
        return False
    # These come last, since a run-time size would pass them only now and then.
    is_aligned = all(min(x.strides) == 1 and max(x.strides) % _LANES == x.offset % _LANES == 0 for x in (left, right))
    return is_aligned and inner % PANEL == columns % SIDE == 0


def wgmma_matmul_kernel(call: Call, gpu: Gpu) -> Kernel:
    product = Product(builder := gpu.builder(call), call)
    m, n, k, terms, zero = product.m, product.n, product.k, product.terms, builder.lift(0)
    tiles = WgmmaTiles(builder, gpu, call.operands[0].dtype, BLOCK // WARP)
    corner = row_tile, strip = divide(builder.program_id(), n // SIDE)
    along_k = call.operands[1].layout.strides[0] == 1
    left = tiles.shared(SIDE, PANEL, _STAGES)
    right = tiles.shared(*((SIDE, PANEL) if along_k else (PANEL, SIDE)), _STAGES)

    def in_pieces(operand: int, rows: int, columns: int, width: int) -> Tensor:
        """As `load` takes it, with a head for each `width` columns."""
        _, strides, offset = call.operands[operand].layout
        layout = Layout((1, rows, columns // width, width), (0, max(strides), width, 1), offset)
        return Tensor(builder, layout, product.memories[operand])

    def load(panel: IntLike, stage: IntLike) -> None:
        panel = builder.lift(panel)
        tiles.load(left.stage(stage), in_pieces(0, m, k, PANEL), zero, row_tile * SIDE, panel)
        if along_k:
            tiles.load(right.stage(stage), in_pieces(1, n, k, PANEL), zero, strip * SIDE, panel)
        else:
            tiles.load(right.stage(stage), in_pieces(1, k, n, SIDE), zero, panel * PANEL, strip)

    pipeline, totals = Pipeline(tiles, _STAGES, 0, k // PANEL, 1, load), tiles.zeros(SIDE)
    pipeline.begin()
    # Other arithmetic is slow while the tensor cores hold the registers, so none should go to addresses.
    pipeline.unrolled(lambda stage: tiles.multiply(totals, left.stage(stage), right.stage(stage), along_k))

    # The product passes through the stages' memory, so that each thread of the epilogue has whole vectors.
    stride = SIDE + _LANES
    barrier(builder)
    for number, total in enumerate(totals[0]):
        value, column = total.get(), tiles.column + number * COLUMNS
        if (given := named_operands(call).bias) is not None:
            memory = named_operands(call, product.memories).bias
            bias = read(memory, strip * SIDE + column + given.layout.offset, 2, align=2)
            value += bias.shuffle([0, 1, 0, 1])
        for half in (0, 1):
            write(left.memory, (tiles.row + 8 * half) * stride + column, value.shuffle([2 * half, 2 * half + 1]), 2)
    barrier(builder)

    def supply(row: Value, column: Value) -> None:
        terms.given[product.term] = read(left.memory, row * stride + column, _LANES, align=_LANES)

    map_block_tile(terms, (m, n), _LANES, corner, supply)
    return builder.finish("wgmma_matmul", ceil_div(m, SIDE) * (n // SIDE), BLOCK, min_blocks_per_sm=2)
