"""A loop becomes a graph to repeat. It counts its steps on the device, so that each repeat is the same work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parigrad.core.dtypes import int64
from parigrad.core.errors import ShapeError
from parigrad.graph.closed import ClosedGraph, Mapped, copy_node, rebuild
from parigrad.graph.node import ArrayType, on_behalf_of
from parigrad.graph.op import Node, constant, define_lowered_op
from parigrad.graph.schema import COUNT, POSITIVE, check_type, instance_of, misfit
from parigrad.library.loop.op import LOOP, Body
from parigrad.library.lowered import as_view, is_free, reshaped, zeros
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import ADD, COPY
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import CONSTANT, placeholder
from parigrad.ops.views import SPLIT

_DEEPEST_SUM = 4  # In additions and casts. Each is repeated for every part.


@dataclass(frozen=True, eq=False)
class Repeated:
    """The first `carries` outputs replace the first inputs. Each of the others is a row of a stack."""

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


def _store_row_type(value: Node, row: Node, **_: int) -> ArrayType:
    if value.ndim != 1 or row.shape != value.shape:
        raise misfit("store_row", (value, row), "a flat value, and one number that is broadcast to its shape")
    return value.type


def stored_type(node: Node) -> ArrayType:
    """That of the array in which the node's value lies."""
    return ArrayType((node.attrs["rows"], node.size), node.dtype) if node.op is STORE_ROW else node.type


REPEAT = define_lowered_op(
    "repeat",
    "opaque",
    lambda *operands, repeated: [stored_type(node) for node in repeated.graph.outputs],
    operands="operands*",
    attrs={"repeated": instance_of(Repeated)},
    check=_check_repeat,
)
# Its value, whose place in memory is one of the `rows` of a stack, so the kernel that makes the value can write it
# there. It is only ever an output. `stack` keeps two stacks of one value apart.
STORE_ROW = define_lowered_op(
    "store_row", "index", _store_row_type, operands="value row", attrs={"rows": POSITIVE, "stack": COUNT}
)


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
    """Takes each part of a step's slice from the whole array, and adds it to the same part of the other terms.

    A slice or a sum that is read in parts, such as a cell's gates, would be stored first by a kernel of its own.
    """
    depths: dict[Node, int] = {}  # Of the slices, and of the sums and casts of them.

    def parts_of(x: Node, attrs: Mapping[str, Any]) -> Sequence[Node]:
        if depths.get(x, _DEEPEST_SUM + 1) > _DEEPEST_SUM:
            return SPLIT.all(x, **attrs)
        if x.op is TAKE:
            return [TAKE(part, row, axis=0) for part in SPLIT.all(x.inputs[0], **{**attrs, "axis": attrs["axis"] + 1})]
        with on_behalf_of(x):
            return [x.op(*each, **x.attrs) for each in zip(*[parts_of(y, attrs) for y in x.inputs], strict=True)]

    def visit(node: Node, inputs: list[Node]) -> Mapped:
        if node.op is SPLIT:
            return tuple(parts_of(inputs[0], node.attrs))
        made = copy_node(node, inputs)
        if node.op is TAKE and inputs[1] is row and node.attrs["axis"] == 0:
            depths[made] = 0
        elif node.op in (ADD, CAST) and (known := [depths[x] for x in inputs if x in depths]):
            depths[made] = max(known) + 1
        return made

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

    def stored(number: int, y: Node) -> Node:
        return STORE_ROW(y.reshape((y.size,)), row.broadcast_to((y.size,)), rows=length, stack=number)

    # A carry's history is written before the step, which can then overwrite the carry.
    given, numbers = dict(zip(body.inputs, values, strict=True)), range(body.carries, len(body.outputs))
    early = {n: stored(n, y) for n in numbers if (y := given.get(body.outputs[n])) is not None and y.size}
    made = body(*values)
    carried = [value for value in made[: body.carries] if value.size]
    stacked = [early.get(n) or stored(n, made[n]) for n in numbers if made[n].size]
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
