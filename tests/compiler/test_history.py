"""A call's bits depend on its inputs alone: not on the numbers or the sizes of earlier calls, nor on any cache."""

import contextlib
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.arrays import array
from parigrad.autodiff import cached
from parigrad.compiler import lower
from parigrad.core.cache import LruCache
from parigrad.runtime import backlog, plan_cache, stored_executables
from parigrad.tracing.trace import Trace


def is_earlier(x):
    return pg.tril(pg.ones((x.shape[1], x.shape[1]))) == 1


def written_softmax(scores):
    weights = pg.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(x, t):
    return written_softmax(pg.where(is_earlier(x), x @ x.mT / t, -pg.inf)) @ x


def norm(x, t):
    return x / pg.sqrt((x * x).mean(-1, keepdims=True) + t)


def in_bfloat16(f):
    return lambda x, t: f(x.astype(pg.bfloat16), t).astype(pg.float32)


def looped(f):
    return lambda x, t: pg.scan(lambda x, _: (f(x, t), None), x, pg.zeros(2))[0]


def shifted_mask(x, t):
    places = pg.arange(x.shape[1])
    return F.softmax(pg.where(places[:, None] + t >= places, x @ x.mT, -pg.inf)) @ x


def arithmetic(x, t):
    parts = x / t, t / x, (x * x) ** t, t**x, pg.where(x > t, t, x), x % t, x // t, pg.clip(x, -t, t), pg.exp(x * t + t)
    return sum(parts) + F.leaky_relu(x, t) + (x * t).sum(1, keepdims=True) + x @ pg.full((8, 8), t)


def dropped(x, t):
    return F.dropout(x, t / 4, key=pg.random.key(0))


ANNEALED = 2.9, 2.3, 1.7, 1.3, 1.1
# Each program takes an array and a number. The numbers are those of its calls, in turn.
STEADY = {
    "temperature": attention,
    "temperature_in_bfloat16": in_bfloat16(attention),
    "temperature_on_queries": lambda x, t: F.softmax((x / t) @ x.mT * 0.3) @ x,
    "temperature_after_fill": lambda x, t: F.softmax(pg.where(is_earlier(x), x @ x.mT, -1e9) / t) @ x,
    "temperature_after_bias": lambda x, t: F.softmax((x @ x.mT + x[0, :, 0]) / t) @ x,
    "temperature_twice": lambda x, t: (e := pg.exp(x / t - (x / t).max(-1, keepdims=True))) / e.sum(-1, keepdims=True),
    "fill": lambda x, t: F.softmax(pg.where(is_earlier(x), x @ x.mT * 0.3, -t)) @ x,
    "added_fill": lambda x, t: F.softmax(x @ x.mT * 0.3 + pg.where(is_earlier(x), 0.0, -t)) @ x,
    "softcap": lambda x, t: F.softmax(pg.tanh(x @ x.mT / 3 / t) * t) @ x,
    "decoding": lambda x, t: F.softmax(x[:, :1] @ x.mT / t) @ x,
    "checkpoint": pg.checkpoint(attention),
    "eps": norm,
    "eps_after_a_copy": lambda x, t: x / pg.sqrt((x * x).mean(-1, keepdims=True).copy() + t),
    "eps_in_bfloat16": in_bfloat16(norm),
    "called": lambda x, t: F.attention(*[x[None]] * 3, scale=1 / t)[0],
}
PROGRAMS = {name: (f, ANNEALED) for name, f in STEADY.items()} | {
    "temperature_out_of_range": (attention, (1e9, 2e9, 3e9, 2.3, 1.7, 1e-9, 0.4)),
    "negative_scale": (lambda x, t: F.softmax(x @ x.mT * t) @ x, (0.3, 0.4, 0.5, -0.3, 0.0, 0.7)),
    "negative_eps": (norm, (-0.01, -0.02, -0.03, 0.01, 0.0)),
    "gelu": (lambda x, t: 0.5 * x * (1 + pg.erf(x * t)), (0.5, 0.6, 0.65, math.sqrt(0.5), 0.8, math.sqrt(0.5))),
    "mean": (lambda x, t: x / pg.sqrt((x * x).sum(-1, keepdims=True) / t + 0.1), (5.0, 6.0, 7.0, 8.0, 9.0)),
    "offset_of_a_mask": (shifted_mask, (3, 2, 1, 0, 1)),
    "loop": (looped(attention), ANNEALED[:4]),
    "arithmetic": (arithmetic, (2.9, 2.3, 2.0, 1.0)),
    "arithmetic_in_bfloat16": (in_bfloat16(arithmetic), (2.9, 2.3, 0.5)),
    "dropout": (dropped, ANNEALED),
}


def with_gradient(f):
    return lambda x, t: pg.grad(lambda x: pg.sin(f(x, t)).sum())(x)


WAYS = {
    "uncompiled": lambda f: f,
    "compiled": pg.compile,
    "traced_at_each_call": lambda f: pg.compile(lambda x, t: f(x, type(np.asarray(t).item())(t))),
}


@contextlib.contextmanager
def as_in_a_new_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan_cache, "_caches", {})
        patch.setattr(cached, "_tapes", LruCache(64 << 20))
        yield


def values(length=11):
    return np.random.default_rng(length).standard_normal((2, length, 8)).astype(np.float32)


def check(f, way, calls, device):
    with as_in_a_new_process():
        function = WAYS[way](f)
        found = [np.asarray(function(pg.asarray(x, device=device), t)) for x, t in calls]
    for (x, t), result in list(zip(calls, found, strict=True))[1:]:
        with as_in_a_new_process():
            assert result.tobytes() == np.asarray(WAYS[way](f)(pg.asarray(x, device=device), t)).tobytes(), (x.shape, t)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("has_gradient", [False, True], ids=["forward", "grad"])
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(0.5, on=[None])
def test_earlier_numbers_change_no_bits(name, has_gradient, way, on_cpu):
    f, numbers = PROGRAMS[name]
    check(with_gradient(f) if has_gradient else f, way, [(values(), t) for t in numbers], "cpu")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["temperature_in_bfloat16", "temperature_after_fill", "softcap"])
@pytest.mark.sampled(0.1)
def test_earlier_sizes_and_numbers_change_no_bits(name, way, device):
    calls = [(values(length), t) for length, t in zip((19, 21, 23, 29, 20), ANNEALED, strict=True)]
    check(with_gradient(STEADY[name]), way, calls, device)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("root", [lambda n: n, lambda n: n**0.5, math.sqrt], ids=["size", "power", "math"])
@pytest.mark.parametrize("name", ["temperature", "temperature_twice", "eps"])
@pytest.mark.sampled(0.5, on=[None])
def test_nor_does_a_number_that_follows_a_size(name, root, way, on_cpu):
    calls = [(values(length), 1.0) for length in (19, 21, 23, 29, 20)]
    check(lambda x, _: STEADY[name](x, root(x.shape[1])), way, calls, "cpu")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("has_gradient", [False, True], ids=["forward", "grad"])
@pytest.mark.parametrize("name", STEADY)
@pytest.mark.sampled(0.5, on=[None])
def test_a_number_that_keeps_changing_stays_right_and_compiles_nothing(name, has_gradient, way, on_cpu, monkeypatch):
    f = with_gradient(STEADY[name]) if has_gradient else STEADY[name]
    function, x = WAYS[way](f), pg.asarray(values())
    for t in ANNEALED[:3]:
        pg.eval(function(x, t))
    with monkeypatch.context() as patch:
        patch.setattr(stored_executables, "slot_for", lambda *_: None)
        patch.setattr(lower, "lower", lambda *_: pytest.fail("it made another plan"))
        found = [np.asarray(function(x, t)) for t in ANNEALED[3:]]
    with pg.exact():  # Nothing is rewritten.
        assert_allclose(found[-1], f(x, ANNEALED[-1]), atol=0.2 if "bfloat16" in name else 1e-4)


@pytest.mark.parametrize("name", ["temperature", "temperature_after_fill"])
def test_skipping_later_keys_is_right_at_any_temperature(name, on_cpu):
    f, x = with_gradient(STEADY[name]), values(140)
    calls = [(x, t) for t in (2.9, 2.3, 1.7, 0.2, 9e5)]
    check(f, "compiled", calls, "cpu")
    for t in (0.9, 9e5):
        assert_allclose(f(pg.asarray(x), t), f(pg.asarray(x, pg.float64), t), atol=2e-3)


def test_a_replay_follows_a_temperature_with_no_new_trace(on_cpu, monkeypatch):
    function, x = pg.compile(with_gradient(attention)), pg.asarray(values())
    for t in ANNEALED[:3]:
        function(x, t)
    monkeypatch.setattr(Trace, "run", lambda *_: pytest.fail("it traced again"))
    found = [function(x, t) for t in ANNEALED[3:]]
    assert_allclose(found[-1], with_gradient(attention)(x, ANNEALED[-1]), atol=1e-5)


def test_where_unread_work_is_cut_does_not_depend_on_earlier_work(on_cpu, monkeypatch):
    def run():
        y = x
        for _ in range(40):
            y = (y - y.mean(-1, keepdims=True)) / pg.sqrt(y.var(-1, keepdims=True) + 1e-5) * 1.1 + x
        return np.asarray(y).tobytes()

    for module in (backlog, array):
        monkeypatch.setattr(module, "MAX_DEPTH", 100)
    x = pg.asarray(values())
    assert run() == run()


@pytest.mark.parametrize("name", ["temperature", "eps", "checkpoint", "softcap"])
def test_a_cached_backward_pass_gives_the_bits_of_a_new_one(name, on_cpu):
    calls = [(values(length), t) for length, t in [(11, 2.0), (11, 2.0), (13, 2.0), (17, 3.0), (11, 2.0)]]
    check(with_gradient(STEADY[name]), "uncompiled", calls, "cpu")


@pytest.mark.parametrize("way", WAYS)
def test_sums_of_a_moving_slice_do_not_depend_on_earlier_slices(way, on_cpu):
    def sums(x, start):
        rows, columns = x[:, start : start + 40], x[..., start : start + 3]
        return pg.concat([y.reshape(-1) for y in (rows.sum(1), rows.sum((1, 2)), columns.sum(1), rows.mT @ rows)])

    check(sums, way, [(values(70), start) for start in (0, 1, 2, 5, 3, 0)], "cpu")


class Tempered(pg.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = pg.nn.Linear(8, 8), pg.nn.Linear(8, 1)
        self.temperature = 1.0

    def __call__(self, x):
        return self.last(attention(norm(self.first(x), 1e-5), self.temperature))


def test_a_run_with_changing_batches_and_an_annealed_temperature_resumes_bit_for_bit(tmp_path, on_cpu):
    def new_trainer():
        pg.random.seed(0)
        return pg.Trainer(Tempered(), lambda model, x: (model(x) ** 2).mean(), lr=0.1)

    def train(trainer, steps):
        for step in steps:
            rng = np.random.default_rng(step)
            trainer.model.temperature = 3 * 0.9**step
            trainer.step(pg.asarray(rng.standard_normal((3 + step // 2 * 5 % 7, 11, 8)), pg.float32))
        return {name: np.asarray(x).tobytes() for name, x in trainer.model.parameters().items()}

    whole = new_trainer()
    train(whole, range(5))
    whole.save(tmp_path / "trainer")
    wanted = train(whole, range(5, 10))
    with as_in_a_new_process():
        resumed = new_trainer()
        resumed.load(tmp_path / "trainer")
        assert train(resumed, range(5, 10)) == wanted
