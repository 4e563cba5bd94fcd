"""A call of cuDNN: a convolution or one of its gradients, on whole arrays that are padded alike on both sides."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from parigrad.core.devices import Device
from parigrad.core.dtypes import HALF_FLOATS, DType, float32
from parigrad.core.shapes import Shape, contiguous_strides
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, define_lowered_op
from parigrad.graph.schema import BOOL, POSITIVE, SHAPE, check_type, one_of
from parigrad.ir.specs import Call
from parigrad.library.convolution.op import CONVOLUTION, TRANSPOSED_CONVOLUTION
from parigrad.library.windows.op import FOLD, SLIDES, Slide, Slides, taps_of, windows_of, windows_reference
from parigrad.ops.sources import placeholder

_MAX_ELEMENTS = (1 << 31) - 1
# From the array that a call makes to those that it reads. In a gradient, `results` holds their cotangent.
_OPERANDS = {"results": ("images", "weights"), "weights": ("images", "results"), "images": ("results", "weights")}


class Problem(NamedTuple):
    """The shapes are [batch, groups * in, *extents], [groups * out, in, *taps] and [batch, groups * out, *windows].

    cuDNN gets half floats channels last, as its tensor cores need them, and `float32` as it is shaped.
    """

    images: Shape
    weights: Shape
    results: Shape
    slides: Slides
    makes: str
    channels_last: bool  # Whether each is stored with its second axis last.
    dtype: DType

    @staticmethod
    def of(dtype: DType, batch: int, extents: Shape, channels: Shape, slides: Slides, makes: str) -> "Problem":
        groups, ins, outs = channels
        weights, results = (groups * outs, ins, *taps_of(slides)), (batch, groups * outs, *windows_of(slides))
        return Problem((batch, groups * ins, *extents), weights, results, slides, makes, dtype in HALF_FLOATS, dtype)

    @property
    def is_low_precision(self) -> bool:
        return self.dtype in HALF_FLOATS

    @property
    def groups(self) -> int:
        return self.images[1] // self.weights[1]

    @property
    def attrs(self) -> dict[str, Any]:
        """Those of its `library_convolution`."""
        channels = self.groups, self.weights[1], self.weights[0] // self.groups
        sizes = {"batch": self.images[0], "extents": self.images[2:], "channels": channels, "slides": self.slides}
        return sizes | {"makes": self.makes, "low_precision": self.is_low_precision}

    @property
    def operands(self) -> tuple[str, str]:
        return _OPERANDS[self.makes]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in (self.images, self.weights, self.results)]

    @property
    def is_supported(self) -> bool:
        fits = all(size <= _MAX_ELEMENTS for size in self.sizes)
        return self.dtype in (float32, *HALF_FLOATS) and len(self.slides) <= 3 and fits

    def stored(self, name: str) -> Shape:
        rows, channels, *extents = shape = getattr(self, name)
        return (rows, *extents, channels) if self.channels_last else shape

    def strides(self, name: str) -> Shape:
        first, *middle, last = strides = contiguous_strides(self.stored(name))
        return (first, last, *middle) if self.channels_last else strides


def as_stored(x: Node, channels_last: bool) -> Node:
    return x.permute(0, *range(2, x.ndim), 1) if channels_last else x


def as_recorded(x: Node, channels_last: bool) -> Node:
    return x.permute(0, x.ndim - 1, *range(1, x.ndim - 1)) if channels_last else x


def swapped(slides: Slides) -> Slides:
    """With taps and windows in each other's place."""
    return tuple(Slide(s.windows, s.taps, s.dilation, s.stride, s.before) for s in slides)


def _type(first: Node, second: Node, low_precision: bool, **attrs: Any) -> tuple[Shape, DType]:
    problem = Problem.of(first.dtype, **attrs)._replace(channels_last=low_precision)
    for name, operand in zip(problem.operands, (first, second), strict=True):
        check_type("library_convolution", name, operand, problem.stored(name), first.dtype)
    return problem.stored(problem.makes), first.dtype


def library_products(first: np.ndarray, second: np.ndarray, low_precision: bool, **attrs: Any) -> np.ndarray:
    if low_precision:
        made = library_products(np.moveaxis(first, -1, 1), np.moveaxis(second, -1, 1), False, **attrs)
        return np.moveaxis(made, 1, -1)
    problem, (groups, _, outs) = Problem.of(float32, **attrs), attrs["channels"]
    batch, slides, area = len(first), problem.slides, math.prod(problem.results[2:])
    if problem.makes == "images":
        columns = second.reshape(groups, outs, -1).mT @ first.reshape(batch, groups, outs, area)
        columns = columns.reshape(*problem.images[:2], *taps_of(slides), *windows_of(slides))
        assert FOLD.reference is not None
        return np.asarray(FOLD.reference(columns, slides, problem.images[2:]))
    columns = windows_reference(first, slides).reshape(batch, groups, -1, area)
    if problem.makes == "weights":
        return (second.reshape(batch, groups, outs, area) @ columns.mT).sum(0).reshape(problem.weights)
    return (second.reshape(groups, outs, -1) @ columns).reshape(problem.results)


# It `makes` one array of a `Problem` from the other two, all as they are stored. `channels` is (groups, in, out).
LIBRARY_CONVOLUTION = define_lowered_op(
    "library_convolution",
    "opaque",
    _type,
    operands="first second",
    attrs={
        "batch": POSITIVE,
        "extents": SHAPE,
        "channels": SHAPE,
        "slides": SLIDES,
        "makes": one_of(*_OPERANDS),
        "low_precision": BOOL,
    },
    reference=library_products,
)


def is_faster_in_cudnn(problem: Problem) -> bool:
    """It wins on large dense work with several taps, and loses on the rest. docs/benchmarks.md has the figures."""
    outs, ins, *taps = problem.weights
    is_dense = ins == problem.images[1] and ins % 8 == outs % 8 == 0 and math.prod(taps) > 1
    products = math.prod(problem.results) * ins * math.prod(taps)
    return is_dense and products >= 1 << 31 and (problem.is_low_precision or all(s.stride == 1 for s in problem.slides))


def as_problem(dtype: DType, attrs: Mapping[str, Any]) -> Problem:
    """From a `library_convolution`, with the two or three axes that cuDNN takes."""
    extents, slides = attrs["extents"], attrs["slides"]
    if len(slides) == 1:
        extents, slides = (1, *extents), (Slide(1, 1), *slides)
    return Problem.of(dtype, attrs["batch"], extents, attrs["channels"], slides, attrs["makes"])


def without_library(call: Call, device: Device) -> ClosedGraph:
    """A call as a plain convolution, for one that cuDNN refuses when it is loaded."""
    inputs = [placeholder(ArrayType(operand.shape, operand.dtype), device) for operand in call.operands]
    groups, slides, channels_last = call.attr("channels")[0], call.attr("slides"), call.attr("low_precision")
    first, second = (as_recorded(x, channels_last) for x in inputs)
    makes, spatial = call.attr("makes"), range(3, first.ndim + 1)

    def grouped(x: Node, axis: int) -> Node:
        return x.reshape((*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))

    if makes == "weights":
        x, grad = grouped(first, 1).permute(2, 1, 0, *spatial), grouped(second, 1).permute(1, 2, 0, *spatial)
        made = CONVOLUTION(x, grad, slides=swapped(slides)).permute(1, 2, 0, *spatial)
    elif makes == "images":
        made = TRANSPOSED_CONVOLUTION(
            grouped(first, 1), grouped(second, 0), slides=slides, extents=call.attr("extents")
        )
    else:
        made = CONVOLUTION(grouped(first, 1), grouped(second, 0), slides=slides)
    rows = call.results[0].shape[0]
    made = made.reshape((rows, math.prod(made.shape[:3]) // rows, *made.shape[3:]))
    return ClosedGraph(inputs, [as_stored(made, channels_last)])
