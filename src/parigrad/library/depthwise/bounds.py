"""References for depthwise convolution and its gradients, with their error bounds."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel, undecided_unless_finite
from parigrad.bounds.references import reference_of
from parigrad.bounds.sums import product
from parigrad.core.dtypes import float32
from parigrad.core.shapes import Shape
from parigrad.ir.specs import Call
from parigrad.library.windows.op import Slides, borders, taps_of, windows_of


def _padded(x: np.ndarray, slides: Slides) -> np.ndarray:
    return np.pad(x, [(0, 0)] * (x.ndim - 2) + list(borders(x.shape, slides)))


def _taps(slides: Slides) -> Iterator[tuple[Shape, tuple[Any, ...]]]:
    """Each tap, and the slice of a padded array that the windows read through it."""
    for tap in np.ndindex(taps_of(slides)):
        starts = [at * s.dilation + max(-s.before, 0) for at, s in zip(tap, slides, strict=True)]
        yield tap, (..., *(slice(n, n + s.windows * s.stride, s.stride) for n, s in zip(starts, slides, strict=True)))


@reference_of("depthwise", part_of="convolution")
def _depthwise(call: Call, model: ErrorModel, x: Bounded, weight: Bounded) -> list[Bounded]:
    slides, extents = call.attr("slides"), call.attr("extents")

    def filtered(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        (batch, groups), weight = x.shape[:2], weight.reshape(*weight.shape[:3], x.shape[1], -1)

        def mixed(x: np.ndarray, tap: Shape) -> np.ndarray:
            return np.einsum("ngihw,igo->ngohw", x, weight[:, tap[0], tap[1]])

        if call.attr("transposed"):
            total = _padded(np.zeros((batch, groups, weight.shape[-1], *extents)), slides)
            for tap, places in _taps(slides):
                total[places] += mixed(x, tap)
            top, left = (max(slide.before, 0) for slide in slides)
            total = total[..., top : top + extents[0], left : left + extents[1]]
        else:
            padded = _padded(x, slides)
            total = np.asarray(sum(mixed(padded[places], tap) for tap, places in _taps(slides)))
        total = total.reshape(batch, -1, *total.shape[3:])
        return np.moveaxis(total, 1, 3) if call.attr("channels_last") else total

    depth = math.prod(weight.value.shape[:3])
    total = product(x, weight, call.results[0].dtype, model, depth, filtered)
    # A kernel may skip the padding, or multiply it by an infinity. A transpose's reference has no padding.
    if call.attr("transposed") and model.has_bounds:
        is_finite = np.isfinite(weight.value).all((0, 1, 2)).reshape(-1 if call.attr("channels_last") else (-1, 1, 1))
        total = Bounded(total.value, np.where(is_finite, total.slack, np.inf))
    return [undecided_unless_finite(total, model)]


def _in_first_part(call: Call, totals: np.ndarray) -> np.ndarray:
    parts = np.zeros(call.results[0].shape, totals.dtype)
    parts[0] = totals
    return parts


def _comparable(call: Call, parts: np.ndarray) -> list[np.ndarray]:
    """Each template cuts the sum up in a way of its own."""
    return [_in_first_part(call, parts.reshape(call.results[0].shape).sum(0, float).astype(parts.dtype)).ravel()]


@reference_of("depthwise_weights", part_of="convolution", comparable=_comparable)
def _weights(call: Call, model: ErrorModel, x: Bounded, grad: Bounded) -> list[Bounded]:
    slides = call.attr("slides")

    def correlated(x: np.ndarray, grad: np.ndarray) -> np.ndarray:
        padded, grad = _padded(x, slides), grad.reshape(*x.shape[:2], -1, *grad.shape[2:])
        totals = [np.einsum("ngihw,ngohw->goi", padded[places], grad) for _, places in _taps(slides)]
        total = np.stack(totals, -1).reshape(grad.shape[1] * grad.shape[2], -1)
        return (total.T if call.attr("channels_last") else total).reshape(call.results[0].shape[1:])

    depth = len(x.value) * math.prod(windows_of(slides))
    total = undecided_unless_finite(product(x, grad, float32, model, depth, correlated), model)
    return [total.moved(lambda values: _in_first_part(call, values))]
