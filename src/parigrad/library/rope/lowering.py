"""Rotary embedding has a kernel for heads of even width, whose features all come in pairs."""

from parigrad.core.dtypes import float64
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.rope.op import ROPE


@lowering_rule(ROPE)
def _rope(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    if node.dtype is not float64 and node.shape[3] % 2 == 0:
        return lowering.call(node, inputs)
    decomposition = ROPE.decomposition
    assert decomposition is not None
    return lowering.inline(inputs, lambda *operands: decomposition(*operands, **node.attrs))
