"""Convolutions, pools and resampling give PyTorch's values and gradients, over seeded combinations of options."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from devices import is_webgpu
from numpy.testing import assert_allclose, assert_array_equal
from op_table import FULL

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn

pytestmark = [pytest.mark.usefixtures("natively"), pytest.mark.filterwarnings("ignore:Using padding='same'")]


def seeds(count):
    return pytest.mark.parametrize("seed", range(count * (10 if FULL else 1)))


def draw(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape).astype(np.float32) for shape in shapes]


def assert_close(ours, theirs):
    expected = theirs.detach().numpy()
    assert ours.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    assert_allclose(np.asarray(ours), expected, rtol=0, atol=1e-5 * scale)  # Float32 sums, reordered.


def assert_alike(name, inputs, *arguments, **options):
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    expected = getattr(T, name)(*tensors, *arguments, **options)
    (cotangent,) = draw(expected.shape)
    expected.backward(torch.tensor(cotangent))
    actual, pullback = pg.vjp(lambda *x: getattr(F, name)(*x, *arguments, **options), *map(pg.asarray, inputs))
    gradients = pullback(pg.asarray(cotangent))
    pg.eval(actual, gradients)
    for ours, theirs in zip([actual, *gradients], [expected, *(x.grad for x in tensors)], strict=True):
        assert_close(ours, theirs)


class Choices(random.Random):
    def __init__(self, seed, ranks):
        super().__init__(seed)
        self.rank = self.choice(ranks)

    def each(self, *options):
        return tuple(self.choice(options) for _ in range(self.rank))

    def images(self, channels, *extents):
        return (*self.choice([(), (1,), (2,), (3,)]), channels, *self.each(*extents))


@seeds(6)
def test_convolution(seed):
    pick = Choices(seed, (1, 2, 2, 2, 3))
    groups, ins, outs = pick.choice((1, 1, 2, 3)), pick.choice((1, 3, 9)), pick.choice((1, 2, 8, 19))
    padding = pick.choice(["same", "valid", pick.each(0, 1, 3), pick.each(0, 1, 2), 1])
    stride = 1 if padding == "same" else pick.each(1, 1, 2, 3)
    shapes = [pick.images(groups * ins, 7, 8, 12, 16), (groups * outs, ins, *pick.each(1, 2, 3, 4)), (groups * outs,)]
    options = {"stride": stride, "padding": padding, "dilation": pick.each(1, 1, 2), "groups": groups}
    assert_alike(f"conv{pick.rank}d", draw(*shapes[: pick.choice((2, 3))]), **options)


@seeds(4)
def test_transposed_convolution(seed):
    pick = Choices(seed, (1, 2, 2))
    groups, ins, outs = pick.choice((1, 1, 2)), pick.choice((1, 3, 9)), pick.choice((1, 2, 8))
    stride = pick.each(1, 2, 3, 4)
    shapes = [pick.images(groups * ins, 5, 8), (groups * ins, outs, *pick.each(1, 2, 3, 4, 7)), (groups * outs,)]
    options = {"stride": stride, "padding": pick.each(0, 1, 2), "dilation": pick.each(1, 1, 2, 3), "groups": groups}
    options["output_padding"] = tuple(map(pick.randrange, stride))
    assert_alike(f"conv_transpose{pick.rank}d", draw(*shapes[: pick.choice((2, 3))]), **options)


def pool_options(pick):
    kernel = pick.each(1, 2, 3, 4)
    padding = tuple(pick.randint(0, size // 2) for size in kernel)
    stride = pick.choice([None, pick.each(1, 2, 3), 2])
    return {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": pick.random() < 0.5}


@seeds(4)
def test_max_pool_with_ties_and_nans(seed):
    pick = Choices(seed, (1, 2, 2))
    options = pool_options(pick) | {"dilation": pick.each(1, 1, 2)}
    shape, odds = pick.images(2, 7, 10, 21), [0.3, 0.2, 0.2, 0.25, 0.05]
    x = np.random.default_rng(seed).choice(np.float32([-np.inf, -1, 0, 1, np.nan]), shape, p=odds)
    name = f"max_pool{pick.rank}d"
    assert_alike(name, [x], **options)
    expected = getattr(T, name)(torch.tensor(x), **options, return_indices=True)[1]
    assert_array_equal(getattr(F, name)(pg.asarray(x), **options, return_indices=True)[1], expected)


@seeds(4)
def test_average_pool(seed):
    pick = Choices(seed, (1, 2, 2))
    options = pool_options(pick) | {"count_include_pad": pick.random() < 0.5}
    assert_alike(f"avg_pool{pick.rank}d", draw(pick.images(2, 5, 8, 11)), **options)


@pytest.mark.parametrize("kind", ["avg", "max"])
@pytest.mark.parametrize(("shape", "size"), [((2, 3, 8, 6), (4, 1)), ((3, 7, 5), (3, 8)), ((1, 2, 11), (4,))])
def test_adaptive_pool(kind, shape, size):
    assert_alike(f"adaptive_{kind}_pool{len(size)}d", [draw(shape)[0].round()], size)


@seeds(2)
def test_unfold_and_fold(seed):
    pick = Choices(seed, (2,))
    (x,), options = (
        draw(pick.images(2, 7, 10)),
        [pick.each(1, 2, 3), pick.each(1, 2, 3), pick.each(0, 2), pick.each(1, 2, 3)],
    )
    assert_alike("unfold", [x], *options)
    assert_alike("fold", draw(T.unfold(torch.tensor(x), *options).shape), x.shape[-2:], *options)


@seeds(2)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "area"])
def test_interpolate(mode, seed):
    pick = Choices(f"{mode}{seed}", (1,) if mode == "linear" else (2,))
    options = {"size": pick.each(1, 3, 6, 14, 23)} if seed % 2 else {"scale_factor": pick.each(0.5, 0.7, 1.4, 2.0, 2.6)}
    if mode.endswith(("linear", "cubic")):
        options["align_corners"] = pick.choice((None, True))
    assert_alike("interpolate", draw((2, 2, *pick.each(3, 6, 7))), mode=mode, **options)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_scale_factor_too_small_to_change_the_size(mode):
    """Values only: here PyTorch's bicubic gradient is that of a copy, though its result is not one."""
    (x,), options = draw((1, 2, 7, 7)), {"scale_factor": 1.13, "mode": mode}
    assert_close(F.interpolate(pg.asarray(x), **options), T.interpolate(torch.tensor(x), **options))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_pad(mode):
    assert_alike("pad", draw((1, 2, 5, 6)), (1, 2, 3, -2), mode, 1.5 if mode == "constant" else None)


MORE_MODULES = [
    ("Conv3d", (4, 6, (2, 3, 1)), {"stride": (1, 2, 3), "groups": 2}, (2, 4, 3, 5, 4)),
    ("ConvTranspose1d", (4, 6, 3, 2, 1, 1), {"dilation": 2}, (2, 4, 3)),
    ("ConvTranspose3d", (2, 3, 2), {"stride": (1, 2, 1)}, (2, 2, 3, 2)),
    ("MaxPool1d", (3, 2, 1, 2), {"ceil_mode": True}, (2, 3, 8)),
    ("AvgPool1d", (4, 3, 2, True, False), {}, (2, 3, 9)),
    ("AdaptiveAvgPool1d", (7,), {}, (2, 3, 5)),
    ("AdaptiveMaxPool1d", (3,), {}, (2, 3, 5)),
    ("AdaptiveMaxPool2d", ((5, 2),), {}, (2, 3, 4)),
    ("Fold", ((5, 6), (2, 3), 2, 1, 2), {}, (1, 12, 6)),
]


@pytest.mark.parametrize(
    ("name", "arguments", "options", "shape"),
    [
        ("Conv1d", (4, 6, 4), {"padding": "same", "padding_mode": "circular", "groups": 2}, (2, 4, 9)),
        ("Conv2d", (3, 8, (3, 2), 2, (1, 2)), {"padding_mode": "reflect"}, (2, 3, 7, 7)),
        ("ConvTranspose2d", (4, 6, 3, 2, 1, 1, 2), {}, (2, 4, 3, 3)),
        ("MaxPool2d", (3, 2, 1, 1, False, True), {}, (2, 6, 6)),
        ("AvgPool2d", (2,), {"divisor_override": 3}, (2, 6, 6)),
        ("AdaptiveAvgPool2d", ((None, 2),), {}, (2, 6, 6)),
        ("Upsample", (), {"scale_factor": 2, "mode": "bilinear"}, (1, 2, 3, 3)),
        ("Unfold", (2,), {}, (1, 2, 3, 3)),
        ("PixelShuffle", (2,), {}, (2, 8, 3, 2)),
        ("PixelUnshuffle", (2,), {}, (2, 3, 4, 6)),
        *(MORE_MODULES if FULL else []),
    ],
)
def test_module_loads_the_state_dict(name, arguments, options, shape, device):
    torch.manual_seed(0)
    ours, theirs, (x,) = (
        getattr(nn, name)(*arguments, **options),
        getattr(torch.nn, name)(*arguments, **options),
        draw(shape),
    )
    if state := {key: value.numpy() for key, value in theirs.state_dict().items()}:
        assert np.abs(np.asarray(ours.weight)).max() == pytest.approx(np.abs(state["weight"]).max(), rel=0.1)
    ours.load_state_dict(state)
    expected = theirs(tensor := torch.tensor(x, requires_grad=True))
    (cotangent,) = draw(expected.shape)
    expected.backward(torch.tensor(cotangent))
    actual, pullback = pg.vjp(lambda module, x: module(x), ours, pg.asarray(x))
    for_module, for_x = pullback(pg.asarray(cotangent))
    assert_close(actual, expected)
    if FULL or not is_webgpu(device):  # A software driver compiles slowly, and the functions' tests cover it.
        assert_close(for_x, tensor.grad)
        for key, parameter in theirs.named_parameters():
            assert_close(for_module[key], parameter.grad)


@pytest.mark.parametrize("shape", [(1, 2, 5), (1, 1, 5, 2, 2)], ids=str)
def test_a_factor_just_above_two_counts_in_sequences_and_volumes(shape):
    (x,) = draw(shape)  # Values alone: PyTorch's gradient here is not that of its own result.
    assert_close(F.interpolate(pg.asarray(x), scale_factor=2.1), T.interpolate(torch.tensor(x), scale_factor=2.1))
