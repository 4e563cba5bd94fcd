"""Runs the slices of a loop over an array as gathers, so that the loop's rounds share their kernels.

Their starts are one more input of the plan. The order of a sum depends on its operand's layout, so only the graph may
decide between a view and a gather, and earlier runs have no say.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from parigrad.core.dtypes import int64
from parigrad.graph.node import on_behalf_of
from parigrad.graph.op import Node
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import CONSTANT, positions
from parigrad.ops.views import is_at_an_end

MAX_PARTS = 8  # More slices of one array are a loop over it.


def _range_of(node: Node) -> range:
    start, length, step = node.attrs["start"], node.attrs["length"], node.attrs["step"]
    return range(start, start + length * step, step)


def looped_slices(slices: Sequence[Node]) -> list[Node]:
    """Those that are one of many along an axis of an array, and their own slices along other axes."""
    siblings: dict[tuple[Node, int], set[range]] = {}
    for node in slices:
        siblings.setdefault((node.inputs[0], node.attrs["axis"]), set()).add(_range_of(node))
    looped: dict[Node, None] = {}
    for node in slices:
        x, axis = node.inputs[0], node.attrs["axis"]
        is_in_loop = len(siblings[x, axis]) > MAX_PARTS or x in looped
        if is_in_loop and node.size and not is_at_an_end(_range_of(node), x.shape[axis]):
            looped[node] = None
    return list(looped)


def starts_of(slices: Sequence[Node]) -> Node:
    """An input of the plan, which like a Python number has bits and no buffer."""
    bits = np.array([node.attrs["start"] for node in slices], int64).tobytes()
    return Node(CONSTANT, (), {"bits": bits}, (len(slices),), int64, slices[0].device, slices[0].source)


def _gathered(x: Node, cuts: dict[int, tuple[Node, Node]]) -> Node:
    """One gather for slices of several axes, each given with its start."""
    first, end = min(cuts), max(cuts) + 1
    block = tuple(cuts[axis][0].shape[axis] if axis in cuts else x.shape[axis] for axis in range(first, end))
    index = None
    for axis in range(first, end):
        along = positions(block, axis - first, x.device)
        if axis in cuts:
            node, start = cuts[axis]
            along = start if along.size == 1 else start + (along if (step := node.attrs["step"]) == 1 else along * step)
        index = along if index is None else index * x.shape[axis] + along
    assert index is not None
    merged = x.reshape((*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]))
    return TAKE(merged, index.broadcast_to(block), axis=first)


def gatherer(starts: Node) -> Callable[[Node, int], Node]:
    """Gives the gather that stands for a slice, given the place of its start."""
    chains: dict[Node, tuple[Node, dict[int, tuple[Node, Node]]]] = {}

    def as_gather(node: Node, place: int) -> Node:
        base, cuts = chains.get(node.inputs[0], (node.inputs[0], {}))
        if (axis := node.attrs["axis"]) in cuts:
            base, cuts = node.inputs[0], {}
        with on_behalf_of(node):
            cuts = cuts | {axis: (node, starts.slice(0, place, 1).reshape(()))}
            chains[gather := _gathered(base, cuts)] = base, cuts
        return gather

    return as_gather
