"""The gradient of experts' matrices: rows are sorted by expert, and each matrix sums its own run of them."""

import itertools

from parigrad.core.dtypes import DType, float64, int32
from parigrad.core.shapes import Shape, ceil_div
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, define_lowered_op
from parigrad.graph.schema import check_same_dtype, misfit
from parigrad.library.grouped_matmul.op import GROUPED_OUTER, outer_composed
from parigrad.library.lowered import sliced, zeros
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.sort.op import ARGSORT, SEARCHSORTED
from parigrad.ops.elementwise import COPY
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import iota
from parigrad.ops.views import pad

_PANEL = 16


def _runs_type(x: Node, y: Node, bounds: Node) -> tuple[Shape, DType]:
    check_same_dtype("outer_runs", x, y)
    if x.shape[2:] != (_PANEL,) or x.shape[1:] != y.shape[1:] or bounds.ndim != 1:
        raise misfit("outer_runs", (x, y, bounds), f"[panels, rows, {_PANEL}] twice, and [matrices + 1]")
    return (bounds.size - 1, x.shape[0] * _PANEL, y.shape[0] * _PANEL), x.dtype


# Both factors are contiguous panels [panels, rows, 16], and matrix e sums the rows from bounds[e] up to bounds[e + 1].
OUTER_RUNS = define_lowered_op("outer_runs", "opaque", _runs_type, operands="x y bounds")


def _panels(x: Node, order: Node) -> Node:
    rows, width = x.shape
    padded = pad(TAKE(x, order, axis=0).wide(), 1, 0, -width % _PANEL)
    return COPY(padded.reshape((rows, ceil_div(width, _PANEL), _PANEL)).permute(1, 0, 2))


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

    def sorted_by_expert(x: Node, y: Node, experts: Node) -> tuple[Node, ...]:
        keys = experts.astype(int32)
        order = ARGSORT(keys, axis=0)
        bounds = SEARCHSORTED(TAKE(keys, order, axis=0), iota(count + 1, x.device, int32), right=False)
        return _panels(x, order), _panels(y, order), bounds

    if rows > (most := target.max_serial_steps or rows):  # One thread may walk them all.
        return lowering.inline(inputs, in_parts)
    operands = lowering.inline(inputs, sorted_by_expert)
    assert isinstance(operands, tuple)
    sums = lowering.call(OUTER_RUNS(*operands), operands)
    return sliced(sliced(sums, 1, 0, height), 2, 0, width).astype(node.dtype)
