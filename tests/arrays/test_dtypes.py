"""Promotion, questions about dtypes, and the two float8 dtypes."""

import itertools

import numpy as np
import pytest
from devices import is_webgpu
from op_table import FULL

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.core.dtypes import ALL_DTYPES, BYTE_FLOATS, FLOATS, INTEGERS

float8 = pytest.mark.parametrize("dtype", BYTE_FLOATS, ids=str)


def test_a_graph_passes_through_float64_and_complex(device):
    before = pg.stats(device).host_fallbacks
    x = pg.arange(100, dtype=pg.int32).astype(pg.float32)
    total = (pg.square((x + x).astype(pg.float64)).astype(pg.float32) + x).astype(pg.complex64).sum()
    assert (total.dtype, total.item()) == (pg.complex64, 1318350 + 0j)
    assert is_webgpu(device) or pg.stats(device).host_fallbacks == before


@pytest.mark.parametrize(
    ("operands", "expected"),
    [
        ((pg.int8, pg.uint8), pg.int16),
        ((pg.bool, pg.uint16), pg.uint16),
        ((pg.int64, pg.float16), pg.float16),
        ((pg.float16, pg.bfloat16), pg.float32),
        ((pg.float8_e4m3fn, pg.bfloat16), pg.bfloat16),
        ((pg.float8_e4m3fn, pg.float8_e5m2), pg.float32),
        ((pg.float8_e4m3fn, pg.float8_e5m2, pg.float16), pg.float16),
        ((pg.int64, pg.uint64, pg.float32), pg.float32),
        ((pg.int64, pg.complex64), pg.complex64),
        ((pg.bfloat16, pg.complex64), pg.complex64),
        ((pg.float64, pg.complex64), pg.complex128),
        ((pg.float8_e5m2, 2.5, 1), pg.float8_e5m2),
        ((pg.int8, 1j), pg.complex64),
        ((pg.float64, 1j), pg.complex128),
        ((pg.complex128, 1.0, True), pg.complex128),
        ((np.zeros(2, np.int8), 1), pg.int8),
    ],
    ids=str,
)
def test_promotion_does_not_depend_on_order(operands, expected):
    assert {pg.result_type(*order) for order in itertools.permutations(operands)} == {expected}


def test_arithmetic_promotes_as_result_type_says():
    for a, b in itertools.product(set(ALL_DTYPES) - {pg.uint64}, repeat=2):
        x, y = pg.ones(1, a), pg.ones(1, b)
        assert (x * y).dtype is pg.result_type(x, b)
        assert (x * 1j).dtype is pg.result_type(a, 1j)


def test_casts_within_a_kind_are_allowed_when_they_lose_nothing():
    for a, b in itertools.product(INTEGERS, repeat=2):
        assert pg.can_cast(a, b) == np.can_cast(a, b)
    for a, b in itertools.product(FLOATS, repeat=2):
        assert pg.can_cast(a, b) == (pg.finfo(a).eps >= pg.finfo(b).eps and pg.finfo(a).max <= pg.finfo(b).max)
    assert pg.can_cast(pg.ones(1), pg.complex64)
    assert not pg.can_cast(pg.float64, pg.complex64)
    assert not pg.can_cast(pg.complex64, pg.float64)


def test_limits_are_python_numbers():
    assert [(info.bits, info.eps, info.max, info.min, info.smallest_normal) for info in map(pg.finfo, BYTE_FLOATS)] == [
        (8, 2**-3, 448, -448, 2**-6),
        (8, 2**-2, 57344, -57344, 2**-14),
    ]
    assert pg.finfo(pg.asarray(1j)) == pg.finfo(pg.float32)
    assert type(pg.finfo(pg.bfloat16).max) is float
    assert (pg.iinfo(pg.uint64).max, pg.iinfo(pg.int8).min, pg.iinfo(pg.int16).bits) == (2**64 - 1, -128, 16)


def test_kinds_of_dtype():
    assert [dtype for dtype in ALL_DTYPES if not pg.isdtype(dtype, "numeric")] == [pg.bool]
    assert all(pg.isdtype(dtype, "real floating") for dtype in FLOATS)
    assert pg.isdtype(pg.complex64, ("integral", pg.complex64))
    assert not pg.isdtype(pg.complex64, ("real floating", pg.complex128))


@pytest.mark.parametrize(
    ("call", "cure"),
    [
        (lambda: pg.finfo(pg.int8), "use iinfo"),
        (lambda: pg.iinfo(pg.bool), "not an integer"),
        (lambda: pg.isdtype(pg.int8, "integer"), "'integral'"),
        (lambda: pg.result_type(), "at least one"),
        (lambda: pg.result_type(pg.int8, pg.uint64), "astype"),
        (lambda: pg.zeros(2).__setitem__(0, pg.asarray(1j)), "complex64"),
        (lambda: pg.full(2, 1j, pg.float32), "complex64"),
    ],
)
def test_a_bad_question_names_the_cure(call, cure):
    with pytest.raises(pg.Error, match=cure):
        call()


def meanings(dtype):
    """The values of the 256 bytes, from the format's definition."""
    fraction_bits, bias = (3, 7) if dtype is pg.float8_e4m3fn else (2, 15)
    exponent, fraction = np.divmod(np.arange(128), 1 << fraction_bits)
    sizes = (fraction / (1 << fraction_bits) + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    beyond = [np.nan] if dtype is pg.float8_e4m3fn else [np.inf, np.nan, np.nan, np.nan]
    sizes[-len(beyond) :] = beyond
    return np.concatenate([sizes, -sizes])


def ladder(dtype):
    """The finite magnitudes, and the next that there would be."""
    sizes = meanings(dtype)[:128]
    sizes = sizes[np.isfinite(sizes)]
    return np.append(sizes, 2 * sizes[-1] - sizes[-2])


def nearest(values, dtype):
    """Rounds by searching the ladder, with ties to the even rung."""
    values, rungs = values.astype(np.float64), ladder(dtype)
    below, above = (np.searchsorted((rungs[:-1] + rungs[1:]) / 2, abs(values), side) for side in ("left", "right"))
    chosen = meanings(dtype)[np.where(below % 2, above, below)]
    return np.where(np.isnan(values), np.nan, np.copysign(chosen, values))


def assert_same(actual, expected):
    with np.errstate(invalid="ignore"):  # Some of the NaNs signal.
        actual = np.asarray(actual).astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def every(dtype):
    return pg.asarray(np.arange(256, dtype=np.uint8).view(dtype))


@float8
def test_every_float8_converts_to_every_dtype(dtype, device):
    exact = meanings(dtype)
    targets = ALL_DTYPES if FULL else (*FLOATS, pg.int8, pg.uint64, pg.bool, pg.complex64)
    results = [every(dtype).astype(target) for target in targets]
    pg.eval(results)
    for target, result in zip(targets, results, strict=True):
        if target in INTEGERS:
            info = np.iinfo(target)
            assert result.tolist() == [0 if x != x else int(min(max(x, info.min), info.max)) for x in exact.tolist()]
        elif target is pg.bool:
            assert result.tolist() == (exact != 0).tolist()
        else:
            assert_same(np.asarray(result).real, nearest(exact, target) if target in BYTE_FLOATS else exact)


@float8
@pytest.mark.parametrize("source", [pg.float32, pg.float64, pg.float16, pg.bfloat16, pg.int32, pg.int64], ids=str)
def test_casts_to_float8_round_once_at_and_beside_every_tie(dtype, source, device):
    rungs = ladder(dtype)
    points = np.concatenate([rungs, (rungs[:-1] + rungs[1:]) / 2, [2e9]])
    with np.errstate(over="ignore"):
        bits = points.astype(source).view(f"u{source.itemsize}")
    values = np.concatenate([bits - 1, bits, bits + 1]).view(source)
    values = np.concatenate([values, -values])
    with np.errstate(invalid="ignore"):
        expected = nearest(values, dtype)
    assert_same(pg.asarray(values).astype(dtype), expected)
    assert_same(pg.asarray(values, dtype), expected)


@float8
def test_a_python_float_rounds_to_float8_once(dtype, device):
    step = pg.finfo(dtype).eps
    assert pg.full((), 1 + step / 2 + 1e-12, dtype).item() == 1 + step


@float8
def test_float8_arithmetic_rounds_after_each_op(dtype, natively):
    x, exact = every(dtype), meanings(dtype)
    with np.errstate(all="ignore"):
        expected = nearest(nearest(exact[:, None] * exact, dtype) + exact, dtype)
    assert_same(x[:, None] * x + x, expected)


@float8
def test_float8_accumulates_in_float32(dtype, natively):
    ones = pg.asarray(np.ones((3, 384)), dtype)
    for total in (ones.sum(1), ones @ ones.T, pg.cumsum(ones, 1)[:, -1], ones.mean(1) * 384):
        assert total.dtype is dtype
        assert set(total.flatten().tolist()) == {384}


@float8
def test_float8_attention_is_rounded_float32_attention(dtype, natively):
    q, k, v = (pg.asarray(x, dtype) for x in np.random.default_rng(0).normal(size=(3, 1, 20, 2, 16)))
    wide = F.attention(*(x.astype(pg.float32) for x in (q, k, v)), causal=True)
    assert_same(F.attention(q, k, v, causal=True), nearest(np.asarray(wide), dtype))


def test_float8_without_infinity_has_identities_and_tests(natively):
    x = pg.asarray([-448, -3, 448], pg.float8_e4m3fn)
    assert (x[:1].max().item(), x[2:].min().item(), x.argmax().item()) == (-448, 448, 2)
    assert pg.cummax(x, exclusive=True).tolist() == [-448, -448, -3]
    assert pg.cummin(x, exclusive=True).tolist() == [448, -448, -448]
    assert (pg.isfinite(x) & ~pg.isinf(x) & (x < 1000) & (x > -pg.inf)).tolist() == [True] * 3
    assert F.softmax(x, axis=0).tolist() == [0, 0, 1]
