"""Every registered op with its extents as run-time sizes. The fixed plan, which the op table checks, gives the bits."""

import numpy as np
import pytest
from op_table import FULL, cases
from run_time_sizes import Sized

import parigrad as pg


class SizedCase(Sized):
    """Each extent of 2 or more is a variable, and equal ones share it. Larger inputs repeat the sample's values."""

    def __init__(self, case, device):
        self.samples = case.inputs()
        self.extents = sorted({n for x in self.samples for n in x.shape if n > 1})
        self.free = self.extents
        super().__init__(case.apply, self.types, device)

    def types(self, *sizes):
        given = dict(zip(self.free, sizes, strict=True))
        return [(tuple(given.get(n, n) for n in x.shape), x.dtype) for x in self.samples]

    def inputs(self, values, seed=0):
        pairs = zip(self.samples, self.types(*values), strict=True)
        return [
            pg.asarray(x[np.ix_(*[np.arange(n) % max(m, 1) for n, m in zip(shape, x.shape, strict=True)])])
            for x, (shape, _) in pairs
        ]

    def grown(self):
        """Frees the extents that can grow alone, and gives values for them: the sample's, and larger ones."""
        self.free = [n for n in self.extents if self.can_grow(n)]
        return [
            tuple(self.free),
            tuple(n + 1 for n in self.free),
            tuple(n + 13 + 3 * k for k, n in enumerate(self.free)),
        ]

    def can_grow(self, extent):
        self.free = [extent]
        conditions, _ = self.closed((extent,))
        return all(conditions.hold((extent + more,)) for more in range(1, 40))


def is_chosen(case):
    if case.op.name == "on_pairs":  # Only the compiler makes it, and its last axis must stay 2.
        return False
    return (FULL or case.dtype is case.op.dtypes[0]) and 0 < sum(x.size for x in case.inputs()) < 100_000


@pytest.mark.sampled(1 / 2, on=("cpu",))
@pytest.mark.parametrize("case", cases(is_chosen), ids=str)
def test_run_time_sizes_give_the_bits_of_fixed_ones(case, device):
    sized = SizedCase(case, device)
    for values in dict.fromkeys(sized.grown()):
        if sized.closed(values)[0].hold(values):
            sized.check(values)
