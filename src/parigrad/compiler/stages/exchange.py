"""An exchange among ranks takes whole arrays in memory."""

from parigrad.compiler.graph import Mapped, copy_node
from parigrad.compiler.lowered import as_view, is_free
from parigrad.compiler.stages.base import Lowering, stage
from parigrad.ops.elementwise import COPY
from parigrad.ops.exchange import EXCHANGE
from parigrad.ops.registry import Node


@stage(EXCHANGE)
def _exchange(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    def whole(x: Node) -> Node:
        base, layout = as_view(x)
        return x if layout.is_whole(base.size) and not is_free(base) else COPY(x)

    return copy_node(node, [whole(x) for x in inputs])
