"""A product with a quantized matrix.

Decoding has few rows, so one kernel reads the blocks directly. Prefill multiplies in int8 where the processor has dot
instructions and the caller allows it, and otherwise dequantizes one tile of the weights at a time for a plain matmul.
"""

from collections.abc import Callable, Sequence

from parigrad.core.blocks import FORMATS
from parigrad.core.dtypes import HALF_FLOATS, float32, widened
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, define_variant
from parigrad.library.impl import needs_order
from parigrad.library.loop.op import loop
from parigrad.library.lowered import as_view, zeros
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.matmul.op import MATMUL
from parigrad.library.quantized.cpu_int8 import MIN_COLUMNS
from parigrad.library.quantized.op import QUANTIZED_MATMUL, unpacked
from parigrad.ops.elementwise import COPY
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import iota
from parigrad.ops.views import concat

PACKED_DOTS = define_variant("packed_dots", QUANTIZED_MATMUL)

_FEW_ROWS = 16
_LONGEST_ROW = 1 << 18  # It bounds a processor's scratch, and the loop trips of a GPU's thread.
# Values unpacked at once: on a processor they stay in the cache, and on a GPU they fill the device.
_CPU_WEIGHT_TILE, _GPU_WEIGHT_TILE, _EXACT_WEIGHT_TILE = 1 << 19, 1 << 24, 1 << 21
# A processor adds a weight tile's rows in one chain, whose rounding error grows with its length.
_LONGEST_CPU_SUM = 1024


def _weight_tile_height(rows: int, most: int) -> int:
    """A divisor of `rows` near `most` if there is one, so that no remainder needs kernels of its own."""
    return next((height for height in range(most, most // 4, -1) if rows % height == 0), most)


def _weight_tile_rows(data: Node, count: int, height: int) -> Node:
    """A loop goes over these numbers of rows. Given a part of the matrix itself, it would first copy that."""
    return iota(count * height, data.device).reshape((count, height))


def _by_weight_tiles(x: Node, data: Node, height: int, multiply: Callable[[Node, Node], Node]) -> Node:
    """`x @ w.T`, side by side from weight tiles of `height` rows."""
    count, left = divmod(data.shape[0], height)

    def step(_: Sequence[Node], rows: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        return [], [multiply(x, TAKE(data, rows[0], axis=0))]

    (parts,) = loop(step, [], [_weight_tile_rows(data, count, height)], count, False)
    whole = parts.permute(1, 0, 2).reshape((x.shape[0], count * height))
    return concat([whole, multiply(x, data.slice(0, count * height, left))], 1) if left else whole


def _summed_over_weight_tiles(x: Node, data: Node, height: int, multiply: Callable[[Node, Node], Node]) -> Node:
    """`x @ w`. The sum starts from the last weight tile, which takes any remainder."""
    count = (data.shape[0] - 1) // height
    whole, left = count * height, data.shape[0] - count * height
    parts = x.slice(1, 0, whole).reshape((x.shape[0], count, height)).permute(1, 0, 2)

    def step(total: Sequence[Node], slices: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        part, rows = slices
        return [total[0] + multiply(part, TAKE(data, rows, axis=0))], []

    last = multiply(x.slice(1, whole, left), data.slice(0, whole, left))
    return loop(step, [last], [parts, _weight_tile_rows(data, count, height)], count, False)[0]


@lowering_rule(QUANTIZED_MATMUL)
def _quantized_matmul(lowering: Lowering, node: Node, x: Node, data: Node) -> Mapped:
    if x.size == 0:
        return zeros(node.shape, node)
    form, back, gpu = FORMATS[node.attrs["format"]], node.attrs.get("back"), lowering.target.gpu
    is_direct, weight_tile_size = (
        x.shape[0] <= _FEW_ROWS and x.shape[1] <= _LONGEST_ROW,
        _GPU_WEIGHT_TILE if gpu else _CPU_WEIGHT_TILE,
    )
    if node.attrs.get("int8") and lowering.target.multiplies_bytes and data.shape[0] >= MIN_COLUMNS:
        is_direct = x.shape[1] <= _LONGEST_ROW
    if needs_order(node):
        is_direct, gpu, weight_tile_size = False, None, _EXACT_WEIGHT_TILE
    if not back and is_direct and widened(x.dtype) is float32:
        _, (row_stride, stride), offset = as_view(data)[1]
        operands = [x, data if stride == 1 and row_stride % 2 == offset % 2 == 0 else COPY(data)]
        return lowering.call(PACKED_DOTS(*operands, **node.attrs), operands)
    dtype = x.dtype if gpu and x.dtype in HALF_FLOATS else widened(x.dtype)  # Tensor cores take two half floats.
    attrs = {"tf32": True} if node.attrs.get("tf32") and dtype is float32 else {}
    if widened(dtype) is not dtype and (back or node.dtype is float32):
        attrs["wide"] = True

    def multiply(rows: Node, weight_tile: Node) -> Node:
        weights = unpacked(weight_tile, form).astype(dtype)
        return MATMUL(rows, weights if back else weights.transposed(), **attrs)

    def define(x: Node, data: Node) -> Node:
        x, most = x.astype(dtype), max(1, weight_tile_size // form.width(data.shape[1]))
        if back and gpu is None:
            most = min(most, _LONGEST_CPU_SUM)
        if data.shape[0] <= most:
            return multiply(x, data).astype(node.dtype)
        height = _weight_tile_height(data.shape[0], most)
        return (_summed_over_weight_tiles if back else _by_weight_tiles)(x, data, height, multiply).astype(node.dtype)

    return lowering.inline([x, data], define)
