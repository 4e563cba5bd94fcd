"""Uncompiled graphs that differ only in their sizes share one plan, and give the bits that fixed plans give."""

import gc
import sys

import numpy as np
import pytest

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn, optim
from parigrad.backends import allocator, backend_for
from parigrad.core.sizes import Assumptions, variable
from parigrad.graph.node import ArrayType, ancestors
from parigrad.ops.sources import iota, placeholder
from parigrad.runtime import plan_cache, sized
from parigrad.runtime.extract import Subgraph
from parigrad.runtime.lock import lock


@pytest.fixture(autouse=True)
def fixed_plans(device, monkeypatch):
    """Those that have been made since the test began."""
    if not backend_for(pg.ones(()).device).takes_sizes:
        pytest.skip("this device has no kernels with run-time sizes")
    made, make = [], plan_cache.CachedPlan
    monkeypatch.setattr(plan_cache, "_caches", {})
    monkeypatch.setattr(plan_cache, "CachedPlan", lambda *given: made.append(make(*given)) or made[-1])
    return made


def drawn(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def normal(*shape):
    return pg.asarray(drawn(*shape))


def read(results):
    pg.eval(results)
    return [(x.shape, x.numpy().tobytes()) for x in pg.tree.leaves(results)]


def with_fixed_plans(f, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(plan_cache, "_caches", {})
        patch.setattr(plan_cache, "_general", lambda *_: None)
        return f()


def attend(rows):
    query, matrix = normal(1, 16), normal(rows, 16)
    attended = F.softmax(query @ matrix.T / 4, -1) @ matrix
    return attended, pg.concat([matrix, attended])


def layer_loss(weight, x):
    return pg.square(pg.tanh(F.layer_norm(x) @ weight).mean(1)).sum()


def split_gradient(rows):
    def loss(x):
        left, right = pg.split(x, [rows - 4])
        return pg.square(left).sum() + pg.sin(right).sum()

    return pg.grad(loss)(normal(rows, 3))


def written(rows):
    x = normal(200, 6)
    x[3:rows] = normal(rows - 3, 6)
    return x


PROGRAMS = {
    "map": lambda n: pg.exp(normal(n, 5)) * 3 + normal(5),
    "mean": lambda n: (x := normal(n, 7)) - x.mean(0),
    "iota": lambda n: pg.arange(n)[:, None] * pg.arange(n + 1),
    "product of sizes": lambda n: normal(n, 100 - n, 4).reshape(-1, 4).sum(0),
    "three parts": lambda n: pg.concat([normal(n), normal(2 * n + 7), normal(100 - n)]) * normal(2 * n + 107),
    "moving slice": lambda n: normal(90, 8)[n : n + 20].sum(0),
    "columns": lambda n: normal(8, 90)[:, n : n + 20] @ normal(20, 3),
    "tail": lambda n: normal(100)[n::-1] * 2,
    "gather": lambda n: normal(n, 4)[pg.asarray([0, -1, 17])],
    "loop over an array": lambda n: sum(row * row for row in normal(12, n)),
    "diagonal": lambda n: pg.value_and_grad(lambda x: pg.square(pg.diagonal(x)).sum())(normal(n, n)),
    "long step": lambda n: normal(10 * n, 3)[::n] * 2,
    "global pool": lambda n: F.avg_pool1d(normal(2, 3, n), n),
    "attention": attend,
    "gradient": lambda n: pg.value_and_grad(layer_loss, (0, 1))(normal(8, 4), normal(3, n, 8)),
    "gradient of a moving slice": lambda n: pg.grad(lambda x: pg.square(x[n : n + 30]).sum())(normal(100, 3)),
    "gradient of a split": split_gradient,
    "write": written,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_new_sizes_need_no_fixed_plan_and_give_its_bits(program, fixed_plans, monkeypatch):
    read(program(19))
    count, sizes = len(fixed_plans), (26, 37, 21, 64)
    results = [read(program(size)) for size in sizes]
    assert len(fixed_plans) == count
    assert results == with_fixed_plans(lambda: [read(program(size)) for size in sizes], monkeypatch)


def test_sizes_that_agree_by_chance_or_are_0_or_1_give_the_right_values():
    for rows, columns in (3, 3), (4, 4), (5, 5), (5, 6), (6, 12), (4, 8), (1, 7), (1, 9), (0, 4), (0, 5), (7, 1):
        a, b = np.arange(rows), np.arange(columns)
        table = pg.asarray(a)[:, None] * 100 + pg.asarray(b)
        np.testing.assert_array_equal(table.T.reshape(-1), (a[:, None] * 100 + b).T.reshape(-1))


def test_a_rule_that_branches_on_a_size_is_followed_on_both_sides():
    for start in 4, 6, 8, 10, 9, 0, 1, 5:  # At either end, the gradient has no zeros on that side.
        wanted = np.zeros(20, np.float32)
        wanted[start : start + 10] = 2 * drawn(20)[start : start + 10]
        gradient = pg.grad(lambda x, start=start: pg.square(x[start : start + 10]).sum())(normal(20))
        np.testing.assert_array_equal(gradient, wanted)


def test_a_number_that_a_pattern_needs_may_change_with_the_sizes():
    for rows, eps in (3, 0.5), (4, 0.5), (5, 0.5), (6, 2.0), (7, 4.0), (8, 0.5):
        x = drawn(rows, 8)
        y = (pg_x := pg.asarray(x)) / pg.sqrt((pg_x * pg_x).mean(-1, keepdims=True) + eps)
        np.testing.assert_allclose(y, x / np.sqrt((x * x).mean(-1, keepdims=True) + eps), rtol=1e-5)


def test_a_norm_that_is_written_out_may_change_its_width(monkeypatch):
    def norms():
        return [read((x := normal(3, n)) / pg.sqrt((x * x).mean(-1, keepdims=True) + 0.5)) for n in range(20, 26)]

    assert norms() == with_fixed_plans(norms, monkeypatch)


def test_a_derivative_keeps_the_modes_under_which_it_was_taken(monkeypatch):
    def gradients():
        with pg.exact():
            lazy = [pg.grad(layer_loss)(normal(8, 4), normal(3, n, 8)) for n in (20, 30, 25)]
        return list(map(read, lazy))

    if pg.ones(()).device.kind == "webgpu":
        pytest.skip("webgpu has no exact mode")
    assert gradients() == with_fixed_plans(gradients, monkeypatch)


def test_a_training_loop_with_changing_batches_plans_only_its_first_steps(fixed_plans, monkeypatch):
    def train(sizes):
        pg.random.seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
        optimizer = optim.AdamW(model.parameters(), 0.01)
        for rows in sizes:
            labels = pg.asarray(np.arange(rows) % 3)
            loss, grads = pg.value_and_grad(lambda model, x, y: F.cross_entropy(model(x), y))(
                model, normal(rows, 6), labels
            )
            optimizer.step(grads)
            yield len(fixed_plans), read([loss, model.state_dict()])

    sizes = 20, 23, 29, 21, 27
    counts, states = zip(*train(sizes), strict=True)
    assert counts[1] == counts[-1]
    assert list(states) == with_fixed_plans(lambda: [state for _, state in train(sizes)], monkeypatch)


def test_sizes_that_recur_get_fixed_plans(fixed_plans):
    arrays = [normal(n) for n in (20, 30, 40)]
    for _ in range(100):
        for x in arrays:
            pg.eval(-x)
    assert [cached.plan.inputs[0].shape for cached in fixed_plans] == [(20,), (30,), (40,)]
    for _ in range(8):
        pg.eval(-normal(50))
    assert len(fixed_plans) == 4


def test_a_graph_whose_rules_fail_on_run_time_sizes_gets_fixed_plans(fixed_plans, monkeypatch):
    attempts = []
    monkeypatch.setattr(sized, "on_failure", attempts.append)
    monkeypatch.setattr("parigrad.graph.structure.Resizer.copy", lambda *_: 1 // 0)
    for size in range(2, 10):
        np.testing.assert_array_equal(-normal(size), -drawn(size))
    assert len(fixed_plans) == 8 and len(attempts) == 3


def test_a_traced_graph_of_plain_ints_is_generalized_too(device):
    def executable(rows):
        x = placeholder(ArrayType((rows, 3), pg.float32), pg.ones(()).device)
        work = Subgraph([x], ancestors([y := x * 2])[1:], [y])
        with lock:
            return plan_cache.general_executable_for(backend_for(x.device), work, {})

    assert executable(5) is None
    assert [executable(rows).plan.outputs[0].shape for rows in (6, 9)] == [(6, 3), (9, 3)]


def test_many_random_sizes_leave_memory_and_kernels_flat(device):
    generator, values = np.random.default_rng(0), drawn(400, 300)

    def run(count):
        for rows, columns in generator.integers((40, 40), (400, 300), (count, 2)):
            x = pg.asarray(values[:rows, :columns])
            pg.eval(pg.grad(lambda x: (x * x).sum())(x))
        gc.collect()
        allocator._size_class.cache_clear()  # It is bounded, but takes longer to fill.
        return pg.stats().kernels_compiled, sys.getallocatedblocks(), plan_cache._caches[x.device].nbytes

    count = 1100 if device == "cpu" else 150
    before, after = run(count), run(count - 76)
    assert after[0] == before[0] and after[1] < before[1] + 500 and after[2] == before[2]


def test_work_that_is_read_during_a_trace_pins_its_sizes():
    device = pg.ones(()).device
    with (assumptions := Assumptions((5, 7, 9))).active():
        counted = iota(variable(0), device) * variable(1)
        assert pg.Array(counted.sum()).item() == 70
    assert assumptions.conditions.pinned() == {0, 1}
    assert pg.Array(counted).tolist() == [0, 7, 14, 21, 28]


def test_counts_that_are_equal_by_chance_need_no_plan(fixed_plans):
    for rows, columns in (20, 30), (25, 41), (33, 33):
        np.testing.assert_allclose(normal(rows, columns).mean(1).mean(), drawn(rows, columns).mean(), atol=1e-6)
    assert len(fixed_plans) == 1
