"""Copies of what trains, and the settings and random stream that come back with saved state."""

import copy
import pickle

import numpy as np
import pytest

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn, optim

pytestmark = pytest.mark.usefixtures("device")
clones = pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


def loss_fn(model, x):
    return F.mse_loss(model(x), x)


def values(arrays):
    return {name: x.tolist() for name, x in arrays.items()}


class Experiment:
    def __init__(self, **settings):
        self.model = nn.Linear(3, 3)
        self.trainer = pg.Trainer(self.model, self.loss, **settings)

    def loss(self, _, x):
        return loss_fn(self.model, x)


@clones
@pytest.mark.parametrize("accumulated", [1, 2])
def test_a_copy_of_a_trainer_goes_on_alike_and_apart(clone, accumulated):
    trainer = Experiment(lr=optim.cosine(0.1, 10), grad_accum_steps=accumulated).trainer
    trainer.capture_forward(lambda: trainer.model(pg.asarray(X)))
    for _ in range(3):
        trainer.step(X)
    twin, before = clone(trainer), values(trainer._state())
    history = [twin.step(X) for _ in range(3)]
    assert values(trainer._state()) == before != values(twin._state())
    assert [trainer.step(X) for _ in range(3)] == history
    assert values(trainer._state()) == values(twin._state())
    assert (trainer.graphs_captured, twin.graphs_captured) == ((True, False), (False, False))


@clones
@pytest.mark.parametrize("make", [optim.AdamW, optim.SGD, optim.Muon])
def test_a_copy_of_an_optimizer_has_its_own_schedules_and_groups(clone, make):
    parameters = {"a": pg.ones((2, 2)), "b": pg.ones(2, pg.bfloat16)}
    groups = [{"params": {"a": parameters["a"]}}, {"params": {"b": parameters["b"]}, "lr": optim.linear(0.5, 4)}]
    optimizer = make(groups, lr=optim.cosine(0.1, 10, 2))
    grads = {name: pg.ones_like(x) for name, x in parameters.items()}
    pg.compile(optimizer.step)(grads)
    assert len(optimizer.param_groups) == 2
    copied, twin = clone((parameters, optimizer))
    for each in (optimizer, twin):
        each.step(grads)
    assert values(copied) == values(parameters)
    twin.lr = 0.0
    assert [x.param_groups[0]["lr"] for x in (twin, optimizer)] == [0, optim.cosine(0.1, 10, 2)]


class Hooked(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.calls, self.handle = 0, self.register_forward_hook(self.doubled)
        self.register_forward_pre_hook(negated)

    def doubled(self, module, args, output):
        self.calls += 1
        return 2 * output


def negated(module, args):
    return -args[0]


@clones
def test_a_copy_of_a_module_has_its_own_hooks(clone):
    model, x = Hooked(), pg.asarray(X)
    twin = clone(model)
    hooked = twin(x).tolist()
    assert (model.calls, twin.calls) == (0, 1)
    twin.handle.remove()
    assert model(x).tolist() == hooked == (2 * twin(x)).tolist()


@clones
def test_a_copy_of_a_loader_goes_on_from_the_same_epoch(clone, device):
    loader = pg.DataLoader(pg.arange(20), 20, shuffle=True, device=device)
    running = iter(loader)
    twin = clone(loader)
    (second,), (twins,) = loader, twin
    assert twins.tolist() == second.tolist() != next(running).tolist()


@pytest.mark.parametrize("part", ["model", "optimizer"])
def test_a_write_to_a_state_dict_is_loaded_or_reported(part):
    owner = getattr(Experiment().trainer, part)

    def halved():
        state = owner.state_dict()
        for name, array in state.items():
            if name.startswith(("weight", "bias")) and array.ndim:
                array *= 0.5
        return state

    expected = values(halved())
    owner.load_state_dict(halved())
    assert values(owner.state_dict()) == expected
    nn.Linear(3, 3, bias=False).load_state_dict(halved(), strict=False)
    assert (pg.ones(1) + 1).item() == 2
    with pytest.raises(pg.LostWriteError, match="load_state_dict"):
        halved()
        (pg.ones(1) + 1).item()


def grouped(make=optim.AdamW, own=None, **settings):
    return make([{"params": {"a": pg.ones(2)}}, {"params": {"b": pg.ones(2)}, **(own or {})}], **settings)


def settings_of(optimizer):
    return [{name: x for name, x in group.items() if name != "params"} for group in optimizer.param_groups]


def test_changed_settings_come_back_from_a_file(tmp_path):
    saved, loaded = (grouped(own={"eps": 0.5}) for _ in range(2))
    saved.lr, saved.betas, saved.amsgrad = 0.001234, (0.5, 0.75), True
    saved.param_groups[1].update(lr=1 / 3, weight_decay=0)
    del saved.param_groups[1]["eps"]
    pg.save(tmp_path / "state", saved.state_dict())
    loaded.load_state_dict(pg.load(tmp_path / "state"))
    assert (loaded.lr, loaded.betas, settings_of(loaded)) == (0.001234, (0.5, 0.75), settings_of(saved))
    loaded.lr = 0.5
    assert [group["lr"] for group in loaded.param_groups] == [0.5, 1 / 3]


def test_a_compiled_step_takes_loaded_settings_with_the_moments_that_they_need():
    first, second = ({"w": pg.zeros(1)} for _ in range(2))
    saved, loaded = optim.SGD(first, lr=np.float32(0.1), momentum=np.float32(0.9), dampening=0.3), optim.SGD(second)
    step, grads = pg.compile(loaded.step), {"w": pg.ones(1)}
    step(grads)
    saved.step(grads)
    loaded.load_state_dict(saved.state_dict())
    second["w"][...] = first["w"]
    step(grads)
    saved.step(grads)
    assert first["w"].item() == second["w"].item() == pytest.approx(-0.26)


def halving(step):
    return 0.5**step


SHORT, LONG = optim.cosine(0.1, 10), optim.cosine(0.1, 20)


@pytest.mark.parametrize("in_group", [False, True], ids=["default", "group"])
@pytest.mark.parametrize(
    ("rates_saved", "rate_given", "expected"),
    [
        ([0.1], 0.2, 0.1),
        ([0.1], LONG, LONG),
        ([SHORT], LONG, LONG),
        ([SHORT], 0.2, SHORT),
        ([0.1, SHORT], halving, halving),
        ([SHORT, 0.001], SHORT, 0.001),
        ([halving, 0.001], halving, 0.001),
        ([SHORT, LONG], SHORT, LONG),
        ([halving], halving, halving),
        ([0.1, halving], halving, halving),
        ([halving], 0.2, 0.2),
    ],
    ids=lambda x: getattr(x, "__name__", None),
)
def test_a_schedule_stays_unless_the_saved_run_replaced_its_own(rates_saved, rate_given, expected, in_group):
    def made(lr):
        return grouped(own={"lr": lr}) if in_group else grouped(lr=lr)

    optimizer = made(rates_saved[0])
    for rate in rates_saved[1:]:
        if in_group:
            optimizer.param_groups[1]["lr"] = rate
        else:
            optimizer.lr = rate
    for _ in range(2):  # A resumed run is saved and resumed again.
        state, optimizer = optimizer.state_dict(), made(rate_given)
        optimizer.load_state_dict(state)
        assert optimizer.param_groups[1]["lr"] == expected


@pytest.mark.parametrize("in_group", [False, True], ids=["default", "group"])
@pytest.mark.parametrize("first", [0.1, SHORT], ids=["number", "cosine"])
def test_a_function_that_replaced_the_rate_must_be_set_before_loading(first, in_group):
    saved, loading = grouped(lr=first, weight_decay=0.5), grouped(lr=first, weight_decay=0.25)
    if in_group:
        saved.param_groups[1]["lr"] = halving
    else:
        saved.lr = halving
    with pytest.raises(pg.ArgumentError, match="Set lr to that function before loading"):
        loading.load_state_dict(saved.state_dict())
    assert (loading.lr, loading.weight_decay) == (first, 0.25)
    if in_group:
        loading.param_groups[1]["lr"] = halving
    else:
        loading.lr = halving
    loading.load_state_dict(saved.state_dict())
    assert (loading.param_groups[1]["lr"], loading.weight_decay) == (halving, 0.5)


def test_a_group_takes_the_settings_of_the_one_with_its_parameters():
    a, b, c = ({name: pg.ones(1)} for name in "abc")
    state = optim.SGD([{"params": a | b, "lr": 1.0}, {"params": c, "lr": 2.0}]).state_dict()
    reordered, split = optim.SGD([{"params": c}, {"params": a}]), optim.SGD([{"params": a, "lr": 7}, {"params": b | c}])
    for optimizer, expected in ((reordered, [2, 1]), (split, [7, 1e-3])):
        optimizer.load_state_dict(state)
        assert [group["lr"] for group in optimizer.param_groups] == expected


@pytest.mark.parametrize("damage", [{"a.exp_avg": np.ones(3)}, {"settings": np.ones(3, np.uint8)}], ids=str)
def test_a_failed_load_leaves_the_settings(damage):
    optimizer = grouped(lr=0.25)
    with pytest.raises(pg.Error, match=next(iter(damage))):
        optimizer.load_state_dict(grouped(lr=0.5).state_dict() | damage)
    assert optimizer.lr == 0.25


def test_a_trainer_with_dropout_and_changed_settings_resumes_bit_for_bit(tmp_path):
    def made(seed):
        pg.random.seed(seed)
        return pg.Trainer(nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5)), loss_fn, lr=SHORT)

    first = made(0)
    first.step(X)
    first.lr, first.max_grad_norm, first.grad_accum_steps = 0.01, 0.125, 2
    first.step(X)
    first.save(tmp_path)
    expected = [first.step(X) for _ in range(5)]
    second = made(1)
    second.load(tmp_path)
    assert [second.step(X) for _ in range(5)] == expected
    assert values(second._state()) == values(first._state())


def test_a_trainers_own_arguments_stay_as_they_were_given(tmp_path):
    pg.Trainer({"w": pg.ones(1)}, grad_accum_steps=4).save(tmp_path)
    trainer = pg.Trainer({"w": pg.ones(1)}, grad_accum_steps=2, max_grad_norm=None)
    trainer.load(tmp_path)
    assert (trainer.grad_accum_steps, trainer.max_grad_norm) == (2, None)


def test_a_trainer_that_fails_to_load_leaves_the_random_stream(tmp_path):
    pg.Trainer({"w": pg.ones(1)}).save(tmp_path)
    pg.random.seed(3)
    before = pg.random.get_state().tolist()
    with pytest.raises(pg.FileError, match="shapes"):
        pg.Trainer({"w": pg.ones(2)}).load(tmp_path)
    assert pg.random.get_state().tolist() == before
