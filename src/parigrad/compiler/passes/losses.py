"""Makes the gradient of cross-entropy in the kernel that makes the loss, so that a GPU reads large logits only once."""

from parigrad.graph.closed import ClosedGraph, substitute
from parigrad.graph.node import ancestors, on_behalf_of
from parigrad.graph.op import Node
from parigrad.library.target import Target
from parigrad.ops.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD, CROSS_ENTROPY_BOTH_WAYS
from parigrad.ops.sources import RESULT

_MIN_LOGITS = 1 << 22  # Fewer are read again from a cache.


def _loss_of(gradient: Node) -> Node | None:
    """The loss that it derives from, if the rows' cotangents can be had before that loss."""
    logits, target, *statistics, soft, hard = gradient.inputs
    if gradient.exact or any(x.op is not RESULT for x in statistics) or logits.size < _MIN_LOGITS:
        return None
    loss = statistics[1].inputs[0]
    is_own = loss.op is CROSS_ENTROPY and loss.inputs == (logits, target) and statistics[0].inputs[0] is loss
    return loss if is_own and loss not in ancestors([soft, hard]) else None


def join_losses(graph: ClosedGraph, target: Target) -> ClosedGraph:
    """Only the last is joined: another's cotangents might need this loss, and this one's that."""
    nodes = graph.nodes() if target.gpu is not None else []
    gradient = next((x for x in reversed(nodes) if x.op is CROSS_ENTROPY_BACKWARD), None)
    if gradient is None or (loss := _loss_of(gradient)) is None:
        return graph
    operands = (*loss.inputs, *gradient.inputs[-2:])
    copies = substitute([*nodes[: nodes.index(loss)], *ancestors(operands)], {node: node for node in graph.inputs})
    with on_behalf_of(loss):
        copies[loss] = CROSS_ENTROPY_BOTH_WAYS(*(copies[x] for x in operands))
        copies[gradient] = RESULT(copies[loss], index=3)
    copies = substitute(nodes, copies)
    return ClosedGraph(graph.inputs, [copies[node] for node in graph.outputs])
