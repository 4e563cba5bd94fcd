"""From a segment of an ATen graph to a graph of ours, for inputs with one set of layouts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from parigrad.arrays.array import Array
from parigrad.arrays.control import autocast
from parigrad.arrays.manipulation import permute_dims
from parigrad.core.devices import Device
from parigrad.core.dtypes import uint32
from parigrad.core.modes import using_mode
from parigrad.frontends.torch.backend.layouts import InputLayout
from parigrad.frontends.torch.conversion import from_torch_dtype
from parigrad.frontends.torch.interpreter import run_graph
from parigrad.graph.closed import ClosedGraph, substitute
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node
from parigrad.ops.elementwise import COPY
from parigrad.ops.sources import placeholder
from parigrad.tracing.arguments import call_of
from parigrad.tracing.state.finder import StateFinder
from parigrad.tracing.trace import Trace
from parigrad.tracing.traced_graph import TracedGraph

_KEY = ArrayType((2,), uint32)


class TracedSegment(NamedTuple):
    """The graph takes the bases of the `tensors`, then the `constants`, then `key_count` random keys as one array."""

    graph: ClosedGraph
    tensors: list[int]  # By their places among the segment's inputs.
    constants: list[Node]
    key_count: int
    updates: dict[int, int]  # From each of the last outputs to the input that it overwrites.


def traced(f: Callable[..., Any], inputs: Sequence[Any], device: Device) -> TracedGraph:
    """An `ArrayType` stands for an array. No Python state is watched, since a graph of ATen ops has none."""
    arguments = tuple(Array(placeholder(x, device)) if type(x) is ArrayType else x for x in inputs)
    trace = Trace(StateFinder.idle("PyTorch guards it"))
    with using_mode("device", device), autocast(None):
        trace.run(call_of(f, arguments, {}))
    return TracedGraph(trace)


def trace_segment(
    module: fx.GraphModule,
    shapes: Sequence[Sequence[Any]],
    layouts: Sequence[InputLayout | None],
    orders: Sequence[Sequence[int]],
    in_place: dict[int, int],
    device: Device,
) -> TracedSegment:
    """An input with no layout is a number, alone in its shape. The results `in_place` overwrite those inputs."""
    fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    bases = {
        place: ArrayType(layout.base_shape(shapes[place]), from_torch_dtype(fakes[place].dtype))
        for place, layout in enumerate(layouts)
        if layout is not None
    }

    def run(*arrays: Array) -> list[Array]:
        given = iter(arrays)
        inputs = [x.view(next(given), shape) if x else shape[0] for x, shape in zip(layouts, shapes, strict=True)]
        outputs = zip(run_graph(module, inputs), orders, strict=True)
        results = [Array(COPY(permute_dims(x, tuple(order))._value)) for x, order in outputs]  # No two share memory.
        for number, array in zip(bases, arrays, strict=True):
            if number in in_place.values():
                array._value = results[next(n for n, place in in_place.items() if place == number)]._value
        return [x for number, x in enumerate(results) if number not in in_place]

    trace = traced(run, list(bases.values()), device)
    graph, (lifted, draws, constants), places = trace.closed(), trace.inputs, list(bases)
    tensors = [places[trace.lifted[number].arguments[0]] for number in lifted]
    keys = graph.inputs[len(lifted) : len(graph.inputs) - len(constants)]
    assert all(node is None or node.type == _KEY for _, node in draws)
    if keys:
        table = placeholder(ArrayType((len(keys), 2), uint32), device)
        kept = [x for x in graph.inputs if x not in keys]
        rows = {key: table.slice(0, row, 1).reshape((2,)) for row, key in enumerate(keys)}
        copies = substitute(graph.nodes(), {x: x for x in kept} | rows)
        graph = ClosedGraph([*kept, table], [copies[x] for x in graph.outputs])
    return TracedSegment(graph, tensors, constants, len(keys), trace.updates)
