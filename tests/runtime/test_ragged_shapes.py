"""Uncompiled work on ever new shapes in one process gives the right values, and holds little memory."""

import weakref

import numpy as np
import pytest

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.runtime import plan_cache

pytestmark = pytest.mark.usefixtures("natively")


def mixed(xp, x, picks):
    joined = xp.concat([x.T * 2, xp.flip(x, 0).T[1:]], 0)
    return joined[picks].max(0) + xp.arange(x.shape[0]), (x > 0).sum(1), x.min()


def test_views_and_gathers_of_many_shapes_match_numpy():
    generator = np.random.default_rng(0)
    for rows in range(9, 15):
        x, picks = generator.integers(-99, 99, (rows, 8 + rows % 3)), generator.integers(-9, 9, rows - 4)
        pg.eval(actual := mixed(pg, pg.asarray(x), pg.asarray(picks)))
        assert [found.tolist() for found in actual] == [wanted.tolist() for wanted in mixed(np, x, picks)]


@pytest.mark.parametrize("run", [lambda f: f, pg.compile], ids=["plain", "compiled"])
def test_a_column_sum_is_broadcast_in_each_of_a_run_of_shapes(run):
    normalized = run(lambda x: x / x.sum(0))
    for rows in 70, 71, 72, 73:
        x = np.tile(np.arange(1, 101, dtype=np.float32), (rows, 1))
        np.testing.assert_allclose(normalized(pg.asarray(x)), np.full(x.shape, 1 / rows), rtol=1e-6)


@pytest.mark.parametrize("run", [lambda f: f, pg.compile], ids=["plain", "compiled"])
def test_a_column_sum_is_sliced_in_each_of_a_run_of_shapes(run):
    sliced = run(lambda x: x.sum(0)[1:4])
    for rows in 3, 4, 5, 6:
        x = np.tile(np.arange(1, 769, dtype=np.int32), (rows, 1))
        assert sliced(pg.asarray(x)).tolist() == [2 * rows, 3 * rows, 4 * rows]


def test_new_shapes_leave_little_memory_held():
    def loss(x):
        return (F.softmax(F.layer_norm(x), -1) ** 2).sum()

    before = pg.stats().live_bytes
    for length in range(2001, 2013):
        x = pg.asarray(np.random.default_rng(length).normal(size=(3, length)), pg.float32)
        assert np.isfinite(pg.grad(loss)(x).numpy()).all()
    assert pg.stats().live_bytes - before < 2**21


@pytest.mark.parametrize("axis", [0, 1, None])
def test_floats_have_the_bits_that_compiled_code_gives(axis):
    def f(x):
        return pg.exp(x - x.mean(axis, keepdims=True)).sum(axis)

    for shape in (3, 5), (4, 6), (5, 7), (1, 9), (37, 130), (700, 3), (3, 5000):
        x = pg.asarray(np.random.default_rng(1).normal(size=shape), pg.float32)
        np.testing.assert_array_equal(f(x), pg.compile(f)(x))


def test_a_bad_index_names_its_own_size():
    for size in range(2, 8):
        with pytest.raises(IndexError, match=f"index 9 .* size {size}"):
            pg.ones(size)[pg.asarray([0, 9])].tolist()


def test_plans_of_old_graphs_are_let_go(natively, monkeypatch):
    monkeypatch.setattr(plan_cache, "_caches", {})
    monkeypatch.setattr(plan_cache, "_MAX_BYTES", 0)
    monkeypatch.setattr(plan_cache, "_MIN_KERNELS", 4)
    loaded = []
    for length in range(2, 12):
        shape = (2,) * length  # Each rank needs a plan of its own.
        np.testing.assert_array_equal(pg.asarray(np.ones(shape, np.int32)) * 2, np.full(shape, 2))
        (cache,) = plan_cache._caches.values()
        loaded.append(weakref.ref(cache.values()[-1]))
        assert cache.nbytes <= cache.max_bytes
    pg.synchronize()
    assert [program() is None for program in (loaded[0], loaded[5], loaded[-1])] == [True, True, False]
