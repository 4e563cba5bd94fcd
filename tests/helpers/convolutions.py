"""A convolution and its gradients as a plain float64 loop."""

import numpy as np
from op_table import assert_matches

import parigrad as pg
import parigrad.nn.functional as F


def draw(*shapes, dtype=np.float32):
    generator = np.random.default_rng(0)
    return [generator.uniform(-1, 1, shape).astype(dtype) for shape in shapes]


def looped(x, weight, grad=None, stride=1, padding=0, dilation=1, groups=1):
    """The convolution, and the gradients of the input and the weights for the cotangent `grad`."""
    x, weight = np.pad(x.astype(float), [(0, 0)] * 2 + [(padding, padding)] * 2), weight.astype(float)
    spans = [(taps - 1) * dilation + 1 for taps in weight.shape[2:]]
    out = np.zeros(
        (len(x), len(weight), *((n - span) // stride + 1 for n, span in zip(x.shape[2:], spans, strict=True)))
    )
    for_x, for_weight, channels = np.zeros_like(x), np.zeros_like(weight), weight.shape[1]
    for o, i, j in np.ndindex(out.shape[1:]):
        first, top, left = o // (len(weight) // groups) * channels, i * stride, j * stride
        patch = np.s_[:, first : first + channels, top : top + spans[0] : dilation, left : left + spans[1] : dilation]
        out[:, o, i, j] = (x[patch] * weight[o]).sum((1, 2, 3))
        if grad is not None:
            pull = grad[:, o, i, j, None, None, None].astype(float)
            for_x[patch] += pull * weight[o]
            for_weight[o] += (pull * x[patch]).sum(0)
    return out, for_x[:, :, padding : x.shape[2] - padding, padding : x.shape[3] - padding], for_weight


def check_convolution(image, kernel, options, dtype=np.float32):
    x, weight = draw(image, kernel, dtype=dtype)
    out, pullback = pg.vjp(lambda x, weight: F.conv2d(x, weight, **options), pg.asarray(x), pg.asarray(weight))
    (grad,) = draw(out.shape, dtype=dtype)
    pg.eval(results := [out, *pullback(pg.asarray(grad))])
    for actual, expected in zip(results, looped(x, weight, grad, **options), strict=True):
        assert actual.dtype == dtype
        assert_matches(actual, expected, "accumulated")
