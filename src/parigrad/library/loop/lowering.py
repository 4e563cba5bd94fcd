"""A loop becomes a graph to repeat. It counts its steps on the device, so that each repeat is the same work."""

from dataclasses import dataclass

from parigrad.core.dtypes import int64
from parigrad.core.errors import ShapeError
from parigrad.graph.closed import ClosedGraph, Mapped, copy_node, rebuild
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, constant, define_lowered_op
from parigrad.graph.schema import POSITIVE, check_type, instance_of, misfit
from parigrad.library.loop.op import LOOP, Body
from parigrad.library.lowered import as_view, is_free, reshaped, zeros
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.ops.elementwise import COPY
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import CONSTANT, placeholder
from parigrad.ops.views import SPLIT


@dataclass(frozen=True, eq=False)
class Repeated:
    """The first `carries` outputs replace the first inputs. The others keep what earlier repeats wrote in them."""

    graph: ClosedGraph
    carries: int
    times: int
    guarded: bool = False  # Whether it ends early once its last carry is 0.


def _check_repeat(*operands: Node, repeated: Repeated) -> None:
    graph = repeated.graph
    if [(x.size, x.dtype) for x in operands] != [(x.size, x.dtype) for x in graph.inputs]:
        raise ShapeError("repeat: it does not fit its body, which needs an operand of each input's size and dtype.")
    for old, new in zip(graph.inputs[: repeated.carries], graph.outputs, strict=False):
        check_type("repeat", "what succeeds a carry", new, *old.type)


def _store_row_type(value: Node, row: Node, rows: int) -> ArrayType:
    if value.ndim != 1 or row.size != 1:
        raise misfit("store_row", (value, row), "a flat value and one number")
    return ArrayType((rows, value.size), value.dtype)


REPEAT = define_lowered_op(
    "repeat",
    "opaque",
    lambda *operands, repeated: [node.type for node in repeated.graph.outputs],
    operands="operands*",
    attrs={"repeated": instance_of(Repeated)},
    check=_check_repeat,
)
# Writes a flat value to one row of its result, and leaves the other rows as they are.
STORE_ROW = define_lowered_op("store_row", "opaque", _store_row_type, operands="value row", attrs={"rows": POSITIVE})


def _stored(x: Node) -> Node:
    base, layout = as_view(x)
    return base if layout.is_whole(base.size) and not is_free(base) else COPY(x)


def _filler(x: Node, array_type: ArrayType) -> Node | None:
    """What the body can use in place of an operand that is empty, or one known number throughout."""
    base = as_view(x)[0] if x.size else constant(0, x.dtype, x.device)
    if base.op is not CONSTANT:
        return None
    return Node(CONSTANT, (), base.attrs, (), x.dtype, x.device).broadcast_to(array_type.shape)


def _splitting_first(graph: ClosedGraph, row: Node) -> ClosedGraph:
    """Takes each part of a step's slice from the whole array. A slice that is read in parts would be copied first."""

    def visit(node: Node, inputs: list[Node]) -> Mapped:
        if node.op is SPLIT and inputs[0].op is TAKE and inputs[0].inputs[1] is row and inputs[0].attrs["axis"] == 0:
            parts = SPLIT.all(inputs[0].inputs[0], **node.attrs | {"axis": node.attrs["axis"] + 1})
            return tuple(TAKE(part, row, axis=0) for part in parts)
        return copy_node(node, inputs)

    return rebuild(graph, visit)


@lowering_rule(LOOP)
def _repeat(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    body: Body = node.attrs["body"]
    length, reverse = node.attrs["length"], node.attrs["reverse"]
    start = constant(length - 1 if reverse else 0, int64, node.device)
    row = placeholder(start.type, node.device)
    guarded = node.attrs.get("guarded", False)
    operands, places = ([], []) if guarded else ([start], [row])
    values = []
    for number, (x, inner) in enumerate(zip(inputs, body.inputs, strict=True)):
        if (value := _filler(x, inner.type)) is None or (number < body.carries and x.size):
            value = placeholder(x.type, x.device)
            operands.append(x)
            places.append(value)
            value = TAKE(value, row, axis=0) if x.ndim > inner.ndim else value
        values.append(value)
    made = body(*values)
    carried = [value for value in made[: body.carries] if value.size]
    stacked = [STORE_ROW(y.reshape((y.size,)), row, rows=length) for y in made[body.carries :] if y.size]
    counted = [] if guarded else [row + (-1 if reverse else 1)]
    graph = ClosedGraph(places, [*counted, *carried, *stacked])
    graph = _splitting_first(lowering.simplified(graph), row)
    repeated = Repeated(graph, len(counted) + len(carried), length, guarded)
    results = iter(REPEAT.all(*map(_stored, operands), repeated=repeated)[len(counted) :])

    def result(array_type: ArrayType, value: Node) -> Node:
        if not value.size:
            return zeros(array_type.shape, value)
        return reshaped(next(results), array_type.shape)

    return tuple(map(result, node.results, made))
