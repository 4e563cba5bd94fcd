"""A compiled function that is called often runs generated code, which must notice all that the general path does."""

import collections
import dataclasses
import gc
import itertools
import os
import signal
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
from parigrad import nn
from parigrad.core.errors import IndexingError, LostWriteError
from parigrad.runtime.loaded_executable import watchers
from parigrad.tracing.cache_miss import trace_and_run
from parigrad.tracing.fast_path import generate, table
from parigrad.transforms import compile as compiling

X = np.arange(8, dtype=np.float32).reshape(2, 4) / 8


@pytest.fixture(autouse=True)
def general(monkeypatch):
    """Grows with each call that takes the general path."""
    calls, run = [], compiling.run_first_match

    def counted(*args):
        calls.append(1)
        if (match := run(*args)) is None:
            calls.pop()
        return match

    monkeypatch.setattr(compiling, "run_first_match", counted)
    monkeypatch.setattr(compiling, "trace_and_run", lambda *args: calls.append(1) or trace_and_run(*args))
    monkeypatch.setattr(table, "_REPLAYS_BEFORE_LLVM", 0)
    return calls


@pytest.fixture
def heat(general):
    """Repeats a call until it takes the fast path, and gives the number of calls."""

    def repeat(call):
        for count in range(1, 200):
            before = len(general)
            call()
            if len(general) == before:
                return count
        raise AssertionError("it never took the fast path")

    return repeat


def assert_same(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-5, atol=1e-6)
    assert np.asarray(actual).dtype == np.asarray(expected).dtype and np.shape(actual) == np.shape(expected)


def network():
    pg.random.seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))


def training(model):
    optimizer = pg.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(x, labels):
        loss, grads = pg.value_and_grad(lambda model: nn.functional.cross_entropy(model(x), labels))(model)
        optimizer.step(grads)
        return loss

    return step, optimizer


def test_the_first_calls_generate_nothing(heat, on_cpu):
    f, x = pg.compile(lambda x: x + 1), pg.asarray(X)
    assert 4 < heat(lambda: f(x)) < 16


def test_each_call_has_results_of_its_own_from_its_own_arguments(heat, general, device):
    f = pg.compile(lambda a, b: (a * b, a - b))
    heat(lambda: f(pg.asarray(X), pg.asarray(X)))
    general.clear()
    results = [f(pg.asarray(X + n), pg.asarray(X)) for n in range(12)]
    assert not general
    for n, (product, difference) in enumerate(results):
        assert_same(product, (X + n) * X)
        assert_same(difference, (X + n) - X)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    left: object
    right: object


def total(*args, **kwargs):
    leaves = pg.tree.leaves((args, kwargs))
    return sum(x * (2 + n) for n, x in enumerate(leaves)) + len(args) + sum(map(len, kwargs))


_FORMS = {
    "two": lambda f, a, b: f(a, b),
    "three": lambda f, a, b: f(a, b, a + b),
    "keyword": lambda f, a, b: f(a, scale=b),
    "other keyword": lambda f, a, b: f(a, by=b),
    "list": lambda f, a, b: f([a, b]),
    "longer list": lambda f, a, b: f([a, b, b + b]),
    "dict": lambda f, a, b: f({"a": a, "b": b}),
    "named tuple": lambda f, a, b: f(Pair(a, b)),
    "dataclass": lambda f, a, b: f(Batch(a, b)),
    "one array twice": lambda f, a, b: f(a, a),
    "shape": lambda f, a, b: f(a, b[0]),
    "dtype": lambda f, a, b: f(a, b.astype(pg.int32)),
    "number": lambda f, a, b: f(a, 2.0),
    "other number": lambda f, a, b: f(a, 3.0),
    "bool": lambda f, a, b: f(a, True),
    "numpy": lambda f, a, b: f(a, np.asarray(b)),
    "numpy of another dtype": lambda f, a, b: f(a, np.asarray(b).astype(np.int32)),
    "strided numpy": lambda f, a, b: f(a, np.asarray(b)[::-1]),
}


@pytest.mark.filterwarnings("ignore:.*was compiled")
@pytest.mark.parametrize("hot", _FORMS)
def test_other_arguments_are_noticed(hot, heat, on_cpu):
    f, a, b = pg.compile(total), pg.asarray(X), pg.asarray(X * 7)
    for form in _FORMS.values():
        heat(lambda: _FORMS[hot](f, a, b))
        assert_same(form(f, b, a), form(total, b, a))


def test_results_keep_their_structure(heat, on_cpu):
    def f(x):
        y = x + 1
        return {"same": x, "twice": [y, y], "record": Pair(x * 2, "text")}

    f, x = pg.compile(f), pg.asarray(X)
    heat(lambda: f(x))
    result = f(y := pg.asarray(X + 1))
    assert result["record"].right == "text"
    result["twice"][1] += 1
    assert_same(result["same"], y)
    assert_same(result["record"].left, (X + 1) * 2)
    assert_same(result["twice"][0], X + 2)


def test_a_few_signatures_in_turn_all_stay_fast(general, on_cpu):
    f, inputs = pg.compile(lambda x: x * 2), [X, X[0], X.astype(np.int32), X[None]]
    for count in range(30):
        if count == 20:
            general.clear()
        for values in inputs:
            assert_same(f(pg.asarray(values)), values * 2)
    assert not general


def rows(count):
    return np.linspace(-1, 1, 4 * count, dtype=np.float32).reshape(count, 4)


def test_sizes_that_keep_changing_take_it_and_what_else_changes_is_noticed(heat, general, device):
    model, counts = network(), itertools.cycle(range(5, 13))

    def f(x):
        return model(x).mean(axis=0) * (2 if x.shape[0] < 20 else 3), model(x), x.shape[0]

    def check(count):
        for actual, expected in zip(compiled(x := pg.asarray(rows(count))), f(x), strict=True):
            assert_same(actual, expected)

    compiled = pg.compile(f)
    for change in (lambda: check(25), lambda: check(1), lambda: _write(model, None), lambda: _assign(model, None)):
        heat(lambda: [compiled(pg.asarray(rows(next(counts)))) for _ in range(2)])
        general.clear()
        check(13)
        assert not general
        change()
        check(7)


def test_sizes_that_recur_still_get_plans_of_their_own(general, traces, on_cpu):
    f = pg.compile(lambda x: x * 2)
    for _ in range(130):
        general.clear()
        for count in (3, 4, 5):
            assert_same(f(pg.asarray(rows(count))), rows(count) * 2)
    assert not general and len(f._fast.by_arguments) == 3 and len(traces) < 8


def test_an_integer_that_keeps_changing_a_shape_takes_it(heat, on_cpu):
    f, x, counts = pg.compile(lambda x, count: pg.ones((count, 1, 1)) * x), pg.asarray(X), itertools.count(3)
    for count in (250, 1, 0):
        heat(lambda: f(x, next(counts)))
        assert_same(f(x, count), np.tile(X, (count, 1, 1)))


def test_an_offset_that_keeps_changing_takes_it(heat, on_cpu):
    values, starts = rows(300), itertools.cycle(range(1, 200))
    f, x = pg.compile(lambda x, start: x[start : start + 3].sum(axis=0)), pg.asarray(values)
    for start in (250, 298, -5, 400):
        heat(lambda: f(x, next(starts)))
        assert_same(f(x, start), values[start : start + 3].sum(axis=0))


def test_a_function_with_loops_takes_it(heat, device):
    model, totals = network(), [pg.zeros(4) for _ in range(3)]

    def f(x):
        last, _ = pg.scan(lambda carry, row: (model[0](carry + row), None), pg.zeros(4), x)
        return pg.while_loop(lambda y: y.sum() < 20, lambda y: pg.abs(model[2](y)) + pg.abs(y) + 1, last)

    @pg.compile
    def step(x):
        for total in totals:
            total += f(x)

    count = heat(lambda: step(pg.asarray(X)))
    step(x := pg.asarray(X * 2))
    np.testing.assert_allclose(totals[2], count * f(x / 2) + f(x), rtol=1e-5)


def _assign(model, state):
    model[0].weight = pg.ones((4, 4))


def _write(model, state):
    model[0].weight[...] = 1


def _write_a_row(model, state):
    model[2].weight[1] = pg.ones(4)


def _add_lazily(model, state):
    model[4].bias += 1


def _replace_a_layer(model, state):
    model[1] = nn.ReLU()


def _train(model, state):
    pg.compile(training(model)[0])(pg.asarray(X), pg.asarray([0, 1]))


_CHANGES = {
    **{
        change.__name__[1:]: change for change in (_assign, _write, _write_a_row, _add_lazily, _replace_a_layer, _train)
    },
    "load": lambda model, state: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
    "cast": lambda model, state: model.to(pg.float64),
    "field": lambda model, state: setattr(state, "scale", 3.0),
    "type of a field": lambda model, state: setattr(state, "scale", 2),
    "item": lambda model, state: state.table.update(shift=5),
    "missing item": lambda model, state: state.table.clear(),
    "list": lambda model, state: state.steps.append(pg.sin),
    "code": lambda model, state: setattr(state.steps[0], "__code__", (lambda x: x - 1).__code__),
    "array in a field": lambda model, state: setattr(state, "offset", pg.full((3,), 9.0)),
    "numpy values": lambda model, state: state.values.fill(4),
}


@pytest.mark.parametrize("change", _CHANGES)
def test_a_change_of_state_is_noticed(change, heat, device):
    model, x = network(), pg.asarray(X)
    state = types.SimpleNamespace(scale=2.0, table={"shift": 1}, steps=[lambda x: x + 1], offset=pg.ones(3))
    state.values = np.ones(3, np.float32)

    def f(x):
        y = model(x.astype(model[0].weight.dtype)) * state.scale + state.table.get("shift", 0) + state.offset
        for step in state.steps:
            y = step(y)
        return y * state.values

    compiled = pg.compile(f)
    if change == "cast" and device != "cpu":
        pytest.skip("not every GPU has float64")
    for _ in range(2):
        heat(lambda: compiled(x))
        _CHANGES[change](model, state)
        assert_same(compiled(x), f(x))
    heat(lambda: compiled(x))
    assert_same(compiled(x), f(x))


def test_a_method_that_is_patched_is_noticed(heat, on_cpu, monkeypatch):
    model, x = network(), pg.asarray(X)
    f = pg.compile(lambda model, x: model(x))
    heat(lambda: f(model, x))
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x * 3)
    assert_same(f(model, x), model(x))


def test_another_model_among_the_arguments_is_noticed(heat, on_cpu):
    model, other, x = network(), network(), pg.asarray(X)
    other[4].bias += 1
    f = pg.compile(lambda model, x: model(x))
    heat(lambda: f(model, x))
    assert_same(f(other, x), other(x))


def test_a_parameter_that_is_also_the_argument_is_noticed(heat, on_cpu):
    model = network()

    def f(x):
        x += 1
        return model(x)

    compiled, twin = pg.compile(f), network()
    heat(lambda: compiled(pg.ones((4, 4))))
    twin[0].weight += 1
    assert_same(compiled(model[0].weight), twin(twin[0].weight))


@pytest.mark.parametrize(
    "mode",
    [lambda: pg.autocast(pg.bfloat16), pg.exact, lambda: pg.matmul_precision("tf32")],
    ids=["cast", "exact", "tf32"],
)
def test_a_mode_is_noticed(mode, heat, traces, on_cpu):
    f, x = pg.compile(lambda x: x @ x.T), pg.asarray(X)
    heat(lambda: f(x))
    with mode():
        assert f(x).dtype == (x @ x.T).dtype and len(traces) == 2
        heat(lambda: f(x))
    assert_same(f(x), X @ X.T)


def test_the_default_device_is_noticed(heat, on_cpu):
    f = pg.compile(lambda: pg.arange(4) * 2)
    heat(f)
    with simulated_cuda():
        assert f().device == "cuda"


def test_it_joins_a_transform_around_it(heat, on_cpu):
    f, x = pg.compile(lambda x: (x * x).sum()), pg.asarray(X)
    heat(lambda: f(x))
    assert_same(pg.grad(f)(x), 2 * X)
    assert_same(pg.vmap(f)(pg.stack([x, x * 2])), np.float32([1, 4]) * (X * X).sum())
    assert_same(pg.compile(lambda x: f(x) + 1)(x), (X * X).sum() + 1)


def test_a_number_that_varies_is_an_input_and_a_branch_on_it_is_noticed(heat, general, on_cpu):
    f, x, numbers = pg.compile(lambda x, rate: x * rate if rate > 0 else x), pg.asarray(X), iter(range(1, 999))
    heat(lambda: f(x, next(numbers) + 0.5))
    general.clear()
    assert_same(f(x, 0.25), X * 0.25)
    assert not general
    assert_same(f(x, -1.0), X)


def test_random_draws_go_on_as_without_compile(heat, on_cpu):
    def f(x):
        return x + pg.random.normal(x.shape)

    compiled, x = pg.compile(f), pg.asarray(X)
    heat(lambda: compiled(x))
    draws = []
    for each in (f, compiled):
        pg.random.seed(3)
        draws.append(pg.stack([each(x), each(x)]))
    assert_same(*draws)


def test_a_lazy_argument_is_computed_and_a_borrowed_one_is_read_at_once(heat, on_cpu):
    f, x, owner = pg.compile(lambda x: x + 1), pg.asarray(X), X.copy()
    heat(lambda: f(x))
    assert_same(f(x * 3), X * 3 + 1)
    borrowed = pg.asarray(owner, copy=False)
    first = f(borrowed)
    owner += 1
    second = f(borrowed)
    owner += 1
    assert_same(pg.stack([first, second]), np.stack([X + 1, X + 2]))


def test_borrowed_state_is_never_written(heat, on_cpu):
    owners = [X.copy() for _ in range(4)]
    state = [pg.asarray(owner, copy=False) for owner in owners]

    @pg.compile
    def f():
        state[0] += state[1] + state[2] + state[3]

    count = heat(f)
    owners[1][:] = 0
    f()
    assert_same(state[0], X * (1 + 3 * count + 2))
    assert_same(owners[0], X)


def test_a_written_argument_changes_and_its_copies_do_not(heat, device):
    @pg.compile
    def bump(x):
        x += 1

    x = pg.asarray(X)
    count = heat(lambda: bump(x))
    copy, lazy = x.copy(), x * 2
    bump(x)
    assert_same(pg.stack([x, copy, lazy]), np.stack([X + count + 1, X + count, (X + count) * 2]))
    values = X.copy()
    bump(values)
    assert_same(values, X + 1)


def test_a_lost_write_is_reported(heat, on_cpu):
    f, x = pg.compile(lambda x: x + 1), pg.asarray(X)
    heat(lambda: f(x))
    row = x[0]
    row += 1
    del row
    with pytest.raises(LostWriteError):
        f(x)


@pytest.mark.parametrize("sizes", [1, 7], ids=["one size", "several"])
def test_training_gives_the_bits_of_the_general_path(sizes, general, device, monkeypatch):
    def run():
        step, optimizer = training(model := network())
        step, losses = pg.compile(step), []
        for count in range(60):
            optimizer.lr = 0.1 / (1 + count // 15)
            losses.append(step(rows(5 + count % sizes) + count % 3, pg.asarray([count % 3] * (5 + count % sizes))))
        return [np.asarray(x).tobytes() for x in (*losses, *model.state_dict().values())]

    fast = run()
    assert len(general) < 40
    monkeypatch.setattr(table, "MIN_REPLAYS", 1000)
    assert fast == run()


@pytest.mark.parametrize(
    "hold",
    [lambda x: x.copy(), lambda x: x * 1, lambda x: x.numpy(), lambda x: pg.eval(y := x.reshape(1, 4, 4)) or y],
    ids=["copy", "lazy work", "numpy", "reshape"],
)
def test_a_step_does_not_overwrite_what_something_else_holds(hold, heat, device):
    model, x, labels = network(), pg.asarray(X), pg.asarray([0, 1])
    step = pg.compile(training(model)[0])
    heat(lambda: step(x, labels))
    before, held = np.array(model[0].weight), hold(model[0].weight)
    step(x, labels)
    np.testing.assert_array_equal(np.asarray(held).reshape(4, 4), before)
    assert not np.array_equal(model[0].weight, before)
    heat(lambda: step(x, labels))


def test_a_step_with_a_bad_index_changes_nothing(heat, device):
    step, optimizer = training(model := network())
    step, x = pg.compile(step), pg.asarray(X)
    count = heat(lambda: step(x, pg.asarray([0, 1])))
    before = np.array(model[0].weight)
    with pytest.raises(IndexingError):
        step(x, pg.asarray([0, 7])).item()
    np.testing.assert_array_equal(model[0].weight, before)
    assert optimizer.step_count == count


def test_a_result_inherits_a_bad_index_from_its_argument(heat, device):
    f, take, x = pg.compile(lambda x: x + 1), pg.compile(lambda x, rows: x[rows]), pg.asarray(X)
    heat(lambda: f(take(x, pg.asarray([0, 1]))))
    with pytest.raises(IndexingError):
        f(take(x, pg.asarray([0, 2]))).numpy()


def test_a_bad_index_is_raised_when_the_result_is_read(heat, device):
    f, x = pg.compile(lambda x, rows: x[rows]), pg.asarray(X)
    heat(lambda: f(x, pg.asarray([0, 1])))
    bad, good = f(x, pg.asarray([0, 2])), f(x, pg.asarray([1, 0]))
    assert_same(good, X[::-1])
    with pytest.raises(IndexingError, match="2"):
        bad.numpy()


def test_a_bad_index_is_raised_at_once_where_results_are_the_next_arguments(heat, on_cpu):
    f, held = pg.compile(lambda x, rows: x[rows]), [pg.asarray(X)]
    heat(lambda: held.append(f(held[-1], pg.asarray([0, 1]))))
    with pytest.raises(IndexingError):
        f(held[-1], pg.asarray([0, 2]))


def test_state_that_is_only_updated_in_place_takes_no_bad_input_and_spares_its_copies(heat, device):
    sums, x = [pg.zeros((2, 4)) for _ in range(3)], pg.asarray(X)

    @pg.compile
    def add(x):
        for each in sums:
            each += x

    count = heat(lambda: add(x))
    add(x)
    with pytest.raises(IndexingError):
        add(pg.compile(lambda rows: x[rows])(pg.asarray([0, 2])))
    add(sums[0].copy())
    copy = sums[1].copy()
    add(x)
    assert_same(pg.stack([copy, *sums]), np.stack([X * (2 * count + 2), *[X * (2 * count + 3)] * 3]))


def test_a_capture_takes_it_and_follows_its_model(on_cpu):
    model, x = network(), pg.asarray(X)
    captured = pg.capture(lambda: model(x))
    for count in range(60):
        x[...] = pg.asarray(X + count)
        if count % 25 == 24:
            model[4].bias += 1
        if count == 55:
            assert captured._fast.by_arguments
            model[1] = nn.ReLU()
        captured.replay()
        assert_same(captured.result, model(x))


def test_an_attribute_that_the_function_assigns_is_followed(heat, on_cpu):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.total = network(), pg.zeros((2, 3))

        def forward(self, x):
            self.total = self.total + self.layers(x)

    model, x = Counter(), pg.asarray(X)
    f = pg.compile(lambda x: model(x))
    count = heat(lambda: f(x))
    f(x)
    assert_same(model.total, model.layers(x) * (count + 1))


def test_an_array_that_changes_at_every_call_does_not_stop_the_others_being_pinned(heat, general, on_cpu):
    model, context = network(), pg.zeros((2, 4))
    f = pg.compile(lambda: model(context))

    def call():
        context[...] = context + 0.125
        return f()

    heat(call)
    general.clear()
    assert_same(call(), model(context))
    assert not general


def test_a_watcher_hears_of_the_call_and_its_launches_are_counted(heat, on_cpu):
    f, x, heard = pg.compile(lambda x: x + 1), pg.asarray(X), []
    heat(lambda: f(x))
    before = pg.stats("cpu").kernels_launched
    f(x)
    assert pg.stats("cpu").kernels_launched == before + 1
    watchers.append(lambda executable, inputs: heard.append(len(inputs)))
    try:
        f(x)
    finally:
        watchers.pop()
    assert heard == [1]


def test_it_keeps_neither_a_model_nor_an_argument_alive(heat, on_cpu):
    gc.collect()
    f, before = pg.compile(lambda model, x: model(x)), pg.stats("cpu").live_bytes
    held = [network(), pg.asarray(X)]
    heat(lambda: f(*held))
    weight = weakref.ref(held[0][0].weight)
    held.clear()
    gc.collect()
    assert weight() is None and pg.stats("cpu").live_bytes <= before
    assert_same(f(model := network(), x := pg.asarray(X)), model(x))


def test_it_follows_an_arena_that_has_moved(heat, on_cpu):
    model, x = network(), pg.asarray(X)
    f = pg.compile(lambda x: model(x))
    heat(lambda: f(x))
    backend = pg.backends.backend_for(x.device)
    old = backend.arena(0)
    old.handle[:512] = 0
    assert backend.arena(old.capacity + 1).address != old.address
    assert_same(f(x), model(x))
    assert not old.handle[:512].any()


def test_it_waits_its_turn_behind_work_in_the_background(heat, on_cpu):
    state = pg.zeros((2, 4))
    f = pg.compile(lambda: state + 1)
    heat(f)

    @pg.compile
    def slow(x):  # A first run goes to the worker thread.
        state[...] = (x @ x).mean()

    slow(pg.ones((512, 512)))
    assert_same(f(), np.full((2, 4), 513, np.float32))


def test_threads_call_it_while_another_replaces_the_weights(heat, on_cpu):
    weights = [pg.asarray(X) for _ in range(4)]
    f, wrong = pg.compile(lambda x: pg.stack(weights).sum(axis=0) * x), []
    heat(lambda: f(pg.asarray(X)))

    def call(scale):
        for count in range(600):
            if scale == 1 and count % 150 == 0:
                weights[count % 4][...] = pg.asarray(X, device="cpu")
            if not np.array_equal(f(pg.asarray(X * scale, device="cpu")), 4 * X * X * scale):
                wrong.append(scale)
        wrong.append(None)

    threads = [threading.Thread(target=call, args=(scale,)) for scale in (1, 2, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [None] * 3


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer that sends a signal")
def test_ctrl_c_leaves_a_step_whole(heat, on_cpu):
    (step, optimizer), (twin, _) = training(model := network()), training(other := network())
    step, twin, x, labels = pg.compile(step), pg.compile(twin), pg.asarray(X), pg.asarray([0, 1])
    heat(lambda: step(x, labels))
    previous = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        for count in range(60):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + count * 3e-6)
                while True:
                    step(x, labels)
    finally:
        signal.signal(signal.SIGALRM, previous)
    for _ in range(optimizer.step_count):
        twin(x, labels)
    np.testing.assert_array_equal(model[0].weight, other[0].weight)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_can_call_it(heat, on_cpu):
    f, x = pg.compile(lambda x: x + 1), pg.asarray(np.ones(1 << 18, np.float32))
    heat(lambda: f(x))
    if (child := os.fork()) == 0:
        os._exit(0 if all((f(x).numpy() == 2).all() for _ in range(3)) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_trainer_takes_it(heat, on_cpu, monkeypatch):
    def trainer():
        model = network()
        loss = lambda model, x, labels: nn.functional.cross_entropy(model(x), labels)  # noqa: E731
        return model, pg.Trainer(model, loss, grad_accum_steps=2)

    (model, fast), (other, slow), labels = trainer(), trainer(), np.array([0, 2])
    count = heat(lambda: [fast.step(X * n, labels) for n in (1, 2)])
    monkeypatch.setattr(table, "MIN_REPLAYS", 1000)
    for n in (1, 2) * count:
        slow.step(X * n, labels)
    np.testing.assert_array_equal(model[0].weight, other[0].weight)


@pytest.mark.parametrize("pins", [True, False], ids=["pinned", "on a Python whose objects cannot be read"])
def test_inference_follows_training_on_a_gpu(pins, heat, monkeypatch):
    monkeypatch.setattr(generate, "can_pin", lambda: pins)
    with simulated_cuda():
        model, x, labels = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)), pg.asarray(X), pg.asarray([0, 1])
        step, f = pg.compile(training(model)[0]), pg.compile(lambda x: model(x))
        heat(lambda: (step(x, labels), f(x)))
        w, a, v, b = (np.array(each) for each in model.state_dict().values())
        assert_same(f(x), (X @ w.T + a) @ v.T + b)


def test_the_python_of_a_call_does_not_grow_with_the_model(heat, on_cpu):
    def lines_run(layers):
        model, x, labels = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))), pg.asarray(X), pg.asarray([0, 1])
        step, f, events = pg.compile(training(model)[0]), pg.compile(lambda x: model(x)), []
        heat(lambda: (step(x, labels), f(x)))

        def count(frame, event, _):
            events.append(event)
            return count

        previous = sys.gettrace()
        sys.settrace(count)
        step(x, labels), f(x)
        sys.settrace(previous)
        return len(events)

    assert lines_run(38) < lines_run(20) + 18
