"""Rows are sorted by expert, once for all the products that share them, and each matrix takes its own run."""

import itertools

from parigrad.core.dtypes import DType, float32, float64, int32, int64, uint8, widened
from parigrad.core.shapes import Shape, ceil_div
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, define_lowered_op
from parigrad.graph.schema import MARK, check_same_dtype, misfit
from parigrad.library.gathered_matmul.op import FEW_USES
from parigrad.library.grouped_matmul.op import GROUPED_MATMUL, GROUPED_OUTER, outer_composed
from parigrad.library.impl import needs_order
from parigrad.library.lowered import permuted, sliced, zeros
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.matmul.lowering import LONGEST_PART
from parigrad.library.sort.op import ARGSORT, SEARCHSORTED
from parigrad.ops.elementwise import COPY
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import iota
from parigrad.ops.views import concat, pad

_PANEL = 16


def _runs_type(x: Node, y: Node, bounds: Node) -> tuple[Shape, DType]:
    check_same_dtype("outer_runs", x, y)
    if x.shape[2:] != (_PANEL,) or x.shape[1:] != y.shape[1:] or bounds.ndim != 1:
        raise misfit("outer_runs", (x, y, bounds), f"[panels, rows, {_PANEL}] twice, and [matrices + 1]")
    return (bounds.size - 1, x.shape[0] * _PANEL, y.shape[0] * _PANEL), x.dtype


# A processor's kernel. Both factors are contiguous panels [panels, rows, 16], and matrix e sums the rows from bounds[e]
# up to bounds[e + 1].
OUTER_RUNS = define_lowered_op("outer_runs", "opaque", _runs_type, operands="x y bounds")


def _by_expert_type(op: str, shape: Shape, a: Node, b: Node, order: Node, bounds: Node) -> tuple[Shape, DType]:
    check_same_dtype(op, a, b)
    if a.ndim != 2 or a.shape[1] != b.shape[-2] or not order.ndim == bounds.ndim == 1:
        raise misfit(op, (a, b, order, bounds), "two factors, [rows] and [matrices + 1]")
    return shape, a.dtype


# A GPU's kernels, where the rows of expert e are those in `order` from bounds[e] up to bounds[e + 1].
# [rows, K] by [matrices, K, N].
MATMUL_BY_EXPERT = define_lowered_op(
    "matmul_by_expert",
    "opaque",
    lambda a, b, order, bounds: _by_expert_type("matmul_by_expert", (order.size, b.shape[-1]), a, b, order, bounds),
    operands="a b order bounds",
)
# [M, rows] by [rows, N].
OUTER_BY_EXPERT = define_lowered_op(
    "outer_by_expert",
    "opaque",
    lambda a, b, order, bounds, **_: _by_expert_type(
        "outer_by_expert", (bounds.size - 1, a.shape[0], b.shape[-1]), a, b, order, bounds
    ),
    operands="a b order bounds",
    attrs={"ordered": MARK},
)


def _order_and_bounds(experts: Node, count: int) -> Node:
    keys = experts.astype(uint8 if count < 1 << 8 else int32)  # A long sort takes a pass for each byte.
    order = ARGSORT(keys, axis=0)
    bounds = SEARCHSORTED(TAKE(keys, order, axis=0), iota(count + 1, experts.device).astype(keys.dtype), right=False)
    return concat([order, bounds], 0).astype(int32 if experts.size < 1 << 31 else int64)


def _runs(lowering: Lowering, experts: Node, count: int) -> tuple[Node, Node]:
    both = lowering.stored(experts, _order_and_bounds, count)
    return sliced(both, 0, 0, experts.size), sliced(both, 0, experts.size, count + 1)


def _panels(x: Node, order: Node) -> Node:
    rows, width = x.shape
    padded = pad(TAKE(x, order.astype(int64), axis=0).wide(), 1, 0, -width % _PANEL)
    return COPY(padded.reshape((rows, ceil_div(width, _PANEL), _PANEL)).permute(1, 0, 2))


@lowering_rule(GROUPED_MATMUL)
def _grouped_matmul(lowering: Lowering, node: Node, x: Node, weights: Node, experts: Node) -> Mapped | None:
    if lowering.target.gpu is None or needs_order(node) or widened(x.dtype) is not float32:
        return None
    (count, inner, columns), rows = weights.shape, x.shape[0]
    if not (0 < inner <= LONGEST_PART and columns > 1 and rows >= FEW_USES * count):
        return None
    operands = x, weights, *_runs(lowering, experts, count)
    return lowering.call(MATMUL_BY_EXPERT(*operands), operands)


@lowering_rule(GROUPED_OUTER)
def _grouped_outer(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    (count, height, width), rows, target = node.shape, inputs[0].shape[0], lowering.target
    if rows == 0:
        return zeros(node.shape, node)
    if node.dtype is float64 and not target.has_float64:
        return lowering.inline(inputs, lambda x, y, experts: outer_composed(x, y, experts, count))

    def in_parts(x: Node, y: Node, experts: Node) -> Node:
        parts = [
            GROUPED_OUTER(*(v.slice(0, at, min(most, rows - at)) for v in (x.wide(), y.wide(), experts)), count=count)
            for at in itertools.takewhile(lambda at: at < rows, itertools.count(0, most))
        ]
        return sum(parts[1:], parts[0]).astype(node.dtype)

    if rows > (most := target.max_serial_steps or rows):  # One thread may walk them all.
        return lowering.inline(inputs, in_parts)
    (x, y, experts), attrs = inputs, {"ordered": True} if needs_order(node) else {}
    order, bounds = _runs(lowering, experts, count)
    if target.gpu is not None:
        factors = permuted(x, (1, 0)), y, order, bounds
        return lowering.call(OUTER_BY_EXPERT(*factors, **attrs), factors)
    operands = lowering.inline((x, y, order), lambda x, y, order: (_panels(x, order), _panels(y, order)))
    assert isinstance(operands, tuple)
    operands += (bounds,)
    sums = lowering.call(OUTER_RUNS(*operands), operands)
    return sliced(sliced(sums, 1, 0, height), 2, 0, width).astype(node.dtype)
