"""The gradient of a float mask has a kernel of its own, which sums over the batch and the heads that share the mask."""

import numpy as np
import pytest
from op_table import assert_matches
from planning import plan_of

import parigrad as pg
import parigrad.nn.functional as F


def drawn(*shapes):
    generator = np.random.default_rng(0)
    return [generator.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


def loss(bias, q, k, **options):
    return (F.attention(q, k, k, mask=bias, **options).astype(bias.dtype) ** 2).sum()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 4, 37, 70), {"causal": True, "window": 20}),
        ((4, 37, 70), {"kv_length": [0, 33, 70]}),
        ((37, 70), {"softcap": 1.5}),
        ((3, 1, 1, 70), {}),
    ],
    ids=str,
)
def test_matches_float64_and_the_checkers_bounds(shape, options, device):
    arrays, gradient = drawn(shape, (3, 37, 4, 8), (3, 70, 2, 8)), pg.grad(lambda *x: loss(*x, **options))
    with pg.default_device("cpu"):
        expected = np.asarray(gradient(*(pg.asarray(x, pg.float64) for x in arrays)))
    assert_matches(gradient(*map(pg.asarray, arrays)), expected, "accumulated")
    report = pg.check(gradient, *map(pg.asarray, arrays))
    assert report.ok, report.first_fault


def test_a_shared_bias_stores_no_scores(device):
    bias, x = pg.zeros((1024, 1024)), pg.zeros((8, 1024, 4, 8))
    assert plan_of(pg.grad(loss), bias, x, x + 1).arena_bytes < 2 * bias.nbytes


def test_one_compiled_function_serves_changing_sizes(on_cpu):
    gradient = pg.compile(pg.grad(loss))
    for batch, queries, keys in (2, 20, 35), (3, 41, 50), (5, 33, 77), (4, 64, 96):
        arrays = drawn((2, queries, keys), (batch, queries, 2, 8), (batch, keys, 2, 8))
        expected = pg.grad(loss)(*(pg.asarray(x, pg.float64) for x in arrays))
        assert_matches(gradient(*map(pg.asarray, arrays)), np.asarray(expected), "accumulated")


def test_each_example_of_a_vmap_has_its_own_sum(on_cpu):
    bias, q, k = map(pg.asarray, drawn((5, 9), (3, 2, 5, 2, 8), (2, 9, 2, 8)))
    found = pg.vmap(lambda q: pg.grad(loss)(bias, q, k))(q)
    np.testing.assert_allclose(found, [np.asarray(pg.grad(loss)(bias, each, k)) for each in q], atol=1e-5)
