"""Norms agree with float64 formulas in every dtype, and read their activations once in each direction."""

import numpy as np
import pytest
from devices import is_webgpu
from numpy.testing import assert_allclose, assert_array_equal
from op_table import FULL
from planning import plan_of

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn
from parigrad.core.dtypes import FLOATS
from parigrad.ir.specs import Fused

TOLERANCES = {
    pg.float64: (1e-12, 1e-14),
    pg.float32: (1e-5, 1e-6),
    pg.float16: (2e-3, 2e-3),
    pg.bfloat16: (1.6e-2, 1.6e-2),
}
ADD_NORMS = {"rms": F.add_rms_norm, "layer": F.add_layer_norm}


def counted(shape, formula):
    return formula(np.arange(np.prod(shape), dtype=np.float64)).reshape(shape)


# x, residual, weight and bias.
INPUTS = [
    [
        counted((4, 8), lambda i: 0.1 * i - 1.6),
        counted((4, 8), lambda i: 0.05 * i + 0.1),
        np.array([1.0, 0.5, 2.0, 1.5, 0.75, 1.25, 0.9, 1.1]),
        np.array([0.1, -0.2, 0.3, 0.0, -0.1, 0.2, 0.05, -0.05]),
    ],
    [
        counted((2, 3, 16), lambda i: np.sin(0.07 * i - 3)),
        counted((2, 3, 16), lambda i: np.cos(0.13 * i + 1)),
        counted(16, lambda i: 0.5 + 0.1 * i),
        counted(16, lambda i: 0.05 * i - 0.5),
    ],
    [counted((1, 64), lambda i: 0.03 * i - 1), counted((1, 64), lambda i: 0.02 * i + 0.5), np.ones(64), np.zeros(64)],
]


def exactly(x):
    return np.asarray(x).astype(np.float64)


def norm_and_gradients(kind, total, weight, bias, grad):
    centered = total - total.mean(-1, keepdims=True) * (kind == "layer")
    deviation = np.sqrt((centered**2).mean(-1, keepdims=True) + 1e-5)
    unit, pulled, leading = centered / deviation, grad * weight, tuple(range(total.ndim - 1))
    along = unit * (pulled * unit).mean(-1, keepdims=True) + pulled.mean(-1, keepdims=True) * (kind == "layer")
    return unit * weight + bias, (pulled - along) / deviation, (grad * unit).sum(leading), grad.sum(leading)


def assert_within_dtype(found, expected):
    if found.dtype in TOLERANCES:
        assert_allclose(exactly(found), expected, *TOLERANCES[found.dtype])
    else:
        limits, rounded = pg.finfo(found.dtype), exactly(expected.astype(found.dtype))
        last_place = limits.eps * 2 ** np.floor(np.log2(np.maximum(np.abs(rounded), limits.smallest_normal)))
        assert (np.abs(exactly(found) - rounded) <= last_place).all()


@pytest.mark.parametrize("kind", ADD_NORMS)
@pytest.mark.parametrize(
    ("dtype", "case"),
    [(dtype, case) for n, dtype in enumerate(FLOATS) for case in range(3) if FULL or case == n % 3],
    ids=str,
)
def test_add_norm_and_its_gradients_in_every_dtype(kind, dtype, case, device):
    before = pg.stats(device).host_fallbacks
    x, residual, weight, bias = (pg.asarray(values.astype(dtype)) for values in INPUTS[case])
    grad = pg.asarray(counted(x.shape, lambda i: np.sin(0.1 * i) + 0.5).astype(dtype))
    (out, total), pull = pg.vjp(ADD_NORMS[kind], x, residual, weight, bias)
    pg.eval(out, total)
    pg.eval(pulled := pull((grad, pg.zeros_like(total))))
    assert {found.dtype for found in (out, total, *pulled)} == {dtype}
    assert_within_dtype(total, exactly(x) + exactly(residual))
    assert_array_equal(exactly(pulled[0]), exactly(pulled[1]))
    expected = norm_and_gradients(kind, *map(exactly, (total, weight, bias, grad)))
    for found, wanted in zip((out, *pulled[1:]), expected, strict=True):
        assert_within_dtype(found, wanted)
    assert pg.stats(device).host_fallbacks == before or (is_webgpu(device) and dtype is pg.float64)


def steps_of(f, *args):
    return plan_of(f, *args).steps


# Rows that share a subgroup, fill one, or span several; bands that end short; rows that end within a vector.
BANDED = [(1031, 32), (301, 131), (4099, 40), (70, 768), (67, 1100), (65, 4096), (64, 2047), (70001, 36), (64, 8192)]


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
@pytest.mark.parametrize("shape", BANDED if FULL else BANDED[:5], ids=str)
def test_row_kernel_sums_every_column_exactly(shape, dtype, natively):
    def both_ways(x, y):
        shifted = x - x.max(-1, keepdims=True) + y
        return shifted, shifted.sum(0, dtype=np.float32), (x * y).sum(0, dtype=np.float32)

    values = np.random.default_rng(0).integers(-4, 5, (2, *shape)).astype(np.float32)
    arrays = [pg.asarray(part, dtype) for part in values]
    assert len(steps_of(both_ways, *arrays)[0].spec.partial_column_sums) == 2
    for found, expected in zip(pg.compile(both_ways)(*arrays), both_ways(*values), strict=True):
        assert_array_equal(exactly(found), expected)


def written_out(x, residual, weight, bias):
    total = x + residual
    return total * pg.rsqrt(pg.mean(total * total, -1, keepdims=True) + 1e-5) * weight + bias, total


WRITINGS = {
    **{f"add_{kind}_norm": (kind, function) for kind, function in ADD_NORMS.items()},
    "rms_norm of a sum": ("rms", lambda x, residual, *affine: (F.rms_norm(x + residual, *affine), x + residual)),
    "plain ops": ("rms", written_out),
}


@pytest.mark.parametrize("writing", WRITINGS)
def test_add_norm_is_one_pass_each_way_however_it_is_written(writing, natively):
    def step(x, residual, weight, bias, mixing, of_total):
        (out, total), pull = pg.vjp(function, x, residual, weight, bias)
        grad = mixing @ out  # The rest of a model, which keeps the two directions apart.
        return total, grad, *pull((grad, of_total))[1:]

    (kind, function), rng, shape = WRITINGS[writing], np.random.default_rng(0), (3, 50, 264)
    values = [rng.standard_normal(size, np.float32) for size in (shape, shape, 264, 264, (50, 50), shape)]
    values[4] /= 7
    arrays = [pg.asarray(x) for x in values]
    fused = [step for step in steps_of(step, *arrays) if isinstance(step.spec, Fused)]
    moved = [sum(region.nbytes == values[0].nbytes for region in step.arguments[0]) for step in fused]
    assert moved == [4, 4, 0]
    total, grad, *pulled = map(exactly, pg.compile(step)(*arrays))
    out, for_total, *for_affine = norm_and_gradients(kind, total, values[2], values[3], grad)
    for found, expected in zip((grad, *pulled), (values[4] @ out, for_total + values[5], *for_affine), strict=True):
        assert_allclose(found, expected, atol=2e-6 * np.abs(expected).max())


def test_batch_norm_with_a_residual_and_relu_is_two_passes_each_way(device):
    def step(norm, x, residual, mixing):
        out, pull = pg.vjp(lambda norm, x, residual: F.relu(norm(x) + residual), norm, x, residual)
        return pull(mixing @ out)

    x = pg.ones((4, 8, 16, 16))
    steps = steps_of(step, nn.BatchNorm2d(8), x, x.copy(), pg.ones((16, 16)))
    assert sum(isinstance(step.spec, Fused) and step.spec.size == x.size for step in steps) <= 4


def test_batch_norm_keeps_a_small_variance_beside_a_large_mean(natively):
    x = (np.random.default_rng(0).standard_normal((4, 3, 5, 5)) + 1e4).astype(np.float32)
    norm = nn.BatchNorm2d(3, momentum=1.0)
    norm(pg.asarray(x))
    assert_allclose(np.asarray(norm.running_var), exactly(x).var((0, 2, 3), ddof=1), 1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.add_rms_norm(x, x[0], None), "one shape"),
        (lambda x: F.group_norm(x, 3), "divisor"),
        (lambda x: F.batch_norm(x, None, None), "running_mean"),
        (lambda x: F.batch_norm(x[:1, :, :1], None, None, training=True), "one value"),
        (lambda x: F.layer_norm_2d(x, x[0, 0]), r"weight must have shape \(4,\)"),
        (lambda x: nn.BatchNorm2d(4)(x), "4 axes"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(pg.Error, match=message):
        call(pg.ones((2, 4, 5)))


def test_batch_norm_has_second_and_forward_derivatives_and_maps_over_examples():
    def loss(x):
        return (F.batch_norm(x, None, None, training=True) ** 3 * weights).sum()

    rng, step = np.random.default_rng(0), 1e-6
    x, direction, weights = (pg.asarray(rng.standard_normal((3, 2, 4)), device="cpu") for _ in range(3))
    ahead, behind = exactly(pg.vmap(pg.grad(loss))(pg.stack([x + step * direction, x - step * direction])))
    backwards = pg.grad(lambda x: (pg.grad(loss)(x) * direction).sum())(x)
    for found in (backwards, pg.jvp(pg.grad(loss), (x,), (direction,))[1]):
        assert_allclose(exactly(found), (ahead - behind) / (2 * step), atol=1e-7)
