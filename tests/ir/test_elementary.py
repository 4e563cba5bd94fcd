"""The elementary functions over their whole range: accuracy, special cases, and where they run."""

import functools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits
from devices import is_webgpu
from numpy.testing import assert_allclose, assert_array_equal
from op_table import FULL, flushes_subnormals, forgive_flushing, is_subnormal

import parigrad as pg

COUNT = 2**20 if FULL else 2**14
WIDE = pytest.mark.parametrize("dtype", [pg.float32, pg.float64], ids=str)
EVERY_FLOAT = pytest.mark.parametrize(
    "dtype", [pg.float32, pg.float64, pg.bfloat16, pg.float16, pg.float8_e4m3fn, pg.float8_e5m2], ids=str
)
UNARY = {
    **{name: getattr(np, name) for name in ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt"]},
    **{
        name + h: getattr(np, name + h)
        for name in ["sin", "cos", "tan", "arcsin", "arccos", "arctan"]
        for h in ("", "h")
    },
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def stays_on_the_device(device, request):
    if not (is_webgpu(device) and request.node.callspec.params.get("dtype") is pg.float64):
        request.getfixturevalue("natively")


def usable(values):
    values = np.asarray(values)
    return np.where(is_subnormal(values), np.zeros_like(values), values) if flushes_subnormals() else values


def anywhere(dtype, seed, count=COUNT):
    return usable(np.random.default_rng(seed).integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype))


def specials(dtype):
    info = ml_dtypes.finfo(dtype)
    sizes = [0, 0.5, 1, 2, 2.5, 3, info.smallest_subnormal, info.smallest_normal, info.max, np.inf, np.nan]
    sizes = np.array([float(size) for size in sizes])
    return usable(np.append(sizes, -sizes).astype(dtype))


def special_pairs(dtype):
    return [side.ravel() for side in np.meshgrid(specials(dtype), specials(dtype))]


def sweep(dtype, seed=0):
    """Any bits, and the places where functions switch formula, cancel or overflow."""
    generator, info = np.random.default_rng(seed), np.finfo(dtype)
    uniform = functools.partial(generator.uniform, size=COUNT)
    parts = [uniform(-bound, bound) for bound in (1, 4, 20, -math.log(info.smallest_subnormal) * 1.5)]
    parts += [2 ** uniform(-info.nmant - 4, info.nmant), 1 + np.sign(uniform(-1, 1)) * 2 ** uniform(-info.nmant, 0)]
    parts += [-parts[-1], np.rint(2 ** uniform(0, 45)) * (np.pi / 2)]
    return np.concatenate([specials(dtype), anywhere(dtype, seed), *(part.astype(dtype) for part in parts)])


def ulp_errors(actual, true, scale=0):
    """Also checks that zeros have the right sign, and that infinities and NaN are in the right places."""
    actual, info = np.asarray(actual), np.finfo(actual.dtype)
    true = forgive_flushing(actual, true)
    rounded = true.astype(actual.dtype)
    finite = np.isfinite(rounded)
    assert_array_equal(actual[~finite], rounded[~finite])
    if not flushes_subnormals():
        assert_same_bits(actual[true == 0], rounded[true == 0])
    size = np.maximum(np.maximum(np.abs(true), scale), info.smallest_normal)
    return np.where(finite, np.abs(actual - true) / np.ldexp(np.longdouble(1), np.frexp(size)[1] - info.nmant - 1), 0)


def assert_accurate(function, reference, *inputs, scale=0):
    precise = np.float64 if inputs[0].dtype == pg.float32 else np.longdouble
    actual = function(*map(pg.asarray, inputs))
    errors = ulp_errors(actual, reference(*(x.astype(precise) for x in inputs)), scale)
    worst = errors.argmax()
    bound = 4 if actual.dtype == pg.float64 or actual.device.kind == "webgpu" else 2
    assert errors[worst] <= bound, [x[worst] for x in inputs]


@WIDE
@pytest.mark.parametrize("name", UNARY)
def test_function_is_accurate_over_its_whole_range(name, dtype, device):
    assert_accurate(getattr(pg, name), UNARY[name], sweep(dtype))


@WIDE
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_floats_nearest_to_multiples_of_half_pi_keep_their_digits(name, dtype, device):
    hardest = [16367173 * 2.0**72, 252.89820861816406] if dtype is pg.float32 else [6381956970095103 * 2.0**797]
    for values in (hardest, hardest[0], [1.0] * 36 + hardest):  # Alone, and in the last lanes of a vector.
        assert_accurate(getattr(pg, name), UNARY[name], np.array(values, dtype, ndmin=1))


def pairs(dtype):
    generator = np.random.default_rng(2)
    first = sweep(dtype)
    alike = usable((first * generator.uniform(-3, 3, first.size)).astype(dtype))
    sides = (first, first), (generator.permutation(sweep(dtype, 1)), alike)
    return [np.concatenate([*side, edge]) for side, edge in zip(sides, special_pairs(dtype), strict=True)]


@WIDE
@pytest.mark.parametrize("name", ["arctan2", "hypot", "power"])
def test_function_of_two_is_accurate_over_its_whole_range(name, dtype, device):
    assert_accurate(getattr(pg, name), getattr(np, name), *pairs(dtype))


@WIDE
def test_logaddexp_is_accurate_to_the_last_place_of_its_larger_term(dtype, device):
    a, b = pairs(dtype)
    terms = np.abs(np.maximum(a, b)), np.log1p(np.exp(-np.abs(a - b)))
    kept = ~is_subnormal(terms[1]) | (not flushes_subnormals())
    assert_accurate(pg.logaddexp, np.logaddexp, a[kept], b[kept], scale=np.fmax(*terms)[kept])


@WIDE
def test_power_is_accurate_up_to_overflow(dtype, device):
    base = np.abs(sweep(dtype))
    reach = -math.log(np.finfo(dtype).smallest_subnormal)
    exponent = (np.random.default_rng(3).uniform(-reach, reach, base.size) / np.log(base)).astype(dtype)
    assert_accurate(pg.pow, np.power, base, exponent)
    assert_accurate(pg.pow, np.power, -base, np.rint(exponent))


@WIDE
@pytest.mark.parametrize("exponent", [-64, -2, -1, -0.5, 0, 1e-60, 0.5, 1.7, 2, 3, 7, 2**24 + 1, 2**52 + 1, math.inf])
def test_power_of_a_python_number_keeps_accuracy_and_special_cases(exponent, dtype, device):
    # With an array exponent NumPy calls pow. With a number it may take a root, whose special cases differ.
    assert_accurate(lambda x: x**exponent, lambda x: x ** np.full_like(x, exponent), sweep(dtype))


@WIDE
def test_results_that_floats_hold_are_exact(dtype, device):
    powers = np.arange(11).astype(dtype)
    assert_array_equal(pg.log10(pg.asarray(10**powers)), powers)
    assert_array_equal(pg.log2(pg.asarray(2**powers)), powers)
    assert_array_equal(pg.exp2(pg.asarray(powers)), 2**powers)
    assert_array_equal(pg.cbrt(pg.asarray(-(powers**3))), -powers)
    base, exponent = np.meshgrid(np.arange(-15, 16), np.arange(7))
    assert_array_equal(pg.asarray(base, dtype) ** pg.asarray(exponent, dtype), base**exponent)


@pytest.mark.parametrize("dtype", [pg.int8, pg.uint16, pg.int32, pg.int64, pg.uint64], ids=str)
def test_integer_powers_wrap(dtype, device):
    base, bits = anywhere(dtype, 0, 99), 8 * dtype.itemsize
    exponent = np.append(np.arange(66), np.random.default_rng(1).integers(0, 2 ** (bits - 1), 33)).astype(dtype)
    expected = np.array([pow(int(b), int(e), 2**bits) for b, e in zip(base, exponent, strict=True)], np.uint64)
    assert_array_equal(pg.asarray(base) ** pg.asarray(exponent), expected.astype(dtype))


def test_negative_integer_exponents_give_the_whole_part(device):
    assert (pg.asarray([1, -1, -1, 2, 0]) ** pg.asarray([-5, -3, -2, -1, -1])).tolist() == [1, -1, 1, 0, 0]
    with pytest.raises(pg.Error, match="exponent of 0 or more"):
        pg.asarray([2]) ** -1


def exact_pairs(dtype):
    if dtype.itemsize >= 4:
        return pairs(dtype)
    return [np.append(anywhere(dtype, seed), edge) for seed, edge in enumerate(special_pairs(dtype))]


@EVERY_FLOAT
@pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod", "copysign", "nextafter"])
def test_function_with_one_right_answer_matches_numpy(name, dtype, device):
    a, b = exact_pairs(dtype)
    working = dtype if name == "nextafter" or dtype.itemsize >= 4 else np.float32
    expected = getattr(np, name)(a.astype(working), b.astype(working)).astype(dtype)
    actual = np.asarray(getattr(pg, name)(pg.asarray(a), pg.asarray(b)))
    kept = ~((a == b) & (name == "nextafter"))  # For two zeros, NumPy's answer depends on the dtype.
    if flushes_subnormals():
        kept &= ~is_subnormal(expected) & ~is_subnormal(np.fmod(a, b))
    assert_same_bits(actual[kept], expected[kept])


def rounded_to_odd(exact):
    """As a float64 that rounds to any narrower dtype as `exact` would."""
    near = float(exact)
    is_settled = near == exact or np.float64(near).view(np.uint64) & 1
    return near if is_settled else math.nextafter(near, math.inf if exact > near else -math.inf)


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16, pg.float16, pg.float8_e5m2], ids=str)
def test_fma_rounds_once(dtype, device):
    count, generator = COUNT // 8, np.random.default_rng(0)
    half = (ml_dtypes.finfo(dtype).nmant + 1) // 2
    a, b, c = (anywhere(dtype, seed, count).astype(np.float64) for seed in range(3))
    short = generator.integers(2**half, 2 ** (half + 1), (2, count))  # Their products are often ties.
    triples = [(a, b, c), (a, b, -a * b), (a, b, a * b * generator.normal(size=count) ** 9), (*short, c)]
    edges = [side.ravel() for side in np.meshgrid(*[specials(dtype)[::2]] * 3)]
    inputs = [usable(np.concatenate([x.astype(dtype) for x in side])) for side in zip(*triples, edges, strict=True)]
    a, b, c = (x.astype(np.float64) for x in inputs)
    expected = a * b + c
    for n in np.flatnonzero(np.isfinite(expected) & (expected != 0)):
        expected[n] = rounded_to_odd(Fraction(a[n]) * Fraction(b[n]) + Fraction(c[n]))
    with pg.default_device("cpu"):
        rounded = np.asarray(pg.asarray(expected).astype(dtype))
    kept = ~is_subnormal(expected) | (not is_webgpu(device))
    assert_same_bits(np.asarray(pg.fma(*map(pg.asarray, inputs)))[kept], rounded[kept])


@pytest.mark.parametrize(
    ("function", "at", "slope"),
    [
        (pg.asinh, 1e30, 1e-30),
        (pg.acosh, 1e30, 1e-30),
        (pg.log10, 1e-37, math.log10(math.e) * 1e37),
        (pg.expm1, -50, math.exp(-50)),
        (pg.atanh, 1 - 2**-24, 2**23),
        (lambda x: pg.hypot(x, x), 1e30, math.sqrt(2)),
        (lambda x: pg.hypot(x, x), 0, 0),
        (lambda x: pg.atan2(x, 1e30), 1e30, 5e-31),
        (lambda x: pg.atan2(x, 1e-30), 1e-30, 5e29),
        (lambda x: pg.logaddexp(x, 1e30), 1e30, 0.5),
        (lambda x: pg.logaddexp(x, -math.inf), -math.inf, 0.5),
        (lambda x: x**0.1, 2.0**100, 0.1 * 2.0**-90),
        (lambda x: x**0, 0, 0),
        (lambda x: x ** pg.zeros(()), 0, 0),
        (lambda x: pg.zeros(()) ** x, 2, 0),
        (pg.cbrt, -8, 1 / 12),
        (pg.cbrt, 0, math.inf),
        (pg.rsqrt, 1e-24, -5e35),
    ],
)
def test_derivative_holds_where_a_plain_formula_overflows_or_cancels(function, at, slope, device):
    assert pg.grad(function)(pg.asarray(at, pg.float32)).item() == pytest.approx(slope, rel=1e-6, abs=0)


def test_functions_fuse_with_reductions_and_broadcasts(device):
    generator = np.random.default_rng(0)
    rows, scale = generator.uniform(1, 2, (7, 301)).astype(np.float32), np.float32(10.0 ** np.arange(0, 35, 5))[:, None]
    x, y = pg.asarray(rows), pg.asarray(scale)
    expected = (np.sin(np.float64(rows * scale)) * np.cos(np.float64(scale)) + scale % rows).sum(1)
    assert_allclose((pg.sin(x * y) * pg.cos(y) + y % x).sum(1), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "sin", "cos", "tanh", "sigmoid"])
def test_everyday_range_agrees_with_the_cpu(name, device):
    values = np.arange(-6, 6, 0.01).astype(np.float32)
    actual, expected = (np.asarray(getattr(pg, name)(pg.asarray(values, device=d))) for d in (device, "cpu"))
    assert_allclose(actual, expected, rtol=4 * 2.0**-23, atol=0)


@WIDE
def test_cuda_gives_the_bits_of_the_cpu(dtype, device):
    if device != "cuda":
        pytest.skip("only cuda promises them")
    calls = [(name, [sweep(dtype)]) for name in UNARY]
    calls += [(name, pairs(dtype)) for name in ("atan2", "hypot", "pow", "logaddexp")]
    for name, inputs in calls:
        assert_same_bits(*(getattr(pg, name)(*(pg.asarray(x, device=d) for x in inputs)) for d in (device, "cpu")))
