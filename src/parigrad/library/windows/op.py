"""Sliding windows over the last axes of an array, and their adjoint, which adds them back."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, Scalar, int32, int64, widened
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape, ceil_div
from parigrad.core.sizes import Size, is_same, is_sized, maximum
from parigrad.graph.op import OPS, Node, Op, define_op
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import FLOAT, SHAPE, Attr, SizeParts, check_dtype
from parigrad.ops.batch_rules import unchanged
from parigrad.ops.elementwise import WHERE
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import iota
from parigrad.ops.views import pad


class Slide(NamedTuple):
    """Along one axis, tap `t` of window `w` is element `w * stride + t * dilation - before`, or else padding."""

    taps: int
    windows: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def after(self, extent: int) -> int:
        """The padding that the last window needs, which is negative if it stops short of the end."""
        return (self.windows - 1) * self.stride + self.span - self.before - extent

    def places(self) -> np.ndarray:
        """[taps, windows]"""
        return np.add.outer(np.arange(self.taps) * self.dilation, np.arange(self.windows) * self.stride) - self.before


Slides: TypeAlias = tuple[Slide, ...]


def _is_slide(slide: object) -> bool:
    if type(slide) is not Slide or not all(type(number) in (int, Size) for number in slide):
        return False
    return all(1 <= number < 1 << 62 for number in slide[:4]) and abs(slide.before) < 1 << 62


def _split_slides(slides: Slides) -> tuple[list[int], tuple[Shape, ...]]:
    """The taps change with the extents too, in the derivative of a convolution's weights."""
    rest = [slide[3:] if _is_global(slide) else slide[2:] for slide in slides]
    return [count for slide in slides for count in slide[:2]], tuple(rest)


def _is_global(slide: Slide) -> bool:
    """As in a pool over a whole axis, whose stride follows its taps."""
    return is_same(slide.windows, 1) and is_same(slide.stride, slide.taps)


def _join_slides(slides: Slides, sizes: Sequence[int]) -> Slides:
    return tuple(
        slide._replace(taps=taps, windows=windows, stride=taps if _is_global(slide) else slide.stride)
        for slide, taps, windows in zip(slides, sizes[::2], sizes[1::2], strict=True)
    )


SLIDES = Attr(
    "one or more of (taps, windows, stride, dilation, before), in which all but the last are positive",
    lambda slides: type(slides) is tuple and slides and all(map(_is_slide, slides)),
    decode=lambda slides: tuple(map(Slide._make, slides)),
    sizes=SizeParts(_split_slides, _join_slides),
)


def taps_of(slides: Slides) -> Shape:
    return tuple(slide.taps for slide in slides)


def windows_of(slides: Slides) -> Shape:
    return tuple(slide.windows for slide in slides)


def borders(shape: Shape, slides: Slides) -> tuple[tuple[int, int], ...]:
    """The padding before and after each of the last axes."""
    extents = shape[-len(slides) :]
    return tuple(
        (maximum(slide.before, 0), maximum(slide.after(n), 0)) for slide, n in zip(slides, extents, strict=True)
    )


def leading_axes(op: str, x: Node, last: Shape) -> Shape:
    """The shape of `x` before its `last` axes, which it must have."""
    check_dtype(op, x.dtype, FLOATS)
    if x.shape[-len(last) :] != last:
        raise ShapeError(f"{op}: for these windows, the shape {x.shape} must end in {last}.")
    return x.shape[: -len(last)]


def check_extents(op: str, extents: Shape, slides: Slides) -> None:
    if len(extents) != len(slides) or 0 in extents:
        raise ShapeError(f"{op}: windows slide along {len(slides)} axes, none of them empty, and not along {extents}.")


def check_reach(op: str, extents: Shape, slides: Slides, most: int = 1 << 40) -> None:
    """Kernels work on a padded copy of each plane, and their indices must be able to count it."""
    reaches = [n + abs(s.before) + maximum(s.after(n), 0) for s, n in zip(slides, extents[-len(slides) :], strict=True)]
    if math.prod(reaches) > most or any(slide.stride > most or slide.dilation > most for slide in slides):
        raise ShapeError(f"{op}: with its padding, a plane has over {most} elements. Use smaller windows or strides.")


def _windows_type(x: Node, slides: Slides, fill: Scalar = 0) -> tuple[Shape, DType]:
    check_extents("windows", extents := x.shape[-len(slides) :], slides)
    return (*leading_axes("windows", x, extents), *taps_of(slides), *windows_of(slides)), x.dtype


def _fold_type(x: Node, slides: Slides, extents: Shape) -> tuple[Shape, DType]:
    check_extents("fold", extents, slides)
    return leading_axes("fold", x, taps_of(slides) + windows_of(slides)) + extents, x.dtype


def bordered(x: Node, widths: tuple[tuple[int, int], ...], fill: Scalar) -> Node:
    """A width after the end that is a run-time size is rounded up, since widths of 0 and 1 would take guards."""
    for axis, (before, after) in enumerate(widths, x.ndim - len(widths)):
        if is_sized(after):
            after = next(width for bit in range(62) if after <= (width := (before + 1) << bit))
        x = pad(x, axis, before, after, fill)
    return x


def spread(table: Node, axis: int, rank: int) -> Node:
    """A table [a, b] for one axis, shaped to broadcast against [a of each axis, b of each axis]."""
    return table.reshape(tuple(n if other == axis else 1 for n in table.shape for other in range(rank)))


def flat_places(shape: Shape, slides: Slides) -> tuple[np.ndarray, np.ndarray]:
    """For [*taps, *windows], the flat place among the last axes, and whether it is inside them."""
    rank, flat, inside = len(slides), np.array(0), np.array(True)
    for axis, (slide, extent) in enumerate(zip(slides, shape[-rank:], strict=True)):
        places = np.expand_dims(slide.places(), [n for n in range(2 * rank) if n % rank != axis])
        flat, inside = flat * extent + places, inside & (places >= 0) & (places < extent)
    return flat, inside


def windows_reference(x: np.ndarray, slides: Slides, fill: Scalar = 0) -> np.ndarray:
    flat, inside = flat_places(x.shape, slides)
    planes = x.reshape((*x.shape[: -len(slides)], math.prod(x.shape[-len(slides) :])))
    return np.where(inside, planes[..., flat * inside], x.dtype.type(fill))


def _windows_decomposition(x: Node, slides: Slides, fill: Scalar = 0) -> Node:
    first = x.ndim - len(slides)
    x = bordered(x, borders(x.shape, slides), fill)
    for axis, slide in reversed(list(enumerate(slides, first))):
        taps = iota(slide.taps, x.device).reshape((slide.taps, 1)) * slide.dilation
        x = TAKE(x, taps + iota(slide.windows, x.device) * slide.stride + maximum(-slide.before, 0), axis=axis)
    return x.permute(*range(first), *range(first, x.ndim, 2), *range(first + 1, x.ndim, 2))


class Cover(NamedTuple):
    """Tables [*candidates, *extents] of the windows that may hold each element, and at which tap. Both are flat."""

    window: Node
    tap: Node
    holds: Node


def covering(x: Node, slides: Slides, extents: Shape) -> Cover:
    rank, divide = len(slides), OPS["floor_divide"]
    dtype = int32 if math.prod(taps_of(slides) + windows_of(slides)) + math.prod(extents) < 2**30 else int64
    window = tap = iota(1, x.device, dtype)
    holds = []
    for axis, (slide, extent) in enumerate(zip(slides, extents, strict=True)):
        count = min(slide.taps, slide.windows, ceil_div(slide.span, slide.stride))
        place, candidate = (
            iota(extent, x.device, dtype) + slide.before,
            iota(count, x.device, dtype).reshape((count, 1)),
        )
        if count == slide.taps:
            here = divide(place - candidate * slide.dilation, slide.stride)
        else:
            here = divide(place, slide.stride).minimum(slide.windows - 1) - candidate
        kept = here.maximum(0).minimum(slide.windows - 1)
        at = divide(place - kept * slide.stride, slide.dilation).maximum(0).minimum(slide.taps - 1)
        fits = kept.equals(here) & (kept * slide.stride + at * slide.dilation).equals(place)
        holds.append(spread(fits & at.equals(candidate) if count == slide.taps else fits, axis, rank))
        window, tap = window * slide.windows + spread(kept, axis, rank), tap * slide.taps + spread(at, axis, rank)
    return Cover(window, tap, functools.reduce(operator.and_, holds))


def _fold_decomposition(x: Node, slides: Slides, extents: Shape) -> Node:
    """Each element gathers from the few windows that hold it, so nothing is scattered."""
    first, cover = x.ndim - 2 * len(slides), covering(x, slides, extents)
    places = (cover.tap * math.prod(windows_of(slides)) + cover.window).astype(int64)
    taken = TAKE(x.reshape((*x.shape[:first], math.prod(x.shape[first:]))), places, axis=first)
    return WHERE(cover.holds, taken, 0).sum(range(first, first + len(slides)))


def _fold_reference(x: np.ndarray, slides: Slides, extents: Shape) -> np.ndarray:
    (flat, inside), leading = flat_places(extents, slides), x.shape[: -2 * len(slides)]
    planes = np.zeros((*leading, math.prod(extents)), x.dtype)
    np.add.at(planes, (..., flat[inside]), x[..., inside])  # type: ignore[arg-type]
    return planes.reshape(leading + extents)


SAMPLE_SLIDES = (Slide(3, 3, stride=2, before=1), Slide(2, 6, dilation=2, before=1))  # Of 5 x 6 elements.

# [..., *extents] to [..., *taps, *windows]. It is a strided view of the padded array, so the windows are not stored.
WINDOWS: Op = define_op(
    "windows",
    "composite",
    _windows_type,
    operands="x",
    attrs={"slides": SLIDES, "fill": FLOAT.optional(0)},
    check=lambda x, slides, fill=0: check_reach("windows", x.shape, slides),
    reference=windows_reference,
    vjp=lambda grad, out, x, slides, fill=0: (FOLD(grad, slides=slides, extents=x.shape[-len(slides) :]),),
    decomposition=_windows_decomposition,
    batch=unchanged("windows"),
    dtypes=FLOATS,
    samples=[sample(values(2, 5, 6), slides=SAMPLE_SLIDES)],
)
# The sum of each window, in float32 or wider.
WINDOW_SUM = define_op(
    "window_sum",
    "composite",
    lambda x, slides: (_windows_type(x, slides)[0][: -2 * len(slides)] + windows_of(slides), widened(x.dtype)),
    operands="x",
    attrs={"slides": SLIDES},
    check=lambda x, slides: check_reach("windows", x.shape, slides),
    decomposition=lambda x, slides: WINDOWS(x.wide(), slides=slides).sum(range(x.ndim - len(slides), x.ndim)),
    dtypes=FLOATS,
    is_stored=False,
)
FOLD: Op = define_op(
    "fold",
    "composite",
    _fold_type,
    operands="x",
    attrs={"slides": SLIDES, "extents": SHAPE},
    check=lambda x, slides, extents: check_reach("fold", extents, slides),
    reference=_fold_reference,
    vjp=lambda grad, out, x, slides, extents: (WINDOWS(grad, slides=slides),),
    decomposition=_fold_decomposition,
    batch=unchanged("fold"),
    dtypes=FLOATS,
    samples=[sample(values(2, 3, 2, 3, 6), slides=SAMPLE_SLIDES, extents=(5, 6))],
    accuracy="accumulated",
)
