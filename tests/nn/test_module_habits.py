"""Containers, hooks, initialisers and the other things that code from PyTorch expects of a module."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parigrad as pg
from parigrad import nn, optim


def test_a_named_sequence_slices_and_grows_in_order():
    model = nn.Sequential({"first": nn.Linear(2, 2), "act": nn.ReLU(), "last": nn.Linear(2, 1)})
    assert model[-1] is model.last is model.get_submodule("last")
    assert list(model[1:].append(nn.PReLU()).parameters()) == ["last.weight", "last.bias", "2.weight"]
    model[0] = nn.Identity(2, 2)
    assert [type(layer) for layer in model.eval()] == [nn.Identity, nn.ReLU, nn.Linear]


def test_a_function_can_replace_a_named_item():
    model = nn.Sequential({"first": nn.ReLU(), "last": nn.ReLU()})
    model[0] = pg.negative
    assert model(pg.asarray([-1.0, 2.0])).tolist() == model[:](pg.asarray([-1.0, 2.0])).tolist() == [1, 0]


def test_containers_take_their_arguments_by_name():
    assert len(nn.ModuleList(modules=[nn.ReLU()]).append(module=nn.ReLU()).extend(modules=[nn.ReLU()])) == 3
    assert len(nn.ParameterList(values=[[1.0]]).append(value=[2.0]).extend(values=[[3.0]])) == 3
    assert list(nn.ParameterDict(parameters={"gate": [1.0]})) == ["gate"]


@pytest.mark.parametrize("space", [nn, nn.functional, nn.init, optim, pg.models, pg.random], ids=lambda x: x.__name__)
def test_a_namespace_lists_no_internal_name(space):
    assert {name for name in dir(space) if not name.startswith("_")} == set(space.__all__)


@pytest.mark.parametrize(("dtype", "eps"), [(pg.float32, None), (pg.float64, None), (pg.float64, 2.0**-23)])
def test_rms_norm_defaults_to_the_epsilon_of_its_arithmetic(dtype, eps):
    with pg.default_device("cpu"):
        found = nn.RMSNorm(2, eps).to(dtype)(pg.full((2,), 1e-8, dtype))
    assert_allclose(found, 1e-8 / np.sqrt(1e-16 + (eps or float(np.finfo(dtype).eps))), rtol=1e-6)


def test_a_named_attribute_is_no_item_of_a_sequence():
    class Residual(nn.Sequential):
        def __init__(self, *layers):
            self.shortcut = nn.Tanh()
            super().__init__(*layers)

        def forward(self, x):
            return super().forward(x) + self.shortcut(x)

    x, layers = pg.asarray([-1.0, 2.0]), nn.ModuleList([nn.ReLU()])
    assert_allclose(Residual(nn.ReLU())(x), [0, 2] + np.tanh([-1, 2]), rtol=1e-6)
    assert_allclose(Residual()(x), [-1, 2] + np.tanh([-1, 2]), rtol=1e-6)
    layers.head = nn.Linear(2, 2)
    assert list(layers.append(nn.PReLU()).parameters()) == ["head.weight", "head.bias", "1.weight"]
    assert [type(layer) for layer in layers] == [nn.ReLU, nn.PReLU]


def test_a_sequential_with_only_attributes_calls_them():
    model = nn.Sequential()
    model.act, model.slope = nn.Tanh(), nn.LeakyReLU(0.5)
    assert_allclose(model(pg.asarray([-1.0, 2.0])), np.tanh([-1, 2]) * [0.5, 1], rtol=1e-6)


def test_a_module_set_on_a_sequential_is_a_step_in_the_order_of_setting():
    model = nn.Sequential(nn.LeakyReLU(0.5))
    model.act = nn.Tanh()
    model.append(nn.LeakyReLU(0.25))
    assert (len(model), model[1]) == (3, model.act)
    assert_allclose(model(pg.asarray([-1.0, 2.0])), np.tanh([-0.5, 2]) * [0.25, 1], rtol=1e-6)


def test_a_module_dict_acts_as_a_dict():
    heads = nn.ModuleDict([("b", nn.ReLU()), ("a", nn.Tanh())]).eval()
    heads["c"] = nn.Linear(1, 1)
    del heads["b"]
    assert (list(heads), len(heads), "a" in heads, "training" in heads) == (["a", "c"], 2, True, False)
    assert dict(heads) == {"a": heads.a, "c": heads.c}


def test_a_compiled_function_sees_hooks_and_containers_change(device):
    heads, scales = nn.ModuleDict({"a": nn.Identity()}), nn.ParameterList([pg.ones(())])
    run, x = pg.compile(lambda x: sum(head(x) for head in heads.values()) * sum(scales)), pg.asarray(-1.0)
    results = [run(x)]
    with heads["a"].register_forward_pre_hook(lambda module, args: args[0] * 3):
        results.append(run(x))
        with heads["a"].register_forward_hook(lambda module, args, output: output + args[0]):
            results.append(run(x))
    results.append(run(x))
    heads["b"] = nn.LeakyReLU(0.5)
    results.append(run(x))
    scales.append(pg.ones(()))
    assert [result.item() for result in (*results, run(x))] == [-1, -3, -6, -1, -1.5, -3]


def test_a_frozen_part_is_not_trained_until_it_is_released(device):
    model = nn.Sequential(nn.PReLU(init=1), nn.PReLU(init=1))
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    step = pg.compile(lambda: optimizer.step(pg.grad(lambda m: -m(-pg.ones(1)).sum())(model)))
    model[0].requires_grad_(False)
    step()
    assert [layer.weight.item() for layer in model] == [1, 0.5]
    model.requires_grad_()
    step()
    assert [layer.weight.item() for layer in model] == [0.75, 0]


def test_apply_visits_a_shared_module_once_and_buffers_are_listed_once():
    shared, seen = nn.NLLLoss([1.0, 2.0]), []
    model = nn.ModuleList([shared, shared]).apply(seen.append)
    assert seen == [shared, model]
    assert (list(dict(copy.deepcopy(model).named_buffers())), len(model.parameters())) == (["0.weight"], 0)


@pytest.mark.parametrize("shape", [(3, 2, 4), (8, 3)])
def test_orthogonal_weights_are_orthogonal(shape, device):
    matrix = np.asarray(nn.init.orthogonal_(pg.empty(shape), gain=2)).reshape(shape[0], -1)
    assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-5)


def test_initialisers_fill_in_place_within_their_bounds(natively):
    pg.random.seed(0)
    weight = pg.empty((100, 50), pg.float16)
    assert nn.init.trunc_normal_(weight, a=-0.5, b=1) is weight
    values = np.asarray(weight)
    assert values.dtype == np.float16 and -0.5 <= values.min() < -0.49 and 0.99 < values.max() <= 1
    assert_array_equal(nn.init.eye_(weight), np.eye(100, 50))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pg.ones(()).backward(), "value_and_grad"),
        (lambda: optim.SGD({"x": pg.ones(1)}).zero_grad(), "value_and_grad"),
        (lambda: nn.Parameter(pg.ones(1), requires_grad=False), "register_buffer"),
        (lambda: nn.ModuleDict({"train": nn.ReLU()}), "cannot name"),
        (lambda: nn.ModuleDict({"a.b": nn.ReLU()}), "without dots"),
        (lambda: nn.ModuleDict({"a": 3}), "Module"),
        (lambda: nn.Sequential(nn.ReLU())["a"], "get_submodule"),
        (lambda: nn.ReLU().get_submodule("a"), "named_modules"),
        (lambda: nn.init.xavier_normal_(pg.ones(3)), "bias"),
        (lambda: nn.init.kaiming_normal_(pg.ones((3, 3)), mode="in"), "fan_in"),
        (lambda: nn.init.calculate_gain("gelu"), "relu"),
        (lambda: nn.init.trunc_normal_(pg.ones(3), mean=10), "standard deviations"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(pg.Error, match=message):
        call()
