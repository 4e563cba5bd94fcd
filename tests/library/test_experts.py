"""Grouped matmul and the mixture of experts, against plain loops in float64."""

import numpy as np
import pytest
from op_table import FULL, assert_matches
from planning import plan_of

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn


def drawn(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("experts", "count", "inner", "columns"),
    [
        ([0, 1, 0, 1], 2, 3, 5),
        (np.random.default_rng(0).choice([0, 2, 3], 150, p=[0.8, 0.19, 0.01]), 5, 70, 133),
        (np.zeros(0, np.int64), 2, 3, 5),
    ],
    ids=["tiny", "uneven", "empty"],
)
def test_grouped_matmul_and_its_gradients_match_a_loop(experts, count, inner, columns, natively):
    x, weights, grad = drawn(len(experts), inner), drawn(count, inner, columns), drawn(len(experts), columns)
    expected = [np.zeros(like.shape) for like in (grad, x, weights)]
    for row, expert in enumerate(experts):
        matrix = weights[expert].astype(np.float64)
        expected[0][row], expected[1][row] = x[row] @ matrix, matrix @ grad[row]
        expected[2][expert] += np.outer(x[row].astype(np.float64), grad[row])
    result, pullback = pg.vjp(lambda *xs: F.grouped_matmul(*xs, experts), pg.asarray(x), pg.asarray(weights))
    for actual, wanted in zip((result, *pullback(pg.asarray(grad))), expected, strict=True):
        assert_matches(actual, wanted, "accumulated")


@pytest.mark.skipif(not FULL, reason="it compiles several long sorts")
def test_one_expert_can_take_very_many_rows(natively):
    experts = pg.asarray(np.arange(70_000) < 3, pg.int32)
    gradient = pg.grad(lambda weights: F.grouped_matmul(pg.ones((70_000, 1)), weights, experts).sum())
    assert gradient(pg.ones((2, 1, 1))).tolist() == [[[69_997]], [[3]]]


def test_a_nan_stays_with_its_own_expert(natively):
    x = drawn(4, 3)
    x[1] = np.nan
    gradient = pg.grad(lambda weights: F.grouped_matmul(pg.asarray(x), weights, [0, 1, 0, 1]).sum())(pg.ones((2, 3, 5)))
    assert np.isfinite(np.asarray(gradient)).all((1, 2)).tolist() == [True, False]


@pytest.mark.parametrize("rows", [8, 256])
def test_no_matrix_is_held_for_each_row_or_tile(rows, device):
    weights = pg.zeros((4, 2048, 2048))
    gradients = pg.grad(lambda *operands: (F.grouped_matmul(*operands) ** 2).sum(), argnums=(0, 1))
    plan = plan_of(gradients, pg.zeros((rows, 2048)), weights, pg.zeros(rows, pg.int64))
    assert plan.arena_bytes < 2 * 2048 * 2048 * 4


@pytest.mark.parametrize("bad", [2, -1])
def test_an_expert_out_of_range_is_reported(bad, device):
    with pytest.raises(pg.IndexingError, match=f"index {bad} is out of range"):
        F.grouped_matmul(pg.ones((4, 3)), pg.ones((2, 3, 5)), pg.asarray([0, bad, 0, 1])).tolist()


def test_misfits_are_refused():
    with pytest.raises(pg.ShapeError, match=r"\[M, K\], \[E, K, N\] and \[M\]"):
        F.grouped_matmul(pg.ones((4, 3)), pg.ones((2, 5, 3)), [0, 1, 0, 1])
    with pytest.raises(pg.DTypeError, match="indices must be integers"):
        F.grouped_matmul(pg.ones((1, 3)), pg.ones((2, 3, 5)), [0.5])
    with pytest.raises(pg.ArgumentError, match="top_k"):
        nn.MixtureOfExperts(4, 4, num_experts=2, top_k=3)


def mixture_by_loops(state, x, top_k):
    tokens, count = x.reshape(-1, x.shape[-1]), len(state["gate"])
    outputs, uses, mean = np.zeros(tokens.shape), np.zeros(count), np.zeros(count)
    for row, token in enumerate(tokens):
        odds = np.exp(state["router.weight"] @ token)
        best = np.argsort(-odds)[:top_k]
        uses[best] += 1 / (top_k * len(tokens))
        mean += odds / odds.sum() / len(tokens)
        for expert in best:
            gate = token @ state["gate"][expert]
            hidden = gate / (1 + np.exp(-gate)) * (token @ state["up"][expert])
            outputs[row] += odds[expert] / odds[best].sum() * (hidden @ state["down"][expert])
    return outputs.reshape(x.shape), count * uses @ mean


def test_a_compiled_mixture_and_its_gradients_match_loops(natively):
    pg.random.seed(0)
    layer, x, weights = nn.MixtureOfExperts(12, 12, num_experts=4, top_k=2), drawn(2, 3, 12), drawn(1, 2, 3, 12)[0]

    def objective(layer, x):
        output, balance = layer(x, return_balance_loss=True)
        return (output * weights).sum() + balance, (output, balance)

    step = pg.compile(pg.value_and_grad(objective, argnums=(0, 1), has_aux=True))
    (_, results), (grads, for_x) = step(layer, pg.asarray(x))
    point = {name: np.asarray(array, np.float64) for name, array in {**layer.state_dict(), "x": x}.items()}
    for actual, wanted in zip(results, mixture_by_loops(point, point["x"], 2), strict=True):
        assert_matches(actual, np.asarray(wanted), "accumulated")

    def objective_by_loops(point):
        output, balance = mixture_by_loops(point, point["x"], 2)
        return (output * weights).sum() + balance

    for name, gradient in {**grads, "x": for_x}.items():
        direction = drawn(*gradient.shape).astype(np.float64)
        up, down = (objective_by_loops(point | {name: point[name] + step * direction}) for step in (1e-6, -1e-6))
        assert (np.asarray(gradient) * direction).sum() == pytest.approx((up - down) / 2e-6, rel=1e-4), name


def test_a_mixture_takes_a_numpy_array():
    layer, x = nn.MixtureOfExperts(4, 4, num_experts=2, device="cpu"), drawn(1, 4)
    assert layer(x).tolist() == layer(pg.asarray(x, device="cpu")).tolist()
