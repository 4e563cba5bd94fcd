"""Turns layers that are written in plain ops into their fused ops.

The rewriter is loaded only when an anchor is found.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

from parigrad.compiler.patterns.anchors import Entries, anchors_among
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.op import Node

FUSED_OPS = "norm", "softmax", "log_softmax", "gelu", "attention", "rope"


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


def rewrite_tape(entries: Entries, outputs: Sequence[Node], lock: AbstractContextManager[object]) -> Entries:
    """Rewrites a closed tape and its live nodes, so that a derivative is taken of the fused ops.

    `lock` keeps other threads from evaluating those nodes meanwhile, which would take their inputs away.
    """
    if not (anchors := anchors_among([node for node, _ in entries])):
        return entries
    from parigrad.compiler.patterns.rewriter import rewritten_tape

    with lock:
        return rewritten_tape(entries, outputs, [node for node in anchors if node.inputs])
