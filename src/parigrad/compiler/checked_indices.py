"""Tells which indices need a bounds check. The runtime asks too, so this is apart from the pass."""

from parigrad.graph.op import Node
from parigrad.library.loop.op import LOOP
from parigrad.library.sort.op import ARGSORT
from parigrad.ops.indexing import CHECK_INDEX
from parigrad.ops.reductions import ARG_EXTREME


def is_checked(node: Node) -> bool:
    """Whether the node, or its body, has indices that may be out of range."""
    if node.op is LOOP:
        return any(map(is_checked, node.attrs["body"].nodes))
    if node.op is not CHECK_INDEX or not node.size or not node.inputs:
        return False
    index = node.inputs[0]
    while index.op.kind == "view" and len(index.inputs) == 1:
        index = index.inputs[0]
    is_position = index.op in (ARGSORT, ARG_EXTREME) and bool(index.inputs)
    return not (is_position and index.inputs[0].shape[index.attrs["axis"]] <= node.attrs["size"])
