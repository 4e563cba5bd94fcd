"""Attention gives the same bits whether its scale, soft cap and fill are attributes or the operand `numbers`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
from parigrad.library.attention.op import attend

BOUNDS = {"scale": 1.0, "softcap": 1.0, "fill": -1.0}
CASES = {
    "scale": ((70, 70, 64), {"scale": 0.13}),
    "all_three": ((37, 37, 16), {"scale": 0.31, "softcap": 2.7, "fill": -3.3}),
    "fill": ((70, 70, 64), {"scale": 0.13, "fill": -1e9}),
    "decoding": ((1, 300, 16), {"scale": 0.31, "softcap": 2.7}),
    "too_wide_for_a_kernel": ((3, 5, 4096), {"scale": 0.013, "fill": -3.3}),
}


def with_gradients(values, numbers, q, k, v):
    def attention(*x):
        attrs = values if numbers is None else {name: BOUNDS[name] for name in values} | {"numbers": numbers._value}
        return pg.Array(attend(*[each._value for each in x], None, causal=True, as_written=True, **attrs))

    out, pullback = pg.vjp(attention, q, k, v)
    return out, *pullback(pg.sin(out))


def arguments(name, dtype):
    (queries, keys, width), values = CASES[name]
    rng = np.random.default_rng(0)
    arrays = [pg.asarray(rng.standard_normal((1, n, 1, width)), dtype) for n in (queries, keys, keys)]
    return values, pg.asarray([list(values.values())], pg.float32), *arrays


def compare(name, dtype):
    values, numbers, *arrays = arguments(name, dtype)
    found, wanted = (pg.compile(with_gradients)(values, x, *arrays) for x in (numbers, None))
    for a, b in zip(found, wanted, strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
@pytest.mark.parametrize("name", list(CASES)[:-1])
def test_numbers_give_the_bits_of_attributes(name, dtype, device):
    compare(name, dtype)


def test_they_do_in_the_decomposition(on_cpu):
    compare("too_wide_for_a_kernel", pg.float32)


@pytest.mark.parametrize("name", ["scale", "all_three", "decoding"])
def test_they_do_on_tensor_cores_too(name):
    with simulated_cuda(), pg.default_device("cuda"):
        compare(name, pg.bfloat16)


@pytest.mark.parametrize("name", ["all_three", "decoding"])
def test_the_checker_bounds_kernels_that_take_numbers(name, device):
    values, *arrays = arguments(name, pg.float32)
    assert pg.check(lambda *x: with_gradients(values, *x), *arrays).ok


def test_each_example_has_its_own_numbers(on_cpu):
    values, numbers, *arrays = arguments("all_three", pg.float32)
    found = pg.vmap(lambda x: with_gradients(values, x, *arrays))(pg.stack([numbers, numbers / 2]))
    wanted = with_gradients({name: x / 2 for name, x in values.items()}, None, *arrays)
    for a, b in zip(found, wanted, strict=True):
        assert_allclose(a[1], b, atol=1e-5)
