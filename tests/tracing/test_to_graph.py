"""`trace_to_graph`: the closed graph of a function, with its inputs, its constants and the state that it updates."""

import numpy as np
import pytest

import parigrad as pg
from parigrad import nn, optim
from parigrad.graph.closed import substitute
from parigrad.graph.node import ArrayType
from parigrad.ops.sources import PLACEHOLDER
from parigrad.runtime.evaluate import read
from parigrad.tracing.to_graph import trace_to_graph

pytestmark = pytest.mark.usefixtures("on_cpu")


def outputs_of(traced, arrays):
    """Runs the closed graph as uncompiled work."""
    graph = traced.closed()
    copies = substitute(graph.nodes(), dict(zip(graph.inputs, traced.inputs.nodes(arrays), strict=True)))
    return [read(copies[node]).tolist() for node in graph.outputs]


def test_types_stand_for_arguments():
    traced = trace_to_graph(
        lambda x, n, y: (x @ y * n, y.sum()), ArrayType((1, 2), pg.float32), 3, ArrayType((2,), pg.float32)
    )
    assert outputs_of(traced, [pg.asarray([[1.0, 2.0]]), pg.asarray([3.0, 4.0])]) == [[33], 7]


def test_arguments_state_and_constants_are_the_inputs_of_a_graph_that_holds_no_memory():
    scale, x = pg.asarray([2.0, 3.0]), pg.ones(2)
    traced = trace_to_graph(lambda x: x * scale + np.float32([10, 20]), x)
    graph = traced.closed()
    assert list(map(id, traced.arrays)) == [id(x), id(scale)]
    assert [read(node).tolist() for node in traced.inputs.constants] == [[10, 20]]
    assert {node for node in graph.nodes() if node.op is PLACEHOLDER} == set(graph.inputs)
    assert all(node.buffer is None for node in graph.nodes())
    assert outputs_of(traced, traced.arrays) == [[12, 23]]


def test_written_state_is_donated_in_the_graph_and_stays_as_it_was():
    layer = nn.Linear(1, 1, bias=False)
    layer.weight[...] = 5
    optimizer = optim.SGD(layer.parameters(), lr=0.5)

    def step(x):
        loss, grads = pg.value_and_grad(lambda m: m(x).sum())(layer)
        optimizer.step(grads)
        return loss

    traced = trace_to_graph(step, pg.full(1, 2.0))
    assert (layer.weight.item(), optimizer.step_count, traced.reason) == (5, 0, None)
    ((output, slot),) = traced.updates.items()
    assert traced.arrays[traced.inputs.lifted[slot]] is layer.weight
    assert (outputs_of(traced, traced.arrays), output) == ([10, [[4]]], 1)


def test_a_change_to_python_state_is_reported_and_undone():
    seen = []
    traced = trace_to_graph(lambda x: seen.append(1) or -x, ArrayType((), pg.float32))
    assert (seen, traced.reason) == ([], "it changes seen")
