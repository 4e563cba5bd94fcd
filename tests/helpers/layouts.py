"""Arrays with given values in several layouts, and results that must not have come from the host."""

import numpy as np

import parigrad as pg
from parigrad.core.dtypes import is_float

LAYOUTS = {
    "contiguous": pg.asarray,
    "transposed": lambda values: pg.permute_dims(pg.asarray(values.T.copy()), tuple(range(values.ndim))[::-1]),
    "flipped": lambda values: pg.flip(pg.asarray(np.flip(values, -1).copy()), -1),
    "spaced": lambda values: pg.asarray(np.repeat(values, 2, -1))[..., 1::2],
    "offset": lambda values: pg.asarray(np.concatenate([values[..., :1], values], -1))[..., 1:],
}


def natively(x):
    before = pg.stats().host_fallbacks
    values = np.asarray(x)
    assert pg.stats().host_fallbacks == before
    return values


def wide(values):
    return values.astype(np.float64) if is_float(values.dtype) else values
