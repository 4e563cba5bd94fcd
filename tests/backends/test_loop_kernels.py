"""The rounds of loops on an NVIDIA GPU, a real one if there is one, and else the simulated one."""

from contextlib import nullcontext

import numpy as np
import pytest
from op_table import assert_matches
from run_time_sizes import Sized
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
from parigrad import nn
from parigrad.backends.cuda import target as cuda
from parigrad.compiler.lower import lower
from parigrad.tracing.to_graph import trace_to_graph


@pytest.fixture(autouse=True)
def gpu():
    with nullcontext() if pg.is_available("cuda") else simulated_cuda(), pg.default_device("cuda"):
        yield


def drawn(*shapes):
    generator = np.random.default_rng(0)
    return [generator.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


def gradients_of(layer):
    def loss(layer, x, h):
        return (layer(x, (h, h) if isinstance(layer, nn.LSTM) else h)[0] ** 2).sum()

    return lambda x, h: pg.tree.leaves(pg.grad(loss, (0, 1, 2))(layer, x, h))


@pytest.mark.parametrize(("kind", "width"), [(nn.LSTM, 256), (nn.GRU, 344), (nn.LSTM, 8)])
def test_a_recurrent_layer_matches_float64_in_few_launches(kind, width):
    arrays, layer = drawn((3, 2, 4), (1, 2, width)), kind(4, width)
    with pg.default_device("cpu"):
        precise = kind(4, width, dtype=pg.float64)
        precise.load_state_dict({name: np.asarray(x, np.float64) for name, x in layer.state_dict().items()})
        expected = gradients_of(precise)(*(pg.asarray(x, pg.float64) for x in arrays))
    inputs = [pg.asarray(x) for x in arrays]
    for found, wanted in zip(pg.compile(gradients_of(layer))(*inputs), expected, strict=True):
        assert_matches(found, np.asarray(wanted), "accumulated")
    plan = lower(trace_to_graph(gradients_of(layer), *inputs).closed(), cuda.make_target("sm_90"))
    assert [len(step.body) for step in plan.steps if step.body] == [4, 3]


def joined(xs, weight):
    """Its concats join a map's results, a row kernel's totals, and parts along the first axis."""

    def step(h, x):
        shared = pg.tanh(h + x)
        both = pg.concat([shared * x, shared - h], 1).astype(pg.bfloat16)
        totals = shared.reshape((-1, 8, 2)).sum(2)
        rows = both, pg.concat([totals * 2, totals + 1], 1), pg.concat([shared + 1, shared * 3, -shared], 0)
        return (both @ weight.astype(pg.bfloat16)).astype(pg.float32), rows

    return pg.scan(step, xs[0], xs)[1]


def test_parts_that_a_step_joins_are_written_to_their_places():
    arrays = drawn((3, 5, 16), (32, 16))
    with pg.default_device("cpu"):
        expected = joined(*map(pg.asarray, arrays))
    inputs = [pg.asarray(x) for x in arrays]
    for found, wanted in zip(pg.compile(joined)(*inputs), expected, strict=True):
        assert_matches(found, np.asarray(wanted, np.float64), "accumulated", pg.bfloat16)
    report = pg.check(joined, *inputs)
    assert report.ok, report.first_fault
    harness = Sized(joined, lambda length, batch: [(length, batch, 16), (32, 16)], "cuda").check((3, 5), (4, 19))
    assert not harness.pins, harness.report()
