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


def launches_of_rounds(function, *inputs):
    plan = lower(trace_to_graph(function, *inputs).closed(), cuda.make_target("sm_90"))
    return [len(step.body) for step in plan.steps if step.body]


@pytest.mark.parametrize(
    ("kind", "width", "options", "launches"),
    [
        (nn.LSTM, 256, {}, [4, 3]),
        (nn.GRU, 344, {}, [4, 3]),
        (nn.LSTM, 8, {"num_layers": 2, "bidirectional": True}, [8, 8, 5, 5]),
    ],
)
def test_recurrent_layers_match_float64_in_few_launches(kind, width, options, launches):
    arrays, layer = drawn((3, 2, 4), (4 if options else 1, 2, width)), kind(4, width, **options)
    with pg.default_device("cpu"):
        precise = kind(4, width, dtype=pg.float64, **options)
        precise.load_state_dict({name: np.asarray(x, np.float64) for name, x in layer.state_dict().items()})
        expected = gradients_of(precise)(*(pg.asarray(x, pg.float64) for x in arrays))
    inputs = [pg.asarray(x) for x in arrays]
    for found, wanted in zip(pg.compile(gradients_of(layer))(*inputs), expected, strict=True):
        assert_matches(found, np.asarray(wanted), "accumulated")
    assert launches_of_rounds(gradients_of(layer), *inputs) == launches


def test_loops_are_paired_only_if_they_are_independent():
    def sums(xs):
        def running(xs, reverse=False):
            return pg.scan(lambda total, x: (total + x, total + x), xs[0] * 0, xs, reverse=reverse)[1]

        doubled = running(xs) * 2
        return running(running(doubled + running(xs + 1, reverse=True)))

    (xs,) = drawn((5, 3))
    wanted = (xs.cumsum(0) * 2 + (xs + 1)[::-1].cumsum(0)[::-1]).cumsum(0).cumsum(0)
    assert_matches(pg.compile(sums)(pg.asarray(xs)), wanted.astype(np.float64), "accumulated")
    assert len(launches_of_rounds(sums, pg.asarray(xs))) == 3
    assert pg.check(sums, pg.asarray(xs)).ok
    harness = Sized(sums, lambda length, batch: [(length, batch)], "cuda").check((5, 3), (7, 19))
    assert harness.plans == 1 and not harness.pins, harness.report()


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
