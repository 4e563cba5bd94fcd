"""Gradients stay finite where a function has a kink, and where only a factor of them would overflow."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import parigrad as pg

FLAT = {
    "std": (pg.std, [1, 1, 1]),
    "std of rows": (lambda x: x.reshape(2, 2).std(1, ddof=1), [3, 3, 0, 0]),
    "std of one": (pg.std, [5]),
    "complex std": (lambda x: pg.std(x * (1 + 2j)), [1, 1]),
    "nanstd": (pg.nanstd, [np.nan, 2, 2]),
    "atan2": (lambda x: pg.atan2(x[0], x[1]), [0, 0]),
    "angle": (pg.angle, [0, -0.0]),
    "complex angle": (lambda x: pg.angle(x * (1 + 2j)), [0]),
    "exponent of 0": (lambda x: 0**x, [0, 2]),
    "sinc": (pg.sinc, [0, 1e-42]),
    "norm": (pg.linalg.norm, [0, 0]),
    "3-norm": (lambda x: pg.linalg.vector_norm(x, ord=3), [0, 0]),
}


@pytest.mark.parametrize("name", FLAT)
def test_the_gradient_at_a_singular_point_is_zero(device, name):
    f, x = (lambda x: FLAT[name][0](x).sum()), pg.asarray(FLAT[name][1], pg.float32)
    for derivative in (pg.grad(f), pg.compile(pg.grad(f)), pg.jacfwd(f)):
        assert_allclose(derivative(x).numpy(), np.zeros(x.shape), atol=1e-38)


def test_a_constant_row_spoils_no_other(device):
    x = pg.asarray([[1.0, 1.0], [1.0, 3.0]])
    assert pg.grad(lambda x: x.std(1).sum())(x).tolist() == [[0, 0], [-0.5, 0.5]]
    assert pg.isfinite(pg.hessian(lambda x: x.std(1).sum())(x)).all()


def test_sinc_keeps_its_slope_near_zero(device):
    points = np.array([1e-6, 1e-4, 0.01, 0.02])
    slopes = pg.grad(lambda x: pg.sinc(x).sum())(pg.asarray(points, pg.float32))
    angles = np.pi * points
    assert_allclose(slopes.numpy(), np.pi * (-angles / 3 + angles**3 / 30 - angles**5 / 840), rtol=1e-6)
    assert_allclose(pg.sinc(pg.asarray(points, pg.float32)).numpy(), np.sinc(points), rtol=2e-7)


def test_a_slope_beyond_float16_meets_its_cotangent_in_float32(device):
    tiny = 2.0**-20
    x = pg.full(1, tiny, pg.float16)
    assert pg.vjp(pg.log, x)[1](x)[0].item() == 1
    assert pg.vjp(pg.log2, x)[1](x)[0].item() == np.float16(np.log2(np.e))
    assert [gradient.item() for gradient in pg.vjp(pg.divide, x, x)[1](x)] == [1, -1]
