"""Gives plain sizes to work that must run while a function is traced with run-time sizes."""

import operator
from collections.abc import Iterable
from typing import Any

from parigrad.core.sizes import Size, at
from parigrad.core.sizes.assumptions import current
from parigrad.graph.node import ancestors
from parigrad.graph.op import Node
from parigrad.library.loop.op import Body
from parigrad.ops.sources import PLACEHOLDER
from parigrad.runtime.binding import op_at
from parigrad.runtime.lock import lock


def _pin(value: Any) -> None:
    if type(value) is Size:
        operator.index(value)
    elif isinstance(value, Node):
        _pin((value.shape, *value.attrs.values()))
    elif isinstance(value, Body):
        _pin((*value.inputs, *value.nodes))
    elif isinstance(value, tuple):
        for item in value:
            _pin(item)


def refuse_named_sizes(roots: Iterable[Node]) -> None:
    """Such a size has no value to be held to, so pinning it raises."""
    with lock:
        nodes = ancestors(roots)
    if not any(node.op is PLACEHOLDER for node in nodes):
        _pin(tuple(nodes))


def pin_sizes(roots: Iterable[Node]) -> None:
    """The trace then holds only for the present values of the sizes behind these nodes, so their meaning stays."""
    assert current.assumptions is not None
    with lock:
        nodes = [node for node in ancestors(roots) if node.buffer is None]
        if any(node.op is PLACEHOLDER for node in nodes):  # It cannot run at all.
            return
        for node in nodes:
            _pin(node)
            node.op, node.attrs = op_at(node, values := current.assumptions.values)
            node.shape, node.results = at((node.shape, node.results), values)
