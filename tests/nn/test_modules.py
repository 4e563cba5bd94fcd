"""Modules and optimizers, alone and in a GPT's training loop."""

import copy
import gc
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn, optim
from parigrad.models.gpt import GPT, GPTConfig, next_token_loss
from parigrad.runtime.loaded_executable import LoadedExecutable

pytestmark = pytest.mark.usefixtures("device")


class Tied(nn.Module):
    def __init__(self):
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
        self.second.weight = self.first.weight
        self.extras = [{"gain": pg.ones(2)}]
        self.register_buffer("mean", pg.zeros(2))
        self.register_buffer("scratch", pg.zeros(2), persistent=False)
        self.count = pg.asarray(0)


def values(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def test_parameters_are_live_and_hold_a_tied_weight_once():
    model = Tied()
    parameters = model.parameters()
    assert list(parameters) == ["extras.0.gain", "first.weight", "first.bias"]
    assert set(model.state_dict()) == {*parameters, "second.weight", "mean", "count"}
    model.freeze("second", "*.gain")
    assert list(parameters) == ["first.bias"]
    model.unfreeze("first.weight")
    assert list(parameters) == ["first.weight", "first.bias"]


def test_loading_and_casting_keep_identities_and_leave_snapshots_alone():
    model, other = Tied(), Tied()
    weight, snapshot, before = model.first.weight, model.state_dict(), values(model.state_dict())
    model.load_state_dict(other.state_dict())
    model.to(pg.float64)
    assert model.first.weight is model.second.weight is weight
    assert (weight.dtype, model.count.dtype) == (pg.float64, pg.int64)
    assert (values(model.state_dict()), values(snapshot)) == (values(other.state_dict()), before)


@pytest.mark.parametrize("name", ["first.weight", "second.weight"])
def test_an_edit_to_either_entry_of_a_tied_weight_is_loaded(name):
    model = Tied()
    model.load_state_dict(model.state_dict() | {name: pg.eye(2)})
    assert model.first.weight.tolist() == [[1, 0], [0, 1]]


def test_a_failed_load_changes_nothing():
    model = Tied()
    before = values(model.state_dict())
    with pytest.raises(pg.ShapeError, match="first.bias"):
        model.load_state_dict(Tied().state_dict() | {"first.bias": pg.ones(3)})
    with pytest.raises(pg.ArgumentError, match="unexpected"):
        model.load_state_dict(Tied().state_dict() | {"other": pg.ones(3)})
    assert values(model.state_dict()) == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_model_and_its_optimizer_trains_apart(clone):
    model = Tied()
    before = values(model.state_dict())
    twin, optimizer = clone((model, optim.AdamW(model.parameters())))
    optimizer.step({"first.weight": pg.ones((2, 2))})
    assert twin.first.weight is twin.second.weight
    assert values(model.state_dict()) == before != values(twin.state_dict())


def test_a_restored_optimizer_continues_exactly():
    first, second = ({"w": pg.ones(2)} for _ in range(2))
    original, restored = (optim.AdamW(x, optim.linear(0.1, 10)) for x in (first, second))
    original.step({"w": pg.asarray([1.0, -2.0])})
    restored.load_state_dict(original.state_dict())
    second["w"][...] = first["w"]
    for optimizer in (original, restored):
        optimizer.step({"w": pg.ones(2)})
    assert (values(first), restored.step_count) == (values(second), 2)


@pytest.mark.parametrize("bad", [lambda: pg.ones(3), lambda: 1.0])
def test_a_bad_gradient_updates_nothing(bad):
    parameters = {"a": pg.ones(2), "b": pg.ones(2)}
    optimizer = optim.AdamW(parameters)
    with pytest.raises(pg.Error, match="gradient of 'b'"):
        optimizer.step({"a": pg.ones(2), "b": bad()})
    assert (parameters["a"].tolist(), optimizer.step_count) == ([1, 1], 0)


def test_schedules_warm_up_fall_and_stay():
    steps = 0, 1, 2, 3, 6, 99
    assert_allclose([optim.linear(1, 6, 2, 0.2)(step) for step in steps], [0.5, 1, 1, 0.8, 0.2, 0.2])
    assert_allclose([optim.cosine(1, 6, 2)(step) for step in steps], [0.5, 1, 1, 0.5 + 0.5**1.5, 0, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Module()(1), "forward"),
        (lambda: nn.Sequential([nn.ReLU()]), "Unpack"),
        (lambda: nn.Sequential(nn.ReLU())[1], "out of range"),
        (lambda: nn.Linear(2, 3)(pg.ones(3)), "do not fit"),
        (lambda: nn.LayerNorm(2)(pg.ones(3)), "must end in"),
        (lambda: Tied().freeze("third"), "no parameter matches"),
        (lambda: Tied().to(pg.int32), "float dtype"),
        (lambda: F.embedding(pg.asarray([0]), pg.ones((2, 2)), padding_idx=2), "padding_idx"),
        (lambda: F.cross_entropy(pg.ones((2, 3, 4)), pg.zeros((2, 3), pg.int64)), "axis 1"),
        (lambda: optim.AdamW([pg.ones(2)]), "named arrays"),
        (lambda: optim.AdamW({}), "no parameters"),
        (lambda: optim.AdamW({"w": pg.ones(2)}, lr=-1), "lr must be"),
        (lambda: optim.AdamW([{"params": {"w": pg.ones(2)}, "rate": 1}]), "unknown keys"),
        (lambda: optim.SGD({"w": pg.ones(2)}).step({"v": pg.ones(2)}), "named like"),
        (lambda: optim.clip_grad_norm(Tied().parameters(), 1), "must be arrays"),
        (lambda: GPTConfig(width=10, heads=4), "multiple of the heads"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(pg.Error, match=message):
        call()


def training(transform):
    pg.random.seed(0)
    model = GPT(GPTConfig(layers=2, width=32, heads=2, context=16, vocabulary=32))
    optimizer = optim.AdamW(model.parameters(), optim.cosine(1e-2, 20, 2))
    rng = np.random.default_rng(0)

    @transform
    def step(tokens):
        loss, grads = pg.value_and_grad(next_token_loss)(model, tokens[:, :-1], tokens[:, 1:])
        optimizer.step(optim.clip_grad_norm(grads, 1.0)[0])
        return loss

    return lambda: step(pg.asarray(rng.integers(0, 8, (4, 17)))).item()


@pytest.mark.sampled(0)
def test_training_gives_the_same_losses_compiled_or_not_and_settles():
    runs = []
    for step in (training(lambda f: f), training(pg.compile)):
        losses = [step() for _ in range(4)]
        gc.collect()
        early = pg.stats()
        losses += [step() for _ in range(8)]
        assert (pg.stats().kernels_compiled, pg.stats().live_bytes) == (early.kernels_compiled, early.live_bytes)
        runs.append(losses)
    assert_allclose(*runs, rtol=1e-5)
    assert runs[0][-1] < 0.75 * runs[0][0]


@pytest.mark.parametrize("dtype", [None, pg.bfloat16])
def test_a_compiled_step_is_one_native_segment(monkeypatch, dtype):
    step, run, segments = training(pg.compile), LoadedExecutable.run, []
    with pg.autocast(dtype):
        step()
        fallbacks = pg.stats().host_fallbacks
        monkeypatch.setattr(
            LoadedExecutable, "run", lambda x, *args: segments.extend(x.commands.segments) or run(x, *args)
        )
        step()
    assert (len(segments), pg.stats().host_fallbacks) == (1, fallbacks)
