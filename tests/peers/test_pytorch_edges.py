"""Gradients at singular points, and Python scalars beside narrow floats, against PyTorch."""

import itertools
import operator

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import parigrad as pg
import parigrad.nn.functional as F

EDGES = [0, -0.0, 1, -1, 3, -3, 6, 0.5, 100, -100, np.inf, -np.inf]
VECTORS = [[1, 1, 1], [0, 0, 0], [0, 1, 2], [0, 0, 2], [-np.inf, 0, 1]]


def check_gradient(ours, theirs, point):
    """Wherever PyTorch's is finite."""
    values = np.array(point, np.float32)
    tensor = torch.tensor(values, requires_grad=True)
    theirs(tensor).sum().backward()
    expected, actual = tensor.grad.numpy(), pg.grad(lambda x: ours(x).sum())(pg.asarray(values)).numpy()
    assert_allclose(actual[np.isfinite(expected)], expected[np.isfinite(expected)], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["abs", "angle", "sign", "sinc", "sqrt", "rsqrt", "atan", "asinh", "log1p", "tanh"])
def test_elementwise_gradients_at_edges(device, name):
    check_gradient(getattr(pg, name), getattr(torch, name), EDGES)


@pytest.mark.parametrize("name", ["pow", "atan2", "hypot", "logaddexp", "maximum", "divide"])
def test_binary_gradients_at_edges(device, name):
    pairs = np.transpose(list(itertools.product([0, 1, -1, 2, 0.5], repeat=2)))
    check_gradient(lambda x: getattr(pg, name)(*x), lambda x: getattr(torch, name)(*x), pairs)


REDUCTIONS = {
    "std": (lambda x: x.std(ddof=1), torch.std),
    "prod": (pg.prod, torch.prod),
    "logsumexp": (pg.logsumexp, lambda x: x.logsumexp(0)),
    "norm": (pg.linalg.norm, torch.linalg.norm),
    "phase": (lambda x: pg.angle(x * (1 + 2j)), lambda x: torch.angle(x * (1 + 2j))),
    "normalize": (lambda x: F.normalize(x, axis=0), lambda x: torch.nn.functional.normalize(x, dim=0)),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduction_gradients_at_edges(device, name):
    for point in VECTORS[: None if name == "logsumexp" else -1]:
        check_gradient(*REDUCTIONS[name], point)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_scalars_beside_narrow_floats(device, dtype):
    """On the cpu, PyTorch takes the scalar in float32 only in these products and quotients."""
    values = [0.0, 0.001, 0.1, 0.25, -3.0, 2048.0]
    x, tensor = pg.asarray(values, dtype), torch.tensor(values, dtype=getattr(torch, dtype))
    cases = itertools.chain(
        itertools.product((operator.mul, operator.truediv), (100000, -1e9, 0.3, 1e-8)),
        itertools.product((operator.eq, operator.lt, operator.ge), (0.1, 2049, 100000, -1e9)),
    )
    for op, scalar in cases:
        assert_array_equal(op(x, scalar).astype(pg.float32).numpy(), op(tensor, scalar).float().numpy())
