"""Uncompiled work on small arrays of ever new shapes shares its kernels, and keeps its bits."""

import numpy as np
import pytest

import parigrad as pg

pytestmark = pytest.mark.usefixtures("natively")


def mixed(xp, x, picks):
    joined = xp.concat([x.T * 2, xp.flip(x, 0).T[1:]], 0)
    return joined[picks].max(0) + xp.arange(x.shape[0]), (x > 0).sum(1), x.min()


def test_many_shapes_compile_few_kernels():
    generator, before = np.random.default_rng(0), pg.stats().kernels_compiled
    for rows in range(9, 40):
        x, picks = generator.integers(-99, 99, (rows, 8 + rows % 3)), generator.integers(-9, 9, rows - 4)
        pg.eval(actual := mixed(pg, pg.asarray(x), pg.asarray(picks)))
        assert [found.tolist() for found in actual] == [wanted.tolist() for wanted in mixed(np, x, picks)]
    assert pg.stats().kernels_compiled - before < 45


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
