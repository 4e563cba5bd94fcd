"""Special functions and their derivatives, against mpmath."""

import mpmath as mp
import numpy as np
import pytest

import parigrad as pg

INF, NAN = np.inf, np.nan


def spread(least, most):
    return np.concatenate([np.geomspace(least, most, 40), np.linspace(least, min(most, 12), 60)])


def both_signs(x):
    return np.concatenate([x, -x])


def ndtri(p):
    with mp.workdps(80):
        return mp.sqrt(2) * mp.erfinv(2 * mp.mpf(p) - 1)


GAMMAS = np.concatenate([spread(1e-20, 1e20), 1 + both_signs(spread(1e-6, 0.9)), 2 + both_signs(spread(1e-6, 0.9))])
NEGATIVES = -spread(1e-3, 20.3)[:-1]
PROBABILITIES = np.concatenate([spread(1e-30, 0.999), 1 - spread(1e-7, 0.5)])
# Ours, the exact function, the arguments, the error allowed in epsilons, and the value below which that is absolute.
CASES = {
    "lgamma": (pg.lgamma, mp.loggamma, GAMMAS, 8, 0),
    "lgamma of negatives": (pg.lgamma, lambda x: mp.log(abs(mp.gamma(x))), NEGATIVES, 8, 1),
    "digamma": (pg.digamma, mp.digamma, np.concatenate([GAMMAS, NEGATIVES]), 8, 1),
    "trigamma": (lambda x: pg.polygamma(1, x), lambda x: mp.psi(1, x), both_signs(spread(1e-3, 20.3)[:-1]), 8, 0),
    "polygamma": (lambda x: pg.polygamma(4, x), lambda x: mp.psi(4, x), spread(1e-3, 1e4), 8, 0),
    "zeta": (lambda s: pg.zeta(s, 1.5), lambda s: mp.zeta(s, 1.5), 1 + spread(1e-3, 30), 8, 0),
    "erfc": (pg.erfc, mp.erfc, both_signs(spread(1e-9, 9)), 8, 0),
    "erfcx": (pg.erfcx, lambda x: mp.erfc(x) * mp.exp(x * x), np.append(spread(1e-9, 1e6), -spread(0.1, 9)), 8, 0),
    "ndtr": (pg.ndtr, mp.ncdf, both_signs(spread(1e-9, 12)), 8, 0),
    "erfinv": (pg.erfinv, mp.erfinv, both_signs(PROBABILITIES), 8, 0),
    "ndtri": (pg.ndtri, ndtri, PROBABILITIES, 8, 0),
    "i0": (pg.i0, lambda x: mp.besseli(0, x), both_signs(spread(1e-9, 90)), 8, 0),
    "i1": (pg.i1, lambda x: mp.besseli(1, x), both_signs(spread(1e-9, 90)), 8, 0),
    "i0e": (pg.i0e, lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), both_signs(spread(1e-9, 1e9)), 8, 0),
    "i1e": (pg.i1e, lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), both_signs(spread(1e-9, 1e9)), 8, 0),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_values_are_within_a_few_roundings(name, dtype, device):
    ours, exact, x, units, floor = CASES[name]
    x = x.astype(dtype)
    with mp.workdps(30):
        expected = np.array([float(exact(mp.mpf(float(each)))) for each in x])
    actual = ours(pg.asarray(x)).numpy()
    assert actual.dtype == dtype
    errors = np.abs(actual - expected) / np.maximum(np.abs(expected), floor or 1e-300) / np.finfo(dtype).eps
    assert errors.max() <= units, x[errors.argmax()]


@pytest.mark.parametrize("name", CASES)
def test_derivatives_match(name, on_cpu):
    ours, exact, x, *_ = CASES[name]
    x = x[(np.abs(x) > 0.01) & (np.abs(x) < 9) & (np.abs(np.abs(x) - 1) > 0.01)][::15]
    with mp.workdps(30):
        expected = [float(mp.diff(exact, mp.mpf(each), h=1e-10)) for each in x]
    np.testing.assert_allclose(pg.grad(lambda x: ours(x).sum())(pg.asarray(x, pg.float64)), expected, 1e-10, 1e-14)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (pg.lgamma, [0, -3, 1, 2, INF, -INF], [INF, INF, 0, 0, INF, INF]),
        (pg.digamma, [0.0, -0.0, -3, INF], [-INF, INF, NAN, INF]),
        (lambda x: pg.polygamma(2, x), [0, -3, INF], [-INF, -INF, 0]),
        (pg.erfc, [0, INF, -INF, 1e30], [1, 0, 2, 0]),
        (pg.erfcx, [INF, -INF, -30], [0, INF, INF]),
        (pg.erfinv, [0, 1, -1, 1.5], [0, INF, -INF, NAN]),
        (pg.ndtri, [0, 0.5, 1, -0.1, 1.1], [-INF, 0, INF, NAN, NAN]),
        (pg.i0, [INF, -INF, 200], [INF, INF, INF]),
        (pg.i1e, [0, INF], [0, 0]),
    ],
)
def test_poles_limits_and_nan(function, x, expected, device):
    np.testing.assert_array_equal(function(pg.asarray([*x, NAN], pg.float32)), [*expected, NAN])


def test_logcumsumexp_spans_any_range(device):
    x = np.float32([[-INF, -INF, -900, -899, 0, 1, 500, 2, 501], [3, 2, 1, 0, -1, 4, 4, -INF, 5]])
    np.testing.assert_allclose(pg.logcumsumexp(pg.asarray(x), 1), np.logaddexp.accumulate(x, 1), 1e-6)
    slopes = pg.grad(lambda x: pg.logcumsumexp(x)[-1])(pg.asarray(x[1]))
    np.testing.assert_allclose(slopes, np.exp(x[1]) / np.exp(x[1]).sum(), 1e-5)


def test_zeta_far_out_keeps_its_leading_term():
    assert pg.zeta(pg.asarray(1.5), pg.asarray(1e30)).item() == pytest.approx(2e-15, rel=1e-5, abs=0)
