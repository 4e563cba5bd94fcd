"""Keeps a stopped loop in uncompiled work from costing values that cannot be computed again.

An evaluated node has dropped its inputs, and all results of a plan share its fault. What protects state is
`is_unchecked`: a loop passes it to all that follow, and it is cleared behind whatever is assigned to an array or to a
module. So only nodes that still have it may be lost.
"""

import sys
from collections import Counter
from collections.abc import Collection, Iterable

from parigrad.graph.op import Node
from parigrad.library.loop.op import LOOP
from parigrad.ops.sources import DATA
from parigrad.runtime.extract import Subgraph
from parigrad.runtime.faults import Submission


def reads_stoppable_work(inputs: Iterable[Node]) -> bool:
    origins = (node.buffer.origin for node in inputs if node.is_unchecked and node.buffer is not None)
    return any(isinstance(origin, Submission) and origin.may_stop and not origin.is_clean for origin in origins)


def _unshared_inputs(work: Subgraph) -> list[Node]:
    uses = Counter([id(operand) for node in work.pending for operand in node.inputs])
    probes: list[object] = [*work.inputs, object()]  # The last has an unshared count, but for not being an input.
    *counts, unshared = [sys.getrefcount(probe) - uses[id(probe)] for probe in probes]
    return [node for node, count in zip(work.inputs, counts, strict=True) if count <= unshared + 1]


def replaces_its_input(work: Subgraph, viewed: Collection[Node]) -> bool:
    """Whether it has the last reference to an earlier result, or to an array that it combines with a loop's results.

    That is so after `h, _ = scan(f, h)` and `w = w - grad(f)(w)`, which could not be called again. The
    `viewed` nodes are held through views.
    """
    unshared = [node for node in _unshared_inputs(work) if node.buffer is not None and node not in viewed]
    combined = {x for node in work.pending if node.is_unchecked and node.op is not LOOP for x in node.inputs}
    return any(node in combined or not _is_upload(node) for node in unshared)


def _is_upload(node: Node) -> bool:
    """Or a reshape, which shares the buffer of an array that may well be held."""
    return node.op.kind == "view" or (node.op is DATA and not node.attrs)
