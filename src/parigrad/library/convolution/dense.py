"""Restates a convolution, or one of its two gradients, for the vendor's libraries: as a matmul, or a call of cuDNN."""

import itertools
import math
from typing import NamedTuple

from parigrad.core.dtypes import DType
from parigrad.core.shapes import Shape, ceil_div, round_up
from parigrad.core.sizes import maximum
from parigrad.graph.op import Node
from parigrad.library.convolution import vendor
from parigrad.library.convolution.op import TRANSPOSED_CONVOLUTION
from parigrad.library.convolution.vendor import LIBRARY_CONVOLUTION, Problem, as_recorded, as_stored, swapped
from parigrad.library.lowering import Lowering
from parigrad.library.matmul.op import MATMUL
from parigrad.library.target import CUDNN
from parigrad.library.windows.op import Slide, bordered, taps_of, windows_of
from parigrad.ops.elementwise import COPY
from parigrad.ops.views import PERMUTE

_VECTOR = 8  # Tensor cores load 16 bytes of channels at a time.
_MAX_TAPS = 256


def _resized(x: Node, starts: Shape, shape: Shape) -> Node:
    """The part of this shape that begins at `starts`, with zeros where it lies outside."""
    sides = list(zip(starts, shape, x.shape, strict=True))
    x = bordered(x, tuple((max(-start, 0), maximum(start + new - old, 0)) for start, new, old in sides), 0)
    for axis, (start, extent, _) in enumerate(sides):
        x = x.slice(axis, max(start, 0), extent)
    return x


class _Arrangement(NamedTuple):
    """How an array [rows, channels, *extents] becomes an operand.

    It is padded or cropped to `shape` from `starts`. Each block of pixels then becomes the channels of one pixel, which
    is known as space to depth, and zeros bring their number up to `channels`.
    """

    starts: Shape
    shape: Shape
    blocks: Shape
    channels: int

    @property
    def arranged(self) -> Shape:
        return self.shape[0], self.channels, *(n // m for n, m in zip(self.shape[2:], self.blocks, strict=True))

    def apply(self, x: Node) -> Node:
        x, (rows, _, *extents) = _resized(x, self.starts, self.shape), self.arranged
        if (area := math.prod(self.blocks)) > 1:
            x = x.reshape((*x.shape[:2], *itertools.chain(*zip(extents, self.blocks, strict=True))))
            x = x.permute(0, *range(3, x.ndim, 2), 1, *range(2, x.ndim, 2))
            x = x.reshape((rows, area * self.shape[1], *extents))
        return _resized(x, (0,) * x.ndim, self.arranged)

    def adjoint(self, x: Node, shape: Shape) -> Node:
        (rows, _, *extents), rank = x.shape, len(self.blocks)
        x = x.slice(1, 0, math.prod(self.blocks) * self.shape[1])
        if math.prod(self.blocks) > 1:
            x = x.reshape((rows, *self.blocks, self.shape[1], *extents))
            x = x.permute(0, rank + 1, *(axis for n in range(1, rank + 1) for axis in (rank + 1 + n, n)))
        return _resized(x.reshape(self.shape), tuple(-start for start in self.starts), shape)


def _restated(problem: Problem) -> tuple[Problem, dict[str, _Arrangement]]:
    """A library pads both sides alike and takes every window that fits, and its tensor cores need whole vectors."""
    (batch, channels, *extents), (outs, ins, *_), slides = problem.images, problem.weights, problem.slides
    is_dense, ones = problem.channels_last and ins == channels, (1,) * len(slides)
    # With few channels, as in a network's first layer, most of each vector would be zeros.
    blocks = tuple(s.stride if is_dense and ins < _VECTOR and s.dilation == 1 and s.taps > 1 else 1 for s in slides)
    starts, area = [0] * len(slides), math.prod(blocks)
    slides = tuple(s._replace(taps=round_up(s.taps, block)) for s, block in zip(slides, blocks, strict=True))
    taps, pairs = taps_of(slides), zip(slides, extents, strict=True)
    if area > 1 or not all(0 <= s.before < s.span and 0 <= s.before - s.after(n) < s.stride for s, n in pairs):
        starts, extents = [-s.before for s in slides], [(s.windows - 1) * s.stride + s.span for s in slides]
        slides = tuple(
            Slide(ceil_div(s.taps, block), s.windows, s.stride // block, s.dilation)
            for s, block in zip(slides, blocks, strict=True)
        )
    wide_channels, wide_ins, wide_outs = channels * area, ins * area, outs
    if is_dense and not _is_pointwise(slides):
        wide_channels = wide_ins = round_up(wide_ins, _VECTOR)
        wide_outs = round_up(outs, _VECTOR)
    origin = (0,) * len(problem.images)
    forms = {
        "images": _Arrangement((0, 0, *starts), (batch, channels, *extents), blocks, wide_channels),
        "weights": _Arrangement(origin, (wide_outs, ins, *taps), blocks, wide_ins),
        "results": _Arrangement(origin, problem.results, ones, wide_outs),
    }
    images, weights, results = (form.arranged for form in forms.values())
    return problem._replace(images=images, weights=weights, results=results, slides=slides), forms


def _is_pointwise(slides: tuple[Slide, ...]) -> bool:
    return all(slide.taps == slide.stride == 1 for slide in slides)


def _is_matmul(problem: Problem) -> bool:
    return problem.channels_last and _is_pointwise(problem.slides) and problem.groups == 1


def _as_operand(x: Node, form: _Arrangement, channels_last: bool) -> Node:
    return as_stored(form.apply(x), channels_last)


def _computed(problem: Problem, dtype: DType, first: Node, second: Node) -> Node:
    """From the operands as they are stored. cuDNN's results have their dtype, so a bias is added after rounding."""
    if not _is_matmul(problem):
        return as_recorded(LIBRARY_CONVOLUTION(first, second, **problem.attrs), problem.channels_last).astype(dtype)
    a, b = (x.reshape((math.prod(x.shape[:-1]), x.shape[-1])) for x in (first, second))
    a, b = {"results": (a, b.transposed()), "images": (a, b), "weights": (b.transposed(), a)}[problem.makes]
    product = MATMUL(a, b, **({} if dtype is a.dtype else {"wide": True}))
    rows, channels, *extents = getattr(problem, problem.makes)
    return as_recorded(product.reshape((rows, *extents, channels)), channels_last=True)


def _is_for_weights(node: Node) -> bool:
    """Any convolution is the weights' gradient of another, with taps and windows swapped. A library wants few taps."""
    x, slides = node.inputs[0], node.attrs["slides"]
    is_derived = x.op is PERMUTE and x.attrs["axes"][:3] == (2, 1, 0)
    return is_derived or _MAX_TAPS < math.prod(taps_of(slides)) > math.prod(windows_of(slides))


def _problem_of(node: Node) -> Problem:
    (x, weight), slides = node.inputs, node.attrs["slides"]
    if node.op is TRANSPOSED_CONVOLUTION:
        makes, (batch, groups, ins, *extents), outs = "images", node.shape, x.shape[2]
    elif _is_for_weights(node):
        makes, (ins, groups, batch, *extents), outs, slides = "weights", x.shape, weight.shape[1], swapped(slides)
    else:
        makes, (batch, groups, ins, *extents), outs = "results", x.shape, weight.shape[1]
    return Problem.of(x.dtype, batch, tuple(extents), (groups, ins, outs), slides, makes)


def _chosen(problem: Problem, lowering: Lowering) -> Problem | None:
    """Our own kernels store channels first, so in a network that has them last, even small work is better off here."""
    if lowering.channels_last and _is_matmul(_restated(last := problem._replace(channels_last=True))[0]):
        return last
    if CUDNN not in lowering.target.libraries or not (problem.is_low_precision or problem.makes != "images"):
        return None
    if lowering.channels_last and problem.is_low_precision:
        outs, ins = problem.weights[0] // problem.groups, problem.weights[1]
        return problem if problem.groups == 1 or ins % _VECTOR == outs % _VECTOR == 0 else None
    return problem if vendor.is_faster_in_cudnn(problem) else None


def by_library(lowering: Lowering, node: Node, x: Node, weight: Node) -> Node | None:
    """A `convolution` or a `transposed_convolution`, if the target's libraries want it."""
    if not lowering.target.libraries or node.exact or not x.size:
        return None
    if (given := _chosen(_problem_of(node), lowering)) is None:
        return None
    problem, forms = _restated(given)
    if not problem.is_supported:
        return None
    makes, spatial = problem.makes, range(3, x.ndim)

    def ungrouped(*operands: Node) -> tuple[Node, ...]:
        if makes == "weights":
            operands = operands[0].permute(2, 1, 0, *spatial), operands[1].permute(2, 0, 1, *spatial)
        return tuple(x.reshape(getattr(given, name)) for x, name in zip(operands, given.operands, strict=True))

    def define(*operands: Node) -> Node:
        made = forms[makes].adjoint(_computed(problem, node.dtype, *operands), getattr(given, makes))
        if makes != "weights":
            return made.reshape(node.shape)
        if problem.channels_last and math.prod(given.weights[2:]) > 1:
            made = COPY(made)  # Or else the optimizer's update would take this order, which its state does not have.
        return made.reshape((*weight.shape[:2], *made.shape[1:])).permute(2, 0, 1, *spatial)

    plain = lowering.inline([x, weight], ungrouped)
    assert isinstance(plain, tuple)
    pairs = zip(plain, given.operands, strict=True)
    made = lowering.inline(
        [lowering.stored(x, _as_operand, forms[name], given.channels_last) for x, name in pairs], define
    )
    assert isinstance(made, Node)
    return made
