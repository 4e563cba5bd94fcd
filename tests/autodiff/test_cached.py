"""Uncompiled derivatives are cached by structure. Whatever differs between two calls must still count."""

import numpy as np
from numpy.testing import assert_allclose

import parigrad as pg
from parigrad.graph.node import next_serial

X = np.random.default_rng(0).uniform(0.5, 1.5, (3, 3)).astype(np.float32)


def test_a_known_backward_pass_records_few_nodes():
    def chain(x):
        for _ in range(30):
            x = pg.sin(x) * x
        return x

    for _ in range(2):
        out, pullback = pg.vjp(chain, pg.asarray(X))
        start = next_serial()
        pullback(out)
    assert next_serial() - start < 5


def test_changing_numbers_and_arrays_reach_the_gradient_and_compile_nothing():
    compiled = []
    for scale in (2.5, 3.5, 4.5, 5.5):
        other = pg.asarray(X + scale)
        gradient = pg.grad(lambda x, scale, other: (pg.sin(x * scale) * other).sum())(pg.asarray(X), scale, other)
        assert_allclose(gradient, np.cos(X * scale) * scale * (X + scale), rtol=1e-4, atol=1e-4)
        compiled.append(pg.stats().kernels_compiled)
    assert compiled[0] == compiled[-1]


def test_tapes_that_differ_only_in_wiring_or_attributes_have_their_own_derivatives():
    def f(a, b, picks, axis):
        first, second = ((a, b)[n] for n in picks)
        return (pg.cumsum(first / second, axis=axis) * pg.asarray(X)).sum()

    a, b = X + 1, X.T + 2
    for axis in (0, 1):
        weight = np.flip(np.flip(X, axis).cumsum(axis), axis)
        for picks, expected in {(0, 1): (1 / b, -a / b**2), (1, 0): (-b / a**2, 1 / a), (0, 0): (0, 0)}.items():
            gradients = pg.grad(f, (0, 1))(pg.asarray(a), pg.asarray(b), picks, axis)
            for gradient, slope in zip(gradients, expected, strict=True):
                assert_allclose(gradient, slope * weight, rtol=1e-5, atol=1e-5)


def test_a_pullback_works_before_and_after_its_forward_pass_is_read():
    out, pullback = pg.vjp(lambda x: pg.nn.functional.layer_norm(x.T), pg.asarray(X))
    centered = X.T - X.T.mean(1, keepdims=True)
    scale = 1 / np.sqrt(centered.var(1, keepdims=True) + 1e-5)
    unit = centered * scale
    expected = scale * (X - X.mean(1, keepdims=True) - unit * (X * unit).mean(1, keepdims=True))
    (early,) = pullback(pg.asarray(X))
    pg.eval(out)
    for gradient in (early, *pullback(pg.asarray(X))):
        assert_allclose(gradient, expected.T, rtol=1e-3, atol=1e-4)
