"""Sorting, searching and sets against NumPy, at sizes that reach every kernel."""

import itertools
import random

import numpy as np
import pytest
from op_table import FULL
from random_layouts import any_layout

import parigrad as pg
from parigrad.core.dtypes import ORDERED, is_float
from parigrad.graph.samples import edges, values

pytestmark = pytest.mark.usefixtures("natively")


def tied(shape, dtype=np.float32, seed=0):
    """Drawn from 50 multiples of a quarter."""
    drawn = np.random.default_rng(seed).integers(-20, 30, shape) / 4
    return (drawn if is_float(np.dtype(dtype)) else drawn.astype(np.int64)).astype(dtype)


def comparable(x):
    x = np.asarray(x)
    return x.astype(np.float64) if is_float(x.dtype) else x


def stable_order(x, axis=-1, descending=False):
    x = comparable(x)
    return np.argsort((-x if is_float(x.dtype) else ~x) if descending else x, axis, kind="stable")


def assert_same(actual, expected):
    np.testing.assert_array_equal(comparable(actual), comparable(expected), strict=True)


ROWS = [((7,), 0), ((70000,), 0), ((3, 100), 1), ((2, 3000), 1), ((4, 600, 5), 1), ((5000, 3), 0)]
TIED_DTYPES = [pg.float32, pg.float16, pg.bfloat16, pg.int32, pg.int64, pg.uint8]
TIED_CASES = itertools.product(ROWS, TIED_DTYPES) if FULL else zip(ROWS, TIED_DTYPES, strict=True)


@pytest.mark.parametrize(("rows", "dtype"), list(TIED_CASES), ids=str)
def test_ties_keep_their_order_along_any_axis(rows, dtype, device):
    shape, axis = rows
    x = tied(shape, dtype)
    array, order = any_layout(x, random.Random(x.size)), stable_order(x, axis)
    ordered, found = pg.sort(array, axis=axis), pg.argsort(array, axis=axis)
    assert_same(found, order)
    assert_same(ordered, np.take_along_axis(x, order, axis))


SHORT, MEDIUM, LONG = (700, 5), (3, 500), (2, 66001)
RANGE_CASES = [
    *itertools.product([SHORT, MEDIUM], ORDERED if FULL else [pg.float32, pg.float64, pg.int8]),
    *itertools.product([LONG], ORDERED if FULL else [pg.float64, pg.bool]),
]


@pytest.mark.parametrize(("shape", "dtype"), RANGE_CASES, ids=str)
def test_every_dtype_sorts_over_its_whole_range(shape, dtype, device):
    generator, descending = np.random.default_rng(1), shape != SHORT
    x = np.where(generator.random(shape) < 0.2, generator.choice(edges(dtype), shape), values(*shape)(generator, dtype))
    assert_same(pg.argsort(pg.asarray(x), descending=descending), stable_order(x, descending=descending))


def test_a_million_keys_fill_the_widest_tiles(device):
    x = tied(1_000_003, np.int8) * np.int8(37)
    assert_same(pg.argsort(pg.asarray(x)), stable_order(x))


def test_nan_is_last_and_zeros_keep_their_signs(device):
    x = pg.asarray([2, -7, np.nan, 9, -np.nan, 0])
    assert np.isnan(pg.max(x).item()) and pg.argmax(x).item() == 2
    assert pg.argsort(x).tolist() == [1, 5, 0, 3, 2, 4]
    assert pg.argsort(x, descending=True).tolist() == [3, 0, 5, 1, 2, 4]
    assert pg.topk(x, 3).indices.tolist() == [2, 4, 3]
    assert np.signbit(np.asarray(pg.sort(pg.asarray([0.0, -0.0, 0.0, -1.0])))).tolist() == [True, False, True, False]


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3), (3, 1)], ids=str)
def test_rows_with_nothing_to_order(shape, device):
    x = tied(shape)
    assert_same(pg.sort(x), np.sort(x))
    assert_same(pg.topk(x, 0).values, x[..., :0])
    assert_same(pg.unique_all(x).inverse_indices, np.unique_all(x).inverse_indices)
    assert_same(pg.nonzero(x)[-1], np.nonzero(x)[-1])


@pytest.mark.parametrize(("shape", "k", "axis"), [((2, 6), 3, 1), ((6,), 6, 0), ((3, 50257), 40, 1), ((900, 2), 1, 0)])
def test_topk_gives_the_largest_first_and_ties_by_lower_index(shape, k, axis, device):
    x = tied(shape)
    x.reshape(-1)[-1] = 100
    expected = stable_order(x, axis, descending=True).take(range(k), axis)
    largest, indices = pg.topk(pg.asarray(x), k, axis)
    assert_same(indices, expected)
    assert_same(largest, np.take_along_axis(x, expected, axis))


def test_topk_of_a_long_row_finds_scattered_values_and_nan(device):
    x = np.random.default_rng(0).standard_normal((3, 50257)).astype(np.float32)
    x[1, [77, 40000]] = np.nan
    expected = stable_order(np.where(np.isnan(x), np.inf, x), descending=True)[:, :40]
    assert_same(pg.topk(pg.asarray(x), 40).indices, expected)


def test_cotangents_return_to_where_the_values_came_from(device):
    x, weights = pg.asarray([3.0, 1.0, 4.0, 1.0, 5.0]), pg.asarray([1.0, 2.0, 3.0, 4.0, 5.0])
    assert pg.grad(lambda x: (pg.sort(x) * weights).sum())(x).tolist() == [3, 1, 4, 2, 5]
    assert pg.grad(lambda x: (pg.topk(x, 2).values * weights[:2]).sum())(x).tolist() == [0, 0, 2, 0, 1]


def test_topk_and_searchsorted_batch_and_compile(device):
    x = tied((3, 200))
    assert_same(
        pg.compile(pg.vmap(lambda row: pg.topk(row, 2).indices))(pg.asarray(x)), stable_order(x, descending=True)[:, :2]
    )
    places = pg.vmap(lambda row: pg.searchsorted(pg.sort(row), 1.0))(pg.asarray(x))
    assert_same(places, (x < 1).sum(1))


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_matches_numpy(side, device):
    table, sought = np.append(tied(1000), np.float32("nan")), np.append(tied(299, seed=1) * 1.5, np.float32("nan"))
    order, sought = stable_order(table), sought.reshape(3, 100)
    expected = np.searchsorted(table[order], sought, side)
    assert_same(pg.searchsorted(pg.asarray(table[order]), pg.asarray(sought), side=side), expected)
    assert_same(pg.searchsorted(pg.asarray(table), sought, side=side, sorter=pg.asarray(order)), expected)
    assert pg.searchsorted(pg.asarray([1, 2, 2, 3]), 2.5, side=side).item() == 3


@pytest.mark.parametrize("shape", [(9,), (3, 4, 5), (300, 301)], ids=str)
def test_nonzero_lists_places_in_order(shape, device):
    x = np.maximum(tied(shape), 0)
    for actual, expected in zip(pg.nonzero(pg.asarray(x)), np.nonzero(x), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize(("shape", "dtype"), [((5, 40), "float32"), ((9000,), "int8"), ((), "bool"), ((300,), "F")])
def test_unique_matches_numpy(shape, dtype, device):
    x = np.asarray(tied(shape, np.int8) + 1j * tied(shape, np.int8, seed=1) if dtype == "F" else tied(shape), dtype)
    array, expected = pg.asarray(x), np.unique(x, return_index=True, return_inverse=True, return_counts=True)
    for actual, wanted in zip(pg.unique_all(array), expected, strict=True):
        assert_same(actual, wanted)
    assert_same(pg.unique_values(array), expected[0])
    assert_same(pg.unique_inverse(array).inverse_indices, expected[2])
    assert_same(pg.unique_counts(array).counts, expected[3])


def test_nans_are_distinct_for_the_standard_and_one_for_numpy(device):
    x = pg.asarray([np.nan, 0.0, -0.0, np.nan, 1.0])
    assert pg.unique_counts(x).counts.tolist() == [2, 1, 1, 1]
    assert pg.unique(x, return_counts=True)[1].tolist() == [2, 1, 2]


def test_median_bincount_and_isin_match_numpy(device):
    x, labels = tied((4, 5, 6)), np.abs(tied(50, np.int32))
    x[0, 0, 0] = np.nan
    assert_same(pg.median(pg.asarray(x), 1), np.median(x, 1))
    assert_same(pg.median(pg.asarray(x), (0, 2), keepdims=True), np.median(x, (0, 2), keepdims=True))
    assert_same(pg.bincount(pg.asarray(labels), minlength=10), np.bincount(labels, minlength=10))
    assert_same(pg.bincount(pg.asarray(labels), tied(50)), np.bincount(labels, tied(50)))
    assert_same(pg.isin(pg.asarray(x), pg.asarray(x[0, :2])), np.isin(x, x[0, :2]))


@pytest.mark.parametrize("function", [pg.nonzero, pg.unique_all, pg.unique, pg.bincount], ids=lambda f: f.__name__)
def test_shapes_that_depend_on_values_are_refused_where_no_plan_can_be_split(function, device):
    x, refusal = pg.asarray([[1, 0], [2, 2]]), f"{function.__name__}: the shape of the result depends on the values"
    with pytest.raises(pg.Error, match=refusal):
        pg.capture(lambda: function(x[0]))
    with pytest.raises(pg.Error, match=refusal):
        pg.vmap(function)(x)
    with pytest.raises(pg.Error, match=refusal):
        function(pg.Graph("g").input("x", (2,), pg.int64))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pg.topk(pg.ones(3), 4), "Use k from 0 to 3"),
        (lambda: pg.sort(pg.ones(3), axis=1), "axis 1 is out of range"),
        (lambda: pg.sort(pg.asarray([1j])), "sort: complex numbers have no order"),
        (lambda: pg.searchsorted(pg.ones((2, 2)), 1.0), "Give it one axis"),
        (lambda: pg.searchsorted(pg.ones(2), 1.0, side="middle"), "Use 'left' or 'right'"),
        (lambda: pg.nonzero(pg.asarray(1)), "no axes"),
        (lambda: pg.bincount(pg.asarray([1, -1])), "negative"),
        (lambda: pg.median(pg.ones((0,))), "empty"),
    ],
)
def test_bad_arguments_name_their_cure(call, message, device):
    with pytest.raises(pg.Error, match=message):
        call()
