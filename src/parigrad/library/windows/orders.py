"""Images as lowering rules see them: with two axes of pixels, and with their channels first or last in memory."""

import math
from collections.abc import Iterable
from typing import Any

from parigrad.core.dtypes import HALF_FLOATS, float32
from parigrad.graph.op import Node
from parigrad.library.impl import needs_order
from parigrad.library.lowered import as_view, permuted, reshaped
from parigrad.library.lowering import Lowering
from parigrad.library.windows.op import Slide, Slides


def has_templates(node: Node, x: Node) -> bool:
    """Whether the kernels that hold tiles of windows in registers can take this op of `x`."""
    return (
        len(node.attrs["slides"]) <= 2 and x.dtype in (float32, *HALF_FLOATS) and not needs_order(node) and x.size > 0
    )


def as_planes(slides: Slides, *arrays: Node) -> tuple[Any, ...]:
    """The slides and the arrays, where windows along one axis become those of images with one row."""
    if len(slides) == 2:
        return slides, *arrays
    return (Slide(1, 1), *slides), *(reshaped(x, (*x.shape[:-1], 1, x.shape[-1])) for x in arrays)


def is_channels_last(x: Node) -> bool:
    """Whether in [batch, channels, ..., rows, columns] the channels lie closer together than the pixels."""
    shape, strides, _ = as_view(x)[1]
    steps = [abs(stride) for extent, stride in zip(shape[-2:], strides[-2:], strict=True) if extent > 1 and stride]
    return bool(steps) and shape[1] > 1 and 0 < strides[1] < steps[-1]


def _itself(x: Node) -> Node:
    return x


def in_order_of(lowering: Lowering, x: Node, axes: Iterable[int]) -> Node:
    """The same array, stored with these axes from the outermost to the innermost."""
    stored = lowering.stored(permuted(x, order := tuple(axes)), _itself)
    return permuted(reshaped(stored, tuple(x.shape[axis] for axis in order)), tuple(map(order.index, range(x.ndim))))


def as_batch(x: Node) -> Node:
    """From any number of axes before the pixels to [batch, channels, rows, columns]."""
    return reshaped(x, (math.prod(x.shape[:-3]), *(1, *x.shape)[-3:]))
