"""Kernels that read no array, in which a driver can work much out in advance."""

import numpy as np

import parigrad as pg


def test_rounding_steps_survive_a_branch_on_constants(device):
    """The last elements have constant indices, and `sin` branches on their size."""
    actual = pg.compile(lambda: pg.sin(pg.arange(19).astype(pg.float32) / 8))()
    np.testing.assert_allclose(np.asarray(actual), np.sin(np.arange(19) / 8), rtol=5e-7)
