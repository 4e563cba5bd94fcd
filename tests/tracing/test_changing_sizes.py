"""A compiled function whose sizes change gives what the plain one gives, and soon needs no trace and no plan."""

import copy
import functools
import gc
import math
import operator
import pickle
import sys
import threading

import numpy as np
import pytest

import parigrad as pg
from parigrad import nn
from parigrad.compiler import lower
from parigrad.core.sizes import Size
from parigrad.nn import functional as F
from parigrad.parity import tracing as parity_tracing
from parigrad.runtime import binding

pytestmark = pytest.mark.filterwarnings("ignore:.*was compiled")
LENGTHS = 5, 8, 6, 12, 3, 1, 9, 2, 13, 8, 4, 7


@pytest.fixture
def plans(monkeypatch):
    """Grows whenever a graph is planned."""
    made, plan = [], lower.lower
    monkeypatch.setattr(lower, "lower", lambda *args: made.append(1) or plan(*args))
    return made


def rows(*shape):
    return pg.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def assert_same(actual, expected):
    (leaves, tree), (wanted, wanted_tree) = pg.tree.flatten(actual), pg.tree.flatten(expected)
    assert tree == wanted_tree and list(map(type, leaves)) == list(map(type, wanted))
    for leaf, other in zip(leaves, wanted, strict=True):
        if isinstance(leaf, pg.Array):
            assert leaf.dtype == other.dtype and leaf.shape == other.shape and Size not in map(type, leaf.shape)
            np.testing.assert_allclose(leaf.numpy(), other.numpy(), rtol=1e-5, atol=1e-5)
        else:
            assert leaf == other


def test_new_sizes_need_no_trace_and_no_plan(traces, plans, device):
    w = rows(4, 3)
    f = pg.compile(lambda x: pg.tanh(x @ w).mean((0, 1)))
    f(rows(20, 30, 4)), f(rows(21, 33, 4))
    traces.clear(), plans.clear()
    for shape in [(19, 40, 4), (25, 25, 4), (33, 18, 4)]:
        x = rows(*shape)
        np.testing.assert_allclose(f(x).numpy(), np.tanh(x.numpy() @ w.numpy()).mean((0, 1)), atol=1e-5)
    assert not traces and not plans


def test_dynamic_says_when_sizes_become_general(traces, on_cpu):
    def traces_at(sizes, dynamic):
        f = pg.compile(lambda x, i: x[i] * x.shape[0], dynamic=dynamic)
        f = copy.deepcopy(f)
        counts = []
        for n in sizes:
            traces.clear()
            assert_same(f(x := rows(n, 3), n - 2), pg.asarray(x.numpy()[n - 2] * n))
            counts.append(bool(traces))
        return counts

    assert traces_at((5, 6, 7, 8), None) == [True, True, False, False]
    assert traces_at((5, 6, 7, 8), True) == [True, False, False, False]
    assert traces_at((5, 6, 7, 8), False) == [True] * 4
    assert pickle.loads(pickle.dumps(pg.compile(pg.exp, dynamic=False)))._dynamic is False
    with pytest.raises(pg.DTypeError, match="dynamic must be"):
        pg.compile(pg.exp, dynamic=1)


@functools.cache
def _remembered(n):
    return n + 1


def _caught(x):
    try:
        return x.reshape(-1, 12)
    except pg.ShapeError:
        return x


def _swallowed(x):
    try:
        return x * {8: 2, 9: 3}[x.shape[0]]
    except Exception:
        return x


# Each of these needs no trace for most new sizes.
GENERAL = {
    "branch": lambda x: x * 2 if x.shape[0] > 7 else x + 1,
    "parity": lambda x: -x if x.shape[0] % 2 else x,
    "equality": lambda x: x * (x.shape[0] == 9) + (x.shape[0] in (3, 12)),
    "whole shape": lambda x: x * (2 if x.shape == (13, 3) else 3),
    "len": lambda x: x.sum(0) / len(x) + len([1, 2]),
    "quotients": lambda x: (x / x.shape[0], x * x.shape[0] ** -0.5, x + 1 / x.size),
    "float branch": lambda x: x if x.shape[0] * 0.3 > 2 else -x,
    "numpy": lambda x: (x / np.sqrt(x.shape[0]), x * np.float32(2) * x.shape[0], x if np.int64(7) < x.shape[0] else -x),
    "returned": lambda x: (x.shape, {"count": x.size, "share": 1 / len(x)}, x.shape[0] > 4, x),
    "extremes": lambda x: x[: min(x.shape[0], 6)] * max(x.shape[0], 7) * abs(x.shape[0] - 5),
    "halves": lambda x: (x[: len(x) // 2].sum(0), x[len(x) // 2 :], divmod(len(x), -3)),
}
PINNING = {
    "caught error": _caught,
    "range": lambda x: sum(x[i] * i for i in range(x.shape[0])),
    "iteration": lambda x: pg.stack([row * 2 for row in x]),
    "dict": lambda x: x * {8: 2.0, 12: 3.0}.get(x.shape[0], 5.0),
    "set": lambda x: x * (x.shape in {(6, 3), (4, 3)}),
    "key": lambda x: {x.shape[0]: x},
    "swallowed error": _swallowed,
    "lru_cache": lambda x: x * _remembered(x.shape[0]),
    "sqrt": lambda x: x / math.sqrt(x.shape[0]),
    "rounded": lambda x: x[: int(x.shape[0] * 0.7)],
    "ceil": lambda x: x * math.ceil(x.shape[0] / 4),
    "text": lambda x: (x * len(str(x.shape)), f"{x.shape[0]} rows", "%d" % len(x)),  # noqa: UP031
    "type": lambda x: x * (2 if type(x.shape[0]) is int else 3),
    "list": lambda x: x * len([0] * x.shape[0]),
    "bits": lambda x: x * x.shape[0].bit_length() * (x.shape[0] ^ 5),
    "numpy array": lambda x: x * pg.asarray(np.arange(x.shape[0], dtype=np.float32))[:, None],
    "read": lambda x: x * pg.arange(x.shape[0]).sum().item(),
    "other thread": lambda x: x * _in_a_thread(lambda: int(x_rows[0]) + 1) if (x_rows := x.shape) else x,
}


def _in_a_thread(f):
    results = [0]

    def work():
        try:  # noqa: SIM105
            results[0] = f()
        except Exception:
            pass

    (thread := threading.Thread(target=work)).start()
    thread.join()
    return results[0]


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", [*GENERAL, *PINNING])
def test_python_that_uses_sizes_stays_right(name, dynamic, traces, on_cpu):
    plain = (GENERAL | PINNING)[name]
    f = pg.compile(plain, dynamic=dynamic)
    for n in LENGTHS:
        assert_same(f(x := rows(n, 3)), plain(x))
    if name in GENERAL:
        f(rows(16, 3)), f(rows(17, 3)), traces.clear()
        for n in (20, 21, 24):
            assert_same(f(x := rows(n, 3)), plain(x))
        assert not traces


def test_a_pinned_size_leaves_the_others_general(traces, on_cpu):
    def plain(x):
        return sum(x[:, i] * i for i in range(x.shape[1])) / x.shape[0]

    f = pg.compile(plain)
    for shape in [(4, 2), (5, 3), (6, 2), (7, 4)]:
        f(rows(*shape))
    traces.clear()
    for shape in [(9, 2), (10, 3), (11, 4)]:
        assert_same(f(x := rows(*shape)), plain(x))
    assert not traces


@pytest.mark.parametrize("batches", [[20] * 9, range(20, 29)], ids=["alone", "beside another"])
def test_a_size_that_only_decides_a_scalar_soon_needs_no_plan(batches, plans, on_cpu):
    f = pg.compile(lambda x: pg.sin(x) / math.sqrt(x.shape[1]))
    for call, (batch, length) in enumerate(zip(batches, range(30, 57, 3), strict=True)):
        if call == 6:
            plans.clear()
        x = rows(batch, length)
        np.testing.assert_allclose(f(x).numpy(), np.sin(x.numpy()) / math.sqrt(length), atol=1e-6)
    assert not plans


def test_a_function_that_changes_python_state_soon_needs_no_plan(plans, on_cpu):
    seen = []
    f = pg.compile(lambda x: seen.append(x.shape[0]) or pg.cos(x).mean(0))
    for n in range(20, 32):
        if n == 25:
            plans.clear()
        np.testing.assert_allclose(f(x := rows(n, 3)).numpy(), np.cos(x.numpy()).mean(0), atol=1e-6)
    assert not plans and seen == list(range(20, 32)) and set(map(type, seen)) == {int}


def test_dynamic_false_plans_each_size(plans, on_cpu):
    f = pg.compile(lambda x: pg.tan(x) * 3, dynamic=False)
    for n in range(20, 26):
        f(rows(n, 3))
    assert len(plans) == 6


def test_sizes_that_are_stored_or_printed_are_plain(capsys, traces, on_cpu):
    module, state = nn.Module(), {}

    def f(x):
        module.shape = x.shape
        pg.debug_print("{} of {} {}", 1 / len(x), x.shape[0], x[0, 0] * 0 + 1)
        pg.vmap(lambda row: pg.debug_print(row[0] * 0 + 1))(x)

    def g(x):
        state["rows"] = x.shape[0]

    f, g = pg.compile(f), pg.compile(g, dynamic=True)
    for n in (4, 5, 5, 8, 2):
        g(rows(n, 3)), traces.clear(), f(rows(n, 3))
        assert module.shape == (n, 3) and type(module.shape[0]) is type(state["rows"]) is int and state["rows"] == n
        assert capsys.readouterr().out == f"{1 / n} of {n} 1.0\n" + "1.0\n" * n
    assert not traces and "len" not in globals()


def test_a_size_that_equals_the_stored_one_does_not_stay_in_its_place(on_cpu):
    state = {"rows": 5}
    pg.compile(lambda x: state.update(rows=x.shape[0]), dynamic=True)(rows(5, 3))
    assert type(state["rows"]) is int


def test_sizes_that_do_not_fit_raise_as_in_the_plain_function(on_cpu):
    f = pg.compile(lambda x, y, i: (x + y)[i], dynamic=True)
    f(rows(5, 3), rows(5, 3), 2)
    with pytest.raises(pg.ShapeError, match=r"\(6, 3\) and \(7, 3\)"):
        f(rows(6, 3), rows(7, 3), 2)
    with pytest.raises(IndexError, match="index 6 is out of range"):
        f(rows(6, 3), rows(6, 3), 6)
    assert_same(f(x := rows(6, 3), y := rows(1, 3), -1), (x + y)[-1])


def test_a_function_that_catches_a_mismatch_notices_when_there_is_none(on_cpu):
    def plain(x, y):
        try:
            return x + y
        except pg.ShapeError:
            return x

    f = pg.compile(plain)
    for sizes in [(3, 5), (4, 7), (6, 6), (8, 2), (9, 9)]:
        assert_same(f(*(args := [rows(n) for n in sizes])), plain(*args))


@pytest.mark.parametrize(
    "risky",
    [
        lambda x, k: x * (1 / (len(x) - 5)),
        lambda x, k: x * (7 // (k - 5)),
        lambda x, k: x * 0.0 ** (k / 2 - 2.75),
        lambda x, k: pg.ones(2, pg.int8) * (k * 20),
    ],
)
def test_a_function_that_catches_an_error_of_arithmetic_notices_when_there_is_none(risky, on_cpu):
    def plain(x, k):
        try:
            return risky(x, k)
        except (ArithmeticError, pg.Error):
            return x - 1

    f = pg.compile(plain)
    for n in 3, 8, 5, 7, 4, 5, 6, 9:
        assert_same(f(rows(n), n), plain(rows(n), n))


def test_only_a_size_that_keeps_compiling_is_warned_of(recwarn, on_cpu):
    def by_rows(x):
        return sum(x[i] for i in range(len(x)))

    f = pg.compile(pg.sinh)
    for n in np.tile(np.arange(20, 29), 120):
        f(np.ones(n, np.float32))
    assert not recwarn
    f, line = pg.compile(by_rows), by_rows.__code__.co_firstlineno + 1
    with pytest.warns(UserWarning, match=rf"x.shape\[0\] is not a run-time size: .*:{line} needs") as warned:
        [f(rows(n)) for n in range(2, 11)]
    assert warned[0].filename == __file__


def test_related_extents_are_found(traces, on_cpu):
    def plain(x, targets, flat):
        return (x[:, :-1] * targets).reshape(-1) + flat

    f = pg.compile(plain)
    for call, (b, t) in enumerate([(3, 5), (4, 9), (6, 6), (7, 4), (2, 11)]):
        traces.clear()
        assert_same(f(*(args := (rows(b, t + 1), rows(b, t), rows(b * t)))), plain(*args))
        assert bool(traces) == (call < 2)


def test_sizes_of_0_and_1_do_not_spoil_the_general_variant(traces, on_cpu):
    def plain(x):
        return x.sum(0) + x.squeeze().ndim

    f = pg.compile(plain)
    for shape in [(1, 4), (5, 6), (0, 7), (6, 1), (1, 8), (7, 9)]:
        assert_same(f(x := rows(*shape)), plain(x))
    traces.clear()
    for shape in [(9, 3), (1, 11), (0, 5), (12, 1)]:
        assert_same(f(x := rows(*shape)), plain(x))
    assert not traces


INTEGERS = {
    "index": lambda x, i: x[i],
    "from the end": lambda x, i: x[-i],
    "window": lambda x, i: x[i : i + 4].sum(0),
    "prefix": lambda x, i: x[:i].sum(0),
    "column": lambda x, i: x.T[pg.arange(3), i] * 0.5**i,
    "write": lambda x, i: x.at[i].set(x[0]),
    "arange": lambda x, i: pg.arange(i) * i,
    "zeros": lambda x, i: pg.zeros((i, 4)) + x[0, 0],
    "gradient": lambda x, i: pg.grad(lambda x: (x[i : i + 3] ** 2).sum())(x),
}


@pytest.mark.parametrize("kind", [int, np.int64])
@pytest.mark.parametrize("name", INTEGERS)
def test_an_integer_that_changes_becomes_a_size(name, kind, traces, plans, on_cpu):
    f, x = pg.compile(plain := INTEGERS[name]), rows(30, 3)
    for i in (0, 1, 2, 3, 29, -3, 28, 18):
        if i >= 0 or name not in ("arange", "zeros"):
            assert_same(f(x, kind(i)), plain(x, kind(i)))
    expected = {i: plain(x, kind(i)) for i in (19, 23, 20)}
    pg.eval(expected), traces.clear(), plans.clear()
    for i, wanted in expected.items():
        assert_same(f(x, kind(i)), wanted)
    assert not traces and not plans


def test_a_buffer_fills_by_an_index_from_outside(traces, on_cpu):
    buffer, values = pg.zeros((12, 3)), rows(12, 3)

    @pg.compile
    def write(row):
        buffer[i] = row

    for i in range(12):
        traces.clear()
        write(values[i])
        assert not (traces and 2 < i < 11)
    assert_same(buffer, values)


def test_another_thread_sees_a_plain_value_in_an_integer_that_is_a_size(on_cpu):
    state, seen = {"row": 0}, []

    def look():
        seen.append((operator.index(state["row"] + 1), state["row"] < 3))

    def look_meanwhile(frame, event, _):
        if frame.f_code is pick.__code__:
            (thread := threading.Thread(target=look)).start()
            thread.join()

    def pick(x):
        return x[state["row"]]

    f, x, previous = pg.compile(pick), rows(9, 3), sys.gettrace()
    sys.settrace(look_meanwhile)
    try:
        for state["row"] in (1, 4):
            assert_same(f(x), x[state["row"]])
    finally:
        sys.settrace(previous)
    assert len(seen) > 2 and set(seen) == {(2, True), (5, False)}


def test_a_cache_in_a_module_may_grow(traces, on_cpu):
    class Attending(nn.Module):
        def __init__(self):
            self.keys = pg.zeros((0, 3))

        def forward(self, x):
            self.keys = pg.concat([self.keys, x])
            return F.softmax(x @ self.keys.T) @ self.keys

    plain, f = Attending(), pg.compile(Attending())
    for step, x in enumerate(rows(9, 1, 3)):
        traces.clear()
        assert_same(f(x), plain(x))
        assert step < 3 or not traces


def test_a_hot_size_gets_a_fixed_variant_with_the_same_bits(traces, device):
    f = pg.compile(lambda x: (x * x).mean(0) / len(x))
    first, x = rows(40, 5), rows(300, 5)
    f(first)
    general = f(x).numpy()
    traces.clear()
    results = [f(x).numpy() for _ in range(30)]
    assert len(traces) == 1 and all(result.tobytes() == general.tobytes() for result in results)
    assert not f.general_call((x,)) and not f.general_call((first,))
    assert f.general_call((rows(41, 5),))


def test_many_random_sizes_leave_memory_flat(traces, on_cpu):
    f, generator = pg.compile(lambda x: (x * 2).sum(1) / len(x)), np.random.default_rng(0)

    def blocks_after(calls):
        for shape in generator.integers(2, 40, (calls, 2)):
            f(np.ones(shape, np.float32))
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(4096)
    traces.clear()
    assert blocks_after(4096) < before + 500 and not traces


@pytest.mark.parametrize("accumulated", [1, 2])
def test_training_on_changing_batches_has_the_bits_of_fixed_plans(accumulated, traces, monkeypatch, device):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).mean(1), batch[1])

    def weights_after(shapes):
        pg.random.seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Dropout(0.2), nn.Linear(8, 3))
        trainer = pg.Trainer(model, loss, grad_accum_steps=accumulated)
        for step, shape in enumerate(shapes):
            if step == 6:
                traces.clear()
            trainer.step((rows(*shape, 4), pg.arange(shape[0]) % 3))
        return [x.numpy().tobytes() for x in model.parameters().values()]

    shapes = [(5, 9), (6, 7), (9, 4), (4, 8), (7, 5), (3, 6), (8, 11), (10, 3)]
    general = weights_after(shapes)
    assert not traces
    monkeypatch.setattr("parigrad.training.trainer.Compiled", functools.partial(type(pg.compile(loss)), dynamic=False))
    assert weights_after(shapes) == general


def test_explain_says_which_sizes_are_general_and_why_others_are_not(capsys, on_cpu):
    table = rows(40, 3)

    def plain(x, i):
        y = x + table[: x.shape[1]]
        return y[:, i] * math.sqrt(x.shape[0])

    def notes(f):
        pg.explain(f, rows(4, 9, 3), 2, code=False)
        return [line for line in capsys.readouterr().out.splitlines() if "run-time" in line]

    first = plain.__code__.co_firstlineno
    by_sqrt = f"x.shape[0] is not a run-time size: {__file__}:{first + 2} needs its value"
    by_table = f"x.shape[2] is not a run-time size: {__file__}:{first + 1} needs its value"
    general, *pinned = notes(f := pg.compile(plain))
    assert general.startswith("run-time sizes, once they change: x.shape[1], i; while") and pinned == [
        by_sqrt,
        by_table,
    ]
    f(rows(5, 6, 3), 2), f(rows(6, 7, 3), 2)
    assert notes(f) == ["run-time sizes: x.shape[1]; while 3 <= x.shape[1] <= 40", by_sqrt]
    assert notes(pg.compile(plain, dynamic=False)) == ["run-time sizes: none, since dynamic=False"]
    assert "does something else" in notes(lambda x, i: x * (type(x.shape[0]) is int))[0]


def test_check_runs_the_variant_that_the_call_would(traces, monkeypatch, device):
    plans, check_plan = [], parity_tracing.check_plan
    monkeypatch.setattr(parity_tracing, "check_plan", lambda *x, **y: plans.append(x[0]) or check_plan(*x, **y))
    f = pg.compile(lambda x: pg.tanh(x) * len(x) ** -0.5)
    f(rows(20, 3))
    assert all(pg.check(f, rows(n, 3)).ok for n in (20, 21, 22))
    assert [isinstance(plan, binding._BoundPlan) for plan in plans] == [False, True, True]
    assert [plan.outputs[0].shape for plan in plans] == [(20, 3), (21, 3), (22, 3)]


WRITES = {
    "row": lambda i, n: i,
    "rows": lambda i, n: slice(i, i + n),
    "columns": lambda i, n: (slice(None), slice(i, i + n)),
    "corner": lambda i, n: (i, slice(None), slice(1, None, 3)),
    "backwards": lambda i, n: (slice(i + n, i, -1), None, n),
}


@pytest.mark.parametrize("dynamic", [None, False])
@pytest.mark.parametrize("key_of", WRITES.values(), ids=WRITES)
def test_a_small_write_to_a_large_buffer_is_a_scatter(key_of, dynamic, traces, capsys, device):
    buffer, expected = rows(100, 100, 8), rows(100, 100, 8).numpy().copy()

    def write(buffer, i, x):
        buffer[key_of(i, len(x))] += x[0]
        buffer[key_of(i + 1, len(x))] = x[1]

    f = pg.compile(write, dynamic=dynamic)
    for call, (i, n) in enumerate([(5, 3), (9, 4), (0, 5), (90, 8), (40, 2)]):
        traces.clear()
        f(buffer, i, x := rows(n))
        assert dynamic is False or call < 2 or not traces
        write(expected, i, x.numpy())
        np.testing.assert_array_equal(buffer.numpy(), expected)
    pg.explain(write, buffer, 3, rows(4), code=False)
    assert "scatter" in (listing := capsys.readouterr().out) and "where" not in listing


def test_a_small_write_to_a_large_argument_has_derivatives_and_batches(device):
    def loss(x, y, i):
        return pg.square(x.at[i : i + 2].set(y)).sum()

    f = pg.compile(lambda x, ys, i: (pg.grad(loss, (0, 1))(x, ys[0], i), pg.vmap(lambda y: x.at[i].set(y))(ys[:, 0])))
    x, ys = rows(300, 256), rows(2, 2, 256)
    for i in (3, 7, 0, 298):
        (by_x, by_y), each = f(x, ys, i)
        expected, stacked = 2 * x.numpy(), np.stack([x.numpy()] * 2)
        expected[i : i + 2], stacked[:, i] = 0, ys.numpy()[:, 0]
        for actual, wanted in [(by_x, expected), (by_y, 2 * ys.numpy()[0]), (each, stacked)]:
            np.testing.assert_array_equal(actual.numpy(), wanted)


def test_a_max_pool_over_a_whole_axis_serves_every_length(device):
    f = pg.compile(lambda x: F.max_pool1d(x, x.shape[-1], return_indices=True))
    for call, n in enumerate([20, 27, 33, 21, 50, 64]):
        before = pg.stats().kernels_compiled
        values = np.round(rows(2, 3, n).numpy())  # With ties.
        values[0, 0, n // 2] = np.nan
        largest, places = f(pg.asarray(values))
        np.testing.assert_array_equal(largest.numpy(), values.max(-1, keepdims=True))
        np.testing.assert_array_equal(places.numpy(), values.argmax(-1, keepdims=True))
        assert call < 2 or pg.stats().kernels_compiled == before


@pytest.mark.parametrize("stride", [2, 3])
def test_upsampling_to_a_skip_connection_serves_multiples_and_other_lengths(stride, traces, device):
    f = pg.compile(lambda x: F.interpolate(x[..., ::stride], size=x.shape[-1]) + x)
    for call, n in enumerate([19, 23, 24, 36, 31, 48, 42, 25]):
        traces.clear()
        result, x = f(rows(1, 2, n)), rows(1, 2, n).numpy()
        places = np.arange(n, dtype=np.float32) * np.float32(math.ceil(n / stride) / n)
        np.testing.assert_array_equal(result.numpy(), x[..., ::stride][..., places.astype(int)] + x)
        assert call < 3 or not traces
