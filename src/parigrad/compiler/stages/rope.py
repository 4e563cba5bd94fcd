"""Rotary embedding has a kernel for heads of even width, whose features all come in pairs."""

from parigrad.compiler.graph import Mapped
from parigrad.compiler.stages.base import Lowering, stage
from parigrad.core.dtypes import float64
from parigrad.ops.registry import Node
from parigrad.ops.rope import ROPE


@stage(ROPE)
def _rope(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    if node.dtype is not float64 and node.shape[3] % 2 == 0:
        return lowering.call(node, inputs)
    twin = ROPE.twin
    assert twin is not None
    return lowering.inline(inputs, lambda *operands: twin(*operands, **node.attrs))
