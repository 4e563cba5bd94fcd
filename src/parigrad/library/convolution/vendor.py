"""Restates a convolution as a vendor's library takes it: on whole arrays, with the same padding on both sides."""

import math

import numpy as np

from parigrad.core.dtypes import HALF_FLOATS, DType
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, Op
from parigrad.library.target import Target
from parigrad.library.windows.op import Slide, Slides, bordered, borders, taps_of, windows_of, windows_reference


def _type(
    x: Node, other: Node, slides: Slides, channels: Shape, for_weights: bool, narrow: bool
) -> tuple[Shape, DType]:
    groups, ins, outs = channels
    shape = (groups * outs, ins, *taps_of(slides)) if for_weights else (x.shape[0], groups * outs, *windows_of(slides))
    return shape, x.dtype


def library_products(
    x: np.ndarray, other: np.ndarray, slides: Slides, channels: Shape, for_weights: bool, narrow: bool
) -> np.ndarray:
    (groups, ins, outs), batch, windows = channels, len(x), windows_of(slides)
    columns = windows_reference(x, slides).reshape(batch, groups, -1, math.prod(windows))
    if for_weights:
        return (other.reshape(batch, groups, outs, -1) @ columns.mT).sum(0).reshape(-1, ins, *taps_of(slides))
    return (other.reshape(groups, outs, -1) @ columns).reshape(batch, -1, *windows)


# With `channels` of (groups, in, out), images [batch, groups * in, *extents] by weights [groups * out, in, *taps] give
# results [batch, groups * out, *windows]; or, `for_weights`, images by the results' cotangent give the weights'.
# `narrow` says that the operands hold values of a half float, whatever their dtype, so tensor cores lose no bits.
LIBRARY_CONVOLUTION = Op("library_convolution", "opaque", _type, library_products)


def _evenly_padded(x: Node, slides: Slides) -> tuple[Node, Slides]:
    """A library pads both sides alike and takes every window that fits. For other windows we pad and crop."""
    pairs = zip(slides, x.shape[-len(slides) :], strict=True)
    if all(0 <= s.before < s.span and 0 <= s.before - s.after(extent) < s.stride for s, extent in pairs):
        return x, slides
    x = bordered(x, borders(x.shape, slides), 0)
    for axis, slide in enumerate(slides, x.ndim - len(slides)):
        x = x.slice(axis, max(-slide.before, 0), (slide.windows - 1) * slide.stride + slide.span)
    return x, tuple(slide._replace(before=0) for slide in slides)


def by_library(x: Node, weight: Node, slides: Slides, dtype: DType, target: Target) -> Node | None:
    """The convolution, if the target's library wants it."""
    if target.gpu is None:
        return None
    spatial = range(3, x.ndim)
    # Any convolution is the weights' gradient of another, with taps and windows swapped. A library is tuned for few
    # taps, so it gets the form that has fewer.
    if for_weights := math.prod(taps_of(slides)) > math.prod(windows_of(slides)):
        x, weight = x.permute(2, 1, 0, *spatial), weight.permute(2, 0, 1, *spatial)
        slides = tuple(Slide(s.windows, s.taps, s.dilation, s.stride, s.before) for s in slides)
    (batch, groups, ins), outs = x.shape[:3], weight.shape[2 if for_weights else 1]
    x, slides = _evenly_padded(x, slides)
    leading = (batch, groups * outs) if for_weights else (groups * outs, ins)
    # cuDNN's results have its operands' dtype, so for unrounded ones those are widened.
    made = LIBRARY_CONVOLUTION(
        x.astype(dtype).reshape((batch, groups * ins, *x.shape[3:])),
        weight.astype(dtype).reshape((*leading, *weight.shape[3:])),
        slides=slides,
        channels=(groups, ins, outs),
        for_weights=for_weights,
        narrow=x.dtype in HALF_FLOATS,
    )
    if not target.supports(made):
        return None
    if for_weights:
        return made.reshape((groups, outs, ins, *taps_of(slides))).permute(2, 0, 1, *spatial)
    return made.reshape((batch, groups, outs, *windows_of(slides)))
