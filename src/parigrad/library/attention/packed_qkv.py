"""Where one projection made queries, keys and values, a GPU writes their gradients straight into one array."""

import math
from collections import Counter

from parigrad.graph.closed import ClosedGraph, copy_node, rebuild
from parigrad.graph.op import Node
from parigrad.library.attention.op import ATTENTION_BACKWARD
from parigrad.library.lowered import as_view
from parigrad.library.target import Target
from parigrad.ops.sources import RESULT
from parigrad.ops.views import CONCAT


def _joined_call(concat: Node) -> Node | None:
    """The call whose three results these are, if they are put side by side at each position."""
    bases = [base if layout.is_whole(base.size) else concat for base, layout in map(as_view, concat.inputs)]
    if [base.attrs["index"] if base.op is RESULT else None for base in bases] != [0, 1, 2]:
        return None
    call = bases[0].inputs[0]
    if call.op is not ATTENTION_BACKWARD or any(base.inputs[0] is not call for base in bases):
        return None
    batch, length, _, width = bases[0].shape
    are_alike = all(base.shape[1::2] == (length, width) for base in bases)
    return call if are_alike and math.prod(concat.shape[: concat.attrs["axis"]]) == batch * length else None


def join_attention_gradients(graph: ClosedGraph, target: Target) -> ClosedGraph:
    nodes = graph.nodes() if target.gpu is not None else []
    concats = {x: call for x in nodes if x.op is CONCAT and (call := _joined_call(x)) is not None}
    if not concats:
        return graph
    readers = Counter([*graph.outputs, *(operand for node in nodes for operand in node.inputs)])

    def is_only_reader(concat: Node) -> bool:
        return readers[concats[concat]] == 3 and all(readers[x] == readers[as_view(x)[0]] == 1 for x in concat.inputs)

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node not in concats or not is_only_reader(node):
            return copy_node(node, inputs)
        call = as_view(inputs[0])[0].inputs[0]
        attrs = call.attrs | {"joined": node.shape}
        return Node(call.op, call.inputs, attrs, *node.type, node.device, call.source, call.exact)

    return rebuild(graph, visit)
