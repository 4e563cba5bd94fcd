"""Turns layers that are written in plain ops into their fused ops.

The rewriter is loaded only when an anchor is found.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

from parigrad.compiler.patterns.anchors import Entries, anchors_among
from parigrad.compiler.patterns.guards import NumberGuard
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.op import Node
from parigrad.ops.sources import number_bits

FUSED_OPS = "norm", "softmax", "log_softmax", "gelu", "attention", "rope"


def rewrite_patterns(graph: ClosedGraph, stands_for: Mapping[Node, Node] | None = None) -> ClosedGraph:
    """The graph itself if it has no pattern. `stands_for` gives the Python numbers that some inputs stand for."""
    if not anchors_among(graph.nodes()):
        return graph
    from parigrad.compiler.patterns.rewriter import rewritten

    return rewritten(graph, stands_for or {})


def fused_ops_in(nodes: Iterable[Node]) -> list[str]:
    """The names of those that a pattern can give, however they came there. A loop's body counts once."""
    names = []
    for node in nodes:
        if node.op.name == "loop":
            names += fused_ops_in(node.attrs["body"].nodes)
        elif node.op.name in FUSED_OPS:
            names.append(node.op.name)
    return names


def with_numbers(graph: ClosedGraph, inputs: Sequence[Node]) -> tuple[ClosedGraph, NumberGuard | None]:
    """Shows the patterns the Python numbers among these live inputs, so that they match as they would on constants.

    A plan of the new graph is only for inputs that the guard accepts.
    """
    bits = {place: number_bits(x) for place, x in enumerate(inputs) if not x.shape}
    if not bits or not anchors_among(graph.nodes()):
        return graph, None
    if not any(bits.values()):
        return graph, NumberGuard(bits)
    from parigrad.compiler.patterns.rewriter import with_guarded_numbers

    return with_guarded_numbers(graph, bits)


def rewrite_tape(entries: Entries, outputs: Sequence[Node], lock: AbstractContextManager[object]) -> Entries:
    """Rewrites a closed tape and its live nodes, so that a derivative is taken of the fused ops.

    `lock` keeps other threads from evaluating those nodes meanwhile, which would take their inputs away.
    """
    if not (anchors := anchors_among([node for node, _ in entries])):
        return entries
    from parigrad.compiler.patterns.rewriter import rewritten_tape

    with lock:
        return rewritten_tape(entries, outputs, [node for node in anchors if node.inputs])
