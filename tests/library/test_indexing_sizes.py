"""Scatters, loops, scans, sorts, convolutions and transforms whose sizes are known only at run time."""

import pytest
from run_time_sizes import Sized

import parigrad as pg
from parigrad.ops.indexing import SCATTER

pytestmark = pytest.mark.usefixtures("natively")


def assert_general(harness, op, plans=1, kernels=1):
    """So many plans served all sizes, and so many kernels each call of the op."""
    variants = [each for _, graph in harness.graphs for each in graph.executable.variants.items()]
    counts = [len(found) for spec, found in variants if getattr(spec, "op", "").startswith(op)]
    assert harness.plans <= plans and counts and max(counts) <= kernels, harness.report()


def scattered(x, index, updates):
    return pg.scatter_add(x, index, updates), pg.Array(SCATTER(x._value, index._value, updates._value, axis=0))


@pytest.mark.parametrize("row", [(), (24,), None], ids=str)
def test_one_scatter_serves_any_number_of_rows_and_updates(row, device):
    def shapes(rows, count, width):
        inner = (width,) if row is None else row
        return [(rows, *inner), ((count,), pg.int64), (count, *inner)]

    harness = Sized(scattered, shapes, device, bound=lambda rows, count, width: rows)
    assert_general(harness.check((50, 200, 19), (2, 3, 5), (1500, 2049, 48)), "scatter")
