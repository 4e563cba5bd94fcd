"""Rotary embedding, fused feed-forward blocks, small attention and cross-entropy: their values and their kernels."""

import numpy as np
import planning
import pytest
from numpy.testing import assert_allclose
from op_table import assert_matches

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn
from parigrad.backends import backend_for, current_device

pytestmark = pytest.mark.usefixtures("natively")

COS, SIN = np.array([[1, 0.95], [0.8, 0.6]], np.float32), np.array([[0, 0.31], [0.6, 0.8]], np.float32)


def draw(*shapes):
    generator = np.random.default_rng(0)
    return [generator.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


def plan_of(function, *arrays):
    return planning.plan_of(function, *map(pg.asarray, arrays))


def turned(x, cos, sin, interleaved=False):
    x, pairs = x.astype(np.float64), cos.shape[1]
    out = x.copy()
    for t, j in np.ndindex(cos.shape):
        a, b = (2 * j, 2 * j + 1) if interleaved else (j, j + pairs)
        out[:, t, :, a] = x[:, t, :, a] * cos[t, j] - x[:, t, :, b] * sin[t, j]
        out[:, t, :, b] = x[:, t, :, a] * sin[t, j] + x[:, t, :, b] * cos[t, j]
    return out


def attended(q, k, v, causal=False, window=None, scale=None):
    out = np.zeros(q.shape)
    for b, t, h in np.ndindex(q.shape[:3]):
        seen = slice(max(t + 1 - (window or t + 1), 0), t + 1 if causal else None)
        weights = np.exp(k[b, seen, h].astype(np.float64) @ q[b, t, h] * (scale or q.shape[3] ** -0.5))
        out[b, t, h] = weights @ v[b, seen, h] / weights.sum()
    return out


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [2, 1])
def test_rope_turns_whole_and_partial_heads(pairs, interleaved):
    (x,), tables = draw((1, 2, 2, 4)), (COS[:, :pairs], SIN[:, :pairs])
    found = F.rope(pg.asarray(x), *tables, interleaved=interleaved)
    assert_matches(found, turned(x, *tables, interleaved), "accumulated")


@pytest.mark.parametrize(
    ("width", "pairs", "interleaved", "dtype"),
    [(64, 32, False, pg.bfloat16), (80, 20, True, pg.float32), (96, 24, True, pg.float16), (7, 2, False, pg.float32)],
)
def test_rope_and_its_gradient_on_a_slice_of_a_projection(width, pairs, interleaved, dtype):
    packed, cos, sin = draw((2, 37, 2, 5, width), (37, pairs), (37, pairs))
    x, cotangent = packed.astype(dtype)[:, :, 1], packed.astype(dtype)[:, :, 0]
    out, pullback = pg.vjp(lambda p: F.rope(p[:, :, 1], cos, sin, interleaved=interleaved), pg.asarray(packed, dtype))
    assert out.dtype == dtype
    assert_matches(out, turned(x, cos, sin, interleaved), "accumulated")
    assert_matches(
        pullback(pg.asarray(cotangent))[0][:, :, 1], turned(cotangent, cos, -sin, interleaved), "accumulated"
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_is_one_kernel_each_way(interleaved):
    def both_ways(x, cotangent, cos, sin):
        out, pullback = pg.vjp(lambda x: F.rope(x, cos, sin, interleaved=interleaved), x)
        return out, pullback(cotangent)

    plan = plan_of(both_ways, *draw((2, 9, 3, 16), (2, 9, 3, 16), (9, 4), (9, 4)))
    assert [step.ops for step in plan.steps] == [("rope",)] * 2


def test_rope_refuses_tables_with_a_column_for_each_feature():
    with pytest.raises(pg.ShapeError, match=r"cos \(2, 4\) and sin \(2, 4\) do not fit.*one column for each pair"):
        F.rope(pg.ones((1, 2, 2, 4)), pg.ones((2, 4)), pg.ones((2, 4)))


@pytest.mark.parametrize(
    ("length", "options"), [(3, {"causal": True}), (4, {}), (4, {"causal": True}), (4, {"causal": True, "window": 3})]
)
def test_small_attention(length, options):
    qkv = draw(*[(1, length, 2, 4)] * 3)
    assert_matches(F.attention(*map(pg.asarray, qkv), **options), attended(*qkv, **options), "accumulated")


def test_attention_with_heads_first_and_a_scale():
    qkv, order = draw(*[(1, 2, 4, 4)] * 3), (0, 2, 1, 3)
    expected = attended(*(x.transpose(order) for x in qkv), causal=True, scale=0.5).transpose(order)
    assert_matches(F.attention(*map(pg.asarray, qkv), causal=True, scale=0.5, layout="bhsd"), expected, "accumulated")


def test_linear_act_and_swiglu():
    arrays = draw((3, 4), (5, 4), (5,), (6, 4), (6, 4), (4, 6))
    x, weight, bias, gate, up, down = (array.astype(np.float64) for array in arrays)
    ours = [pg.asarray(array) for array in arrays]
    for activation in ("silu", F.silu):
        assert_matches(F.linear_act(*ours[:3], activation), silu(x @ weight.T + bias), "accumulated")
    assert_matches(F.swiglu(ours[0], *ours[3:]), (silu(x @ gate.T) * (x @ up.T)) @ down.T, "accumulated")
    with pytest.raises(pg.ArgumentError, match="'silu'"):
        F.linear_act(*ours[:3], "swish")


def test_activations_join_the_matmul_where_it_is_ours():
    x, weight, bias = draw((256, 64), (128, 64), (128,))
    apart = not backend_for(current_device()).target.matmul_epilogues
    assert len(plan_of(lambda *x: F.linear_act(*x, "gelu"), x, weight, bias).steps) == 1 + apart
    assert sum(len(step.arguments) for step in plan_of(F.swiglu, x, weight, weight, weight.T.copy()).steps) == 3 + apart


def test_a_whole_attention_block_in_a_graph():
    x, gain, shift, cos, sin, *weights = draw((1, 4, 8), (8,), (8,), (4, 2), (4, 2), *[(8, 8)] * 4)

    def block(x, normed, rope, attention):
        q, k, v = ((normed @ weight).reshape(1, 4, 2, 4) for weight in weights[:3])
        return x + attention(rope(q, cos, sin), rope(k, cos, sin), v, causal=True).reshape(1, 4, 8) @ weights[3]

    graph = pg.Graph("block")
    given = graph.input("x", x.shape)
    graph.set_outputs(
        block(given, F.rms_norm(given, pg.asarray(gain), pg.asarray(shift), eps=1e-6), F.rope, F.attention)
    )
    wide = x.astype(np.float64)
    normed = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * gain + shift
    (found,) = pg.Session(current_device()).compile(graph).run(x=x)
    assert_matches(found, block(wide, normed, turned, attended), "accumulated")


def test_cross_entropy_stores_no_probabilities():
    """Nothing but the gradient of the logits is as large as they are."""
    (logits,), labels = draw((128, 1000)), np.arange(128) % 7 - 1

    def loss(logits, labels):
        return F.cross_entropy(logits, labels, ignore_index=-1)

    for function, large in ((loss, 0), (pg.value_and_grad(loss), 1)):
        plan = plan_of(function, logits, labels)
        written = [
            region for step in plan.steps for regions in step.arguments for region in regions[step.input_count :]
        ]
        assert sum(region.nbytes > logits.nbytes // 16 for region in written) == large


def test_weights_that_nobody_reads_are_not_stored():
    layer, (x,) = nn.MultiheadAttention(8, 2, batch_first=True), draw((1, 2048, 8))
    assert plan_of(lambda x: layer(x, x, x, is_causal=True)[0], x).arena_bytes < 16 * x.nbytes


def test_dropout_acts_on_the_weights_in_training_alone():
    layer, x = nn.MultiheadAttention(4, 1, dropout=0.5, bias=False), pg.asarray(draw((12, 4))[0])
    out, dropped = map(np.asarray, layer(x, x, x))
    whole, kept = np.asarray(layer.eval()(x, x, x)[1]), dropped > 0
    assert 0.25 < kept.mean() < 0.75
    assert_allclose(dropped, 2 * whole * kept, 1e-5)
    values = np.asarray(x) @ np.asarray(layer.in_proj_weight)[8:].T
    assert_allclose(out, dropped @ values @ np.asarray(layer.out_proj.weight).T, atol=1e-5)
