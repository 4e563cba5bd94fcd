"""Describes the live nodes between placeholders and outputs, in the ops that a graph file can hold."""

from collections.abc import Mapping, Sequence

import numpy as np

from parigrad.core.dtypes import complex128
from parigrad.core.errors import TraceError
from parigrad.core.modes import Source, using_mode
from parigrad.graph.node import ancestors
from parigrad.graph.op import Node
from parigrad.io.graphs.description import EXACT, Description, NodeEntry
from parigrad.io.graphs.draws import DrawWatch
from parigrad.io.graphs.rules import RULES
from parigrad.library.loop.op import LOOP, Body
from parigrad.library.matmul.op import MATMUL
from parigrad.ops.complex import pairs
from parigrad.ops.elementwise import COPY, STOP_GRADIENT
from parigrad.ops.sources import CONSTANT, IOTA, PLACEHOLDER, RESULT, TRANSFER, placeholder
from parigrad.runtime.evaluate import evaluate, read
from parigrad.runtime.queues import lock

_IDENTITIES = (COPY, STOP_GRADIENT, TRANSFER)  # A graph is never differentiated again, and runs on one device.

_Number = int | tuple[int, ...]  # An inlined op with several results has an entry for each.


def record(
    name: str, placeholders: Mapping[Node, NodeEntry], outputs: Sequence[Node], draws: DrawWatch
) -> tuple[Description, list[Source]]:
    """Also gives the line that made each entry."""
    recorder = _GraphRecorder()
    numbers: dict[Node, _Number] = {node: recorder.add(entry, node) for node, entry in placeholders.items()}
    with lock:  # Evaluation on another thread would take nodes' inputs away.
        nodes = ancestors(outputs)
        if stray := [node for node in nodes if node.op is PLACEHOLDER and node not in placeholders]:
            file, line = stray[0].source
            raise TraceError(
                f"graph {name!r} uses a placeholder of another graph or of a compiled function, from {file}:{line}. "
                "Make it with this graph's input or param."
            )
        computed, stored = _divide(nodes, outputs)
        draws.check(stored)
        for place, node in enumerate(stored):
            held = pairs(node) if node.dtype is complex128 else node  # Safetensors has no such dtype.
            number = recorder.add(NodeEntry("stored", (), {"name": str(place)}, held.type), node)
            numbers[node] = (
                number if held is node else recorder.add(NodeEntry("from_pairs", (number,), {}, node.type), node)
            )
            stored[place] = held
        recorder.describe(computed, numbers)
        evaluate(stored)
    arrays = {str(place): np.array(read(node), order="C") for place, node in enumerate(stored)}
    return Description(name, tuple(recorder.entries), _singles(outputs, numbers), arrays), recorder.sources


def _divide(nodes: list[Node], outputs: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes that become ops, and those whose values are stored: what comes from arrays and no placeholder."""
    varying: set[Node] = set()
    valued: set[Node] = set()
    for node in nodes:
        if node.op is PLACEHOLDER or not varying.isdisjoint(node.inputs):
            varying.add(node)
        elif node.op not in (CONSTANT, IOTA) and (node.buffer is not None or not valued.isdisjoint(node.inputs)):
            valued.add(node)
    needed, computed, stored = set(outputs), [], []
    for node in reversed(nodes):
        if node not in needed:
            continue
        # Views stay ops, so that a tied or broadcast weight is stored once.
        if node in valued and (node.buffer is not None or not (node.op.kind == "view" or node.op in _IDENTITIES)):
            stored.append(node)
        else:
            computed.append(node)
            needed.update(node.inputs)
    return computed[::-1], stored[::-1]


def _singles(nodes: Sequence[Node], numbers: Mapping[Node, _Number]) -> tuple[int, ...]:
    return tuple(number for node in nodes if isinstance(number := numbers[node], int))


class _GraphRecorder:
    def __init__(self) -> None:
        self.entries: list[NodeEntry] = []
        self.sources: list[Source] = []

    def add(self, entry: NodeEntry, node: Node) -> int:
        self.entries.append(entry._replace(attrs=entry.attrs | {EXACT: True}) if entry.inputs and node.exact else entry)
        self.sources.append(node.source)
        return len(self.entries) - 1

    def describe(self, nodes: list[Node], numbers: dict[Node, _Number]) -> None:
        for node in nodes:
            if node in numbers:
                continue
            if node.op is RESULT and isinstance(results := numbers[node.inputs[0]], tuple):
                numbers[node] = results[node.attrs["index"]]
            else:
                numbers[node] = self._describe(node, _singles(node.inputs, numbers))

    def _describe(self, node: Node, inputs: tuple[int, ...]) -> _Number:
        if node.op in _IDENTITIES:
            return inputs[0]
        if node.op is LOOP:
            return self._loop(node, inputs)
        if node.op.name not in RULES and node.op.decomposition is not None:
            return self._inline(node, inputs)
        # The entry's type says what a cast or a reshape makes.
        attrs = {name: value for name, value in node.attrs.items() if name not in ("dtype", "shape", "absent")}
        if node.op is CONSTANT:
            attrs["bits"] = attrs["bits"].hex()
        elif node.op is MATMUL:
            attrs.setdefault("tf32", False)
        return self.add(NodeEntry(node.op.name, inputs, attrs, None if node.results else node.type), node)

    def _loop(self, node: Node, operands: tuple[int, ...]) -> int:
        body: Body = node.attrs["body"]
        numbers: dict[Node, _Number] = {x: self.add(NodeEntry("step_input", (), {}, x.type), node) for x in body.inputs}
        self.describe(body.nodes, numbers)
        counts = dict(zip(("carries", "slices", "constants"), map(len, body.split(operands)), strict=True))
        attrs = counts | {"length": node.attrs["length"], "reverse": node.attrs["reverse"]}
        return self.add(NodeEntry("loop", operands + _singles(body.inputs + body.outputs, numbers), attrs, None), node)

    def _inline(self, node: Node, inputs: tuple[int, ...]) -> _Number:
        assert node.op.decomposition is not None
        with using_mode("source", node):
            stand_ins = [placeholder(operand.type, operand.device) for operand in node.inputs]
            # Like legalization, it spares a decomposition the empty results that its reductions could not make.
            made = node.op.decomposition(*stand_ins, **node.attrs) if node.size else node.filled(0)
        results = made if isinstance(made, tuple) else (made,)
        numbers: dict[Node, _Number] = dict(zip(stand_ins, inputs, strict=True))
        self.describe(ancestors(results), numbers)
        return _singles(results, numbers) if isinstance(made, tuple) else numbers[made]
