"""A loop becomes a graph to repeat. It counts its steps on the device, so that each repeat is the same work."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parigrad.core.dtypes import int64, is_float
from parigrad.core.errors import ShapeError
from parigrad.graph.closed import ClosedGraph, Mapped, copy_node, rebuild
from parigrad.graph.node import ArrayType, on_behalf_of
from parigrad.graph.op import Node, constant, define_lowered_op
from parigrad.graph.schema import COUNT, POSITIVE, check_same_dtype, check_type, instance_of, misfit
from parigrad.library.loop.op import LOOP, Body
from parigrad.library.lowered import as_view, is_free, reshaped, zeros
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.matmul.op import MATMUL
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import ADD, COPY
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import CONSTANT, placeholder
from parigrad.ops.views import CONCAT, RESHAPE, SPLIT

_DEEPEST_SUM = 4  # In additions and casts. Each is repeated for every part.
_MAX_PARTS, _WIDEST_VECTOR = 4, 8  # No vector of a GPU's thread may cross from one part to the next.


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


def parts_in_step(node: Node) -> tuple[Node, ...]:
    """Those of a `CONCAT_IN_STEP` or a `STORE_ROW`, and none of any other op."""
    return node.inputs if node.op is CONCAT_IN_STEP else node.inputs[:-1] if node.op is STORE_ROW else ()


def _joined_type(op: str, parts: Sequence[Node], span: int, *row: Node) -> ArrayType:
    check_same_dtype(op, *parts)
    if any(x.size != parts[0].size for x in (*parts, *row)) or (len(parts) > 1 and parts[0].size % span):
        raise misfit(op, (*parts, *row), f"operands of one size, in runs of {span}")
    return ArrayType((len(parts) * parts[0].size,), parts[0].dtype)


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
# Flat: `span` elements of each part in turn. Its kernel walks one part's elements, and writes the same element of each.
# So parts that share work, as the gradients of a cell's gates do, need no kernel before it.
CONCAT_IN_STEP = define_lowered_op(
    "concat_in_step",
    "index",
    lambda *parts, span: _joined_type("concat_in_step", parts, span),
    operands="parts*",
    attrs={"span": POSITIVE},
)
# The same of one part or more, whose place in memory is one of the `rows` of a stack. So the kernel that makes a value
# can write it there. The last operand is the row's number, broadcast. It is only ever an output, and `stack` keeps two
# stacks of one value apart.
STORE_ROW = define_lowered_op(
    "store_row",
    "index",
    lambda *operands, span, **_: _joined_type("store_row", operands[:-1], span, operands[-1]),
    operands="operands*",
    attrs={"span": POSITIVE, "rows": POSITIVE, "stack": COUNT},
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


def _beneath_views(x: Node) -> Node:
    return _beneath_views(x.inputs[0]) if x.op.kind == "view" else x


def _equal_parts(x: Node) -> tuple[list[Node], int] | None:
    """If it is a concat of like elementwise results, perhaps cast, those and the length of their runs."""
    if x.op is RESHAPE:
        return _equal_parts(x.inputs[0])
    if x.op is CONCAT_IN_STEP:
        return list(x.inputs), x.attrs["span"]
    join = x.inputs[0] if x.op is CAST else x
    if join.op is not CONCAT or len(parts := join.inputs) > _MAX_PARTS or not (x.size and is_float(join.dtype)):
        return None
    if any(part.op.kind != "elementwise" or part.shape != parts[0].shape for part in parts):
        return None
    if (span := math.prod(parts[0].shape[join.attrs["axis"] :])) % _WIDEST_VECTOR:
        return None
    with on_behalf_of(x):
        return [part.astype(x.dtype) for part in parts], span


def _joining_in_step(graph: ClosedGraph, row: Node) -> ClosedGraph:
    """For the concats that are stored in any case: those that a product reads, and rows."""
    factors = {_beneath_views(x) for node in graph.nodes() if node.op is MATMUL for x in node.inputs}

    def visit(node: Node, inputs: list[Node]) -> Mapped:
        if node.op is STORE_ROW and (found := _equal_parts(inputs[0])):
            return STORE_ROW(*found[0], row.broadcast_to(found[0][0].shape), **node.attrs | {"span": found[1]})
        made = copy_node(node, inputs)
        if node in factors and isinstance(made, Node) and (found := _equal_parts(made)):
            return CONCAT_IN_STEP(*found[0], span=found[1]).reshape(node.shape)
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
        return STORE_ROW(y.reshape((y.size,)), row.broadcast_to((y.size,)), span=y.size, rows=length, stack=number)

    # A carry's history is written before the step, which can then overwrite the carry.
    given, numbers = dict(zip(body.inputs, values, strict=True)), range(body.carries, len(body.outputs))
    early = {n: stored(n, y) for n in numbers if (y := given.get(body.outputs[n])) is not None and y.size}
    made = body(*values)
    carried = [value for value in made[: body.carries] if value.size]
    stacked = [early.get(n) or stored(n, made[n]) for n in numbers if made[n].size]
    counted = [] if guarded else [row + (-1 if reverse else 1)]
    graph = ClosedGraph(places, [*counted, *carried, *stacked])
    graph = _splitting_first(lowering.simplified(graph), row)
    graph = graph if lowering.target.kind != "cuda" else _joining_in_step(graph, row)  # Where each launch counts.
    repeated = Repeated(graph, len(counted) + len(carried), length, guarded)
    results = iter(REPEAT.all(*map(_stored, operands), repeated=repeated)[len(counted) :])

    def result(array_type: ArrayType, value: Node) -> Node:
        if not value.size:
            return zeros(array_type.shape, value)
        return reshaped(next(results), array_type.shape)

    return tuple(map(result, node.results, made))
