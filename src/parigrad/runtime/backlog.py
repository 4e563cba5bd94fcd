"""Submits lazy work that nobody reads, before it grows without bound."""

import contextlib
import weakref
from collections.abc import Hashable
from typing import TypeAlias

from parigrad.core.errors import IndexingError, OutOfMemoryError
from parigrad.core.modes import modes
from parigrad.graph.node import BORROWED_DEPTH, ancestors
from parigrad.graph.op import Node
from parigrad.ops.sources import PLACEHOLDER
from parigrad.runtime.evaluate import submit

MAX_DEPTH = 2000
MAX_WEIGHT = 1 << 14  # As many ops, or 1 GiB of arrays that they hold.
_LARGE_BYTES = 1 << 26

# A loop that is always cut at the same op repeats its plan, and compiles once. A cut through a written layer changes
# bits, so only the cuts behind the work itself count, and never those of other work.
_Places: TypeAlias = frozenset[Hashable]
_NOWHERE: _Places = frozenset()
_cut_at: weakref.WeakKeyDictionary[Node, _Places] = weakref.WeakKeyDictionary()  # For the nodes that a cut evaluated.
_known_cuts: weakref.WeakKeyDictionary[Node, _Places] = weakref.WeakKeyDictionary()  # Behind lazy nodes.


def _cuts_behind(root: Node) -> _Places:
    """It walks only the work since it was last asked."""
    places, seen = _NOWHERE, {root}
    for node in (found := [root]):
        if node.buffer is not None:
            places |= _cut_at.get(node, _NOWHERE)
        elif (known := _known_cuts.get(node)) is not None:
            places |= known
        else:
            found += (unseen := [x for x in node.inputs if x not in seen])
            seen.update(unseen)
    _known_cuts[root] = places
    return places


def _cut(root: Node, places: _Places) -> None:
    lazy = [weakref.ref(node) for node in ancestors([root]) if node.buffer is None]  # Held, they would be stored.
    with contextlib.suppress(OutOfMemoryError, IndexingError):  # Whoever reads the value meets these again.
        submit([root], "leave")
    for reference in lazy:
        if (node := reference()) is not None and node.buffer is not None:
            _cut_at[node] = places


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
    if excess <= (2 if is_costly else 1 if place in _cuts_behind(node) else 1.5):
        return
    if _is_due(node):
        node.depth = node.weight = 1  # If it stays lazy, the next try is as far off again.
        _cut(node, _cuts_behind(node) | {place})
