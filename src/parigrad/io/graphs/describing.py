"""Turns a closed graph into a description. `verify.build` does the opposite."""

from collections.abc import Mapping, Sequence

import numpy as np

from parigrad.core.dtypes import complex128, float64
from parigrad.core.errors import TraceError
from parigrad.core.modes import Source
from parigrad.core.sizes import is_same
from parigrad.core.sizes.named import right_for_any_answer
from parigrad.core.sources import source_text
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType, ancestors, on_behalf_of
from parigrad.graph.op import Node
from parigrad.io.graphs.description import STEP_INPUT, Description, NodeEntry
from parigrad.io.graphs.indices import clamped, with_safe_indices
from parigrad.library.loop.op import ENDLESS, LOOP, Body
from parigrad.ops.elementwise import COPY, STOP_GRADIENT
from parigrad.ops.sources import RESULT, TRANSFER, placeholder

_IDENTITIES = (COPY, STOP_GRADIENT, TRANSFER)  # A graph is never differentiated again, and runs on one device.

_Number = int | tuple[int, ...]  # An inlined op with several results has an entry for each.


def describe(
    name: str, graph: ClosedGraph, names: Sequence[tuple[str, str]], arrays: Mapping[str, np.ndarray]
) -> tuple[Description, list[Source]]:
    """Also gives the line that made each entry.

    `names` says of each input of the graph whether it is an "input", a "param" or "stored", and under what name.
    `arrays` has the values of the stored ones. Whatever lies behind an input is left out.
    """
    recorder, stored = _GraphRecorder(), dict(arrays)
    values = {node: arrays[key] for node, (op, key) in zip(graph.inputs, names, strict=True) if op == "stored"}
    with right_for_any_answer():  # With named sizes, the proof is made again for those of each run.
        graph = with_safe_indices(graph, values, clamped)
    numbers: dict[Node, _Number] = {}
    for node, (op, key) in zip(graph.inputs, names, strict=True):
        if op == "stored" and node.dtype is complex128:  # Safetensors has no such dtype.
            stored[key] = np.stack([arrays[key].real, arrays[key].imag], -1)
            pairs = recorder.add(NodeEntry(op, (), {"name": key}, ArrayType((*node.shape, 2), float64)), node)
            numbers[node] = recorder.add(NodeEntry("from_pairs", (pairs,), {}, node.type), node)
        else:
            numbers[node] = recorder.add(NodeEntry(op, (), {"name": key}, node.type), node)
    recorder.describe(_between(graph), numbers)
    return Description(name, tuple(recorder.entries), _singles(graph.outputs, numbers), stored), recorder.sources


def _between(graph: ClosedGraph) -> list[Node]:
    needed, given = set(graph.outputs), set(graph.inputs)
    nodes = []
    for node in reversed(graph.nodes()):
        if node in needed and node not in given:
            nodes.append(node)
            needed.update(node.inputs)
    return nodes[::-1]


def _singles(nodes: Sequence[Node], numbers: Mapping[Node, _Number]) -> tuple[int, ...]:
    return tuple(number for node in nodes if isinstance(number := numbers[node], int))


class _GraphRecorder:
    def __init__(self) -> None:
        self.entries: list[NodeEntry] = []
        self.sources: list[Source] = []

    def add(self, entry: NodeEntry, node: Node) -> int:
        self.entries.append(entry)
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
        op = node.op
        if op.is_stored and all(op.attrs[name].is_stored for name in node.attrs):
            encoders = {name: op.attrs[name].encode for name in node.attrs}
            attrs = {
                name: encode(node.attrs[name]) if encode else node.attrs[name] for name, encode in encoders.items()
            }
            return self.add(NodeEntry(op.name, inputs, attrs, None if node.results else node.type, node.exact), node)
        if op.decomposition is None:
            place = source_text(node.source)
            raise TraceError(f"a graph cannot hold the op {op.name}, from {place}. Apply it outside the graph.")
        return self._inline(node, inputs)

    def _loop(self, node: Node, operands: tuple[int, ...]) -> int:
        body: Body = node.attrs["body"]
        numbers: dict[Node, _Number] = {x: self.add(NodeEntry(STEP_INPUT, (), {}, x.type), node) for x in body.inputs}
        self.describe(body.nodes, numbers)
        counts = dict(zip(("carries", "slices", "constants"), map(len, body.split(operands)), strict=True))
        attrs = counts | {name: value for name, value in node.attrs.items() if name != "body"}
        if is_same(attrs["length"], ENDLESS):
            del attrs["length"]
        return self.add(
            NodeEntry("loop", operands + _singles(body.inputs + body.outputs, numbers), attrs, None, node.exact), node
        )

    def _inline(self, node: Node, inputs: tuple[int, ...]) -> _Number:
        """For an op with an attribute that no file can hold, such as a Python function."""
        assert node.op.decomposition is not None
        with on_behalf_of(node):
            stand_ins = [placeholder(operand.type, operand.device) for operand in node.inputs]
            # Like legalization, it spares a decomposition the empty results that its reductions could not make.
            made = node.op.decomposition(*stand_ins, **node.attrs) if not is_same(node.size, 0) else node.filled(0)
        results = made if isinstance(made, tuple) else (made,)
        numbers: dict[Node, _Number] = dict(zip(stand_ins, inputs, strict=True))
        self.describe(ancestors(results), numbers)
        return _singles(results, numbers) if isinstance(made, tuple) else numbers[made]
