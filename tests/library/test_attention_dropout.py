"""Dropout inside the attention op: which weights it drops, and that every way to run it drops the same."""

import numpy as np
import pytest
from op_table import assert_matches
from planning import plan_of

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.library.attention import query_blocks


def dropped_weights(batch, heads, queries, keys, rate, seed=0, dtype=pg.float32):
    """Where they are zero, as [batch, heads, queries, keys]. Values are rows of the identity, to show each weight."""
    q, k = (pg.zeros((batch, heads, length, 8), dtype) for length in (queries, keys))
    v = pg.broadcast_to(pg.eye(keys, dtype=dtype), (batch, heads, keys, keys))
    out = F.attention(q, k, v, dropout=rate, key=pg.random.key(seed), layout="bhsd")
    return np.asarray(out.astype(pg.float32)) == 0


def drawn(*shapes):
    generator = np.random.default_rng(0)
    return [generator.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("rate", [0.003, 0.1, 0.5, 0.9])
def test_weights_are_dropped_at_the_rate_and_independently(rate, on_cpu):
    dropped = np.stack([dropped_weights(3, 4, 256, 256, rate, seed) for seed in range(3)])
    x = (dropped - rate) / np.sqrt(rate * (1 - rate))

    def assert_centred(products):
        assert abs(products.mean()) * np.sqrt(products.size) < 4.5

    assert_centred(x)
    for axis in range(5):  # Random keys, batch, heads, queries and keys.
        along = np.moveaxis(x, axis, 0)
        for lag in {1, 2, len(along) // 2}:
            assert_centred(along[lag:] * along[:-lag])
    upper = np.triu_indices(256, 1)
    assert_centred((x * x.swapaxes(3, 4))[..., *upper])
    for lines in (x, x.swapaxes(3, 4)):
        assert lines.sum(-1).var() / 256 == pytest.approx(1, abs=0.08)
        if rate >= 0.1:  # Any structure of rank one, such as a parity over each rectangle, would widen this spread.
            overlaps = (lines @ lines.swapaxes(3, 4))[..., *upper] / 16
            assert overlaps.var() == pytest.approx(1, abs=0.02) and np.abs(overlaps).max() < 8


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
@pytest.mark.parametrize(("queries", "keys", "causal"), [(70, 101, True), (2, 64, False)])
def test_output_and_gradients_are_those_of_plain_ops_with_the_same_weights_dropped(
    queries, keys, causal, dtype, device
):
    arrays = [x.astype(dtype) for x in drawn((2, 4, queries, 24), *[(2, 2, keys, 24)] * 2, (4, queries, keys))]
    cotangent = arrays[0][::-1].copy()

    def fused(q, k, v, bias):
        return F.attention(q, k, v, mask=bias, causal=causal, dropout=0.3, key=pg.random.key(5), layout="bhsd")

    def plain(q, k, v, bias):
        is_seen = np.tri(queries, keys, keys - queries if causal else keys, bool)
        weights = F.softmax(pg.where(pg.asarray(is_seen), q @ pg.repeat(k, 2, axis=1).mT / 24**0.5 + bias, -np.inf))
        return pg.where(pg.asarray(dropped_weights(2, 4, queries, keys, 0.3, 5)), 0, weights / 0.7) @ pg.repeat(
            v, 2, axis=1
        )

    def both_ways(function, dtype):
        out, pullback = pg.vjp(function, *(pg.asarray(x, dtype) for x in arrays))
        return out, *pullback(pg.asarray(cotangent, dtype))

    with pg.default_device("cpu"):
        expected = [np.asarray(x) for x in both_ways(plain, pg.float64)]
    for found, wanted in zip(both_ways(fused, dtype), expected, strict=True):
        assert_matches(found, wanted, "accumulated")


def test_every_dtype_and_exact_mode_drop_what_the_processor_drops(device):
    with pg.default_device("cpu"):
        expected = dropped_weights(2, 2, 67, 80, 0.4, dtype=pg.float64)
    for dtype in (pg.float32, pg.float16):
        np.testing.assert_array_equal(dropped_weights(2, 2, 67, 80, 0.4, dtype=dtype), expected)
    with pg.default_device("cpu" if device == "webgpu" else device), pg.exact():  # WebGPU has no exact mode.
        np.testing.assert_array_equal(dropped_weights(2, 2, 67, 80, 0.4), expected)


def test_blocks_of_queries_drop_the_same(on_cpu, monkeypatch):
    monkeypatch.setattr(query_blocks, "_MAX_SCORES", 1)
    (values,) = drawn((1, 77, 2, 8))
    gradient = pg.value_and_grad(lambda x: (F.attention(x, x, x, dropout=0.5, key=pg.random.key(1)) ** 2).sum())
    with pg.exact():
        found = gradient(pg.asarray(values))
        pg.eval(found)
    for actual, wanted in zip(found, gradient(pg.asarray(values)), strict=True):
        assert_matches(actual, np.asarray(wanted), "accumulated")


def test_a_compiled_function_draws_anew_as_plain_calls_would_at_every_length(on_cpu):
    gradient = pg.grad(lambda x: (F.scaled_dot_product_attention(x, x, x, dropout_p=0.25) ** 2).sum())
    inputs = [pg.asarray(x) for x in drawn(*[(2, 2, length, 8) for length in (20, 20, 37, 45, 70)])]
    results = []
    for function in (gradient, pg.compile(gradient)):
        pg.random.seed(3)
        results.append([np.asarray(function(x)) for x in (inputs[0], *inputs)])
    assert np.abs(results[1][0] - results[1][1]).max() > 0.1
    for plain, compiled in zip(*results, strict=True):
        np.testing.assert_allclose(compiled, plain, atol=1e-5)


def test_under_vmap_each_example_drops_by_its_own_key(on_cpu):
    x, keys = pg.asarray(drawn((2, 9, 2, 8))[0]), pg.random.split(pg.random.key(0), 3)
    gradient = pg.grad(lambda x, key: (F.attention(x, x, x, dropout=0.5, key=key) ** 2).sum())
    found = pg.vmap(lambda key: gradient(x, key))(keys)
    np.testing.assert_allclose(found, [np.asarray(gradient(x, key)) for key in keys], atol=1e-5)


def test_written_attention_is_fused_and_drops_what_it_dropped_at_each_rate(on_cpu):
    def loss(x, rate):
        return ((F.dropout(F.softmax(x @ x.mT), rate, key=pg.random.key(2)) @ x) ** 2).sum()

    x, compiled = pg.asarray(drawn((2, 3, 45, 8))[0]), pg.compile(pg.grad(loss))
    assert not any("matmul" in step.ops for step in plan_of(pg.grad(lambda x: loss(x, 0.1)), x).steps)
    for rate in (0.1, 0.3, 0.6, 1.0):
        with pg.exact():  # It rewrites nothing.
            expected = np.asarray(pg.grad(loss)(x, rate))
        for found in (compiled(x, rate), pg.grad(loss)(x, rate)):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_the_checker_agrees_with_the_kernels(device):
    gradient = pg.grad(lambda x: (F.attention(x, x, x, causal=True, scale=0.3, dropout=0.2) ** 2).sum())
    report = pg.check(gradient, pg.asarray(drawn((2, 40, 2, 16))[0]))
    assert report.ok, report.first_fault


def test_no_scores_are_stored(device):
    x = pg.zeros((1, 2, 4096, 16))
    gradient = pg.grad(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).sum())
    assert plan_of(gradient, x).arena_bytes < 16 * x.nbytes


def test_rates_at_and_beyond_the_ends(on_cpu):
    assert dropped_weights(1, 1, 5, 7, 1.0).all() and not dropped_weights(1, 1, 5, 7, 0.0).any()
    for rate in (-0.1, 1.5, float("nan")):
        with pytest.raises(pg.ArgumentError, match="from 0 to 1"):
            dropped_weights(1, 1, 5, 7, rate)


def test_a_mask_that_clears_the_weights_of_a_query_with_no_keys_is_no_dropout(on_cpu):
    def loss(x, bias):
        is_blind = bias.max(-1, keepdims=True) == -np.inf
        return (pg.where(is_blind, 0, F.softmax(x @ x.mT + bias)) @ x)[:, :, 0].sum()

    x, bias = pg.asarray(drawn((2, 3, 45, 8))[0]), pg.zeros((45, 45)).at[0].set(-np.inf)
    assert pg.compile(loss)(x, bias).item() == loss(x, bias).item() == 0
