"""A Python scalar meets a narrow float in float32, and the result is rounded once."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parigrad as pg
from parigrad.core.dtypes import LOW_PRECISION_FLOATS

VALUES = np.array([0.0, 0.001, 0.25, -3.0, 7.0, 96.0, -0.11])
SCALARS = (100000, -1e9, 0.3, 1e-8, 2049)
narrow_floats = pytest.mark.parametrize("dtype", LOW_PRECISION_FLOATS, ids=str)


def as_float32(x):
    return np.asarray(x).astype(np.float32)


@narrow_floats
@pytest.mark.parametrize(
    "name",
    ["add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "maximum", "fmin", "copysign"],
)
def test_exact_ops_round_once(device, name, dtype):
    values = VALUES.astype(dtype)
    x, ours, theirs = pg.asarray(values), getattr(pg, name), getattr(np, name)
    results = pg.stack([result for s in SCALARS for result in (ours(x, s), ours(s, x))])
    with np.errstate(all="ignore"):
        wide = [result for s in SCALARS for result in (theirs(as_float32(values), s), theirs(s, as_float32(values)))]
        expected = np.stack(wide).astype(dtype)
    assert results.dtype == dtype
    assert_array_equal(as_float32(results), as_float32(expected))


def test_scalars_beyond_float16(device):
    x = pg.asarray([0.001, 0.25], pg.float16)
    assert (pg.broadcast_to(x, (5000, 2)) * 100000)[-1].tolist() == [100.0625, 24992]
    for run in (lambda f: f, pg.compile):
        assert run(lambda x: x * 100000)(x).tolist() == [100.0625, 24992]
        assert run(lambda mask: (1 - mask) * -1e9)(pg.ones(2, pg.float16)).tolist() == [0, 0]
    x *= 100000
    x[0] /= 1e5
    assert (x.dtype, x.tolist()) == (pg.float16, [np.float16(100.0625 / 1e5), 24992])


FUNCTIONS = {
    "pow": lambda xp, x: 1e5**x,
    "atan2": lambda xp, x: xp.atan2(x * 1e5, 1e5),
    "hypot": lambda xp, x: xp.hypot(x, 1e-7) / 1e-3,
    "dot": lambda xp, x: xp.dot(x, 1e5) + xp.inner(1e5, x) + xp.kron(x, -1e5) + xp.outer(x, 1e4)[:, 0],
    "trapezoid": lambda xp, x: xp.trapezoid(x, dx=1e5),
    "polyval": lambda xp, x: xp.polyval(x, 1e5),
    "interp": lambda xp, x: xp.interp(0.0011, x, x * 1000),
    "linspace": lambda xp, x: xp.linspace(x[0], 1e5, 2, endpoint=False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_functions_take_the_scalar_as_it_is(device, name):
    values = np.array([0.001, 0.25], np.float16)
    result = FUNCTIONS[name](pg, pg.asarray(values))
    assert result.dtype == pg.float16
    assert_allclose(as_float32(result), FUNCTIONS[name](np, values.astype(np.float64)), rtol=2e-3)


def test_updates_by_index_and_fma(device):
    x = pg.asarray([0.25, -60000], pg.float16)
    assert x.at[0].multiply(1e5).tolist() == [24992, -60000]
    assert pg.fma(x, 1e5, 1).tolist() == [25008, -np.inf]
    sums = x.at[[1]].add(7e4), x.at[1].subtract(-7e4), pg.scatter_add(x, [1], 7e4)
    assert [y.tolist() for y in (*sums, pg.scatter_add_along_axis(x, [1], 7e4, 0))] == [[0.25, 10000]] * 4


@narrow_floats
def test_derivatives_round_once(device, dtype):
    x, small = pg.asarray([0.5, 2.0], dtype), pg.full(2, 2.0**-9, dtype)
    for f, slope in (
        (lambda x: x * 1e5, [1e5, 1e5]),
        (lambda x: x / 1e-5, [1e5, 1e5]),
        (lambda x: 3e4 / x, [-1.2e5, -7.5e3]),
    ):
        expected = as_float32((np.array(slope) * 2.0**-9).astype(dtype))
        assert_array_equal(as_float32(pg.vjp(f, x)[1](small)[0]), expected)
        assert_array_equal(as_float32(pg.jvp(f, (x,), (small,))[1]), expected)


@narrow_floats
def test_a_comparison_rounds_only_a_scalar_that_the_dtype_has_room_for(device, dtype):
    tenth, zero, most = (pg.asarray([value], dtype) for value in (0.1, 0.0, pg.finfo(dtype).max))
    assert (tenth == 0.1).item() and (pg.clip(most, max=0.1) <= 0.1).item() and pg.isin(tenth, 0.1).item()
    tiny, huge = pg.finfo(dtype).smallest_subnormal / 4, pg.finfo(dtype).max * 1.003
    if dtype != pg.bfloat16:  # It has the range of float32.
        for test in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
            assert (test(zero, tiny).item(), test(huge, most).item()) == (test(0, 1), test(1, 0))
        assert pg.searchsorted(zero, tiny).item() == 1 and pg.nextafter(zero, tiny).item() == 4 * tiny
    assert pg.clip(tenth, -1e9, 1e9).item() == pg.maximum(tenth, -1e9).item() == tenth.item()


def test_where_rounds_a_scalar_once(device):
    chosen = pg.where(pg.asarray([True, False]), pg.ones(2, pg.float16), -1e9)
    assert (chosen.dtype, chosen.tolist()) == (pg.float16, [1, -np.inf])


def test_a_list_meets_float64_at_full_precision(device):
    x = pg.asarray([0.1, 0.2], pg.float64)
    assert (x - [0.1, 0.2]).tolist() == [0, 0] and pg.array_equal(x, [0.1, 0.2])
