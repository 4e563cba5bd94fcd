"""Scatters take the form [outer, extent, inner], in as many calls as the target needs."""

import math

from parigrad.compiler.lowered import reshaped, sliced
from parigrad.compiler.stages.base import Lowering, stage
from parigrad.ops.indexing import SCATTER, SCATTER_ADD
from parigrad.ops.registry import Node


@stage(SCATTER, SCATTER_ADD)
def _scatter(lowering: Lowering, node: Node, x: Node, index: Node, updates: Node) -> Node:
    if index.size == 0:
        return x
    axis = node.attrs["axis"]
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if node.op is SCATTER_ADD:
        x, updates = x.wide(), updates.wide()
    x, index = reshaped(x, (outer, x.shape[axis], inner)), reshaped(index, (index.size,))
    updates, most = reshaped(updates, (outer, index.size, inner)), lowering.target.most_scattered or index.size
    for start in range(0, index.size, most):
        count = min(most, index.size - start)
        operands = [x, sliced(index, 0, start, count), sliced(updates, 1, start, count)]
        x = lowering.call(node.op(*operands, axis=1), operands)
    return reshaped(x.astype(node.dtype), node.shape)
