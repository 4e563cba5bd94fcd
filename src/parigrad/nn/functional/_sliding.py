"""Checks the arguments that convolutions and pools share."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node
from parigrad.core.dtypes import FLOATS
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import Shape, as_integers
from parigrad.core.sizes import expect_at_least
from parigrad.graph.op import Node
from parigrad.graph.schema import check_dtype
from parigrad.library.windows.op import Slide, Slides

Sizes: TypeAlias = int | Sequence[int]


def each_axis(name: str, what: str, value: Any, rank: int, least: int = 1) -> Shape:
    """One number for each of `rank` axes, from that many or from one for all."""
    numbers = as_integers(value, f"{name}'s {what}")
    if len(numbers) not in (1, rank) or any(number < least for number in numbers):
        raise ArgumentError(
            f"{name}: {what} is {value!r}. Give one integer of {least} or more, or one for each of {rank}."
        )
    return numbers * (rank // len(numbers))


def check_images(name: str, x: Node, rank: int) -> None:
    if x.ndim not in (rank + 1, rank + 2) or 0 in x.shape[-rank:]:
        axes = ", ".join(["length"] if rank == 1 else ["depth", "height", "width"][-rank:])
        raise ShapeError(
            f"{name}: the input is {x.shape}. Give [batch, channels, {axes}] or [channels, {axes}], with some pixels."
        )


def floats(name: str, x: Array, rank: int) -> Node:
    node = as_node(x)
    check_dtype(name, node.dtype, FLOATS)
    check_images(name, node, rank)
    return node


def sliding(
    name: str, extents: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool = False
) -> Slides:
    rank, slides = len(extents), []
    options = zip(
        each_axis(name, "kernel_size", kernel, rank),
        each_axis(name, "stride", stride, rank),
        each_axis(name, "dilation", dilation, rank),
        each_axis(name, "padding", padding, rank, least=0),
        strict=True,
    )
    for extent, (taps, step, spacing, border) in zip(extents, options, strict=True):
        slide = Slide(taps, 0, step, spacing, border)
        expect_at_least(extent + 2 * border, slide.span + step)
        windows = (extent + 2 * border - slide.span + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (windows - 1) * step >= extent + border:  # No window starts in the padding at the end.
            windows -= 1
        if windows < 1:
            raise ShapeError(
                f"{name}: a window spans {slide.span} elements, but one of {extents} has {extent + 2 * border} with "
                "its padding. Use a smaller kernel or more padding."
            )
        slides.append(slide._replace(windows=windows))
    return tuple(slides)
