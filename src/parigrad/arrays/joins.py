"""Joins many small arrays that have their values by copies, since each count of parts would need a plan of its own."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from parigrad.arrays.in_place import are_sound
from parigrad.arrays.scopes import active
from parigrad.backends import backend_for
from parigrad.core.errors import OutOfMemoryError
from parigrad.core.sizes import is_sized
from parigrad.graph.node import BORROWED_DEPTH
from parigrad.graph.op import Node
from parigrad.ops.sources import CONSTANT, constant_value, data
from parigrad.ops.views import BROADCAST, CONCAT, RESHAPE, concat
from parigrad.runtime.lock import lock

_MAX_FUSED_PARTS = 8
_MAX_PART_BYTES = 1 << 18  # A kernel moves larger ones faster.


def joined(parts: Sequence[Node], axis: int) -> Node:
    node = concat(parts, axis)
    if len(parts) <= _MAX_FUSED_PARTS or active.tracer is not None or node.op is not CONCAT:
        return node
    if node.tapes or node.is_unchecked or node.depth >= BORROWED_DEPTH or not backend_for(node.device).copies_parts:
        return node
    with lock, contextlib.suppress(OutOfMemoryError):  # Whoever reads the array meets that again.
        if not is_sized(*node.shape) and node.size and (runs := _runs(node)) is not None:
            return _copied(node, runs)
    return node


def _runs(root: Node) -> list[tuple[Node, int]] | None:
    """The evaluated nodes and the constants, as of padding, that make it up, each with its count of elements."""
    runs, pending = [], [root]
    while pending:
        node = pending.pop()
        if is_sized(*node.shape):
            return None
        if node.buffer is None and (node.op is RESHAPE or _joins_whole_parts(node)):
            pending += node.inputs[::-1]
            continue
        source = node
        while source.buffer is None and source.op in (BROADCAST, RESHAPE):
            source = source.inputs[0]
        is_ready = source.op is CONSTANT if node.buffer is None else are_sound(node.buffer)
        if not is_ready or node.type.nbytes > _MAX_PART_BYTES:
            return None
        runs.append((source, node.size))
    return runs


def _joins_whole_parts(node: Node) -> bool:
    return node.op is CONCAT and math.prod(node.shape[: node.attrs["axis"]]) == 1


def _copied(node: Node, runs: Sequence[tuple[Node, int]]) -> Node:
    backend, offset = backend_for(node.device), 0
    buffer = backend.allocate(node.type.nbytes)
    for source, count in runs:
        nbytes = count * node.dtype.itemsize
        if source.op is CONSTANT:
            backend.write(buffer, offset, np.full(count, constant_value(source), node.dtype))
        else:
            backend.copy_part(buffer, offset, source.buffer, 0, nbytes)
        offset += nbytes
    return data(buffer, node.type, node.device)
