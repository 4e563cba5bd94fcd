"""Batch, group and channel norms give PyTorch's values, gradients and running statistics."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import parigrad as pg
import parigrad.nn.functional as F
from benchmarks.contenders import EAGER, JAX
from benchmarks.rows import norms
from parigrad import nn

MODULES = [
    ("BatchNorm1d", (6,), {}, (7, 6)),
    ("BatchNorm1d", (6,), {"affine": False, "track_running_stats": False}, (3, 6, 5)),
    ("BatchNorm2d", (6,), {"momentum": None}, (3, 6, 4, 5)),
    ("BatchNorm3d", (6,), {"momentum": 0.3, "eps": 0.01}, (2, 6, 2, 3, 2)),
    ("GroupNorm", (2, 6), {}, (3, 6, 4, 5)),
    ("InstanceNorm1d", (6,), {}, (6, 9)),
    ("InstanceNorm2d", (6,), {"affine": True, "track_running_stats": True}, (3, 6, 4, 5)),
]


def assert_close(ours, theirs):
    assert ours.shape == tuple(theirs.shape)
    assert_allclose(np.asarray(ours), theirs.detach().numpy(), rtol=2e-5, atol=2e-5)  # Short float32 sums, reordered.


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("name", "sizes", "options", "shape"), MODULES)
def test_modules_match_through_training_and_evaluation(name, sizes, options, shape, compiled, natively):
    torch.manual_seed(0)
    ours, theirs = getattr(nn, name)(*sizes, **options), getattr(torch.nn, name)(*sizes, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})

    def step(x, grad):
        out, pull = pg.vjp(lambda module, x: module(x), ours, x)
        return out, *pull(grad)

    run = pg.compile(step) if compiled else step
    for training in (True, True, False):
        ours.train(training), theirs.train(training), theirs.zero_grad()
        x, grad = (torch.randn(shape) * 2 + 1).requires_grad_(), torch.randn(shape)
        (expected := theirs(x)).backward(grad)
        out, for_module, for_x = run(pg.asarray(x.detach().numpy()), pg.asarray(grad.numpy()))
        assert_close(out, expected)
        assert_close(for_x, x.grad)
        for key, parameter in theirs.named_parameters():
            assert_close(for_module[key], parameter.grad)
        assert list(ours.state_dict()) == list(theirs.state_dict())
        for key, value in theirs.state_dict().items():
            assert_close(ours.state_dict()[key], value)


def channels_last_norm(x, weight, bias):
    return torch.nn.functional.layer_norm(x.movedim(1, -1), weight.shape, weight, bias).movedim(-1, 1)


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (F.normalize, torch.nn.functional.normalize, [(4, 6)]),
        (lambda x: F.normalize(x, 1, 0), lambda x: torch.nn.functional.normalize(x, 1, 0), [(4, 6)]),
        (F.layer_norm_2d, channels_last_norm, [(2, 6, 3, 5), (6,), (6,)]),
    ],
)
def test_functions_match(ours, theirs, shapes, natively):
    torch.manual_seed(0)
    inputs, grad = [torch.randn(shape, requires_grad=True) for shape in shapes], torch.randn(shapes[0])
    (expected := theirs(*inputs)).backward(grad)
    out, pull = pg.vjp(ours, *(pg.asarray(x.detach().numpy()) for x in inputs))
    assert_close(out, expected)
    for found, x in zip(pull(pg.asarray(grad.numpy())), inputs, strict=True):
        assert_close(found, x.grad)


def test_benchmark_contenders_agree():
    (result,) = norms.run("cpu", [(300, 128)], True, (EAGER, JAX), rounds=1, turn_seconds=0.001)
    assert (result.problems, len(result.figures)) == ([], 3)
