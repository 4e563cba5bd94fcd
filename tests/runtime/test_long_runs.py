"""Very deep graphs, work that nobody reads, and loops of many steps."""

import gc
import sys

import numpy as np
import pytest
from op_table import FULL

import parigrad as pg
from parigrad import nn, optim
from parigrad.graph.node import ancestors
from parigrad.runtime import backlog

DEPTH = 100_000 if FULL else 5000  # Either is far past Python's limit on recursion.


def climb(x):
    ones = pg.ones_like(x)
    for _ in range(DEPTH):
        x = x + ones
    return x


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
def test_deep_graph_and_its_gradient_evaluate(wrap, device):
    x = pg.asarray([0.0, 1.0])
    assert wrap(climb)(x).tolist() == [DEPTH, DEPTH + 1]
    assert wrap(pg.grad(lambda x: (climb(x) * x).sum()))(x).tolist() == [DEPTH, DEPTH + 2]


def test_deep_graph_is_freed_unread():
    def deep(x):
        for _ in range(100_000):
            x = -x
        return x

    x = pg.asarray(np.ones(2**20, np.float32), device="cpu")
    out, pullback = pg.vjp(deep, x)
    assert len(ancestors([out._node])) > 100_000
    before = pg.stats("cpu").live_bytes
    del x, out, pullback
    assert before - pg.stats("cpu").live_bytes >= 2**22


@pytest.mark.parametrize("in_place", [False, True])
def test_unread_work_stays_bounded_and_stops_compiling(in_place, device):
    x, expected, compiled = pg.zeros(3), np.zeros(3, np.float32), []
    for step in range(12_000):
        if in_place:
            x += step % 7
            x *= -1
            x -= 3
        else:
            x = (x + step % 7) * -1 - 3
        expected = (expected + step % 7) * -1 - 3
        if step % 1000 == 999:
            assert len(ancestors([x._node])) <= 2 * backlog.MAX_WEIGHT
            compiled.append(pg.stats().kernels_compiled)
    assert compiled[-1] == compiled[-5]
    assert x.tolist() == expected.tolist()


def test_unread_work_lets_go_of_its_inputs(device, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_WEIGHT", 256)  # 16 MiB
    monkeypatch.setattr(sys.modules[pg.Array.__module__], "MAX_WEIGHT", 256)
    before, total = pg.stats().live_bytes, pg.zeros(())
    for _ in range(100):
        total = total + pg.asarray(np.ones(2**18, np.float32)).max()
        assert pg.stats().live_bytes - before < 2**25
    assert total.item() == 100


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
def test_training_loop_leaves_memory_flat(wrap, device):
    model = nn.Linear(4, 2)
    optimizer = optim.AdamW(model.parameters(), lr=optim.cosine(1e-3, 10_000))

    @wrap
    def step(x):
        optimizer.step(pg.grad(lambda m: (m(x) ** 2).mean())(model))

    def levels_after(steps):
        for _ in range(steps):
            step(pg.asarray(np.ones((3, 4), np.float32)))
        pg.synchronize()
        gc.collect()
        return pg.stats().live_bytes, pg.stats().kernels_compiled, len(gc.get_objects())

    levels_after(30)  # A pause moves the inputs, for which a CUDA graph then takes buffers of its own.
    *before, objects = levels_after(220)  # By then a GPU has its fast path too.
    *after, objects_after = levels_after(10_000 if FULL else 200)
    assert after == before
    assert objects_after - objects < 100


def test_running_statistics_that_nobody_reads_keep_no_activations(device):
    norm, x = pg.nn.BatchNorm2d(4), pg.random.normal((16, 4, 32, 32))
    optimizer, live = pg.optim.SGD(norm.parameters(), 0.01), []
    for _ in range(12):
        loss, grads = pg.value_and_grad(lambda norm: (norm(x) ** 2).mean())(norm)
        optimizer.step(grads)
        loss.item()
        live.append(pg.stats().live_bytes)
    assert live[-1] - live[2] < x.nbytes
    np.testing.assert_allclose(norm.running_mean.numpy(), x.numpy().mean((0, 2, 3)) * (1 - 0.9**12), atol=1e-5)


def test_an_optimizer_evaluates_the_running_statistics_with_its_step(device):
    model = nn.Sequential(nn.Linear(3, 4), norm := nn.BatchNorm1d(4))
    optimizer, x = optim.SGD(model.parameters(), lr=0.0), np.arange(15, dtype=np.float32).reshape(5, 3) % 4
    hidden = np.asarray(model[0](pg.asarray(x)))
    for _ in range(3):
        optimizer.step(pg.grad(lambda model: pg.square(model(pg.asarray(x))).sum())(model))
        assert all(state.is_evaluated for state in (norm.running_mean, norm.running_var, norm.num_batches_tracked))
    np.testing.assert_allclose(norm.running_mean, (1 - 0.9**3) * hidden.mean(0), rtol=1e-5)
    np.testing.assert_allclose(norm.running_var, 0.9**3 + (1 - 0.9**3) * hidden.var(0, ddof=1), rtol=1e-5)


def test_a_step_leaves_the_cycle_collector_on_even_if_it_fails():
    with pytest.raises(ZeroDivisionError):
        pg.grad(lambda x: 1 // 0)(pg.ones(2))
    assert gc.isenabled()


def test_a_loop_that_reads_at_every_step_is_never_cut_elsewhere(device, monkeypatch):
    cuts = []
    monkeypatch.setattr(backlog, "submit", lambda *given: cuts.append(given))
    state = pg.asarray(np.zeros(3, np.int32))
    for step in range(2 * backlog.MAX_DEPTH // 20):
        seen = state
        for _ in range(20):
            seen = -seen
        state = seen + 1
        assert seen.tolist() == [step] * 3
    assert not cuts
