"""Written attention with masks in each order, against the same ops in exact mode, where nothing is rewritten."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from written_layers import fused_ops

import parigrad as pg
import parigrad.nn.functional as F

LOWEST = float(np.finfo(np.float32).min)
ORDERS = ["causal padding", "keep bias padding", "bias keep", "padding keep causal", "keep causal bias"]


def operands(queries, keys, hidden):
    """Scores are exact, so that masks round them alike. The first example starts with padding."""
    generator = np.random.default_rng(0)
    shapes = (2, 2, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8), (2, queries, keys)
    padding = np.zeros((2, 1, 1, keys), np.float32)
    padding[0, ..., : keys - queries // 2] = hidden
    drawn = [(generator.integers(-8, 9, shape) / 8).astype(np.float32) for shape in shapes]
    return [*drawn, padding, np.tri(queries, keys, keys - queries, bool)]


@pytest.mark.sampled(0.1)
@pytest.mark.parametrize(("queries", "keys"), [(130, 130), (2, 300)], ids=["skipping", "split keys"])
@pytest.mark.parametrize("fill", [-1e4, LOWEST, -np.inf])
@pytest.mark.parametrize("order", ORDERS)
def test_masks_apply_in_the_order_written(order, fill, queries, keys, device):
    def attention(q, k, v, bias, padding, keep):
        scores, causal = q @ k.mT * 0.25, pg.arange(queries)[:, None] + (keys - queries) >= pg.arange(keys)
        for name in order.split():
            mask = {"causal": causal, "keep": keep, "bias": bias, "padding": padding}[name]
            scores = pg.where(mask, scores, fill) if mask.dtype is pg.bool else scores + mask
        return F.softmax(scores) @ v

    def both_ways(*arrays):
        out, pullback = pg.vjp(lambda *x: attention(*x, *arrays[4:]), *arrays[:4])
        return out, *pullback(arrays[0])

    compiled, values = pg.compile(both_ways), operands(queries, keys, max(fill, LOWEST))
    assert fused_ops(attention, *map(pg.asarray, values)) == ["attention"]
    for spoiled in (None, 1, 2, 3):  # The last key is hidden from the first query.
        arrays = [x.copy() for x in values]
        if spoiled:
            arrays[spoiled][(0, 0, -1)] = np.nan
        found = compiled(*map(pg.asarray, arrays))
        with pg.default_device("cpu"), pg.exact():
            written = both_ways(*map(pg.asarray, arrays))
        for ours, theirs in zip(found[: 1 if spoiled else None], written, strict=False):
            assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=1e-4, atol=1e-4)
