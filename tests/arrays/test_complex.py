"""Complex numbers: functions over their whole range, special values, derivatives and errors."""

import cmath
import itertools
import math

import numpy as np
import pytest
from devices import is_webgpu
from op_table import FULL, TOLERANCES, flushes_subnormals

import parigrad as pg

UNARY = [
    "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin",
    "acos", "atan", "asinh", "acosh", "atanh",
]  # fmt: skip
INF, NAN = math.inf, math.nan


def grid(sizes, dtype=np.complex64):
    parts = [sign * size for size in sizes for sign in (1, -1)]
    return np.array([complex(x, y) for x, y in itertools.product(parts, parts)], dtype)


def drawn(*shape, seed=0, dtype=np.complex64):
    return np.random.default_rng(seed).uniform(-1, 1, (*shape, 2)).view(np.complex128)[..., 0].astype(dtype)


def precise(name, z):
    z = z.astype(np.clongdouble)
    with np.errstate(all="ignore"):
        if name == "log1p":  # NumPy forms 1 + z, which loses a small z.
            return np.where(abs(z) < 1e-5, z - z**2 / 2 + z**3 / 3, np.log1p(z))
        return getattr(np, name)(z)


def assert_near(actual, expected):
    """Relative to the magnitude. A part that overflows must do so in both."""
    actual = np.asarray(actual)
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = expected.astype(actual.dtype)
    fits = np.isfinite(rounded)
    lost = info.smallest_normal * (2**0.5 if flushes_subnormals() else 1)  # Both parts can be subnormal.
    bound = TOLERANCES["complex"] * info.eps * abs(expected[fits]) + lost
    np.testing.assert_array_less(abs(actual[fits] - expected[fits]), bound)
    for part in (np.real, np.imag):
        overflows = np.isinf(part(rounded))
        np.testing.assert_array_equal(part(actual)[overflows], part(rounded)[overflows])


@pytest.mark.parametrize("name", [*UNARY, "abs", "sign"])
@pytest.mark.parametrize("dtype", [pg.complex64, pg.complex128][: 1 + FULL], ids=str)
def test_functions_are_accurate_from_tiny_to_huge_and_on_both_sides_of_cuts(name, dtype, device):
    info, before = pg.finfo(dtype), pg.stats(device).host_fallbacks
    near_one, overflowing = [0.6, 0.8, 1 - info.eps, 1, 1 + info.eps], math.log(info.max) + 0.2
    z = grid([0, 4 * info.tiny, 1e-20, 1e-4, 0.3, *near_one, 1.5708, 3, 21, overflowing, 1e8, 1e25, info.max], dtype)
    assert_near(getattr(pg, name)(pg.asarray(z)), precise(name, z))
    assert pg.stats(device).host_fallbacks == before or (is_webgpu(device) and dtype is pg.complex128)


def test_division_does_not_overflow_or_underflow_needlessly(natively):
    z = grid([0, 1e-37, 1e-20, 0.7, 3, 1e20, 3e38])
    w = z[z != 0][:, None]
    assert_near(pg.asarray(z) / pg.asarray(w), z.astype(np.complex128) / w)


def test_powers(natively):
    z, w = drawn(50), drawn(50, seed=1)
    for exponent in (w, 2, -3, 0.5, 1j):
        assert_near(pg.asarray(z) ** exponent, z.astype(np.complex128) ** exponent)
    assert (pg.zeros(3, pg.complex64) ** pg.asarray([0, 2, 1 + 1j])).tolist() == [1, 0, 0]


def test_the_error_of_a_power_grows_only_with_its_logarithm(natively):
    z, w = 8 * drawn(50), 16 * drawn(50, seed=1)
    logarithm = w * np.log(z.astype(np.complex128))
    error = abs(np.asarray(pg.asarray(z) ** w) / np.exp(logarithm) - 1)
    np.testing.assert_array_less(error, (TOLERANCES["complex"] + 2 * abs(logarithm)) * pg.finfo(pg.float32).eps)


def same_part(actual, expected, has_sign=True):
    if math.isnan(expected):
        return math.isnan(actual)
    is_close = abs(actual) == pytest.approx(abs(expected), rel=1e-6)
    return is_close and (not has_sign or math.copysign(1, actual) == math.copysign(1, expected))


@pytest.mark.parametrize("name", [name for name in UNARY if name not in ("expm1", "log1p", "log2", "log10")])
def test_infinities_nans_and_zeros_follow_c99(name, natively):
    z = np.resize(grid([0, 0.5, 2, INF, NAN]), 34 * 34)  # As long as above, so that the kernel is shared.
    results = getattr(pg, name)(pg.asarray(z)).tolist()
    wrong = []
    for value, actual, expected in list(zip(z.tolist(), results, precise(name, z).tolist(), strict=True))[:100]:
        expected = complex(expected)
        # Signs are open beside a NaN or without an angle, and the standard gives tanh's zero another sign than C.
        has_sign = not (
            cmath.isnan(value) or cmath.isnan(expected) or (math.isinf(value.real) and math.isinf(value.imag))
        )
        has_sign = has_sign and (name not in ("tan", "tanh") or cmath.isfinite(value))
        if not (same_part(actual.real, expected.real, has_sign) and same_part(actual.imag, expected.imag, has_sign)):
            wrong.append((value, actual, expected))
    assert wrong == []


def test_special_values_that_c_leaves_out(natively):
    z = pg.asarray([complex(-0.0, 0), complex(INF, 0), complex(-INF, INF), complex(-INF, NAN), complex(NAN, 0)])
    assert repr(pg.expm1(z).tolist()) == "[0j, (inf+0j), (-1+0j), (-1+0j), (nan+0j)]"
    assert repr(pg.tanh(pg.asarray(complex(INF, 2))).item()) == "(1+0j)"
    assert pg.log1p(pg.asarray(-1 + 0j)).item() == complex(-INF, 0)
    assert pg.isnan(z).tolist() == [False, False, False, True, True]
    assert pg.isinf(z).tolist() == [False, True, True, True, False]
    assert pg.isfinite(z).tolist() == [True, False, False, False, False]
    assert pg.abs(z).tolist()[:4] == [0, INF, INF, INF]


PROGRAMS = {
    "views": lambda xp, z: xp.concat([z.T[::-1, 1:], (z * 1j).T], axis=1).reshape(-1)[::2],
    "picks": lambda xp, z: xp.where(xp.real(z) > 0, z, 2 - 1j)[xp.asarray([2, 0, 2])],
    "parts": lambda xp, z: xp.conj(z) * xp.imag(z) + xp.abs(z) - xp.sign(z),
    "sums": lambda xp, z: z.sum(0) + z.mean() + xp.cumsum(z, axis=1) + z.var() + z.std(axis=0),
    "products": lambda xp, z: xp.prod(z, axis=0) + xp.cumprod(z, axis=1) + xp.square(z) / xp.reciprocal(z + 2),
    "matmul": lambda xp, z: z @ xp.conj(z).T @ z,
    "power": lambda xp, z: z ** z[0],
    "casts": lambda xp, z: xp.real(z).astype(z.dtype) * z + (z == z[0]) + z.astype(xp.bool),
}
DIFFERENTIATED = PROGRAMS | {name: lambda xp, z, name=name: getattr(xp, name)(z) for name in UNARY}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_match_numpy_eagerly_compiled_and_batched(name, natively):
    z = drawn(2, 3, 5)
    expected = np.stack([PROGRAMS[name](np, example.astype(np.complex128)) for example in z])

    def run(z):
        return PROGRAMS[name](pg, z)

    for actual in (pg.stack([run(example) for example in pg.asarray(z)]), pg.compile(pg.vmap(run))(pg.asarray(z))):
        assert actual.dtype is pg.complex64
        np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-5, atol=1e-5)


def slope(function, z, direction, step=1e-6):
    return (function(z + step * direction) - function(z - step * direction)) / (2 * step)


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_derivatives_match_finite_differences(name):
    """A cotangent pairs with a tangent as the real part of their plain product."""
    z, direction = (drawn(3, 5, seed=seed, dtype=np.complex128) for seed in (1, 2))
    expected = slope(lambda z: DIFFERENTIATED[name](np, z), z, direction)
    weights = drawn(*expected.shape, seed=3, dtype=np.complex128)
    with pg.default_device("cpu"):
        _, tangent = pg.jvp(lambda z: DIFFERENTIATED[name](pg, z), [pg.asarray(z)], [pg.asarray(direction)])
        gradient = pg.grad(lambda z: pg.real(DIFFERENTIATED[name](pg, z) * weights).sum())(pg.asarray(z))
    pg.eval(tangent, gradient)
    np.testing.assert_allclose(np.asarray(tangent), expected, rtol=1e-6, atol=1e-7)
    assert (np.asarray(gradient) * direction).sum().real == pytest.approx((expected * weights).sum().real, rel=1e-6)


def test_the_gradient_of_a_complex_input_is_conjugated_as_in_jax(natively):
    gradient = pg.grad(lambda z: (pg.abs(z) ** 2).sum())(pg.asarray([3 + 4j, 0]))
    assert gradient.tolist() == pytest.approx([6 - 8j, 0])


def test_a_real_loss_through_complex_values_has_two_derivatives(natively):
    def loss(x):
        return pg.imag(pg.exp(1j * x) * pg.sin(x + 0j)).sum()  # The sum of sin(x) ** 2.

    x = np.array([0, 0.3, -2], np.float32)
    np.testing.assert_allclose(pg.grad(loss)(pg.asarray(x)), np.sin(2 * x), atol=1e-6)
    np.testing.assert_allclose(pg.grad(lambda x: pg.grad(loss)(x).sum())(pg.asarray(x)), 2 * np.cos(2 * x), atol=2e-6)


def test_compiled_code_updates_complex_state(natively):
    state = pg.asarray([1 + 0j, 2j])

    @pg.compile
    def turn():
        state[...] = state * 1j

    for _ in range(3):
        turn()
    assert state.tolist() == [-1j, 2]


@pytest.mark.parametrize(
    "name", ["max", "argmin", "cummax", "sort", "argsort", "floor", "ceil", "trunc", "erf", "signbit"]
)
def test_what_needs_a_real_number_refuses_a_complex_one_at_the_call(name):
    with pytest.raises(pg.DTypeError, match="complex"):
        getattr(pg, name)(pg.asarray([1j, 2]))


@pytest.mark.parametrize("name", ["less", "floor_divide", "remainder", "maximum", "clip", "atan2", "bitwise_and"])
def test_what_needs_two_real_numbers_refuses_complex_ones_at_the_call(name):
    with pytest.raises(pg.DTypeError, match="complex"):
        getattr(pg, name)(pg.asarray([1j, 2]), 1)
