"""The `Graph`s that are being built, so that a layer can tell their placeholders from values."""

import weakref
from typing import Any

from parigrad.graph.node import GraphNode, ancestors

open_graphs: weakref.WeakSet[Any] = weakref.WeakSet()


def depends_on_open_graph(node: GraphNode[Any]) -> bool:
    """Then it will never have a value, and must not be written to state that outlives the graph."""
    if not open_graphs:
        return False
    placeholders = {x for graph in open_graphs for x in graph._placeholders}
    return not placeholders.isdisjoint(ancestors([node]))
