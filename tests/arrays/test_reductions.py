"""Reductions against float64 NumPy, over any axes and layout."""

import itertools
import random

import numpy as np
import pytest
from layouts import LAYOUTS, natively, wide
from op_table import FULL

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.backends import available, backend_for
from parigrad.compiler.lower import lower
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.ops.sources import placeholder

ERRORS = {pg.float32: 1e-4, pg.float16: 2e-2, pg.bfloat16: 1e-1}


def assert_reduces(name, x, values, rtol=0.0, atol=0.0, **options):
    actual, expected = natively(getattr(pg, name)(x, **options)), getattr(np, name)(wide(values), **options)
    assert actual.shape == expected.shape
    if rtol or atol:
        np.testing.assert_allclose(wide(actual), expected, rtol=rtol, atol=atol)
    else:
        np.testing.assert_array_equal(wide(actual), expected)


@pytest.mark.parametrize("seed", range(50 if FULL else 8))
def test_random_shapes_and_layouts(seed, device):
    generator = np.random.default_rng(seed)
    shape = tuple(generator.integers(1, 41, generator.integers(1, 4)))
    axis, place = int(generator.integers(len(shape))), LAYOUTS[generator.choice(list(LAYOUTS))]
    integers, floats = generator.integers(-50, 51, shape, np.int32), generator.random(shape, np.float32)
    assert_reduces("sum", place(integers), integers, axis=axis)
    assert_reduces("max", place(integers), integers, keepdims=True)
    assert_reduces("min", place(floats), floats, axis=axis)
    assert_reduces("argmax", place(floats), floats, axis=axis)
    assert_reduces("any", place(floats) > 0.5, floats > 0.5, axis=axis)
    assert_reduces("sum", place(floats), floats, rtol=10 * 2.0**-23 * (shape[axis] + 1), axis=axis)


def test_long_reductions(device):
    flat = np.random.default_rng(0).uniform(-0.1, 0.1, 300000).astype(np.float32)
    rows, halves = flat.reshape(3, -1), flat.astype(np.float16)
    x, matrix = pg.asarray(flat), pg.asarray(rows)
    assert_reduces("sum", x, flat, rtol=1e-4)
    assert_reduces("sum", matrix, rows, rtol=1e-4, axis=1)
    assert_reduces("sum", matrix.T, rows.T, rtol=1e-4, axis=0, keepdims=True)
    assert_reduces("sum", pg.asarray(halves), halves, rtol=5e-3)
    assert_reduces("sum", (100 * x).astype(pg.int32), (100 * flat).astype(np.int32))
    assert_reduces("max", x, flat)
    assert_reduces("min", matrix, rows, axis=1)
    assert_reduces("all", x < 1, flat < 1)
    assert_reduces("any", x > 0.0999, flat > 0.0999)
    assert_reduces("prod", 1 + x / 64, 1 + flat / 64, rtol=1e-3)
    flat[-7] = np.nan
    assert np.isnan(natively(pg.max(pg.asarray(flat))))


VIEWS = {
    "whole": lambda xp, x: x,
    "transposed": lambda xp, x: xp.permute_dims(x, tuple(range(x.ndim))[::-1]),
    "broadcast": lambda xp, x: xp.broadcast_to(x, (8, 128)),
    "spaced": lambda xp, x: x[:, ::2],
}
CASES = [
    *((shape, None, "whole") for shape in [(3000,), (700, 300)]),
    *((shape, 1, "whole") for shape in [(64, 7), (96, 600)]),
    *((shape, 0, "whole") for shape in [(4, 5), (3000, 6), (600, 64), (300, 4096)]),
    *((shape, (0, 2), "whole") for shape in [(6, 9, 600), (3, 2, 4, 2, 40)]),
    *((shape, (0, 2, 4), "whole") for shape in [(3, 2, 4, 2, 40), (3, 2, 4, 2, 100), (3, 2, 4, 2, 5, 2, 40)]),
    ((5, 3, 4), (1, 2), "whole"),
    ((7, 300, 40), (0, 1), "whole"),
    ((3, 2, 4, 2, 5, 2, 40), (0, 2, 4, 6), "whole"),
    ((40, 30), 0, "transposed"),
    ((40, 30), 1, "transposed"),
    ((3, 40, 50), (0, 2), "transposed"),
    ((1, 128), 0, "broadcast"),
    ((9, 80), 1, "spaced"),
]


def combinations():
    chosen = random.Random(0)
    numbers = itertools.product(("sum", "prod", "max", "min"), (*ERRORS, pg.int32, pg.int64, pg.uint8))
    kinds = [*numbers, *((name, pg.bool) for name in ("all", "any", "max", "min"))]
    for shape, axis, view in CASES:
        seen = VIEWS[view](np, np.empty(shape))
        is_short = seen.size // seen.sum(axis).size <= 64
        fitting = [(name, dtype) for name, dtype in kinds if name != "prod" or (is_short and dtype.itemsize != 2)]
        for name, dtype in fitting if FULL else chosen.sample(fitting, 2):
            yield pytest.param(shape, axis, view, name, dtype, id=f"{name}-{dtype}-{shape}-{axis}-{view}")


@pytest.mark.parametrize(("shape", "axis", "view", "name", "dtype"), list(combinations()))
def test_any_axes_and_views(shape, axis, view, name, dtype, device):
    generator = np.random.default_rng(1)
    if dtype is pg.bool:
        values = (generator.random(shape) < 0.02) ^ (name in ("all", "min"))
    else:
        quarters = generator.integers(4 if name == "prod" else -12, 13, shape) / 4
        values = (quarters if dtype in ERRORS else quarters.astype(np.int64)).astype(dtype)
    rtol = ERRORS.get(dtype, 0) if name in ("sum", "prod") else 0
    assert_reduces(name, VIEWS[view](pg, pg.asarray(values)), VIEWS[view](np, values), rtol=rtol, axis=axis)


def test_a_nan_takes_over_only_its_own_row(device):
    np.testing.assert_array_equal(natively(pg.max(pg.asarray([[1, np.nan, 3], [4, 5, 6]]), axis=1)), [np.nan, 6])


@pytest.mark.parametrize(
    ("name", "atol"), [("max", 1e-6), ("min", 1e-6), ("mean", 1e-4), ("sum", 1e-3), ("prod", 1e-3)]
)
def test_small_rows(name, atol, device):
    values = np.random.default_rng(2).uniform(-2, 2, (4, 6)).astype(np.float32)
    assert_reduces(name, pg.asarray(values), values, atol=atol, axis=1)


def test_narrow_floats_accumulate_in_float32(device):
    eighths = pg.full(4096, 0.125, dtype=pg.float16)
    assert natively(pg.sum(pg.ones(1000, dtype=pg.bfloat16))) == 1000
    assert natively(eighths @ eighths) == natively(pg.sum(eighths * eighths)) == 64


@pytest.mark.parametrize(
    ("name", "expected"),
    [("sum", 0), ("prod", 1), ("all", True), ("any", False), ("count_nonzero", 0), ("mean", np.nan), ("var", np.nan),
     ("logsumexp", -np.inf)],
)  # fmt: skip
def test_empty_input(name, expected, device):
    np.testing.assert_array_equal(natively(getattr(pg, name)(pg.zeros((0, 2)), axis=0)), [expected] * 2)


@pytest.mark.parametrize("shape", [(3, 1003), (1030, 4099)], ids=str)
def test_long_rows_that_reuse_their_exponentials(shape):
    values = np.random.default_rng(4).uniform(-5, 5, shape).astype(np.float32)
    weights = np.exp(wide(values))
    actual = natively(F.softmax(pg.asarray(values, device="cpu"), -1))
    np.testing.assert_allclose(actual, weights / weights.sum(-1, keepdims=True), rtol=1e-5)


def test_logsumexp_of_infinities(device):
    rows = pg.asarray([[-np.inf, -np.inf], [np.inf, 1], [np.inf, -np.inf], [np.inf, np.nan], [-np.inf, 200]])
    np.testing.assert_array_equal(natively(pg.logsumexp(rows, axis=1)), [-np.inf, np.inf, np.inf, np.nan, 200])


def test_variance_without_degrees_of_freedom_is_nan(device):
    assert np.isnan(natively(pg.var(pg.asarray([1.0, 2.0]), correction=2)))


@pytest.mark.parametrize(("dtype", "total"), [(pg.bool, pg.int64), (pg.int8, pg.int64), (pg.uint16, pg.uint64)])
def test_integers_widen(dtype, total):
    for function in (pg.sum, pg.prod, pg.cumsum, pg.cumprod, pg.cumulative_sum, pg.nansum):
        assert function(pg.ones(3, dtype=dtype)).dtype == total


@pytest.mark.filterwarnings("ignore:All-NaN", "ignore:Mean of empty")
@pytest.mark.parametrize("name", ["nansum", "nanprod", "nanmean", "nanmax", "nanmin", "ptp", "amax", "count_nonzero"])
def test_numpy_reductions_with_gaps(name, device):
    values = np.array([[1, np.nan, 3], [np.nan] * 3, [0, -2, 8], [-np.inf, np.nan, np.nan]], np.float32)
    assert_reduces(name, pg.asarray(values), values, axis=1)


def test_weights_and_degrees_of_freedom(device):
    values = np.random.default_rng(3).random((3, 4, 5), np.float32)
    assert_reduces("average", pg.asarray(values), values, rtol=1e-6, axis=(2, 0), weights=values[:, 0].T)
    assert_reduces("std", pg.asarray(values), values, rtol=1e-6, axis=1, ddof=1)
    with pytest.raises(pg.Error, match=r"Give them shape \(4,\)"):
        pg.average(pg.asarray(values), 1, values[0])


def test_the_variance_of_complex_numbers_is_real(device):
    values = np.array([1 + 2j, -3j, 4], np.complex64)
    actual = natively(pg.var(pg.asarray(values)))
    assert actual.dtype == pg.float32
    np.testing.assert_allclose(actual, np.var(values.astype(np.complex128)), rtol=1e-6)


@pytest.mark.parametrize(("shape", "axis"), [((1031, 64), 0), ((70001,), 0), ((3, 10007), 1)])
def test_terms_are_not_stored_when_chunks_leave_a_remainder(shape, axis, device):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, *shape)).astype(np.float32)
    np.testing.assert_array_equal(natively((pg.asarray(a) * pg.asarray(b) + 1).sum(axis)), (a * b + 1).sum(axis))
    x, y = (placeholder(ArrayType(shape, pg.float32), available(device)) for _ in range(2))
    plan = lower(ClosedGraph([x, y], [(x * y + 1).sum(axis)]), backend_for(x.device).target)
    assert plan.arena_bytes < a.nbytes / 8
