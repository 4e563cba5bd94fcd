"""A compiled function gives what the plain one gives, whatever Python state it reads or changes."""

import collections
import contextlib
import contextvars
import cProfile
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import math
import os
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn, optim
from parigrad.tracing import trace_cache
from parigrad.tracing.state import reads

pytestmark = pytest.mark.usefixtures("device")

MODULES = collections, contextvars, dataclasses, enum, functools, itertools, math, random, threading, types, weakref
PRELUDE = {module.__name__: module for module in MODULES} | {"np": np, "pg": pg, "F": F, "nn": nn, "optim": optim}


def module_of(source, name="program", **names):
    module = types.ModuleType(name)
    vars(module).update(PRELUDE | names)
    exec(compile(source, f"<{name}>", "exec"), vars(module))
    return module


def history(source, transform, calls):
    """Calls `f(x)` of a fresh program again and again, after `change(n)`, and lists the results and `state()`."""
    random.seed(0)
    np.random.seed(0)
    pg.random.seed(0)
    program, seen = module_of(source), []
    f = transform(program.f)
    for n in range(calls):
        getattr(program, "change", lambda n: None)(n)
        seen += [f(pg.asarray([1.0, 2.0]) + n), getattr(program, "state", lambda: 0)()]
        seen[-2:] = [np.asarray(x, np.float64).tolist() for x in seen[-2:]]
    return seen


def assert_like_plain(source, calls=5):
    expected = history(source, lambda f: f, calls)
    assert history(source, pg.compile, calls) == expected
    assert expected[0:2] != expected[-2:]


# Each sets up a place, and gives the expression that reads it. The statement `{expression} = value` changes it.
PLACES = {
    "global": ("v = 1", "v"),
    "field": ("class C: pass\nc = C(); c.v = 1", "c.v"),
    "slot": ("class C: __slots__ = ('v',)\nc = C(); c.v = 1", "c.v"),
    "dataclass": ("@dataclasses.dataclass\nclass C: v: object\nc = C(1)", "c.v"),
    "class attribute": ("class C: v = 1", "C.v"),
    "function attribute": ("def g(): pass\ng.v = 1", "g.v"),
    "dict entry": ("d = {'v': 1}", "d['v']"),
    "list item": ("d = [0, 1]; i = 1", "d[i]"),
    "deque item": ("d = collections.deque([0, 1])", "d[1]"),
    "ordered dict": ("d = collections.OrderedDict(v=1)", "d['v']"),
    "user dict": ("d = collections.UserDict(v=1)", "d['v']"),
    "nested": ("c = types.SimpleNamespace(a=[({'b': types.SimpleNamespace(v=1)},)])", "c.a[0][0]['b'].v"),
    "other module": ("other = types.ModuleType('other'); other.v = 1", "other.v"),
    "module's config": ("m = nn.Module(); m.config = types.SimpleNamespace(v=1)", "m.config.v"),
    "module's attribute": ("m = nn.Module(); m.v = 1", "m.v"),
    "module's vars": ("m = nn.Module(); m.v = 1", "vars(m)['v']"),
    "thread-local": ("c = threading.local(); c.v = 1", "c.v"),
    "cached object": ("@functools.cache\ndef c(): return types.SimpleNamespace(v=1)\nc()", "c().v"),
    "weak reference": ("class C: v = 1\nheld = C(); c = weakref.ref(held)", "c().v"),
    "globals()": ("v = 1", "globals()['v']"),
}
VALUES = {
    "float": "n / 4",
    "int": "n",
    "NumPy scalar": "np.float32(n)",
    "array": "pg.asarray([n, 1.0])",
    "NumPy array": "np.float32([n, 1])",
}


@pytest.mark.sampled(1 / 8, on=("webgpu",))
@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("place", PLACES)
def test_a_change_between_calls_is_seen(place, value):
    setup, v = PLACES[place]
    assert_like_plain(f"{setup}\ndef f(x): return x * {v}\ndef change(n):\n global v\n {v} = {VALUES[value]}")


@pytest.mark.sampled(1 / 8, on=("webgpu",))
@pytest.mark.parametrize("start", ["1", "pg.ones(2)"])
@pytest.mark.parametrize("place", PLACES)
def test_a_change_by_the_function_happens_at_each_call(place, start):
    setup, v = PLACES[place]
    f = f"def f(x):\n global v\n {v} = {v} * 2 + {'1' if start == '1' else 'x'}\n return x * {v}"
    assert_like_plain(f"{setup}\n{v} = {start}\n{f}\ndef state(): return {v}", calls=11)


ROUTES = {
    "helper": "def g(x): return x * v\ndef f(x): return g(x)",
    "lambda": "def f(x): return pg.grad(lambda x: (x * x * v).sum())(x)",
    "comprehension": "def f(x): return sum([x * v for _ in range(2)])",
    "generator": "def g(x): yield x * v\ndef f(x): return next(g(x))",
    "method": "class C:\n def g(self, x): return x * v\nf = C().g",
    "callable": "class C:\n def __call__(self, x): return x * v\nf = C()",
    "property": "class C:\n p = property(lambda self: v)\nc = C()\ndef f(x): return x * c.p",
    "__getattr__": "class C:\n def __getattr__(self, name): return v\nc = C()\ndef f(x): return x * c.anything",
    "new instance": "class C:\n def g(self): return v\ndef f(x): return x * C().g()",
    "base class": "class B:\n def g(s): return v\nclass C(B):\n def g(s): return super().g()\nc = C()\n"
    "def f(x): return x * c.g()",
    "partial": "def g(k, x): return x * v * k\nf = functools.partial(g, 2)",
    "decorator": "def wrap(g): return lambda *args: g(*args)\nf = wrap(wrap(lambda x: x * v))",
    "forward": "class M(nn.Module):\n def forward(self, x): return x * v\nf = nn.Sequential(M())",
    "module's own call": "class M(nn.Module):\n def __call__(self, x): return x * v\nf = M()",
    "compiled forward": "class M(nn.Module):\n @pg.compile\n def forward(self, x): return x * v\nf = M()",
    "hook": "f = nn.Identity(); f.register_forward_hook(lambda m, args, y: y * v)",
    "compiled": "g = pg.compile(lambda x: x * v)\ndef f(x): return g(x)",
    "transformed": "f = pg.vmap(pg.checkpoint(pg.grad(lambda x: x * x * v)))",
    "scan": "def f(x): return pg.scan(lambda c, y: (c * v + y, None), x[0], x)[0]",
    "backward rule": "g = pg.custom_vjp(lambda x: x); g.defvjp(lambda x: (x, None), lambda _, ct: (ct * v,))\n"
    "f = pg.grad(lambda x: (g(x) * x).sum())",
    "branch": "def f(x): return x if v > 0.6 else -x",
    "math": "def f(x): return x * math.exp(v)",
    "type test": "def f(x): return x * v if type(v) is float else x",
    "text": "def f(x): return x * len(f'{v}')",
    "NumPy's ufunc": "def f(x): return x * float(np.sqrt(v))",
    "table": "table = {'a': lambda x: x * v}\nkey = 'a'\ndef f(x): return table[key](x)",
    "eval": "def f(x): return x * eval('v')",
    "thread": "def f(x):\n got = []; t = threading.Thread(target=lambda: got.append(g())); t.start(); t.join()\n"
    " return x * got[0]\ndef g(): return v",
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_global_is_seen_by_any_route(route):
    assert_like_plain(f"{ROUTES[route]}\ndef change(n):\n global v\n v = n / 4", calls=6)


PROGRAMS = {
    "closure": "def make():\n v = 1\n def change(n):\n  nonlocal v\n  v = n\n return (lambda x: x * v), change\n"
    "f, change = make()",
    "counter in a closure": "def make():\n n = 0\n def f(x):\n  nonlocal n\n  n += 1\n  return x * n\n return f\n"
    "f = make()",
    "default argument": "def f(x, seen=[]):\n seen.append(1)\n return x * len(seen)",
    "field through self": "class C:\n def f(self, x): return self.g(x)\n def g(self, x): return x * self.v\n"
    "c = C(); f = c.f\ndef change(n): c.v = n",
    "field by name": "c = types.SimpleNamespace(); name = 'v'\ndef f(x): return x * getattr(c, name)\n"
    "def change(n): c.v = n",
    "field that appears": "c = types.SimpleNamespace()\ndef f(x): return x * getattr(c, 'v', 7)\n"
    "def change(n):\n if n == 2: c.v = 1",
    "entry that appears": "d = {}\ndef f(x): return x * d.get('v', 7)\ndef change(n):\n if n == 2: d['v'] = 1",
    "field of a thread": "class C(threading.Thread):\n def f(self, x): return x * getattr(self, name)\nname = 'v'\n"
    "c = C(); f = c.f\ndef change(n): c.v = n",
    "new function attribute": "def g(): pass\ndef f(x):\n g.n = getattr(g, 'n', 0) + 1\n return x * g.n",
    "code replaced": "def g(x): return x\ndef f(x): return g(x)\n"
    "def change(n):\n if n == 2: g.__code__ = (lambda x: -x).__code__",
    "class replaced": "class A(nn.Module): v = 1\nclass B(nn.Module): v = 2\nm = A()\ndef f(x): return x * m.v\n"
    "def change(n):\n if n == 2: m.__class__ = B",
    "structured row": "a = np.zeros(2, [('v', 'f')]); row = a[1]\ndef change(n): a['v'] = n\n"
    "def f(x): return x * row['v']",
    "spawned seeds": "s = np.random.SeedSequence(0)\n"
    "def f(x): return x * np.random.default_rng(s.spawn(1)[0]).random()",
    "config in a module": "class M(nn.Module):\n def forward(self, x):\n  c = self.c\n  return x * c.a * self.c.b\n"
    "f = M(); f.c = types.SimpleNamespace(a=1, b=1)\ndef change(n): setattr(f.c, 'ab'[n % 2], n)",
    "linked list": "last = None\ndef change(n):\n global last\n last = types.SimpleNamespace(next=last)\n"
    "def f(x):\n node = last\n while node: x, node = x * 2, node.next\n return x",
    "set": "s = set()\nchange = s.add\ndef f(x): return x * len(s)",
    "long list": "d = [0] * 500\ndef change(n): d[400] = n\ndef f(x): return x * sum(d)",
    "NumPy array in place": "a = np.zeros(2, np.float32)\ndef change(n): a[0] = n\ndef f(x): return x * a",
    "NumPy array written": "a = np.zeros(2, np.float32)\ndef f(x):\n a[0] += 1\n return x * a\nstate = a.copy",
    "array of names": "a = np.array(['a', 'b'])\ndef change(n): a[0] = 'ab'[n > 1]\n"
    "def f(x): return x * int((a == 'b').sum())",
    "bytes": "a = bytearray(1)\ndef change(n): a[0] = n\ndef f(x): return x * a[0]",
    "function replaced": "def change(n):\n global g\n g = [pg.square, abs, lambda x: x * 3][n % 3]\n"
    "def f(x): return g(x)",
    "method replaced": "class M(nn.Module): pass\nf = M()\n"
    "def change(n): M.forward = (lambda s, x: x) if n < 2 else (lambda s, x: -x)",
    "class counter": "class M(nn.Module):\n n = 0\n def forward(self, x):\n  type(self).n += 1\n  return x * self.n\n"
    "f = M()",
    "sentinel": "class Mode: pass\nA, B = Mode(), Mode()\ndef change(n):\n global mode\n mode = B if n < 2 else A\n"
    "def f(x): return x if mode is A else -x",
    "enum": "E = enum.Enum('E', 'A B')\ndef change(n):\n global e\n e = E(n % 2 + 1)\ndef f(x): return x * e.value",
    "context variable": "c = contextvars.ContextVar('c')\nchange = c.set\ndef f(x): return x * c.get()",
    "flag that is set again": "def f(x):\n global done\n done = True\n return x\n"
    "def change(n):\n global done\n done = n == 1\ndef state(): return done",
    "list of results": "kept = []\ndef f(x):\n kept.append(x.sum())\n return x\ndef state(): return pg.stack(kept)",
    "window": "w = collections.deque(maxlen=2)\ndef f(x):\n w.append(x)\n return sum(w)",
    "iterator": "it = itertools.count()\ndef f(x): return x * next(it)",
    "own generator": "it = (n * n for n in range(99))\ndef f(x): return x * next(it)",
    "loader": "loader = pg.DataLoader(np.arange(8.0), 2, shuffle=True)\ndef f(x): return x * next(iter(loader))",
    "np.random": "def f(x): return x * np.random.beta(2, 2)",
    "random.random": "from random import random\ndef f(x): return x * random()",
    "random.shuffle": "def f(x):\n d = [1, 2, 3, 4]\n random.shuffle(d)\n return x * d[0]",
    "import inside": "def f(x):\n import random as r\n return x * r.random()",
    "NumPy generator": "rng = np.random.default_rng(0)\ndef f(x): return x * rng.normal(size=2).astype('f')",
    "Python generator": "rng = random.Random(0)\ndef f(x): return x * rng.gauss(0, 1)",
    "seed and draw": "def f(x):\n random.seed(1)\n return x * random.random()\nn = itertools.count()\n"
    "def state(): return random.random() if next(n) > 1 else 0",
    "lazy layer": "class M(nn.Module):\n layer = None\n def forward(self, x):\n"
    "  self.layer = self.layer or nn.Linear(2, 2)\n  return self.layer(x).sum() > 0\nf = M()\n"
    "def state(): return f.layer.weight * 1 + next(n)\nn = itertools.count()",
    "assigned argument": "m = nn.Module(); m.last = pg.zeros(2)\ndef f(x):\n y = x * m.last\n m.last = x\n return y",
    "attributes tied": "m = nn.Module()\ndef f(x):\n m.a = m.b = x * 2\n return x\n"
    "def state():\n m.a += 1\n return m.b",
    "shared list": "m = nn.Module(); d = [1]\ndef f(x):\n m.d = d\n return x\ndef state():\n m.d.append(1)\n"
    " return len(d)",
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_with_state_match_the_plain_function(program):
    assert_like_plain(PROGRAMS[program])


def test_state_in_another_module_is_seen(monkeypatch):
    settings = module_of("v = 1\ndef scaled(x): return x * v", "some_settings")
    monkeypatch.setitem(sys.modules, "some_settings", settings)
    monkeypatch.setenv("SOME_SCALE", "1")
    source = "def f(x):\n import some_settings as s\n from some_settings import v\n return x * v + s.v"
    functions = [settings.scaled, module_of(source).f, lambda x: x * int(os.getenv("SOME_SCALE"))]
    compiled = list(map(pg.compile, functions))
    for n in range(4):
        settings.v, os.environ["SOME_SCALE"] = n, str(n)
        assert [f(pg.asarray(2.0)).item() for f in compiled] == [2 * n, 3 * n, 2 * n]


@pytest.mark.parametrize("make", [np.random.default_rng, random.Random, random.SystemRandom])
def test_a_generator_with_no_seed_gives_new_numbers(make):
    f = pg.compile(lambda x: x * make().random())
    assert len({f(pg.asarray(1.0)).item() for _ in range(4)}) == 4


def test_a_step_trains_the_model_that_its_names_now_hold():
    def fold_losses(transform):
        program = module_of(
            "def step(x, y):\n"
            " loss, grads = pg.value_and_grad(lambda m: F.mse_loss(m(x), y))(model)\n"
            " optimizer.step(grads)\n"
            " return loss"
        )
        step, losses, models = transform(program.step), [], []
        pg.random.seed(0)
        for _ in range(3):
            program.model = nn.Linear(2, 1)
            program.optimizer = optim.SGD(program.model.parameters(), lr=0.1)
            losses += [step(pg.eye(2), pg.ones((2, 1))).item() for _ in range(3)]
            models.append(weakref.ref(program.model))
        gc.collect()
        assert [model() is None for model in models] == [True, True, False]
        return losses

    assert fold_losses(pg.compile) == pytest.approx(fold_losses(lambda f: f), rel=1e-5)


class Runner:
    def __init__(self):
        self.settings, self.step, self.history = {"scale": 2.0, "epoch": "first"}, 0, []
        self.rng, self.uses_noise = np.random.default_rng(0), False

    def scaled(self, x):
        settings = self.settings
        return x * settings["scale"] + (self.rng.normal() if self.uses_noise else 0)

    @pg.compile
    def run(self, x):
        logging.getLogger(__name__).debug("running")
        return self.scaled(x) * random.Random(1).randint(1, 1)

    def fit(self):
        for self.step in range(5):
            self.settings["epoch"] = f"epoch {self.step}"
            self.history.append(self.run(pg.asarray(1.0)).item() + 0 * self.rng.normal() + 0 * random.random())


def test_state_that_the_function_does_not_read_causes_no_trace(traces):
    (runner := Runner()).fit()
    assert (runner.history, len(traces)) == ([2] * 5, 1)


class Experiment(Runner):
    def __init__(self):
        super().__init__()
        self.layer = Configured(self)

    @contextlib.contextmanager
    def timed(self):
        yield self.uses_noise

    def scaled(self, x):
        with self.timed():
            return self.layer(super().scaled(x)) * getattr(self, "weight", 1.0)


class Configured(nn.Module):
    def __init__(self, owner):
        self.owner = owner

    def forward(self, x):
        return x * self.owner.settings["scale"] / 2


def test_nor_does_it_through_base_classes_decorators_and_modules(traces):
    for _ in range(100):  # Python rewrites the code that it runs often.
        Experiment().scaled(pg.asarray(1.0))
    (experiment := Experiment()).fit()
    assert (experiment.history, len(traces)) == ([2] * 5, 1)


def test_a_patch_to_one_of_our_layers_is_seen(monkeypatch):
    f = pg.compile(nn.ReLU())
    assert f(pg.asarray(-1.0)).item() == 0
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x * 2)
    assert f(pg.asarray(-1.0)).item() == -2


@pytest.mark.parametrize("make", [pg.ones, np.ones])
def test_an_argument_that_is_also_reached_by_name_is_one_object(make):
    state = {"w": make(2), "n": 0}

    @pg.compile
    def f(given):
        state["n"] += 1
        return pg.asarray(given["w"]) * given["n"] * (given is state)

    assert [f(state).tolist() for _ in range(3)] == [[1, 1], [2, 2], [3, 3]]


def test_a_numpy_argument_whose_values_are_needed_is_given_as_it_is():
    calls, batch = [], Batch(np.float32([4, 9]))
    f = pg.compile(lambda x, batch, n: calls.append(n) or x * math.sqrt(batch.x[n]))
    assert [f(pg.ones(()), batch, n).item() for n in (0, 1, 0)] == [2, 3, 2]
    batch.x[0] = 16
    assert (f(pg.ones(()), batch, 0).item(), calls) == (4, [0, 1, 0, 0])


def test_copies_of_an_array_that_keeps_changing_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(trace_cache, "_MAX_IDLE_BYTES", 3000)
    buffer = np.zeros(256, np.float32)
    f = pg.compile(lambda x: x * buffer[0])
    for buffer[0] in range(8):
        assert f(pg.ones(())).item() == buffer[0]
    assert [len(variants) for variants in f._cache.variants.values()] == [3]


def test_a_change_that_settles_costs_one_more_trace(traces):
    cache = {}
    f = pg.compile(lambda x: x * cache.setdefault("first", x + 1))
    assert [f(pg.asarray(float(n))).item() for n in (1, 2, 3, 4)] == [2, 4, 6, 8]
    assert len(traces) == 2


def test_a_function_is_replayed_again_once_its_state_has_settled(traces):
    program = module_of("n = 0\ndef f(x):\n global n\n n = min(n + 1, 12)\n return x * n")
    f, x = pg.compile(program.f), pg.asarray(1.0)
    assert [f(x).item() for _ in range(60)] == [min(n, 12) for n in range(1, 61)]
    assert len(traces) < 40


USES = {
    "product": lambda x, v: x * v,
    "formula": lambda x, v: (1 - v) * x + min(1.0, v / 50) ** 2,
    "narrow": lambda x, v: (x.astype(pg.bfloat16) * v > v).astype(pg.float32) + x.astype(pg.float16) / v,
    "clip": lambda x, v: pg.where(x > v, pg.clip(x, -v, v), pg.full(x.shape, v) + pg.asarray(v)),
    "dropout": lambda x, v: F.dropout(x, v, key=pg.random.key(0)),
    "slope": lambda x, v: F.leaky_relu(x - 1, v),
    "loop": lambda x, v: pg.scan(lambda c, y: (c * v + y, None), x[0], x)[0],
    "gradient": lambda x, v: pg.grad(lambda x: pg.checkpoint(lambda x: pg.tanh(x * v))(x).sum())(x),
    "clipped norm": lambda x, v: optim.clip_grad_norm({"x": x}, v)[0]["x"],
    "exp": lambda x, v: x * math.exp(-v),
    "power": lambda x, v: x**v,
    "smoothing": lambda x, v: F.cross_entropy(x[None], pg.asarray([1]), label_smoothing=v),
    "attention": lambda x, v: F.attention(x.reshape(1, 2, 1, 2) * v, *[x.reshape(1, 2, 1, 2)] * 2),
    "temperature": lambda x, v: F.sample(x[None], temperature=v, key=pg.random.key(0)),
    "noise": lambda x, v: pg.random.uniform((4,), -v, v, key=pg.random.key(0)),
}
REPLAYED = "product", "formula", "narrow", "clip", "dropout", "slope", "loop", "gradient", "clipped norm"


@pytest.mark.parametrize("kind", [float, np.float32])
@pytest.mark.parametrize("use", USES)
def test_a_float_that_keeps_changing_compiles_nothing(use, kind, traces):
    f, x = pg.compile(USES[use]), pg.asarray([0.25, 0.5, 1.0, 2.0])
    values = [kind(0.11 + n / 17) for n in range(12)]
    found = [f(x, v) for v in values[:4]]
    compiled, traced = pg.stats().kernels_compiled, len(traces)
    found += [f(x, v) for v in values[4:]]
    assert pg.stats().kernels_compiled == compiled
    assert use not in REPLAYED or kind is not float or len(traces) == traced
    for v, result in zip(values, found, strict=True):
        np.testing.assert_allclose(result.numpy(), USES[use](x, v).numpy(), rtol=2e-6)


def test_a_rate_that_the_step_sets_and_a_weight_that_a_trainer_reads_are_inputs(traces):
    program = module_of("def loss(model, x): return beta * model(x).sum()")
    models = [nn.Linear(1, 1, bias=False) for _ in range(2)]
    optimizers = [optim.SGD(model.parameters(), lr=1.0) for model in models]
    trainer = pg.Trainer(models[0], program.loss, optimizer=optimizers[0], max_grad_norm=None)

    @pg.compile
    def step(lr):
        optimizers[1].lr = lr
        optimizers[1].step({"weight": pg.ones((1, 1))})

    starts = [model.weight.item() for model in models]
    for n in range(16):
        program.beta = n / 8
        trainer.step(pg.ones(1))
        step(n / 8)
    assert [start - model.weight.item() for start, model in zip(starts, models, strict=True)] == pytest.approx([15, 15])
    assert (optimizers[1].lr, optimizers[1].param_groups[0]["lr"], len(traces)) == (15 / 8, 15 / 8, 6)


def test_a_number_that_is_an_input_is_still_a_plain_number_to_everyone(traces):
    model = nn.Module()

    @pg.compile
    def f(x, step):
        model.seen = step + 1
        return {"y": x * step if step % 2 else x, "half": step / 2}

    for step in range(12):
        result = f(pg.asarray(1.0), step)
        assert (result["y"].item(), result["half"], model.seen) == (step if step % 2 else 1, step / 2, step + 1)
        assert (type(result["half"]), type(model.seen)) == (float, int)
    assert len(traces) <= 7  # The first call, then for each branch a plain trace and one or two with a symbol.


def test_an_error_in_a_formula_is_raised_as_by_the_plain_function():
    f = pg.compile(lambda x, v: x * (1 / v))
    assert [f(pg.asarray(1.0), v).item() for v in (1.0, 2.0, 4.0)] == [1, 0.5, 0.25]
    with pytest.raises(ZeroDivisionError):
        f(pg.asarray(1.0), 0.0)
    assert f(pg.asarray(1.0), 8.0).item() == 0.125


@dataclasses.dataclass
class Batch:
    x: object
    scale: float = 1.0
    parent: object = None

    def scaled(self):
        return self.x * self.scale


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    total: object
    parts: tuple


class Attributes(dict):
    __getattr__ = dict.__getitem__


def test_dataclasses_are_trees(traces):
    f = pg.compile(lambda batch: Result(batch.scaled().sum(), (batch.x, "text")))
    for n in range(3):
        result = f(Batch(pg.full(2, float(n)), 2.0))
        assert (type(result), result.total.item(), result.parts[0].tolist()) == (Result, 4 * n, [n, n])
    assert len(traces) == 1
    gradient = pg.grad(lambda batch: batch.scaled().sum())(Batch(pg.asarray([1.0, 2.0]), 3.0))
    assert (type(gradient), gradient.x.tolist(), gradient.scale.item()) == (Batch, [3, 3], 3)
    assert pg.vmap(Batch.scaled, in_axes=(Batch(0, None),))(Batch(pg.ones(2), 3.0)).tolist() == [3, 3]
    loop = Batch(pg.ones(2))
    loop.parent = loop
    assert pg.compile(lambda batch: batch.parent.x + batch.x)(loop).tolist() == [2, 2]


@pytest.mark.parametrize(
    "make", [Attributes, collections.OrderedDict, collections.UserDict, functools.partial(collections.defaultdict, int)]
)
def test_mappings_keep_their_classes(make, traces):
    f = pg.compile(lambda d: (type(d).__name__, make(y=d["x"] * 2)))
    for n in (1, 2):
        name, result = f(given := make(x=pg.asarray(n)))
        assert (name, type(result), result["y"].item()) == (type(given).__name__, type(given), 2 * n)
    assert len(traces) == 1


def test_changes_to_arguments_reach_the_caller():
    @pg.compile
    def f(table, log, batch, values):
        table["w"] = table["w"] - 1
        log.append(batch.x)
        batch.scale *= 2
        values += 1

    table, log, batch, values = {"w": pg.zeros(())}, [], Batch(pg.ones(2)), np.zeros(2, np.float32)
    for n in (1, 2, 3):
        f(table, log, batch, values)
        assert (table["w"].item(), len(log), batch.scale, values.tolist()) == (-n, n, 2**n, [n, n])
    assert all(x is batch.x for x in log)


def test_a_changed_argument_that_is_returned_is_the_callers_own():
    def f(state):
        state["w"] = state["w"] + 1
        return state["w"] * 2, state

    state = {"w": pg.zeros(())}
    doubled, returned = pg.compile(f)(state)
    assert returned is state and (doubled.item(), state["w"].item()) == (2, 1)


def test_a_numpy_argument_that_is_written_and_read_by_name_is_one_array():
    values = np.ones(2, np.float32)
    f = pg.compile(lambda x: (x.__imul__(2), pg.asarray(values).sum())[1])
    assert [f(values).item() for _ in range(3)] == [4, 8, 16]


def test_any_object_may_be_returned():
    f = pg.compile(lambda x: (types.SimpleNamespace(y=x * 2), np.zeros(1), pg.vjp(pg.square, x)[1]))
    results = [f(pg.asarray(float(n))) for n in (1, 2, 3)]
    assert [(box.y.item(), pull(1.0)[0].item()) for box, _, pull in results] == [(2, 2), (4, 4), (6, 6)]
    assert results[0][1] is not results[1][1]


@pytest.mark.parametrize("calls", [0, 12], ids=["watched", "not watched"])
def test_an_error_leaves_no_array_without_a_value(calls):
    program = module_of("h = pg.zeros(())\ndef f(x, fails):\n global h\n h = h + x\n if fails: raise KeyError")
    f, x = pg.compile(program.f), pg.ones(())
    for _ in range(calls):
        f(x, 0)
    with pytest.raises(KeyError):
        f(x, 1)
    assert program.h.item() == (calls + 1 if calls else 0)


def test_state_too_large_to_check_is_still_seen(monkeypatch):
    monkeypatch.setattr(reads, "MAX_BYTES", 4)
    assert_like_plain(PROGRAMS["NumPy array in place"])
    monkeypatch.setattr(reads, "MAX_READS", 2)
    assert_like_plain(PROGRAMS["window"])


@pytest.mark.parametrize("profiles", [False, True])
def test_state_is_seen_under_a_debugger_and_a_profiler(profiles):
    earlier, hook, profiler = sys.gettrace(), lambda *args: None, cProfile.Profile()
    sys.settrace(hook)
    try:
        if profiles:
            profiler.enable()
        assert_like_plain(PROGRAMS["field through self"])
        assert sys.gettrace() is hook
    finally:
        profiler.disable()
        sys.settrace(earlier)


def test_explain_and_check_change_no_python_state(capsys):
    program = module_of(
        "n, kept, h = 0, [], pg.ones(2)\n"
        "def f(x):\n global n, h\n n += 1\n kept.append(h := h * x * np.random.rand())\n return h"
    )
    np.random.seed(0)
    pg.explain(program.f, pg.ones(2), code=False)
    assert "runs again at each call, and reuses the plan, for as long as it changes n" in capsys.readouterr().out
    assert pg.check(program.f, pg.ones(2), grad=True).ok
    assert (program.n, program.kept, program.h.tolist()) == (0, [], [1, 1])
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_explain_names_what_changes_between_calls(capsys):
    program = module_of("def f(x): return x * rate\ndef g(x): return x * math.exp(rate)")
    compiled = pg.compile(program.f), pg.compile(program.g)
    for program.rate in (0.1, 0.2, 0.3, 0.4):
        pg.eval([f(pg.ones(2)) for f in compiled])
    for f, words in zip(compiled, ("rate may change, as inputs", "because rate kept changing"), strict=True):
        pg.explain(f, pg.ones(2), code=False)
        assert words in capsys.readouterr().out
