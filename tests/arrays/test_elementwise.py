"""Elementwise functions as users call them: any layout, in graphs, and under NumPy's names."""

import math

import numpy as np
import pytest
from bits import assert_same_bits
from numpy.testing import assert_allclose, assert_array_equal
from op_table import FULL

import parigrad as pg
import parigrad.nn.functional as F

pytestmark = [pytest.mark.usefixtures("natively"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
ODD = np.array([-np.inf, -7.5, -2, -0.25, -0.0, 0, 0.25, 1, 2.5, np.inf, np.nan], np.float32)


def in_any_layout(values, generator):
    """A view with permuted axes, some of them reversed or strided."""
    order, steps = generator.permutation(values.ndim), generator.choice([1, 2, -1], values.ndim)
    picks = tuple(slice(None, None, int(step)) for step in steps)
    stored = np.zeros([values.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)], values.dtype)
    stored[picks] = values.transpose(order)
    return pg.permute_dims(pg.asarray(stored)[picks], tuple(np.argsort(order).tolist()))


@pytest.mark.parametrize("seed", range(100 if FULL else 6))
def test_exact_ops_give_the_same_bits_in_any_shape_and_layout(seed):
    generator = np.random.default_rng(seed)
    shape = tuple(generator.integers(1, 12, generator.integers(1, 5)))
    partner = tuple(n if generator.random() < 0.6 else 1 for n in shape)[generator.integers(len(shape)) :]
    x, y = (generator.uniform(-100, 100, s).astype(np.float32) for s in (shape, partner))
    inputs = x, y, generator.integers(-(2**31), 2**31, shape, np.int32), x.astype(np.float16)

    def program(xp, x, y, n, h):
        def flipped(a):
            return xp.transpose(a, tuple(reversed(range(a.ndim)))) if xp is np else a.transpose(*range(a.ndim)[::-1])

        floats = [x + y, x / y, xp.maximum(x, y), x <= y, xp.where(x > y, x, y), x.astype(xp.int8)]
        return [*floats, flipped(x).reshape(-1), xp.square(n), -n, h - flipped(flipped(h))]

    actual = program(pg, *(in_any_layout(values, generator) for values in inputs))
    pg.eval(actual)
    for found, expected in zip(actual, program(np, *inputs), strict=True):
        assert_same_bits(found, expected)


def run_as_graph(functions, *inputs):
    graph = pg.Graph("elementwise")
    operands = {f"x{n}": np.array(values, np.float32) for n, values in enumerate(inputs)}
    placeholders = [graph.input(name, values.shape) for name, values in operands.items()]
    graph.set_outputs(*(function(*placeholders) for function in functions))
    return pg.Session().compile(graph).run(**operands)


def assert_graph_matches(references, *inputs):
    inputs = [np.array(values, np.float32) for values in inputs]
    for actual, reference in zip(run_as_graph(references, *inputs), references.values(), strict=True):
        assert_allclose(actual, reference(*(x.astype(np.float64) for x in inputs)), rtol=0, atol=1e-6)


def by_name(names):
    return {getattr(pg, name): getattr(np, name) for name in names.split()}


def test_graph_of_binary_functions_matches_numpy():
    operands = np.random.default_rng(0).uniform(0.5, 1.5, (2, 8))
    assert_graph_matches(by_name("maximum minimum add subtract multiply divide power"), *operands)


def test_graph_of_unary_functions_matches_numpy():
    values, erf = np.random.default_rng(0).uniform(-1, 1, 8), np.vectorize(math.erf)
    activations = {
        pg.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
        F.silu: lambda x: x / (1 + np.exp(-x)),
        F.gelu: lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
        lambda x: F.gelu(x, approximate="tanh"): lambda x: x / 2 * (1 + np.tanh((x + 0.044715 * x**3) * 0.7978845608)),
    }
    assert_graph_matches(by_name("negative abs round sin cos arctan tanh exp tan") | activations, values)
    assert_graph_matches(by_name("sqrt log") | {pg.rsqrt: lambda x: x**-0.5}, values / 2 + 1)


def test_graph_of_comparisons_matches_numpy():
    tests = by_name("less less_equal equal not_equal greater_equal greater")
    as_floats = {lambda a, b, test=test: test(a, b).astype(pg.float32): tests[test] for test in tests}
    assert_graph_matches(as_floats, [1, 2, 3, 4, 2], [1, 5, 2, 4, 3])


@pytest.mark.parametrize(
    "name", ["trunc", "fix", "positive", "signbit", "isposinf", "isneginf", "nan_to_num", "fabs", "real", "conj"]
)
def test_exact_function_of_one_matches_numpy(name):
    assert_same_bits(getattr(pg, name)(pg.asarray(ODD)), getattr(np, name)(ODD))


@pytest.mark.parametrize("name", ["deg2rad", "rad2deg", "sinc", "angle"])
def test_rounded_function_of_one_matches_numpy(name):
    assert_allclose(getattr(pg, name)(pg.asarray(ODD)), getattr(np, name)(ODD), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", ["fmax", "fmin", "heaviside", "isclose", "mod"])
def test_function_of_two_matches_numpy(name):
    assert_array_equal(
        getattr(pg, name)(pg.asarray(ODD[:, None]), pg.asarray(ODD)), getattr(np, name)(ODD[:, None], ODD)
    )


def test_integers_keep_their_dtype_in_fmod_and_fma():
    a, b = np.array([-7, 7, -7, 7, 6, 100], np.int8), np.array([2, -2, -2, 2, -3, 0], np.int8)
    assert_same_bits(pg.fmod(pg.asarray(a), pg.asarray(b)), np.fmod(a, b))
    assert_same_bits(pg.fma(pg.asarray(a), pg.asarray(a), pg.asarray(b)), a * a + b)


def test_allclose_heeds_its_tolerances_and_nan():
    x = pg.asarray([1.0, pg.nan])
    assert not pg.allclose(x, x)
    assert pg.allclose(x, x + 0.01, rtol=0.02, equal_nan=True)
    assert not pg.allclose(x, x + 0.01, atol=0.005, equal_nan=True)


def test_complex_numbers_are_tested_part_by_part():
    values = np.array([1 + 2j, complex(np.inf, np.nan), complex(0, -np.inf), complex(np.nan, 1)], np.complex64)
    for name in ("isinf", "isfinite", "isnan", "nan_to_num", "imag", "conj"):
        assert_array_equal(getattr(pg, name)(pg.asarray(values)), getattr(np, name)(values))
    assert_allclose(pg.asarray(values[:1]) ** 5, values[:1] ** 5, rtol=1e-6)


def test_float8_compares_with_numbers_that_it_cannot_hold():
    x = pg.asarray([448.0, -1.0, pg.nan], pg.float8_e4m3fn)
    assert (x < 1000).tolist() == (x < pg.inf).tolist() == pg.isfinite(x).tolist() == [True, True, False]


def test_sign_of_either_zero_is_positive_zero(device):
    values = np.array([-0.0, 0.0, -3, 2, np.nan], np.float32)
    assert_same_bits(pg.sign(pg.asarray(values)), np.array([0, 0, -1, 1, np.nan], np.float32))
