"""Names a graph by its structure, in a way that is the same in every process."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parigrad.core.modes import Source
from parigrad.core.sizes import Size
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.op import Node
from parigrad.library.loop.op import Body

_PLAIN = frozenset([int, float, bool, str, bytes, type(None), Size])
_dtype_name = functools.cache(str)  # NumPy works it out in Python, each time.


class Fingerprint(NamedTuple):
    """The digest covers which nodes share a source line, but not the lines, so moving code about keeps it."""

    digest: str
    sources: tuple[Source, ...]  # In the order of first use.


class _HasNoName(Exception):
    pass


def fingerprint(graph: ClosedGraph) -> Fingerprint | None:
    """`None` if the graph has an op or an attribute whose meaning lies outside this package's source."""
    sources: dict[Source, int] = {}
    try:
        described = _described(graph.inputs, graph.nodes(), graph.outputs, sources)
    except _HasNoName:
        return None
    return Fingerprint(hashlib.sha256(repr(described).encode()).hexdigest(), tuple(sources))


def _described(
    inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node], sources: dict[Source, int]
) -> object:
    numbers = {node: number for number, node in enumerate(dict.fromkeys([*inputs, *nodes]))}
    if not all(op.is_built_in for op in {node.op for node in numbers}):
        raise _HasNoName
    entries = [
        (
            node.op.name,
            node.shape,
            _dtype_name(node.dtype),
            node.results and _value(node.results, sources),
            node.exact,
            sources.setdefault(node.source, len(sources)),
            [(name, value if type(value) in _PLAIN else _value(value, sources)) for name, value in node.attrs.items()],
            [numbers[operand] for operand in node.inputs],
        )
        for node in numbers
    ]
    return len(inputs), entries, [numbers[node] for node in outputs]


def _value(value: Any, sources: dict[Source, int]) -> object:
    """As something whose `repr` is complete, and holds no address."""
    if (kind := type(value)) in _PLAIN:
        return value
    if isinstance(value, np.generic):
        return kind.__name__, value.tobytes()
    if isinstance(value, np.dtype):
        return _dtype_name(value)
    if isinstance(value, tuple):
        return kind.__name__, [item if type(item) in _PLAIN else _value(item, sources) for item in value]
    if kind is Body:
        return value.carries, value.slices, _described(value.inputs, value.nodes, value.outputs, sources)
    if dataclasses.is_dataclass(value) and kind.__module__.startswith("parigrad."):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]
        return kind.__name__, [_value(item, sources) for item in fields]
    raise _HasNoName
