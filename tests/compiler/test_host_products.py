"""Products in float64, which a device may leave to the host, take memory in proportion to their operands."""

import numpy as np
import pytest
from planning import plan_of
from random_programs import layers

import parigrad as pg
import parigrad.nn.functional as F

PICKS = np.array([2, 0, 1, 1])
PRODUCTS = {
    "convolution": (F.conv2d, lambda x, w: layers.convolution(x, w, 1, (0, 0), 1)[0], (2, 64, 6, 40), (96, 64, 1, 3)),
    "gather_mm": (
        lambda a, b: pg.gather_mm(a, b, pg.asarray(PICKS), pg.asarray(PICKS)),
        lambda a, b: (a @ b)[PICKS],
        (3, 90, 80),
        (3, 80, 100),
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.sampled(1)
def test_a_float64_product_does_not_store_its_terms(name, device):
    f, reference, *shapes = PRODUCTS[name]
    values = [np.random.default_rng(0).normal(size=shape) for shape in shapes]
    operands, wanted = [pg.asarray(x, pg.float64) for x in values], reference(*values)
    assert plan_of(f, *operands).arena_bytes < 4 * sum(x.nbytes for x in (*values, wanted))
    np.testing.assert_allclose(f(*operands), wanted, atol=1e-11)
