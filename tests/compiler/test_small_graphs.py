"""One small compiled graph for each everyday op, against NumPy in float64."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import parigrad as pg
import parigrad.nn.functional as F


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def rms_norm(x, weight, bias):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight + bias


def standard(x, axis, eps):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


def by_channel(x, weight, bias):
    return x * weight[:, None, None] + bias[:, None, None]


def alike(function, shapes, tolerance):
    """`function(xp, ...)` serves both libraries."""
    return lambda *x: function(pg, *x), lambda *x: function(np, *x), shapes, tolerance


def named(names, shapes, tolerance, **options):
    return alike(lambda xp, *x: [getattr(xp, name)(*x, **options) for name in names.split()], shapes, tolerance)


def compared(xp):
    a, b = xp.asarray([1.0, 2, 3, 4, 2]), xp.asarray([1.0, 5, 2, 4, 3])
    return [truth.astype(np.float32) for truth in (a < b, a <= b, a == b, a != b, a >= b, a > b)]


def gelus(x):
    inner = np.vectorize(math.erf)(x / math.sqrt(2)), np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return [x * (1 + gate) / 2 for gate in inner]


ROWS, IMAGE, POSITIVE = [(4, 8), (8,), (8,)], [(1, 4, 2, 2), (4,), (4,)], "positive"
# Ours, NumPy's, the inputs and the absolute tolerance. An input is a shape, or a shape and `POSITIVE`.
GRAPHS = {
    "relu of a sum": (lambda a, b: F.relu(a + b) * a, lambda a, b: np.maximum(a + b, 0) * a, [(6,)] * 2, 1e-4),
    "batched matmul": named("matmul", [(2, 3, 4), (2, 4, 5)], 1e-3),
    **{f"softmax of {x}": (lambda x: F.softmax(x, -1), softmax, [x], 1e-4) for x in ((7,), (4, 8), (2, 3, 5))},
    "rms norm": (lambda *x: F.rms_norm(*x, eps=1e-6), rms_norm, ROWS, 1e-3),
    "layer norm": (F.layer_norm, lambda x, w, b: standard(x, -1, 1e-5) * w + b, ROWS, 1e-3),
    "add and rms norm": (
        lambda *x: F.add_rms_norm(*x, eps=1e-6)[0],
        lambda x, residual, w, b: rms_norm(x + residual, w, b),
        [(4, 8), *ROWS],
        1e-3,
    ),
    "layer norm of channels": (
        lambda *x: F.layer_norm_2d(*x, eps=1e-6),
        lambda x, w, b: by_channel(standard(x, 1, 1e-6), w, b),
        IMAGE,
        1e-3,
    ),
    "group norm": (
        lambda x, w, b: F.group_norm(x, 2, w, b),
        lambda x, w, b: by_channel(standard(x.reshape(2, 8), 1, 1e-5).reshape(x.shape), w, b),
        IMAGE,
        1e-3,
    ),
    "batch norm in inference": (
        F.batch_norm,
        lambda x, mean, variance, w, b: w * (x - mean) / np.sqrt(variance + 1e-5) + b,
        [(2, 4), (4,), ((4,), POSITIVE), (4,), (4,)],
        1e-3,
    ),
    "row sums": named("sum", [(4, 8)], 1e-3, axis=1),
    "transpose": alike(lambda xp, x: x.T, [(3, 5)], 1e-6),
    "gather": alike(lambda xp, x: x[xp.asarray([3, 0, 4])], [(5, 4)], 1e-6),
    "slice": alike(lambda xp, x: x[:, 1:4], [(4, 6)], 1e-6),
    "concatenation": alike(lambda xp, *x: xp.concat(x, axis=1), [(2, 3), (2, 2)], 1e-6),
    "broadcast": alike(lambda xp, x: xp.broadcast_to(x, (3, 4)), [(1, 4)], 1e-6),
    "where": alike(lambda xp, a, b, c: xp.where(a < b, a, c), [(5,)] * 3, 1e-6),
    "cumulative sum": named("cumsum", [(2, 5)], 1e-4, axis=-1),
    "arithmetic": named("maximum minimum add subtract multiply divide pow", [((8,), POSITIVE)] * 2, 1e-6),
    "functions": named("negative abs round sin cos atan tanh exp tan", [(8,)], 1e-6),
    "functions of positives": (
        lambda x: [pg.log(x), pg.sqrt(x), pg.rsqrt(x)],
        lambda x: [np.log(x), np.sqrt(x), x**-0.5],
        [((8,), POSITIVE)],
        1e-5,
    ),
    "activations": (
        lambda x: [F.sigmoid(x), F.silu(x), F.gelu(x), F.gelu(x, "tanh")],
        lambda x: [1 / (1 + np.exp(-x)), x / (1 + np.exp(-x)), *gelus(x)],
        [(8,)],
        1e-5,
    ),
    "comparisons": alike(compared, [], 0),
    "reductions": named("max min mean sum prod", [(4, 6)], 1e-6, axis=1),
    "implicit broadcast": named("add", [(2, 3), (3,)], 1e-4),
    "broadcast of one element": alike(lambda xp, x: x * xp.asarray([2.5]), [(4,)], 1e-4),
    "abs of a reshape": alike(lambda xp, x: xp.abs(x.reshape(3, 4)), [(2, 6)], 1e-6),
    "multiply and add": alike(lambda xp, a, b, c: a * b + c, [(5,)] * 3, 1e-4),
    "flip of one axis": named("flip", [(2, 4)], 1e-6, axis=1),
    "flip of both axes": named("flip", [(2, 3)], 1e-6, axis=(0, 1)),
    "places of extremes": named("argmax argmin", [(4, 5)], 0, axis=1),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graph_matches_numpy(name, natively):
    (ours, theirs, inputs, tolerance), rng = GRAPHS[name], np.random.default_rng(0)
    values = [rng.uniform(0.5, 1.5, x[0]) if isinstance(x[0], tuple) else rng.uniform(-1, 1, x) for x in inputs]
    values = [x.astype(np.float32) for x in values]
    found, expected = pg.compile(ours)(*map(pg.asarray, values)), theirs(*(x.astype(np.float64) for x in values))
    found = np.array([np.asarray(x) for x in found]) if isinstance(found, list) else np.asarray(found)
    assert found.shape == np.shape(expected)
    assert_allclose(found, expected, rtol=0, atol=tolerance)
