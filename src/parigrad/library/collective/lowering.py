"""A collective among ranks takes whole arrays in memory."""

from parigrad.graph.closed import Mapped, copy_node
from parigrad.graph.op import Node
from parigrad.library.collective.op import COLLECTIVE
from parigrad.library.lowered import as_view, is_free
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.ops.elementwise import COPY


@lowering_rule(COLLECTIVE)
def _collective(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    def whole(x: Node) -> Node:
        base, layout = as_view(x)
        return x if layout.is_whole(base.size) and not is_free(base) else COPY(x)

    return copy_node(node, [whole(x) for x in inputs])
