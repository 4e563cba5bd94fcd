"""Which convolutions go to cuDNN, and in the form that it takes: on whole arrays, padded alike on both sides."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from parigrad.core.devices import Device
from parigrad.core.dtypes import HALF_FLOATS, DType, float32
from parigrad.core.shapes import Shape
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, define_lowered_op
from parigrad.graph.schema import BOOL, SHAPE, check_type, misfit
from parigrad.ir.specs import Call
from parigrad.library.convolution.op import CONVOLUTION
from parigrad.library.impl import choose_impl
from parigrad.library.target import CUDNN, Target
from parigrad.library.windows.op import SLIDES, Slide, Slides, bordered, borders, taps_of, windows_of, windows_reference
from parigrad.ops.sources import placeholder

_MAX_ELEMENTS = (1 << 31) - 1


def _type(
    x: Node, other: Node, slides: Slides, channels: Shape, for_weights: bool, low_precision: bool
) -> tuple[Shape, DType]:
    groups, ins, outs = channels
    if x.ndim != 2 + len(slides) or x.shape[1] != groups * ins:
        raise misfit("library_convolution", (x, other), f"images [batch, {groups * ins}, ...] first")
    weights, results = (groups * outs, ins, *taps_of(slides)), (x.shape[0], groups * outs, *windows_of(slides))
    check_type("library_convolution", "other", other, results if for_weights else weights, x.dtype)
    return weights if for_weights else results, x.dtype


def library_products(
    x: np.ndarray, other: np.ndarray, slides: Slides, channels: Shape, for_weights: bool, low_precision: bool
) -> np.ndarray:
    (groups, ins, outs), batch, windows = channels, len(x), windows_of(slides)
    columns = windows_reference(x, slides).reshape(batch, groups, -1, math.prod(windows))
    if for_weights:
        return (other.reshape(batch, groups, outs, -1) @ columns.mT).sum(0).reshape(-1, ins, *taps_of(slides))
    return (other.reshape(groups, outs, -1) @ columns).reshape(batch, -1, *windows)


# With `channels` of (groups, in, out), images [batch, groups * in, *extents] by weights [groups * out, in, *taps] give
# results [batch, groups * out, *windows]; or, `for_weights`, images by the results' cotangent give the weights'.
# With `low_precision` the operands hold values of a half float, whatever their dtype, so tensor cores lose no bits.
LIBRARY_CONVOLUTION = define_lowered_op(
    "library_convolution",
    "opaque",
    _type,
    operands="x other",
    attrs={"slides": SLIDES, "channels": SHAPE, "for_weights": BOOL, "low_precision": BOOL},
    reference=library_products,
)


class Problem(NamedTuple):
    """The arrays are contiguous. cuDNN infers the groups from the channels of the images and of the weights."""

    images: Shape
    weights: Shape
    results: Shape
    slides: Slides
    dtype: DType
    for_weights: bool  # Whether it writes `weights`, from the cotangent in `results`.
    is_low_precision: bool  # Whether the values are half floats, even if they are stored in float32.

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in (self.images, self.weights, self.results)]

    @property
    def is_supported(self) -> bool:
        return self.dtype in (float32, *HALF_FLOATS) and len(self.slides) <= 3 and max(self.sizes) <= _MAX_ELEMENTS


def is_faster_in_cudnn(problem: Problem) -> bool:
    """It wins on large dense work with several taps, and loses on the rest. docs/benchmarks.md has the figures."""
    outs, ins, *taps = problem.weights
    is_dense = ins == problem.images[1] and ins % 8 == outs % 8 == 0 and math.prod(taps) > 1
    products = math.prod(problem.results) * ins * math.prod(taps)
    return is_dense and products >= 1 << 31 and (problem.is_low_precision or all(s.stride == 1 for s in problem.slides))


def as_problem(images: Shape, dtype: DType, attrs: Mapping[str, Any]) -> Problem:
    """From a `library_convolution`: the shape and dtype of its images, and its attrs."""
    (groups, ins, outs), slides = attrs["channels"], attrs["slides"]
    if len(slides) == 1:  # cuDNN takes two or three axes.
        slides, images = (Slide(1, 1), *slides), (*images[:2], 1, images[2])
    weights, results = (groups * outs, ins, *taps_of(slides)), (images[0], groups * outs, *windows_of(slides))
    return Problem(images, weights, results, slides, dtype, attrs["for_weights"], attrs["low_precision"])


def suits_cudnn(node: Node, target: Target) -> bool:
    problem = as_problem(node.inputs[0].shape, node.inputs[0].dtype, node.attrs)
    return problem.is_supported and is_faster_in_cudnn(problem)


def without_library(call: Call, device: Device) -> ClosedGraph:
    """A call as a plain convolution, for one that cuDNN refuses when it is loaded."""
    inputs = [placeholder(ArrayType(operand.shape, operand.dtype), device) for operand in call.operands]
    (images, other), (groups, ins, outs), slides = inputs, call.attr("channels"), call.attr("slides")
    x, spatial = images.reshape((images.shape[0], groups, ins, *images.shape[2:])), range(3, images.ndim + 1)
    if call.attr("for_weights"):
        grad = other.reshape((other.shape[0], groups, outs, *other.shape[2:]))
        swapped = CONVOLUTION(x.permute(2, 1, 0, *spatial), grad.permute(1, 2, 0, *spatial), slides=_swapped(slides))
        made = swapped.permute(1, 2, 0, *spatial)
    else:
        made = CONVOLUTION(x, other.reshape((groups, outs, *other.shape[1:])), slides=slides)
    return ClosedGraph(inputs, [made.reshape(call.results[0].shape)])


def _swapped(slides: Slides) -> Slides:
    """With taps and windows in each other's place."""
    return tuple(Slide(s.windows, s.taps, s.dilation, s.stride, s.before) for s in slides)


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
    if CUDNN not in target.libraries:
        return None
    spatial = range(3, x.ndim)
    # Any convolution is the weights' gradient of another, with taps and windows swapped. A library is tuned for few
    # taps, so it gets the form that has fewer.
    if for_weights := math.prod(taps_of(slides)) > math.prod(windows_of(slides)):
        x, weight = x.permute(2, 1, 0, *spatial), weight.permute(2, 0, 1, *spatial)
        slides = _swapped(slides)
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
        low_precision=x.dtype in HALF_FLOATS,
    )
    if choose_impl(made, target) is None:
        return None
    if for_weights:
        return made.reshape((groups, outs, ins, *taps_of(slides))).permute(2, 0, 1, *spatial)
    return made.reshape((batch, groups, outs, *windows_of(slides)))
