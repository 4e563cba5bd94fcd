"""Activations, losses, containers, initialisers and optimizers against PyTorch's."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from everyday_layers import CASES, ELEMENTWISE, Case
from numpy.testing import assert_allclose

import parigrad as pg
from parigrad import nn, optim

KINKS = np.array([-3.0, -1, 0, 1, 3, 6, 20, -40, 40])
ZEROS, ONES = np.zeros((2, 3)), np.ones((2, 3))
AT_KINKS = [
    *(case._replace(inputs=(KINKS,)) for case in ELEMENTWISE),
    *(Case(name, {}, (KINKS, 0 * KINKS), None) for name in ("L1Loss", "SmoothL1Loss", "HuberLoss")),
    Case("BCEWithLogitsLoss", {}, (KINKS, 0 * KINKS + 0.3), None),
    Case("BCELoss", {}, (np.array([0, 0, 1, 1, 1e-14, 1e-60]),), None, (np.array([0.0, 1, 0, 1, 1, 0.5]),)),
    Case("KLDivLoss", {"reduction": "sum"}, (-ONES,), None, (np.eye(2, 3),)),
    Case("MarginRankingLoss", {}, (ONES, ONES), None, (ONES,)),
    Case("CosineSimilarity", {}, (ZEROS, ONES), None),
    Case("CosineEmbeddingLoss", {}, (ZEROS, ONES), None, (np.array([1, -1]),)),
    Case("TripletMarginLoss", {"eps": 0}, (ONES, ONES, ONES), None),
]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with pg.default_device("cpu"):
        yield


def arrays_of(state):
    return {name: tensor.numpy() for name, tensor in state.items()}


@pytest.mark.parametrize("case", CASES + AT_KINKS, ids=str)
def test_output_and_all_gradients_match(case):
    settings = {key: torch.tensor(x) if isinstance(x, np.ndarray) else x for key, x in case.settings.items()}
    theirs, ours = getattr(torch.nn, case.layer)(**settings).double(), getattr(nn, case.layer)(**case.settings)
    for parameter in theirs.parameters():
        parameter.data += torch.arange(len(parameter)) / 8
    ours.to(pg.float64).load_state_dict(arrays_of(theirs.state_dict()))
    tensors = [torch.tensor(x, requires_grad=True) for x in case.inputs]
    expected = theirs(*tensors, *map(torch.tensor, case.fixed))
    cotangent = np.random.default_rng(0).normal(size=expected.shape)
    expected.backward(torch.tensor(cotangent))

    output, pullback = pg.vjp(lambda m, *x: m(*x, *map(pg.asarray, case.fixed)), ours, *map(pg.asarray, case.inputs))
    learned, *grads = pullback(pg.asarray(cotangent))
    pg.eval(output, learned, grads)
    assert output.shape == expected.shape
    assert_allclose(output, expected.detach(), rtol=1e-7, atol=1e-15)
    for grad, tensor in zip([*grads, *learned.values()], [*tensors, *theirs.parameters()], strict=True):
        assert_allclose(grad, tensor.grad, rtol=1e-7, atol=1e-15)  # PyTorch holds a few constants as float32.


def assorted(lib, ones):
    model = lib.Module()
    model.body = lib.Sequential(OrderedDict(first=lib.Linear(2, 3), act=lib.PReLU()))
    model.body.append(lib.Linear(3, 3))
    model.body.add_module("last", lib.Linear(3, 1))
    model.heads = lib.ModuleDict({"b": lib.Linear(1, 1), "a": lib.ModuleList([lib.Linear(1, 2)])})
    model.scales = lib.ParameterList([lib.Parameter(ones(2)), lib.Parameter(ones(3))])
    model.named = lib.ParameterDict({"gate": lib.Parameter(ones(4))})
    model.loss = lib.BCEWithLogitsLoss(pos_weight=ones(1))
    return model


def test_containers_have_the_same_names_and_order():
    theirs, ours = assorted(torch.nn, torch.ones), assorted(nn, pg.ones)
    ours.load_state_dict(arrays_of(theirs.state_dict()))
    for listing in ("named_parameters", "named_buffers", "named_modules"):
        assert list(dict(getattr(ours, listing)())) == list(dict(getattr(theirs, listing)()))
    assert_allclose(ours.body(pg.ones((1, 2))), theirs.body(torch.ones(1, 2)).detach(), rtol=1e-5, atol=1e-6)
    visits = [], []
    for model, seen in zip((ours, theirs), visits, strict=True):
        model.apply(lambda module, seen=seen: seen.append(type(module).__name__))
    assert visits[0] == visits[1]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("kaiming_uniform_", {"a": 5**0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}),
        ("kaiming_normal_", {"nonlinearity": "tanh"}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("trunc_normal_", {"mean": 1, "std": 2, "a": 0.5, "b": 4}),
        ("trunc_normal_", {"std": 0.02}),
        ("orthogonal_", {"gain": 3}),
    ],
)
def test_initialisers_draw_from_the_same_distribution(name, settings):
    pg.random.seed(0)
    torch.manual_seed(0)
    shape, shares = (200, 60, 3, 3), [0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99]
    ours = np.asarray(getattr(nn.init, name)(pg.empty(shape), **settings))
    theirs = getattr(torch.nn.init, name)(torch.empty(shape), **settings).numpy()
    assert_allclose(np.quantile(ours, shares), np.quantile(theirs, shares), atol=0.06 * theirs.std())


def test_gains_match():
    for arguments in [("relu",), ("tanh",), ("selu",), ("sigmoid",), ("conv2d",), ("leaky_relu",), ("leaky_relu", 0.3)]:
        assert nn.init.calculate_gain(*arguments) == pytest.approx(torch.nn.init.calculate_gain(*arguments))


@pytest.mark.parametrize(
    ("name", "settings", "second_group"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}, {"momentum": 0}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}, {"maximize": True}),
        ("Adam", {"amsgrad": True, "betas": (0.8, 0.5), "weight_decay": 0.1}, {"amsgrad": False, "maximize": True}),
        ("AdamW", {"maximize": True, "betas": (0.8, 0.5)}, {"amsgrad": True, "lr": 0.3}),
        ("Muon", {}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "momentum": 0.5}),
        ("Muon", {"ns_steps": 2, "weight_decay": 0}, {"ns_coefficients": (1.5, -0.5, 0), "eps": 100}),
    ],
)
def test_optimizer_matches_through_a_reload(name, settings, second_group):
    rng = np.random.default_rng(0)
    shapes = {"a": (8, 24), "b": (24, 8), "c": (24, 8)}
    start = {key: rng.normal(size=shape).astype(np.float32) for key, shape in shapes.items()}
    arrays, tensors = ({key: make(x) for key, x in start.items()} for make in (pg.asarray, torch.tensor))
    groups = [{"params": [tensors["a"], tensors["b"]]}, {"params": [tensors["c"]], **second_group}]
    theirs, state = getattr(torch.optim, name)(groups, lr=0.1, **settings), None
    for _ in range(2):
        groups = [{"params": {key: arrays[key] for key in "ab"}}, {"params": {"c": arrays["c"]}, **second_group}]
        ours = getattr(optim, name)(groups, lr=0.1, **settings)
        if state is not None:
            ours.load_state_dict(state)
        step = pg.compile(ours.step)
        for _ in range(3):
            grads = {key: rng.normal(size=shape).astype(np.float32) for key, shape in shapes.items()}
            for key, grad in grads.items():
                tensors[key].grad = torch.tensor(grad)
            theirs.step()
            step({key: pg.asarray(grad) for key, grad in grads.items()})
        state = ours.state_dict()
    for key in shapes:
        moved, expected = np.asarray(arrays[key]) - start[key], tensors[key].numpy() - start[key]
        # Muon works in bfloat16, where one sum that rounds the other way moves the result by a part in a hundred.
        assert np.linalg.norm(moved - expected) < (2e-2 if name == "Muon" else 1e-5) * np.linalg.norm(expected)
