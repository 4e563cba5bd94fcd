"""An array that a module first gets inside `forward` is a constant, unless it comes from `nn.Parameter`."""

import copy
import functools
import inspect
import pickle

import pytest

import parigrad as pg
from parigrad import nn, optim

pytestmark = pytest.mark.usefixtures("device")
compiled_or_not = pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["plain", "compiled"])


class Masked(nn.Module):
    """The weight times a mask of ones. Each subclass caches the mask in another way."""

    def __init__(self):
        self.weight = pg.ones(2)

    def forward(self, x):
        return x * self.weight * self.cached_mask()

    def cached_mask(self):
        if not hasattr(self, "mask"):
            self.mask = pg.ones(2)
        return self.mask


class FromNone(Masked):
    def __init__(self):
        self.weight, self.pair = pg.ones(2), None

    def cached_mask(self):
        if self.pair is None:
            self.pair = pg.ones(2), pg.arange(2)
        return self.pair[0]


class InDict(Masked):
    def __init__(self):
        self.weight, self.masks = pg.ones(2), {}

    def cached_mask(self):
        return self.masks.setdefault(2, pg.ones(2))


class InNewList(Masked):
    def cached_mask(self):
        if not hasattr(self, "masks"):
            self.masks = []
            self.masks.append(pg.ones(2))
        return self.masks[0]


class InLongList(Masked):
    def __init__(self):
        self.weight, self.items = pg.ones(2), [None] * 1100

    def cached_mask(self):
        if self.items[-1] is None:
            self.items.append(pg.ones(2))
        return self.items[-1]


class InChild(Masked):
    def __init__(self):
        self.weight, self.helpers = pg.ones(2), [nn.Identity()]
        self.helpers[0].tables = {"masks": [None]}

    def cached_mask(self):
        if (masks := self.helpers[0].tables["masks"])[0] is None:
            masks[0] = pg.ones(2)
        return masks[0]


class Precompiled(InDict):
    @pg.compile
    def forward(self, x):
        return x * self.weight * self.cached_mask()


class Mixin:
    def forward(self, x):
        return x * self.weight * self.cached_mask()


class Mixed(Mixin, InDict):
    pass


class Checkpointed(Masked):
    def forward(self, x):
        return pg.checkpoint(super().forward)(x)


def train(model, call, wrap=lambda f: f):
    optimizer = optim.SGD(model.parameters(), lr=0.25)
    step = wrap(lambda x: optimizer.step(pg.grad(lambda _: call(x).sum())(model)))
    for _ in range(3):
        step(pg.ones(2))


@compiled_or_not
@pytest.mark.parametrize("method", ["__call__", "forward"])
@pytest.mark.parametrize(
    "kind", [Masked, FromNone, InDict, InNewList, InLongList, InChild, Precompiled, Mixed, Checkpointed]
)
def test_a_cached_mask_is_neither_trained_nor_saved(kind, method, wrap):
    model = kind()
    train(model, getattr(model, method), wrap)
    assert list(model.parameters()) == list(model.state_dict()) == ["weight"]
    assert (model.cached_mask().tolist(), model.weight.tolist()) == ([1, 1], [0.25, 0.25])


@pytest.mark.parametrize("kind", [Masked, InDict])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
def test_it_stays_a_constant_in_a_copy_and_under_a_trainer(clone, kind):
    model = kind()
    model(pg.ones(2))
    trainer = pg.Trainer(twin := clone(model), lambda m, x: m(x).sum(), lr=0.1)
    for _ in range(2):
        trainer.step(pg.ones(2))
    assert twin.cached_mask().tolist() == [1, 1] != twin.weight.tolist()


def test_a_cache_follows_a_cast_and_is_loaded_only_if_it_is_given_and_fits():
    used, fresh = Masked(), Masked()
    used(pg.ones(2))
    fresh.load_state_dict(used.state_dict())
    used.load_state_dict(fresh.state_dict())
    for mask in (pg.zeros(2), pg.ones(5)):
        used.load_state_dict(fresh.state_dict() | {"mask": mask})
        assert used.mask.tolist() == [0, 0]
    assert used.to(pg.bfloat16).mask.dtype is pg.bfloat16


class Lazy(nn.Module):
    def __init__(self):
        self.first, self.mixed, self.listed = nn.Linear(2, 2), [pg.ones(2)], nn.ParameterList()
        self.clipped, self.table = pg.ones(2), {}

    def forward(self, x):
        if not hasattr(self, "gain"):
            self.gain, self.layer = nn.Parameter(pg.ones(2)), Masked()
            self.register_parameter("shift", pg.zeros(2))
            self.register_buffer("count", pg.zeros(2))
            self.table.update(constant=pg.ones(2), learnt=nn.Parameter(pg.ones(2)))
            self.mixed.append(pg.ones(2))
            self.listed.append(pg.ones(2))
        self.clipped, self.alias, self.last_input = self.clipped.clip(-1, 1), self.first.weight, x
        return self.layer(x) * self.gain


@compiled_or_not
def test_what_is_meant_as_a_parameter_is_one(wrap):
    model = Lazy()
    call = wrap(model)
    for _ in range(2):
        call(pg.ones(2))
    expected = {"first.weight", "first.bias", "mixed.0", "listed.0", "clipped", "table.learnt", "gain", "shift"}
    assert set(model.parameters()) == expected | {"layer.weight"}
    assert set(model.state_dict()) == {*model.parameters(), "count"}


def test_outside_forward_a_cache_may_be_reset_or_made_a_parameter():
    model = Masked()
    model(pg.ones(2))
    model.mask, model.extra = pg.zeros(2), pg.ones(2)
    assert list(model.parameters()) == ["weight", "extra"]
    model.mask = nn.Parameter(model.mask)
    assert list(model.parameters()) == ["weight", "mask", "extra"]
    del model.mask
    model(pg.ones(2))
    assert list(model.parameters()) == ["weight", "extra"]


def test_what_hooks_and_an_own_call_method_keep_is_no_parameter():
    class Called(nn.Module):
        def __call__(self, x):
            self.seen = x
            return x

    model = nn.Sequential(nn.Linear(2, 2, bias=False), Called())
    model[0].outputs = []
    model[0].register_forward_hook(lambda layer, args, output: layer.outputs.append(output))
    model[0].register_forward_pre_hook(lambda layer, args: setattr(layer, "input", args[0]))
    model[1](model[0](pg.ones(2)))
    assert list(model.parameters()) == ["0.weight"] and len(list(model.buffers())) == 2


def test_a_forward_that_fails_leaves_its_cache_a_constant_and_later_assignments_parameters():
    class Failing(InDict):
        def forward(self, x):
            return super().forward(x) @ pg.ones(3)

    model = Failing()
    with pytest.raises(pg.ShapeError):
        model(pg.ones(2))
    model.extra = pg.ones(2)
    assert (list(model.parameters()), list(model.masks)) == (["weight", "extra"], [2])
    assert list(inspect.signature(model.forward).parameters) == ["x"]


def test_a_container_that_comes_after_the_first_call_is_watched_too():
    class Recording(nn.Module):
        def forward(self, x):
            getattr(self.inner, "seen", []).append(x)

    model = Recording()
    model.inner = nn.Identity()
    model(pg.ones(2))
    model.inner.seen = []
    model(pg.ones(2))
    assert (len(model.inner.seen), len(model.parameters())) == (1, 0)


def test_a_constructor_may_run_forward_to_learn_a_size():
    class Probing(Masked):
        def __init__(self):
            super().__init__()
            self.bias = pg.zeros(self.forward(pg.ones(2)).shape)

    assert list(Probing().parameters()) == ["weight", "bias"]


@pytest.mark.parametrize("transform", [lambda f: f, pg.compile], ids=["plain", "compiled"])
def test_a_cached_property_and_a_cache_that_the_loss_fills_are_not_trained(transform, device):
    class Masked(nn.Module):
        def __init__(self):
            self.weight = pg.ones(2)

        @functools.cached_property
        def mask(self):
            return pg.ones(2)

        def loss(self):
            self.table = getattr(self, "table", pg.ones(2))
            return (self.weight * self.mask * self.table).sum()

    model, gradient = Masked(), transform(pg.grad(Masked.loss))
    assert [list(gradient(model)) for _ in range(3)] == [["weight"]] * 3
    assert list(model.state_dict()) == ["weight"]
