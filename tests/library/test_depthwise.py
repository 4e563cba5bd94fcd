"""Depthwise and narrow grouped convolutions and pools, with channels first and last, against float64 loops."""

import numpy as np
import pytest
from convolutions import draw, looped
from op_table import FULL, assert_matches
from planning import plan_for
from run_time_sizes import Sized

import parigrad as pg
import parigrad.nn.functional as F

pytestmark = pytest.mark.usefixtures("natively")
ORDERS = pytest.mark.parametrize("last", [False, True], ids=["channels first", "channels last"])


def stored(x, last):
    return pg.asarray(np.ascontiguousarray(np.moveaxis(x, 1, -1)) if last else x)


def seen(x, last):
    return pg.moveaxis(x, -1, 1) if last else x


def with_gradients(f, last):
    """Its images and their cotangent are stored in that order."""

    def run(grad, x, *others):
        out, pullback = pg.vjp(f, seen(x, last), *others)
        return out, *pullback(seen(grad, last))

    return run


def kernel_names(target, f, *arrays):
    return [getattr(step.spec, "op", "fused") for step in plan_for(target, lambda: f(*arrays)).steps]


CASES = [
    ((2, 20, 9, 19), (20, 1, 3, 3), {"padding": 1}, np.float32),
    ((3, 32, 8, 8), (32, 1, 3, 3), {"padding": 1, "stride": 2}, pg.bfloat16),
    ((1, 9, 7, 7), (9, 1, 7, 7), {"padding": 3}, np.float16),
    ((2, 8, 11, 18), (16, 1, 5, 5), {"padding": 2, "stride": 2}, np.float32),
    ((2, 16, 6, 7), (16, 4, 3, 3), {"padding": 2, "dilation": 2}, np.float32),
    *[
        ((1, 8, 4, 600), (8, 1, 2, 3), {"padding": 1}, np.float32),  # Several strips.
        ((5, 17, 23, 21), (17, 1, 3, 3), {}, np.float32),  # Programs that start within an image.
        ((2, 8, 13, 14), (8, 1, 2, 4), {"stride": 3, "dilation": 2, "padding": 4}, np.float32),
        ((2, 8, 9, 10), (8, 1, 1, 1), {"stride": 4}, np.float32),
        ((2, 12, 1, 1), (12, 1, 3, 3), {"padding": 1}, np.float32),
        ((1, 8, 3, 3), (8, 1, 5, 5), {"padding": 2}, np.float32),
        ((2, 8, 20, 20), (8, 1, 1, 19), {}, np.float32),
        ((2, 32, 5, 6), (48, 16, 3, 3), {"padding": 1, "stride": 2}, pg.bfloat16),
        ((2, 24, 5, 6), (32, 3, 3, 3), {"padding": 1, "stride": 2}, np.float32),
    ]
    * FULL,
]


@ORDERS
@pytest.mark.parametrize(("image", "kernel", "options", "dtype"), CASES)
def test_a_convolution_and_its_gradients_match_a_loop(image, kernel, options, dtype, last):
    options = options | {"groups": image[1] // kernel[1]}
    x, weight = draw(image, kernel, dtype=dtype)
    (grad,) = draw(looped(x, weight, **options)[0].shape, dtype=dtype)
    run = with_gradients(lambda x, weight: F.conv2d(x, weight, **options), last)
    results = pg.compile(run)(stored(grad, last), stored(x, last), pg.asarray(weight))
    for actual, expected in zip(results, looped(x, weight, grad, **options), strict=True):
        assert actual.dtype == dtype
        assert_matches(actual, expected, "accumulated")


@ORDERS
def test_a_causal_filter_with_a_bias_and_an_activation_matches_a_loop(last):
    x, weight, bias = draw((2, 18, 37), (18, 1, 4), (18,))
    out = pg.compile(lambda x, w, b: F.relu(F.conv1d(seen(x, last), w, b, padding=3, groups=18))[..., :37])(
        stored(x, last), pg.asarray(weight), pg.asarray(bias)
    )
    plain = looped(np.pad(x, [(0, 0), (0, 0), (3, 0)])[:, :, None], weight[:, :, None], groups=18)[0][:, :, 0]
    assert_matches(out, np.maximum(plain + bias[:, None], 0), "accumulated")


def test_an_infinity_reaches_only_the_taps_that_meet_it():
    x, weight, grad = draw((2, 8, 5, 7), (8, 1, 3, 3), (2, 8, 3, 5))
    x[0, 0, -1, -1] = np.inf
    run = with_gradients(lambda x, weight: F.conv2d(x, weight, groups=8), False)
    for actual, expected in zip(
        run(*map(pg.asarray, (grad, x, weight))), looped(x, weight, grad, groups=8), strict=True
    ):
        np.testing.assert_array_equal(np.isfinite(np.asarray(actual)), np.isfinite(expected))


@ORDERS
def test_the_checker_lets_a_transposed_filter_multiply_a_nan_by_its_padding(last):
    x, weight = draw((1, 8, 5, 7), (8, 1, 3, 3))
    weight[1, 0, 2, 2] = np.nan
    report = pg.check(
        lambda x, w: F.conv_transpose2d(seen(x, last), w, padding=1, groups=8), stored(x, last), pg.asarray(weight)
    )
    assert report.ok, report


def pooled(x, grad, size, stride, padding, dilation):
    """The last NaN or the first maximum of each window, and the gradient."""
    out, for_x = np.zeros(grad.shape), np.zeros(x.shape)
    for n, c, i, j in np.ndindex(grad.shape):
        best = None
        for a, b in np.ndindex(size, size):
            at = n, c, i * stride + a * dilation - padding, j * stride + b * dilation - padding
            if 0 <= at[2] < x.shape[2] and 0 <= at[3] < x.shape[3]:
                best = at if best is None or x[at] > x[best] or np.isnan(x[at]) else best
        out[n, c, i, j] = x[best]
        for_x[best] += grad[n, c, i, j]
    return out, for_x


@ORDERS
@pytest.mark.parametrize("options", [(3, 2, 1, 1), (2, 1, 1, 2), *[(2, 2, 0, 1), (5, 1, 2, 1), (2, 3, 0, 1)] * FULL])
def test_max_pooling_sends_the_gradient_to_the_last_nan_or_the_first_maximum(options, last):
    x = np.random.default_rng(0).choice([-np.inf, -np.inf, 0, 1, 1, 2, np.nan], (2, 12, 7, 10)).astype(np.float32)
    x[0, 0] = -np.inf
    (grad,) = draw(F.max_pool2d(pg.asarray(x), *options).shape)
    out, for_x = pg.compile(with_gradients(lambda x: F.max_pool2d(x, *options), last))(
        stored(grad, last), stored(x, last)
    )
    expected = pooled(x, grad, *options)
    np.testing.assert_array_equal(np.asarray(out), expected[0])
    assert_matches(for_x, expected[1], "accumulated")


@ORDERS
@pytest.mark.parametrize(("options", "dtype"), [((3, 2, 1), pg.bfloat16), *[((2, 2, 0), np.float32)] * FULL])
def test_average_pooling_is_a_filter_of_equal_weights(options, dtype, last):
    (size, stride, padding), (x,) = options, draw((2, 12, 7, 10), dtype=dtype)
    (grad,) = draw(F.avg_pool2d(pg.asarray(x), *options).shape, dtype=dtype)
    run = pg.compile(with_gradients(lambda x: F.avg_pool2d(x, *options), last))
    expected = looped(x, np.full((12, 1, size, size), size**-2), grad, stride, padding, groups=12)
    for actual, wanted in zip(run(stored(grad, last), stored(x, last)), expected[:2], strict=True):
        assert_matches(actual, wanted, "accumulated")


def block(x, weight, bias):
    return F.max_pool2d(F.conv2d(x, weight, bias, 2, 1, groups=20), 3, 2, 1)


@ORDERS
def test_the_checker_finds_each_kernel_within_its_bounds(last):
    grad, x, *others = draw((2, 20, 3, 3), (2, 20, 9, 11), (20, 1, 3, 3), (20,))
    report = pg.check(with_gradients(block, last), stored(grad, last), stored(x, last), *map(pg.asarray, others))
    assert report.ok, report


@ORDERS
def test_run_time_sizes_give_the_bits_of_fixed_ones(device, last):
    def shapes(batch, height, width):
        return [(batch, height, width, 20) if last else (batch, 20, height, width), (20, 1, 3, 3), (20,)]

    def gradients(x, weight, bias):
        return pg.grad(lambda *args: (block(*args) ** 2).sum(), (0, 1))(seen(x, last), weight, bias)

    harness = Sized(gradients, shapes, device).check((3, 35, 41), *[(2, 44, 36), (5, 9, 12)] * FULL)
    assert not harness.pins, harness.report()


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_a_layer_is_one_kernel_with_its_bias_and_activation(target):
    with pg.default_device("cpu"):
        arrays = pg.zeros((4, 32, 14, 14)), pg.zeros((32, 1, 7, 7)), pg.zeros(32)
    assert kernel_names(target, lambda *x: F.gelu(F.conv2d(*x, padding=3, groups=32)), *arrays) == ["depthwise"]


def test_a_biased_layer_stores_rounded_results_for_the_norm_that_follows():
    with pg.default_device("cpu"):
        pg.eval(arrays := [pg.zeros(shape, pg.bfloat16) for shape in ((4, 32, 14, 14), (32, 1, 7, 7), (32,))])
    (first, _) = plan_for("cpu", lambda: F.layer_norm(F.conv2d(*arrays, padding=3, groups=32))).steps
    assert [first.spec.epilogue.terms[number].dtype for number in first.spec.epilogue.outputs] == [pg.bfloat16]


@pytest.mark.parametrize(("pool", "reduce"), [(F.avg_pool2d, np.mean), (F.max_pool2d, np.max)])
def test_a_window_far_larger_than_the_image_costs_only_the_image(pool, reduce, device):
    x = np.random.default_rng(0).standard_normal((2, 64, 2, 3), np.float32)
    out, pullback = pg.vjp(lambda x: pool(x, 100_000, ceil_mode=True), pg.asarray(x, device=device))
    np.testing.assert_allclose(out.numpy(), reduce(x, (2, 3), keepdims=True), atol=1e-6)
    np.testing.assert_allclose(pullback(pg.ones_like(out))[0].numpy().sum((2, 3)), 1, rtol=1e-6)
