"""Submits lazy work that nobody reads, before it grows without bound."""

import contextlib
from collections.abc import Hashable

from parigrad.core.errors import IndexingError, OutOfMemoryError
from parigrad.core.modes import modes
from parigrad.graph.node import BORROWED_DEPTH, ancestors
from parigrad.graph.op import Node
from parigrad.ops.sources import PLACEHOLDER
from parigrad.runtime.evaluate import submit

MAX_DEPTH = 2000
MAX_WEIGHT = 1 << 14  # As many ops, or 1 GiB of arrays that they hold.
_LARGE_BYTES = 1 << 26

# The ops at which work was cut. A loop that is always cut at the same one repeats its plan, and compiles once.
_cuts: set[Hashable] = set()


def _is_due(root: Node) -> bool:
    """Measures the work anew, since the estimates still count whatever has been evaluated in the meantime."""
    weight, nodes = 0, ancestors([root])
    if any(node.op is PLACEHOLDER for node in nodes):
        root.depth = root.weight = 1
        return False
    for node in nodes:
        if node.buffer is not None:
            weight += node.type.nbytes >> 16
        elif node.depth < BORROWED_DEPTH:
            node.depth = 1 + max([x.depth for x in node.inputs if x.buffer is None], default=0)
            node.weight, weight = 0, weight + 1
    root.weight = weight
    return 2 * root.depth > MAX_DEPTH or 2 * weight > MAX_WEIGHT


def submit_backlog(node: Node) -> None:
    """Submits the work behind the node if there is too much of it, and this is a good place to cut."""
    excess = max(node.depth / MAX_DEPTH, node.weight / MAX_WEIGHT)
    if excess <= 1 or node.buffer is not None or modes.holds_backlog:
        return
    # Left lazy, a view or a large value might never be stored, so a better place is worth waiting for.
    is_costly = node.op.kind == "view" or node.type.nbytes > _LARGE_BYTES
    place = node.source, node.op
    if excess <= (2 if is_costly else 1 if place in _cuts else 1.5):
        return
    _cuts.add(place)
    if _is_due(node):
        node.depth = node.weight = 1  # If it stays lazy, the next try is as far off again.
        with contextlib.suppress(OutOfMemoryError, IndexingError):  # Whoever reads the value meets these again.
            submit([node], "leave")
