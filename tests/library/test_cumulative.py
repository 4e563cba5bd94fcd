"""Running values against float64 NumPy, in every regime of their kernels, and their derivatives."""

import itertools
import random

import numpy as np
import pytest
from devices import is_webgpu
from layouts import LAYOUTS, natively, wide
from op_table import FULL

import parigrad as pg

COMBINE = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
SHAPES = [((7,), 0), ((70000,), 0), ((3, 100), 1), ((2, 3000), 1), ((4, 600, 5), 1), ((5000, 3), 0)]
STEP_ERRORS = {pg.float32: 1e-6, pg.float16: 1e-3, pg.bfloat16: 8e-3}
DTYPES = [*STEP_ERRORS, pg.int32, pg.int64, pg.uint8]


def expected_scan(values, how, axis, reverse=False, exclusive=False):
    values = np.moveaxis(wide(values), axis, 0)[:: -1 if reverse else 1]
    running = COMBINE[how].accumulate(values, dtype=values.dtype)
    if exclusive:
        info = np.iinfo(values.dtype) if values.dtype.kind in "iu" else None
        start = {"sum": 0, "prod": 1, "max": info.min if info else -np.inf, "min": info.max if info else np.inf}[how]
        running = np.roll(running, 1, 0)
        running[0] = start
    return np.moveaxis(running[:: -1 if reverse else 1], 0, axis)


def scanned(x, how, axis, **options):
    return getattr(pg, f"cum{how}")(x, axis, **options)


def combinations():
    chosen = random.Random(0)
    for (shape, axis), how, dtype, backwards in itertools.product(SHAPES, COMBINE, DTYPES, (False, True)):
        rounds_away = dtype in STEP_ERRORS and (how == "prod" or (how == "sum" and dtype != pg.float32))
        layout = chosen.choice(list(LAYOUTS))
        if (chosen.random() < 0.15 or FULL) and not (rounds_away and shape[axis] > 600):
            name = f"{how}-{dtype}-{shape}-{layout}{'-backwards' * backwards}"
            yield pytest.param(shape, axis, how, dtype, backwards, layout, id=name)


@pytest.mark.parametrize(("shape", "axis", "how", "dtype", "backwards", "layout"), list(combinations()))
def test_scans_match_numpy(shape, axis, how, dtype, backwards, layout, device):
    values = np.random.default_rng(0).integers(-20, 30, shape) / 4
    if dtype not in STEP_ERRORS:
        values = values.astype(np.int64) | (how == "prod")  # Odd factors never wrap to zero.
    elif how == "prod":
        values = 1 + 0.01 * values
    values, options = values.astype(dtype), {"reverse": backwards, "exclusive": backwards}
    expected = expected_scan(values, how, axis, **options)
    if how in ("sum", "prod"):
        options["dtype"] = dtype
    actual = natively(scanned(LAYOUTS[layout](values), how, axis, **options))
    assert actual.dtype == dtype
    if dtype in STEP_ERRORS and how in ("sum", "prod"):
        np.testing.assert_allclose(wide(actual), expected, rtol=STEP_ERRORS[dtype] * shape[axis])
    else:
        np.testing.assert_array_equal(wide(actual), expected)


@pytest.mark.parametrize(("reverse", "exclusive"), [(False, True), (True, False)])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1,), 0), ((1001, 3), 1), ((33, 700), 1), ((257, 4100), 1), ((3, 5 * 4096 + 2), 1), ((70001, 4), 0),
     ((67, 2100), 0), ((9, 11, 1400), 1), ((3, 1 << 17), 0)],
    ids=str,
)  # fmt: skip
def test_every_element_is_counted_once(shape, axis, reverse, exclusive, device):
    values = np.random.default_rng(1).integers(-9, 10, shape).astype(np.float32)
    actual = natively(pg.cumsum(pg.asarray(values), axis, reverse=reverse, exclusive=exclusive))
    np.testing.assert_array_equal(actual, expected_scan(values, "sum", axis, reverse, exclusive))


def test_a_row_cut_twice_counts_a_mask_without_widening_it_first(device):
    mask = np.random.default_rng(2).integers(0, 2, (1 << 24) + 5000, dtype=np.bool_)
    if is_webgpu(device) and not FULL:
        mask = mask[:70000]  # A software adapter takes seconds over it all.
    actual = natively(pg.cumsum(pg.asarray(mask), dtype=pg.int32))
    np.testing.assert_array_equal(actual, np.cumsum(mask, dtype=np.int32), strict=True)


def test_small_cumulative_sum(device):
    values = np.random.default_rng(3).uniform(-1, 1, (2, 5)).astype(np.float32)
    np.testing.assert_allclose(natively(pg.cumsum(pg.asarray(values), -1)), wide(values).cumsum(-1), rtol=0, atol=1e-4)


def test_narrow_floats_accumulate_in_float32(device):
    assert natively(pg.cumsum(pg.ones(1000, dtype=pg.bfloat16)))[-1] == 1000


@pytest.mark.parametrize("how", COMBINE)
def test_nan_spreads_forwards_only(how, device):
    values = np.ones(70000, np.float32)
    values[5000] = np.nan
    np.testing.assert_array_equal(natively(scanned(pg.asarray(values), how, 0)), expected_scan(values, how, 0))


def test_a_sum_of_negative_zeros_keeps_its_sign(device):
    assert np.signbit(natively(pg.cumsum(pg.asarray([-0.0] * 40)))).all()


def test_standard_forms(device):
    values = np.arange(1, 7, dtype=np.int8).reshape(2, 3)
    for name in ("cumulative_sum", "cumulative_prod"):
        for given in (values, values[:, :0]):
            actual = getattr(pg, name)(pg.asarray(given), axis=1, include_initial=True)
            expected = getattr(np, name)(given, axis=1, include_initial=True)
            np.testing.assert_array_equal(natively(actual), expected, strict=True)
        with pytest.raises(pg.Error, match="Pass axis"):
            getattr(pg, name)(pg.asarray(values))
    assert pg.cumsum(pg.asarray(values)).tolist() == [1, 3, 6, 10, 15, 21]


@pytest.mark.parametrize(
    "options", [{}, {"n": 0}, {"n": 2, "axis": 0}, {"n": 9}, {"prepend": 7, "append": np.ones((3, 2), np.int64)}]
)
def test_differences(options, device):
    values = np.arange(12).reshape(3, 4) ** 2
    np.testing.assert_array_equal(natively(pg.diff(pg.asarray(values), **options)), np.diff(values, **options))


@pytest.mark.parametrize("values", [[2.0, 0.0, 3.0, 5.0], [0.0, 2.0, 0.0, 3.0], [0.0, 0.0, 0.0, 4.0]])
@pytest.mark.parametrize("function", [pg.prod, pg.cumprod])
def test_derivatives_of_products_hold_at_zero(function, values, device):
    """A product is linear in each factor, so differences over a step of 1 are its exact derivatives."""
    weights = np.array([1.0, -2.0, 3.0, 0.5], np.float32)
    on_host = lambda x: (getattr(np, function.__name__)(x) * weights).sum()  # noqa: E731
    on_device = lambda x: (function(x) * pg.asarray(weights)).sum()  # noqa: E731
    steps, x = np.eye(4), np.array(values)
    for variable in range(3):
        actual = natively(pg.grad(on_device)(pg.asarray(values)))
        expected = [(on_host(x + step) - on_host(x)) * (n >= variable) for n, step in enumerate(steps)]
        np.testing.assert_array_equal(actual, expected)
        on_host = lambda x, f=on_host, n=variable: f(x + steps[n]) - f(x)  # noqa: E731
        on_device = lambda x, f=on_device, n=variable: pg.grad(f)(x)[n]  # noqa: E731


def test_the_latest_extreme_takes_the_gradient(device):
    x, weights = pg.asarray([1.0, 3.0, 2.0, 3.0, 0.0]), pg.asarray([1.0, 2.0, 4.0, 8.0, 16.0])
    assert pg.grad(lambda x: (pg.cummax(x) * weights).sum())(x).tolist() == [1, 6, 0, 24, 0]
    backwards = pg.grad(lambda x: (pg.cummin(x, reverse=True, exclusive=True) * weights).sum())
    assert backwards(-x).tolist() == [0, 1, 0, 6, 8]
