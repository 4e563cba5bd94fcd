"""Attention and rotary embedding with run-time sizes give the bits of fixed sizes, from few plans and kernels."""

from contextlib import nullcontext

import numpy as np
import pytest
from run_time_sizes import Sized
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.library.attention import query_blocks


def with_gradients(**options):
    def run(q, k, v, cotangent, mask=None):
        out, pullback = pg.vjp(lambda *x: F.attention(*x, mask=mask, **options), q, k, v)
        return out, *pullback(cotangent)

    return run


def operands(batch, queries, keys, heads=2, groups=1, width=16, dtype=pg.float32):
    q, kv = ((batch, queries, heads, width), dtype), ((batch, keys, groups, width), dtype)
    return [q, kv, kv, q]


def test_self_attention_trains_with_one_plan(device):
    harness = Sized(with_gradients(causal=True), lambda n, t: operands(n, t, t), device)
    harness.check((3, 19), (2, 64), (5, 8), (2, 65))
    assert harness.plans == 1 and harness.most_kernels("attention") == 1


@pytest.mark.parametrize("dtype", [pg.bool, pg.float32], ids=str)
@pytest.mark.sampled(0)
def test_a_mask_may_have_any_number_of_queries_and_keys(dtype, device):
    harness = Sized(with_gradients(), lambda n, t, s: [*operands(n, t, s), ((n, 1, t, s), dtype)], device)
    harness.check((2, 30, 50), (3, 64, 32), (2, 17, 3))
    assert harness.plans == 1 and harness.most_kernels("attention") == 1


@pytest.mark.sampled(0)
def test_a_window_may_be_shorter_or_longer_than_the_keys(device):
    harness = Sized(with_gradients(causal=True, window=40), lambda t, s: operands(1, t, s), device)
    harness.check((20, 30), (33, 40), (70, 131))
    assert harness.plans == 1 and harness.most_kernels("attention") == 1


def test_decoding_keeps_its_kernel_as_the_keys_grow(device):
    harness = Sized(lambda *x: F.attention(*x, causal=True), lambda s: operands(1, 1, s)[:3], device)
    harness.check((3,), (64,), (257,), (1100,))
    assert harness.plans == 1 and harness.most_kernels("attention") == 1


@pytest.mark.sampled(0)
def test_a_few_queries_decode_with_lengths_and_a_window(device):
    def decode(q, k, v, lengths):
        return F.attention(q, k, v, causal=True, window=300, kv_length=lengths)

    harness = Sized(decode, lambda n, t, s: [*operands(n, t, s)[:3], ((n,), pg.int64)], device, lambda n, t, s: s)
    harness.check((2, 3, 50), (3, 2, 700), (2, 8, 32))
    assert harness.plans == 1 and harness.most_kernels("attention") == 1
    harness.check((2, 3, 31), (2, 17, 50))
    assert harness.plans == 2


@pytest.mark.parametrize("score", [0.0, -np.inf, np.inf, np.nan])
def test_one_run_time_split_is_no_split_for_any_score(score, device):
    """The last key outweighs the others so far that what they added becomes -0."""
    harness = Sized(lambda *x: F.attention(*x[:3], mask=x[3]), lambda s: [*operands(1, 1, s)[:3], (s,)], device)
    q, k, v = (np.full(shape, -1, np.float32) for shape, _ in operands(1, 1, 64)[:3])
    v[:, 32:] = -0.0
    arrays = [*map(pg.asarray, (q, k, v, np.float32([-1000] * 63 + [0]) + np.float32(score)))]
    (actual,), (wanted,) = harness.run((64,), arrays), harness.fixed(arrays)
    np.testing.assert_array_equal(actual, wanted)
    assert np.isnan(wanted).all() or actual.tobytes() == wanted.tobytes()


@pytest.mark.parametrize(
    ("dtype", "width", "lengths"),
    [
        (pg.float32, 16, [(17, 40), (64, 64), (70, 3)]),
        (pg.bfloat16, 16, [(17, 40), (64, 64), (70, 3)]),
        (pg.bfloat16, 64, [(66, 70), (128, 65)]),
        (pg.bfloat16, 16, [(2, 40), (3, 64), (16, 200)]),
    ],
    ids=["float32", "mma", "wgmma", "split keys"],
)
def test_cuda_kernels_take_any_lengths(dtype, width, lengths):
    with nullcontext() if pg.is_available("cuda") else simulated_cuda():
        shapes = lambda t, s: operands(1, t, s, 1, 1, width, dtype)  # noqa: E731
        harness = Sized(with_gradients(causal=True), shapes, "cuda").check(*lengths)
    assert harness.plans == 1 and harness.most_kernels("attention") == 1


@pytest.mark.parametrize("dtype", [pg.bool, pg.bfloat16], ids=str)
def test_cuda_kernels_take_a_mask_of_any_lengths(dtype):
    with nullcontext() if pg.is_available("cuda") else simulated_cuda():
        shapes = lambda t, s: [*operands(1, t, s, 2, 1, 64, pg.bfloat16), ((t, s), dtype)]  # noqa: E731
        harness = Sized(with_gradients(), shapes, "cuda").check((66, 71), (70, 80))
    assert harness.plans == 1 and harness.most_kernels("attention") == 1


def test_blocks_of_queries_take_any_lengths(monkeypatch):
    for name, value in {"_MAX_SCORES": 1, "_FAST_QUERIES": 16, "SHORT_KEYS": 1}.items():
        monkeypatch.setattr(query_blocks, name, value)
    harness = Sized(with_gradients(causal=True), lambda n, t, s: operands(n, t, s, dtype=pg.float64))
    assert harness.check((2, 53, 61), (3, 71, 40)).plans == 1
    harness.check((2, 80, 90), (2, 49, 50))  # The last block is whole, or one query.


def test_rotary_embedding_takes_any_batch_and_length(device):
    harness = Sized(F.rope, lambda n, t: [(n, t, 3, 16), (t, 4), (t, 4)], device).check((5, 19), (2, 2), (7, 640))
    assert harness.plans == harness.loads == 1
