"""The promises about numbers: narrow floats, long sums, NaN, division and powers."""

import math

import numpy as np
import pytest
from bits import assert_same_bits
from numpy.testing import assert_allclose

import parigrad as pg
import parigrad.nn.functional as F

NARROW = pytest.mark.parametrize("dtype", [pg.bfloat16, pg.float16], ids=str)


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


@NARROW
def test_every_narrow_float_widens_exactly(dtype, device):
    assert_same_bits(pg.asarray(every_value(dtype)).astype(pg.float32), every_value(dtype).astype(np.float32))


@pytest.mark.parametrize("source", [pg.float32, pg.float64], ids=str)
@NARROW
def test_narrowing_rounds_to_nearest_and_ties_to_even(dtype, source, device):
    with np.errstate(all="ignore"):
        exact = every_value(dtype).astype(np.float64)
        finite = np.unique(exact[np.isfinite(exact)])
        beyond = 2 * finite[-1] - finite[-2]
        ties = ((np.append(finite, beyond) + np.append(-beyond, finite)) / 2).astype(source)
        values = np.concatenate([exact.astype(source), ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        # Beside a tie the answer is that neighbour. Some releases of ml_dtypes round float64 twice there.
        above, below = (np.copysign(x, ties) for x in (np.append(finite, np.inf), np.append(-np.inf, finite)))
        expected = np.concatenate([exact, ties, above, below]).astype(dtype)
        assert_same_bits(pg.asarray(values).astype(dtype), expected)
        assert_same_bits(pg.asarray(values, dtype), expected)


@pytest.mark.parametrize("source", [pg.int32, pg.uint32, pg.int64, pg.uint64], ids=str)
def test_long_integers_round_once_to_bfloat16(source, device):
    for power in (25, 8 * source.itemsize - 2):
        low, step = 2**power, 2 ** (power - 7)
        for sign in (1, -1) if source.kind == "i" else (1,):
            near_ties = [sign * (low + tie * step // 2 + nudge) for tie in (1, 3) for nudge in (-1, 0, 1)]
            expected = [sign * (low + steps * step) for steps in (0, 0, 1, 1, 2, 2)]
            assert pg.asarray(near_ties, source).astype(pg.bfloat16).tolist() == expected


@NARROW
def test_fused_narrow_chain_rounds_after_each_op(dtype, device):
    def chain(x, y, settle):
        for apply in (pg.add, pg.multiply, lambda x, y: pg.tanh(x), pg.divide, lambda x, y: pg.exp(x), pg.subtract):
            settle(x := apply(x, y))
        return x * 0.3

    x, y = pg.asarray(every_value(dtype)), pg.asarray(np.random.default_rng(0).normal(size=2**16), dtype)
    one_by_one = chain(x, y, pg.eval)
    assert_same_bits(chain(x, y, id), one_by_one)
    assert_same_bits(pg.compile(lambda x, y: chain(x, y, id))(x, y), one_by_one)


def test_narrow_floats_accumulate_in_float32(natively):
    assert pg.asarray(np.ones(1000), pg.bfloat16).sum().item() == 1000
    eighths = pg.asarray(np.full(4096, 0.125), pg.float16)
    assert (eighths @ eighths).item() == 64
    assert pg.full(10**5, 4, pg.float16).mean().item() == 4


def test_long_sum_keeps_its_small_terms(device):
    values = np.random.default_rng(0).uniform(0, 0.1, (1_000_003, 3)).astype(np.float32)
    for axis in (None, 0):
        assert_allclose(np.asarray(pg.asarray(values).sum(axis)), values.sum(axis, np.float64), rtol=1e-6)


def test_nan_wins_extremes(natively):
    x = pg.asarray([2, -7, pg.nan, 9, pg.nan, 0])
    assert (x.argmax().item(), x.argmin().item()) == (2, 2)
    long = pg.zeros(300_000)
    long[-7] = pg.nan
    assert all(math.isnan(extreme.item()) for extreme in (x.max(), x.min(), long.max(), long.min()))


def test_last_rows_and_elements_of_large_arrays_are_right(device):
    values = np.random.default_rng(0).normal(size=(70001, 3)).astype(np.float32)
    weights = np.exp(values.astype(np.float64))
    assert_allclose(np.asarray(F.softmax(pg.asarray(values), axis=-1)), weights / weights.sum(1)[:, None], rtol=2e-6)
    ramp = np.arange(16_776_961, dtype=np.float32)
    assert np.array_equal(np.asarray(pg.asarray(ramp) + 1), ramp + 1)


@pytest.mark.parametrize("dtype", [pg.int32, pg.float32], ids=str)
def test_division_follows_python(dtype, natively):
    a, b = pg.asarray([-7, 7, -7, 7], dtype), pg.asarray([2, -2, -2, 2], dtype)
    assert ((a // b).tolist(), (a % b).tolist()) == ([-4, -4, 3, 3], [1, -1, -1, 1])


def test_integer_division_never_traps(natively):
    a, b = pg.asarray([-(2**31), 5], pg.int32), pg.asarray([-1, 0], pg.int32)
    assert ((a // b).tolist(), (a % b).tolist()) == ([-(2**31), 0], [0, 0])


def test_negative_base_has_whole_powers_and_their_gradients(natively):
    base, exponent = pg.asarray([-2.0, -3.0]), pg.asarray([2.0, 3.0])
    assert (base**exponent).tolist() == [4, -27]
    assert pg.grad(lambda x: (x**exponent).sum())(base).tolist() == [-4, 27]
    assert pg.grad(lambda x: x**0)(pg.zeros(())).item() == 0


def test_odd_exponent_stays_odd_for_a_narrow_base(natively):
    assert (pg.full((), -1, pg.bfloat16) ** 257).item() == -1


@pytest.mark.parametrize("through", [pg.bool, pg.int32, pg.uint32, pg.int64, pg.bfloat16], ids=str)
def test_infinity_times_false_is_nan(through, device):
    x, keep = pg.asarray([np.inf, np.nan, -2.0, np.inf]), pg.asarray([False, False, False, True])
    assert_same_bits(x * keep.astype(through).astype(pg.float32), np.float32([np.nan, np.nan, -0.0, np.inf]))
