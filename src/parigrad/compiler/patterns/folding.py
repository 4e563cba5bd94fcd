"""Makes attributes of the numbers that a fused op takes as an operand, where they are constants. No bits change."""

from typing import Any

import numpy as np

from parigrad.compiler.patterns.scalars import from_bits, in_numpy
from parigrad.graph.closed import ClosedGraph, copy_node, rebuild
from parigrad.graph.op import Node, named_operands
from parigrad.graph.schema import ABSENT
from parigrad.library.attention.decomposition import number_names
from parigrad.library.attention.op import ATTENTION, ATTENTION_BACKWARD, MASK_BACKWARD
from parigrad.library.loop.op import Body
from parigrad.ops.norm import NORM
from parigrad.ops.sources import CONSTANT
from parigrad.ops.views import BROADCAST, CONCAT, RESHAPE

_OPERANDS = {ATTENTION: "numbers", ATTENTION_BACKWARD: "numbers", MASK_BACKWARD: "numbers", NORM: "epsilon"}


def _value(node: Node) -> np.ndarray | None:
    """The constant that fills the node, if NumPy is sure to give the bits that a device would."""
    if node.op is CONSTANT:
        return from_bits(node.attrs["bits"], node.dtype)
    if node.op is BROADCAST or node.op is RESHAPE:
        return _value(node.inputs[0])
    if node.op.kind != "elementwise" or node.op.accuracy != "exact" or node.op.reference is None:
        return None
    values = [_value(x) for x in node.inputs]
    return None if any(x is None for x in values) else in_numpy(node)(*values)


def _attrs(node: Node, numbers: Node) -> dict[str, Any] | None:
    names = ["eps"] if node.op is NORM else number_names(node.attrs)
    row = numbers.inputs[0] if numbers.op is BROADCAST else numbers
    is_joined = row.op is CONCAT and row.shape == (len(row.inputs),) == (len(names),)
    values: list[Any] = [_value(x) for x in (row.inputs if is_joined else [row] * len(names))]
    return None if any(x is None for x in values) else dict(zip(names, map(float, values), strict=True))


def _folded(node: Node, inputs: list[Node]) -> Node | None:
    if node.op.name == "loop":
        body: Body = node.attrs["body"]
        if (after := fold_numbers(before := ClosedGraph(body.inputs, body.outputs))) is before:
            return None
        fresh = copy_node(node, inputs)
        fresh.attrs = node.attrs | {"body": Body(*after, body.carries, body.slices)}
        return fresh
    if node.op not in _OPERANDS:
        return None
    operands = vars(named_operands(node, inputs))
    if (numbers := operands[_OPERANDS[node.op]]) is None or (attrs := _attrs(node, numbers)) is None:
        return None
    operands[_OPERANDS[node.op]] = None
    return node.op(*operands.values(), **{name: x for name, x in node.attrs.items() if name != ABSENT} | attrs)


def fold_numbers(graph: ClosedGraph) -> ClosedGraph:
    """The graph itself if it has none."""
    if not any(_folded(node, list(node.inputs)) for node in graph.nodes()):
        return graph
    return rebuild(graph, lambda node, inputs: _folded(node, inputs) or copy_node(node, inputs))
