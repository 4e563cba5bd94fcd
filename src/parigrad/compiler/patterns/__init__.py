"""Turns layers that are written in plain ops into their fused ops.

This file only looks for anchors: ops that such a layer must contain. The rewriter is loaded when one is found.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from parigrad.graph.closed import ClosedGraph
from parigrad.graph.op import Node

Entries = Sequence[tuple[Node, tuple[Node, ...]]]

FUSED_OPS = "norm", "softmax", "log_softmax", "gelu", "attention", "rope"

_MOVES = frozenset(["cast", "reshape", "permute", "broadcast", "stop_gradient"])
_ADJUSTS = _MOVES | {"add", "subtract", "multiply", "divide", "maximum", "where"}
_LONGEST_STATISTIC = 20  # Steps from a sum of squares to its root, most of which are casts in low precision.


def _moved(node: Node) -> Node:
    while node.op.name in _MOVES and (inputs := node.inputs):
        node = inputs[0]
    return node


def _is_root_of_a_sum(root: Node, node: Node) -> bool:
    for _ in range(_LONGEST_STATISTIC):
        name, inputs = node.op.name, node.inputs
        if name == "sum":
            return any(_moved(x).op.name in ("multiply", "power") for x in inputs)
        if name not in _ADJUSTS:
            return False
        computed = inputs[-1:] if name == "where" else [x for x in inputs if _moved(x).inputs]
        if not computed or (len(computed) > 1 and name != "subtract"):
            return False
        node = computed[0]
    return False


def _is_shifted(exp: Node, x: Node) -> bool:
    x = _moved(x)
    return x.op.name == "subtract" and any(_moved(peak).op.name == "max" for peak in x.inputs[1:])


def _joins_turned_halves(concat: Node, *parts: Node) -> bool:
    if len(parts) != 2 or concat.attrs["axis"] != concat.ndim - 1 or parts[0].shape != parts[1].shape:
        return False
    names = {_moved(part).op.name for part in parts}
    return "negative" in names or names <= {"add", "subtract"}


_IS_ANCHOR: dict[str, Callable[..., object]] = {
    "sqrt": _is_root_of_a_sum,
    "exp": _is_shifted,
    "erf": lambda erf, x: True,
    "tanh": lambda tanh, x: _moved(x).op.name == "multiply",
    "softmax": lambda softmax, x: softmax.ndim > 1,
    "concat": _joins_turned_halves,
    "loop": lambda loop, *_: anchors_among(loop.attrs["body"].nodes),
}


def anchors_among(nodes: Sequence[Node]) -> list[Node]:
    """The nodes around which a pattern may lie. Work in exact mode has none, and nor has work that has run."""
    candidates = [x for x in nodes if x.op.name in _IS_ANCHOR]
    found = [x for x in candidates if not x.exact and (inputs := x.inputs) and _IS_ANCHOR[x.op.name](x, *inputs)]
    if any(x.op.name == "softmax" for x in found):
        multiplied = {_moved(operand) for x in nodes if x.op.name == "matmul" for operand in x.inputs}
        found = [x for x in found if x.op.name != "softmax" or x in multiplied]
    return found


def rewrite_patterns(graph: ClosedGraph) -> ClosedGraph:
    """The graph itself if it has no pattern."""
    if not anchors_among(graph.nodes()):
        return graph
    from parigrad.compiler.patterns.rewriter import rewritten

    return rewritten(graph, {})[0]


def fused_ops_in(nodes: Iterable[Node]) -> list[str]:
    """The names of those that a pattern can give, however they came there. A loop's body counts once."""
    names = []
    for node in nodes:
        if node.op.name == "loop":
            names += fused_ops_in(node.attrs["body"].nodes)
        elif node.op.name in FUSED_OPS:
            names.append(node.op.name)
    return names


def fix_needed_scalars(graph: ClosedGraph, scalars: Mapping[int, bytes]) -> tuple[ClosedGraph, dict[int, bytes]]:
    """Makes constants of the inputs whose values a pattern depends on, and gives those with the new graph.

    `scalars` has the bits of the inputs that are Python numbers, by their places.
    """
    if not scalars or not anchors_among(graph.nodes()):
        return graph, {}
    from parigrad.compiler.patterns.rewriter import with_needed_scalars

    return with_needed_scalars(graph, scalars)


def rewrite_tape(entries: Entries, outputs: Sequence[Node]) -> Entries:
    """Rewrites a closed tape and its live nodes, so that a derivative is taken of the fused ops."""
    if not (anchors := anchors_among([node for node, _ in entries])):
        return entries
    from parigrad.compiler.patterns.rewriter import rewritten_tape

    return rewritten_tape(entries, outputs, anchors)
