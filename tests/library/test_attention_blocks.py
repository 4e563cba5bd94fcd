"""Attention for which a device has no kernel, as with wide heads, takes its queries a block at a time."""

import numpy as np
import pytest
from op_table import assert_matches
from planning import plan_of

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.backends import backend_for
from parigrad.backends.cuda import target as cuda_target
from parigrad.backends.webgpu import target as webgpu_target
from parigrad.backends.webgpu.adapters import Abilities
from parigrad.core.devices import CPU
from parigrad.library.attention import query_blocks
from parigrad.runtime import plan_cache

SMALL_ADAPTER = Abilities(frozenset(), 8, 1 << 30, shared_bytes=32 << 10, threads=256, grid=65535, trips=None)
TARGETS = {
    "webgpu with 32 KiB": (webgpu_target.make_target(SMALL_ADAPTER), 128, pg.float32),
    "cuda": (cuda_target.make_target("sm_86"), 256, pg.float32),
    "cpu": (None, 64, pg.float64),
}


def with_gradients(q, k, v, cotangent, **options):
    out, pullback = pg.vjp(lambda *x: F.attention(*x, **options), q, k, v)
    return out, *pullback(cotangent)


@pytest.mark.parametrize("name", TARGETS)
def test_memory_is_linear_in_length(name, monkeypatch):
    target, width, dtype = TARGETS[name]
    monkeypatch.setattr(backend_for(CPU), "target", target or backend_for(CPU).target)
    monkeypatch.setattr(plan_cache, "_caches", {})
    for length in (8192, 32768):
        x = pg.zeros((1, length, 8, width), dtype, device="cpu")
        step = lambda q, k, v, cotangent: with_gradients(q, k, v, cotangent, causal=True)  # noqa: E731
        plan = plan_of(step, *[x + number for number in range(4)])
        assert plan.arena_bytes < length * 8 * 5000 * dtype.itemsize  # A few blocks of scores, and the operands.


def reference(q, k, v, cotangent, seen):
    """For one key head, in float64."""
    scale = q.shape[-1] ** -0.5
    weights = np.exp(np.where(seen, np.einsum("thd,sd->hts", q, k) * scale, -np.inf))
    weights /= weights.sum(-1, keepdims=True)
    pulled = np.einsum("thd,sd->hts", cotangent, v)
    slopes = weights * (pulled - (weights * pulled).sum(-1, keepdims=True)) * scale
    return (
        np.einsum("hts,sd->thd", weights, v),
        np.einsum("hts,sd->thd", slopes, k),
        np.einsum("hts,thd->sd", slopes, q),
        np.einsum("hts,thd->sd", weights, cotangent),
    )


@pytest.mark.parametrize("limit", ["window", "mask"])
def test_blocks_give_the_output_and_its_gradients(device, limit, monkeypatch):
    for name, value in {"_MAX_SCORES": 1, "_FAST_QUERIES": 16, "SHORT_KEYS": 1}.items():
        monkeypatch.setattr(query_blocks, name, value)
    generator, (queries, keys, width) = np.random.default_rng(0), (53, 61, 272)
    dtype = np.float64 if device == "cpu" else np.float32  # The cpu has a kernel for any width in float32.
    q, cotangent = generator.standard_normal((2, queries, 2, width)).astype(dtype)
    k, v = generator.standard_normal((2, keys, width)).astype(dtype)
    age = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
    seen = (age >= 0) & (age < 20) if limit == "window" else generator.random(age.shape) < 0.5
    options = {"causal": True, "window": 20} if limit == "window" else {"mask": pg.asarray(seen)}
    looped, blocks = query_blocks._looped, []
    monkeypatch.setattr(query_blocks, "_looped", lambda *arguments: blocks.append(1) or looped(*arguments))
    found = with_gradients(*(pg.asarray(x).reshape(1, len(x), -1, width) for x in (q, k, v, cotangent)), **options)
    pg.eval(found)
    assert len(blocks) >= 2
    for actual, right in zip(found, reference(*(x.astype(float) for x in (q, k, v, cotangent)), seen), strict=True):
        assert_matches(actual.numpy().reshape(right.shape), right, "accumulated")
