"""Symbolic indices, and the IR that they emit, give what integer arithmetic gives for every value of their atoms."""

import math
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from random_views import random_view

from parigrad.core.dtypes import int64
from parigrad.ir.indices import Index, coordinates, divide
from parigrad.ir.kernel import Builder
from parigrad.ir.layout import Layout

SEEDS = range(8)
OPERATORS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "and": np.bitwise_and, "shr": np.right_shift,
    "rem": np.fmod, "div": lambda a, b: (a - np.fmod(a, b)) // b,  # A device rounds towards zero.
}  # fmt: skip


class Counters:
    """IR values that take every combination of their values, each along an axis of its own. The last is the lane."""

    def __init__(self, extents, lanes=1):
        self.builder, self.shape = Builder(int64), (*extents, lanes)
        self.grids = list(np.indices(self.shape, sparse=True))
        self.values = [self.builder.variable(self.builder.lift(0)).get() for _ in extents]
        self.indices = [*map(Index.of, self.values, extents), Index.lane(lanes)]

    def run(self, value):
        known = dict(zip(self.values, self.grids, strict=False))

        def visit(x):
            if x not in known:
                args = [*map(visit, x.args)]
                if x.op in ("const", "pack", "shuffle"):  # Each shuffle spreads a scalar.
                    known[x] = x.attr if x.op == "const" else np.array(args) if x.op == "pack" else args[0]
                else:
                    known[x] = OPERATORS[x.op](*args)
            return known[x]

        return np.broadcast_to(visit(value), self.shape)

    def evaluate(self, index):
        return self.run(index.emit(self.builder))


def random_indices(seed, count=120):
    """Sums, multiples, quotients and remainders, each with its values in NumPy."""
    generator = random.Random(seed)
    for _ in range(count):
        counters = Counters([generator.choice([1, 2, 3, 4, 6, 7]) for _ in range(3)], generator.choice([1, 4]))
        pool = list(zip(counters.indices, counters.grids, strict=True))
        for _ in range(4):
            (a, x), (b, y) = generator.choices(pool, k=2)
            factors, constant = generator.choices([-4, -1, 1, 2, 3, 4, 6, 8, 12, 24], k=2), generator.randint(-9, 30)
            index, values = a * factors[0] + b * factors[1] + constant, x * factors[0] + y * factors[1] + constant
            divisor = generator.choice([1, 2, 3, 4, 6, 8, 12, 16, 35])
            pool += [(index, values), *zip(index.divmod(divisor), divmod(values, divisor), strict=True)]
        yield from ((counters, index, np.broadcast_to(values, counters.shape)) for index, values in pool)


@pytest.mark.parametrize("seed", SEEDS)
def test_arithmetic_matches_integers_and_stays_within_its_bounds(seed):
    for counters, index, values in random_indices(seed):
        assert_array_equal(counters.evaluate(index), values)
        least, most = index.bounds()
        assert least <= values.min() and values.max() <= most
        assert not (values % index.alignment()).any()


@pytest.mark.parametrize("seed", SEEDS)
def test_lanes_that_are_said_to_be_evenly_spaced_are(seed):
    steps = set()
    for counters, index, values in random_indices(seed, 60):
        assert index.varies_by_lane or (values == values[..., :1]).all()
        if (split := index.split_lane()) is not None:
            assert_array_equal(counters.evaluate(split[0]) + split[1] * counters.grids[-1], values)
        steps.add(split and split[1])
    assert {None, 0, 1} < steps


@pytest.mark.parametrize("seed", SEEDS)
def test_an_index_through_a_view_is_the_position_that_numpy_reads(seed):
    generator = random.Random(seed)
    for _ in range(100):
        layout, view, _ = random_view(generator)
        lanes = generator.choice([n for n in (1, 2, 4) if view.size % n == 0])
        inner = generator.choice([n for n in range(1, view.size + 1) if view.size % (n * lanes) == 0])
        counters = Counters([view.size // (inner * lanes), inner], lanes)
        row, column, lane = counters.indices
        index = (row * inner + column) * lanes + lane
        assert_array_equal(counters.evaluate(index.through(layout)).ravel(), view.ravel())


def test_known_ranges_cancel_divisions():
    row, column, lane = Counters([5, 6], 4).indices
    flat = row * 24 + column * 4 + lane
    assert flat.divmod(24) == (row, column * 4 + lane)
    assert flat.through(Layout((5, 24), (1, 5))).split_lane() == (column * 20 + row, 5)
    assert flat.through(Layout((10, 12), (100, 1))).split_lane()[1] == 1  # No vector crosses the end of a row.
    assert flat.through(Layout((20, 6), (100, 1))).split_lane() is None


@pytest.mark.parametrize("shape", [(7,), (3, 1, 8), (5, 6, 7), (2, 16, 3, 4)])
def test_coordinates_match_numpy(shape):
    counters = Counters([math.prod(shape)])
    found = [counters.run(place).ravel() for place in coordinates(counters.values[0], shape)]
    assert_array_equal(found, np.unravel_index(np.arange(math.prod(shape)), shape))


def test_a_shape_without_axes_has_no_coordinates():
    assert coordinates(Counters([1]).values[0], ()) == []


@pytest.mark.parametrize("divisor", [1, 2, 3, 64, 1000, 1 << 33])
def test_division_matches_python_beyond_32_bits(divisor):
    counters = Counters([50])
    found = divide(counters.values[0] * (3**25) + 1, divisor)
    wanted = [divmod(n * 3**25 + 1, divisor) for n in range(50)]
    assert list(zip(*(counters.run(x).ravel().tolist() for x in found), strict=True)) == wanted
