"""Sorting and searching."""

import numpy as np

from parigrad.core.dtypes import ALL_DTYPES, int64
from parigrad.ops.registry import along_next_axis, define_op
from parigrad.ops.samples import sample, values

ARGSORT = define_op(
    "argsort",
    "opaque",
    lambda x, axis: (x.shape, int64),
    reference=lambda x, axis: np.argsort(x, axis, kind="stable"),
    batch=along_next_axis("argsort"),
    dtypes=ALL_DTYPES,
    samples=[sample(values(3, 37), axis=1)],
)
