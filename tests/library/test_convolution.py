"""Convolutions, pools and resampling against plain float64 loops, under every transform, and their errors."""

import numpy as np
import pytest
from convolutions import check_convolution, draw, looped
from op_table import FULL, assert_matches

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn
from parigrad.library import impl
from parigrad.library.convolution.gpu import tensor_core_kernel

pytestmark = pytest.mark.usefixtures("natively")


@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((1, 2, 5, 5), (3, 2, 3, 3), {"padding": 1}),
        ((1, 2, 5, 5), (3, 2, 3, 3), {"stride": 2, "padding": 1}),
        ((1, 2, 5, 5), (3, 2, 3, 3), {}),
        ((1, 4, 5, 5), (4, 1, 3, 3), {"padding": 1, "groups": 4}),
        ((2, 2, 9, 37), (4, 1, 5, 5), {"padding": 2, "groups": 2}),  # Few rows, and too many taps to unroll on a cpu.
        *[((2, 130, 6, 16), (20, 130, 3, 3), {"padding": 1})] * FULL,
        ((131, 2, 16, 16), (8, 2, 3, 3), {"stride": 2, "padding": 1}),  # A split sum for the weights, with a remainder.
    ],
)
def test_convolution_and_its_gradients_match_a_loop(image, kernel, options):
    check_convolution(image, kernel, options)


@pytest.mark.parametrize(("image", "kernel"), [((2, 5, 7, 7), (70, 5, 3, 3)), *[((2, 8, 4, 16), (16, 8, 2, 2))] * FULL])
def test_narrow_floats_match_a_loop(image, kernel, monkeypatch):
    """On any GPU by the template for tensor cores, which without them multiplies the same tiles in float32."""
    (usual,) = impl.impls_of("patch_matmul", "gpu")
    monkeypatch.setitem(impl._IMPLS, ("patch_matmul", "gpu"), [usual._replace(build=tensor_core_kernel)])
    check_convolution(image, kernel, {"padding": 1}, pg.bfloat16)


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(2, 2, 0), (3, 2, 1)])
def test_transposed_convolution_is_the_adjoint(kernel, stride, padding):
    side = 2 * stride + kernel - 2 * padding
    x, weight = draw((1, 2, 3, 3), (2, 3, kernel, kernel))
    expected = looped(np.zeros((1, 3, side, side)), weight, x, stride, padding)[1]
    assert_matches(
        F.conv_transpose2d(pg.asarray(x), pg.asarray(weight), None, stride, padding), expected, "accumulated"
    )


def test_pools_and_patches_of_disjoint_windows():
    (x,) = draw((1, 2, 4, 4))
    squares = x.astype(float).reshape(1, 2, 2, 2, 2, 2).transpose(0, 1, 3, 5, 2, 4)
    assert_matches(F.max_pool2d(pg.asarray(x), 2), squares.max((2, 3)), "exact")
    assert_matches(F.avg_pool2d(pg.asarray(x), 2), squares.mean((2, 3)), "accumulated")
    assert_matches(F.unfold(pg.asarray(x), 2, stride=2), squares.reshape(1, 8, 4), "exact")


def test_nearest_upsampling_repeats():
    (x,) = draw((1, 2, 2, 2))
    assert_matches(F.interpolate(pg.asarray(x), scale_factor=2), x.repeat(2, 2).repeat(2, 3), "exact")


def test_autocast_narrows_a_convolution_and_rounds_once():
    x, weight, bias = (a.astype(pg.bfloat16) for a in draw((1, 8, 5, 5), (8, 8, 3, 3), (8,)))
    with pg.autocast(pg.bfloat16):
        out = F.conv2d(*(pg.asarray(a, pg.float32) for a in (x, weight, bias)))
    assert out.dtype == pg.bfloat16
    expected = looped(x, weight)[0] + bias.astype(float)[:, None, None]
    np.testing.assert_allclose(np.asarray(out).astype(float), expected, rtol=2**-8, atol=1e-5)


def test_an_empty_batch_gives_zero_gradients():
    layer, x = nn.Conv2d(2, 3, 3, 2, 1), pg.zeros((0, 2, 5, 5))
    grads, for_x = pg.grad(lambda layer, x: F.max_pool2d(layer(x), 2).sum(), (0, 1))(layer, x)
    assert np.asarray(for_x).shape == x.shape
    assert not any(np.asarray(grad).any() for grad in grads.values())


def test_a_network_agrees_compiled_mapped_and_saved(device, tmp_path):
    layers = nn.Conv2d(2, 3, 3, padding=1), nn.MaxPool2d(2), nn.ConvTranspose2d(3, 2, 3, 2), nn.AdaptiveAvgPool2d(3)
    model, (x,) = nn.Sequential(*layers, nn.Upsample(4, mode="bilinear")), draw((2, 2, 4, 4))
    graph = pg.Graph("images")
    graph.set_outputs(model(graph.input("x", x.shape)))
    graph.save(tmp_path / "images.graph")
    (saved,) = pg.Session(device).compile(pg.Graph.load(tmp_path / "images.graph")).run(x=x)
    expected = np.asarray(model(pg.asarray(x)))
    assert_matches(saved, expected, "accumulated")
    assert_matches(pg.compile(pg.vmap(model))(pg.asarray(x)[:, None])[:, 0], expected, "accumulated")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.conv2d(x, pg.ones((3, 5, 3, 3))), "has 2 channels"),
        (lambda x: F.conv2d(x, pg.ones((3, 2, 5, 5))), "smaller kernel"),
        (lambda x: F.conv2d(x, pg.ones((3, 2, 3, 3)), stride=0), "stride is 0"),
        (lambda x: F.conv2d(x, pg.ones((3, 2, 3, 3)), stride=2, padding="same"), "stride of 1"),
        (lambda x: F.conv1d(x, pg.ones((3, 2, 3))), "batch, channels, length"),
        (lambda x: F.conv_transpose2d(x, pg.ones((2, 2, 3, 3)), output_padding=1), "below the stride"),
        (lambda x: F.max_pool2d(x, 2, padding=2), "at most half"),
        (lambda x: F.avg_pool2d(x.astype(pg.int32), 2), "astype"),
        (lambda x: F.interpolate(x), "either size or scale_factor"),
        (lambda x: F.interpolate(x, 8, mode="linear"), "1 more axes"),
        (lambda x: F.pad(x, (4, 0), "reflect"), "too short"),
        (lambda x: F.pixel_shuffle(x, 2), "cannot upscale"),
        (lambda x: nn.Conv2d(3, 4, 3, groups=2), "divisor of both"),
    ],
)
def test_bad_arguments_name_the_cure(call, message):
    with pytest.raises(pg.Error, match=message):
        call(pg.ones((1, 2, 4, 4)))
