"""The cost model against hand calculation, on the plans for a processor and for a GPU."""

import numpy as np
import pytest
from planning import plan_for

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.arrays.array import Array
from parigrad.backends.base import Speed
from parigrad.compiler.plan import kernels_of
from parigrad.library.cost import cost_of
from parigrad.library.gathered_matmul.op import GATHER_MM
from parigrad.library.selective_scan.op import SELECTIVE_SCAN
from parigrad.library.wkv.op import WKV7
from parigrad.runtime.estimates import estimated_seconds

pytestmark = pytest.mark.parametrize("architecture", ["cpu", "sm_90"])


def zeros(*shapes, dtype=pg.float32):
    return [pg.asarray(np.zeros(shape, dtype), device="cpu") for shape in shapes]


def applied(op, *arrays):
    return [Array(node) for node in op.all(*(x._value for x in arrays))]


def flops(architecture, function):
    return sum(cost_of(x.spec).flops * len(x.arguments) for x in kernels_of(plan_for(architecture, function).steps))


def with_gradients(f, *arrays):
    return lambda: pg.value_and_grad(lambda xs: f(*xs).sum())(arrays)


@pytest.mark.parametrize(("queries", "keys"), [(48, 48), (20, 70), (70, 20), (3, 200)])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": 9}], ids=str)
def test_attention_counts_the_pairs_that_are_seen(architecture, queries, keys, options):
    ages = [query + keys - queries - key for query in range(queries) for key in range(keys)]
    pairs = 2 * 6 * sum(not options or 0 <= age < options.get("window", keys) for age in ages)
    q, k, v = zeros((2, queries, 6, 16), (2, keys, 3, 16), (2, keys, 3, 32))
    forward, backward = 2 * pairs * (16 + 32), 2 * pairs * (16 + 32 + 16 + 16 + 32)
    assert flops(architecture, lambda: F.attention(q, k, v, **options)) == forward
    assert flops(architecture, with_gradients(lambda *x: F.attention(*x, **options), q, k, v)) == forward + backward


def test_matrix_products_take_two_for_each_multiply_add(architecture):
    a, b, x, weight, images, kernel = zeros((3, 20, 32), (4, 32, 40), (2, 64), (48, 64), (2, 8, 10, 10), (16, 8, 3, 3))
    (picks,), packed = zeros((5,), dtype=pg.int64), pg.quantize(weight, "q8_0")
    pg.eval(F.linear(x, packed))
    assert flops(architecture, lambda: a @ b[0]) == 2 * 3 * 20 * 32 * 40
    assert flops(architecture, lambda: applied(GATHER_MM, a, b, picks, picks)) == 2 * 5 * 20 * 32 * 40
    assert flops(architecture, lambda: F.linear(x, packed)) == 2 * 2 * 64 * 48
    assert flops(architecture, lambda: F.conv2d(images, kernel)) == 2 * (2 * 16 * 8 * 8) * (8 * 3 * 3)


def test_recurrences_count_each_element_of_the_state_at_each_step(architecture):
    rwkv, steps = zeros(*[(2, 32, 3, 64)] * 6, (2, 3, 64, 64)), 2 * 32 * 3 * 64 * 64
    assert flops(architecture, lambda: applied(WKV7, *rwkv)) == (1 + 4 * 2) * steps
    assert flops(architecture, with_gradients(lambda *x: applied(WKV7, *x)[0], *rwkv)) == (9 + 7 + 9 + 20) * steps
    mamba, steps = zeros(*[(2, 40, 128)] * 2, (2, 128, 16), *[(2, 40, 16)] * 2, (2, 128, 16)), 2 * 40 * 128 * 16
    assert flops(architecture, lambda: applied(SELECTIVE_SCAN, *mamba)) == 7 * steps
    assert flops(architecture, with_gradients(lambda *x: applied(SELECTIVE_SCAN, *x)[0], *mamba)) == 34 * steps


@pytest.mark.parametrize("bits", [6, 18])
def test_a_fourier_transform_costs_the_same_in_one_pass_or_several(architecture, bits):
    (x,) = zeros((3, 1 << bits), dtype=pg.complex64)
    assert flops(architecture, lambda: pg.fft.fft(x)) == 3 * 5 * (1 << bits) * bits


def test_the_runtime_estimates_time_from_the_same_count(architecture):
    speed = Speed(flops=1e3, low_precision_flops=1e4, bytes=1e15)
    for dtype, rate in (pg.float32, 1e3), (pg.bfloat16, 1e4):
        (q,) = zeros((1, 32, 2, 16), dtype=dtype)
        (step,) = plan_for(architecture, lambda q=q: F.attention(q, q, q, causal=True)).steps
        assert estimated_seconds(step, speed) == 2 * (2 * 32 * 33 // 2) * (16 + 16) / rate
