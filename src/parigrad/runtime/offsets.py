"""Makes the offsets of slices an input of an uncompiled plan, so that a new index needs no new kernel.

Such a slice runs as a gather. The order of a sum depends on its operand's layout, so in general only the graph may
decide between a view and a gather. Earlier runs have a say only where both give the same bits.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from parigrad.compiler.patterns.anchors import anchors_among
from parigrad.core.dtypes import int64
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import on_behalf_of
from parigrad.graph.op import Node
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import CONSTANT, positions
from parigrad.ops.views import PERMUTE, RESHAPE, SLICE, is_at_an_end
from parigrad.runtime.extract import Subgraph

_MAX_PARTS = 8  # More slices of one array are a loop over it, whose rounds should share their kernels.
_ALIGNMENT = 256  # In bytes. No kernel or vendor library tells larger alignments apart.


def _range_of(node: Node) -> range:
    start, length, step = node.attrs["start"], node.attrs["length"], node.attrs["step"]
    return range(start, start + length * step, step)


def _is_split(parts: Collection[range], extent: int) -> bool:
    """Whether a few parts make up the whole axis, as queries, keys and values do."""
    if len(parts) > _MAX_PARTS or sum(map(len, parts)) != extent:
        return False
    ordered = sorted(parts, key=lambda part: part.start)
    return all(a.stop == b.start for a, b in itertools.pairwise(ordered))


def movable_slices(slices: Sequence[Node]) -> list[Node]:
    """Those that may well be elsewhere the next time."""
    siblings: dict[tuple[Node, int], set[range]] = {}
    for node in slices:
        siblings.setdefault((node.inputs[0], node.attrs["axis"]), set()).add(_range_of(node))
    splits = {(x, axis) for (x, axis), parts in siblings.items() if _is_split(parts, x.shape[axis])}
    return [
        node
        for node in slices
        if (x := node.inputs[0], axis := node.attrs["axis"]) not in splits
        and node.size
        and not is_at_an_end(_range_of(node), x.shape[axis])
    ]


def starts_of(slices: Sequence[Node]) -> Node:
    """One more input of the plan, which like a Python number has bits and no buffer."""
    bits = np.array([node.attrs["start"] for node in slices], int64).tobytes()
    return Node(CONSTANT, (), {"bits": bits}, (len(slices),), int64, slices[0].device, slices[0].source)


def is_contiguous(node: Node) -> bool:
    """Whether a slice is one run of its operand's elements."""
    return (node.attrs["step"] == 1 or node.attrs["length"] == 1) and math.prod(node.shape[: node.attrs["axis"]]) == 1


def row_bytes(node: Node) -> int:
    """How far a contiguous slice moves when its start grows by one."""
    return math.prod(node.shape[node.attrs["axis"] + 1 :]) * node.dtype.itemsize


def same_bits_as_views(work: Subgraph, slices: Sequence[Node]) -> list[Node]:
    """The slices that can be views or gathers without a change to any result."""
    counts = Counter(node.inputs[0] for node in slices)
    slices = [node for node in slices if counts[node.inputs[0]] <= _MAX_PARTS]
    if anchors_among(work.pending):  # A pattern may match only one of the two.
        return []
    if all(node.op.kind in ("elementwise", "view", "index", "source") for node in work.pending):
        return slices
    users: dict[Node, list[Node]] = {}
    for node in work.pending:
        for operand in node.inputs:
            users.setdefault(operand, []).append(node)
    outputs = set(work.outputs)

    def is_only_multiplied(node: Node) -> bool:
        return node not in outputs and all(
            is_only_multiplied(user) if user.op in (RESHAPE, PERMUTE) else user.op.name == "matmul"
            for user in users.get(node, ())
        )

    # A matmul sees the same strides and alignment in such a slice as in its copy.
    aligned = [x for x in slices if x.inputs[0].buffer is not None and is_contiguous(x)]
    return [x for x in aligned if row_bytes(x) % _ALIGNMENT == 0 and is_only_multiplied(x)]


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


def closed_with_gathers(work: Subgraph, slices: Sequence[Node], views: Collection[Node]) -> ClosedGraph:
    """As `work.closed()`. Its last input has the starts of the slices, and all but the `views` read theirs there."""
    places = {node: n for n, node in enumerate(slices) if node not in views}
    chains: dict[Node, tuple[Node, dict[int, tuple[Node, Node]]]] = {}

    def as_gather(node: Node, copies: Mapping[Node, Node]) -> Node | None:
        if node not in places:
            return None
        assert node.op is SLICE
        base, cuts = chains.get(node.inputs[0], (node.inputs[0], {}))
        if (axis := node.attrs["axis"]) in cuts:
            base, cuts = node.inputs[0], {}
        with on_behalf_of(node):
            cuts = cuts | {axis: (node, copies[work.inputs[-1]].slice(0, places[node], 1).reshape(()))}
            chains[node] = base, cuts
            return _gathered(copies[base], cuts)

    return work.closed(as_gather)
