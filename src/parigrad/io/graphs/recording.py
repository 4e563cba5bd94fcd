"""Closes the live nodes between placeholders and outputs, with a snapshot of the other arrays that they read."""

from collections.abc import Mapping, Sequence

import numpy as np

from parigrad.core.errors import TraceError
from parigrad.core.modes import Source
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ancestors
from parigrad.graph.op import Node
from parigrad.io.graphs.describing import IDENTITIES, describe
from parigrad.io.graphs.description import Description, NodeEntry
from parigrad.io.graphs.draws import DrawWatch
from parigrad.ops.sources import CONSTANT, IOTA, PLACEHOLDER
from parigrad.runtime.evaluate import evaluate, read
from parigrad.runtime.queues import lock


def record(
    name: str, placeholders: Mapping[Node, NodeEntry], outputs: Sequence[Node], draws: DrawWatch
) -> tuple[Description, list[Source]]:
    """Also gives the line that made each entry."""
    with lock:  # Evaluation on another thread would take nodes' inputs away.
        nodes = ancestors(outputs)
        if stray := [node for node in nodes if node.op is PLACEHOLDER and node not in placeholders]:
            file, line = stray[0].source
            raise TraceError(
                f"graph {name!r} uses a placeholder of another graph or of a compiled function, from {file}:{line}. "
                "Make it with this graph's input or param."
            )
        stored = _stored(nodes, outputs)
        draws.check(stored)
        names = [(entry.op, entry.attrs["name"]) for entry in placeholders.values()]
        names += [("stored", str(place)) for place in range(len(stored))]
        evaluate(stored)
        arrays = {str(place): np.array(read(node), order="C") for place, node in enumerate(stored)}
        return describe(name, ClosedGraph([*placeholders, *stored], outputs), names, arrays)


def _stored(nodes: list[Node], outputs: Sequence[Node]) -> list[Node]:
    """The nodes whose values are stored: what comes from arrays and no placeholder."""
    varying: set[Node] = set()
    valued: set[Node] = set()
    for node in nodes:
        if node.op is PLACEHOLDER or not varying.isdisjoint(node.inputs):
            varying.add(node)
        elif node.op not in (CONSTANT, IOTA) and (node.buffer is not None or not valued.isdisjoint(node.inputs)):
            valued.add(node)
    needed, stored = set(outputs), []
    for node in reversed(nodes):
        if node not in needed:
            continue
        # Views stay ops, so that a tied or broadcast weight is stored once.
        if node in valued and (node.buffer is not None or not (node.op.kind == "view" or node.op in IDENTITIES)):
            stored.append(node)
        else:
            needed.update(node.inputs)
    return stored[::-1]
