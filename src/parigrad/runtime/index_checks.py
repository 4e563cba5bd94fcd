"""Finds out now whether lazy work has an index out of range, before its result becomes state."""

from collections.abc import Iterable

from parigrad.backends import backend_for
from parigrad.compiler.checked_indices import is_checked
from parigrad.graph.node import ancestors
from parigrad.graph.op import Node
from parigrad.library.loop.guarded import recording
from parigrad.ops.sources import PLACEHOLDER
from parigrad.runtime.evaluate import submit
from parigrad.runtime.lock import lock
from parigrad.runtime.queues import queue_of


def require_valid_indices(roots: Iterable[Node]) -> None:
    """Computes the indices behind the roots and no more, and raises if one is bad. Each is checked only once."""
    if not (pending := [node for node in roots if node.is_unchecked]) or recording.is_guarded:
        return
    found, ends = set(pending), []
    with lock:
        for node in pending:
            if node.buffer is not None or is_checked(node):
                ends.append(node)
            else:
                operands = [x for x in dict.fromkeys(node.inputs) if x.is_unchecked and x not in found]
                found.update(operands)
                pending += operands
        if any(node.op is PLACEHOLDER for node in ancestors(ends)):  # As under `vmap`, they have no values yet.
            return
    submit(ends, "wait")
    for node in ends:
        queue_of(backend_for(node.device)).require_valid(node.buffer[0] if node.results else node.buffer)
    for node in found:
        node.is_unchecked = False
