"""Functions that repeat, roll and pad arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.masks import read_extent
from parigrad.arrays.operands import as_node, converted, host_values
from parigrad.core.dtypes import int64, is_integer
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.shapes import Axes, as_axis, as_integer, as_integers, as_shape, ceil_div, replaced
from parigrad.core.sizes import expect_at_least, is_sized
from parigrad.core.symbols import as_size
from parigrad.core.trees import flatten, unflatten
from parigrad.graph.op import Node
from parigrad.library.cumulative.op import cumulative
from parigrad.library.sort.op import SEARCHSORTED
from parigrad.ops.elementwise import WHERE
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import iota
from parigrad.ops.views import concat, flipped
from parigrad.runtime.evaluate import upload

__all__ = ["pad", "repeat", "roll", "tile"]

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def repeated(node: Node, axis: int, whole: int = 1, each: int = 1) -> Node:
    """With each element `each` times, and all of that `whole` times."""
    extent = node.shape[axis]
    spread = node.reshape(replaced(node.shape, axis, 1, extent, 1))
    spread = spread.broadcast_to(as_shape(replaced(node.shape, axis, whole, extent, each)))
    return spread.reshape(replaced(node.shape, axis, whole * extent * each))


def _check_counts(counts: Node | np.ndarray, extent: int) -> None:
    if counts.size and not is_integer(counts.dtype):
        raise DTypeError(f"repeat: the counts must be integers, not {counts.dtype}. Cast them with astype.")
    if counts.shape not in ((), (1,), (extent,)):
        raise ShapeError(f"repeat: counts of shape {counts.shape} do not fit the axis. Give 1 count, or {extent}.")


def _check_least(count: int) -> None:
    if count < 0:
        raise ArgumentError(f"repeat: cannot repeat {count} times. Use counts of 0 or more.")


def repeat(x: Array, repeats: Any, /, axis: int | None = None) -> Array:
    """Counts held in an `Array` decide the shape, so they are evaluated at the call."""
    node = as_node(x)
    node, axis = (node.reshape((node.size,)), 0) if axis is None else (node, as_axis(axis, node.ndim))
    extent = node.shape[axis]
    if is_sized(repeats := as_size(repeats)):
        _check_least(repeats)
        return Array(repeated(node, axis, each=repeats))
    counts = repeats._value if isinstance(repeats, Array) else host_values(repeats)
    _check_counts(counts, extent)
    if not isinstance(counts, Node) and counts.size == 1:
        _check_least(counts.item())
        return Array(repeated(node, axis, each=counts.item()))
    if isinstance(counts, Node):
        wide = counts.astype(int64).broadcast_to((extent,))
        total = read_extent("repeat", WHERE(wide.reduce("min") < 0, wide.reduce("min"), wide.sum())) if extent else 0
    else:
        wide = upload(counts.astype(int64), node.device)
        total = min(int(counts.min(initial=0)), 0) or sum(counts.tolist())
    _check_least(total)
    places = iota(as_shape(replaced(node.shape, axis, total))[axis], node.device)
    # The minimum keeps reads in range even if the sum has wrapped.
    sources = SEARCHSORTED(cumulative(wide, "sum", 0), places, right=True).minimum(extent - 1)
    return Array(TAKE(node, sources, axis=axis))


def tile(x: Array, repetitions: int | Sequence[int], /) -> Array:
    node, counts = as_node(x), as_integers(repetitions, "tile's repetitions")
    if any(count < 0 for count in counts):
        raise ArgumentError(f"tile: cannot repeat {counts} times. Use counts of 0 or more.")
    shape, counts = (1,) * (len(counts) - node.ndim) + node.shape, (1,) * (node.ndim - len(counts)) + counts
    pairs = list(zip(counts, shape, strict=True))
    spread = node.reshape(tuple(n for extent in shape for n in (1, extent)))
    return Array(spread.broadcast_to(as_shape(sum(pairs, ()))).reshape(tuple(map(math.prod, pairs))))


def roll(x: Array, /, shift: int | Sequence[int], axis: Axes = None) -> Array:
    node = as_node(x)
    if axis is None:
        return roll(Array(node.reshape((node.size,))), shift, 0).reshape(node.shape)
    shifts, axes = as_integers(shift, "roll's shift"), [as_axis(n, node.ndim) for n in as_integers(axis, "axis")]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll: shifts {shifts} do not fit axes {axis}. Give one shift, or one for each axis.")
    count = len(axes) if len(shifts) == 1 else len(shifts)
    for steps, along in zip((shifts * count)[:count], (axes * count)[:count], strict=True):
        extent = node.shape[along]
        # Without `%` where it can be, the parts' lengths stay plain formulas of a run-time size.
        if node.size and (moved := steps + extent * (steps < 0) if -extent <= steps < extent else steps % extent):
            node = concat([node.slice(along, extent - moved, moved), node.slice(along, 0, extent - moved)], along)
    return Array(node)


def _continuation(node: Node, axis: int, width: int, mode: str) -> Node:
    """The `width` elements that follow the last."""
    extent = node.shape[axis]
    if not width:
        return node.slice(axis, 0, 0)
    if mode == "edge" or extent == 1:
        return node.slice(axis, extent - 1, 1).broadcast_to(replaced(node.shape, axis, width))
    skipped = int(mode == "reflect")
    period = node if mode == "wrap" else flipped(node, axis).slice(axis, skipped, extent - skipped)
    if width > period.shape[axis]:
        if mode != "wrap":
            period = concat([period, node.slice(axis, skipped, extent - skipped)], axis)
        period = repeated(period, axis, whole=ceil_div(width, period.shape[axis]))
    return period.slice(axis, 0, width)


def _pad_widths(pad_width: Any, rank: int) -> list[list[int]]:
    leaves, structure = flatten(pad_width)
    if is_sized(*(leaves := list(map(as_size, leaves)))) and all(
        as_integer(width, "a width of pad") >= 0 for width in leaves
    ):
        return [[leaves[n] for n in pair] for pair in _pad_widths(unflatten(structure, range(len(leaves))), rank)]
    widths = host_values(pad_width)
    if widths.size and (not is_integer(widths.dtype) or widths.min() < 0):
        raise ArgumentError(f"pad: cannot pad by {pad_width}. Use integers of 0 or more, and slices to crop.")
    try:
        return np.broadcast_to(widths, (rank, 2)).tolist() if rank else []
    except ValueError:
        raise ShapeError(
            f"pad: widths {pad_width} do not fit {rank} axes. Give one width, (before, after), or a pair for each axis."
        ) from None


def pad(x: Array, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    """`pad_width` and `constant_values` are each one number, `(before, after)`, or such a pair for each axis."""
    if mode not in _PAD_MODES:
        raise ArgumentError(f"pad: the mode {mode!r} is unknown. Use one of: {', '.join(_PAD_MODES)}.")
    if mode != "constant" and not (type(constant_values) is int and constant_values == 0):
        raise ArgumentError(f"pad: the mode {mode!r} takes no constant_values. Leave them out, or use mode='constant'.")
    node = as_node(x)
    fills = converted(constant_values, node.dtype, node.device)
    for axis, widths in enumerate(_pad_widths(pad_width, node.ndim)):
        for width in widths:  # A graph may then be run with a width of 0 too.
            expect_at_least(width, 1)
        if (mode != "constant" or not is_sized(*widths)) and not any(widths):
            continue
        if mode == "constant":
            pair = fills.broadcast_to((node.ndim, 2)).slice(0, axis, 1)
            left, right = (
                (pair.slice(1, side, 1).reshape(()) if fills.ndim else fills).broadcast_to(
                    as_shape(replaced(node.shape, axis, width))
                )
                for side, width in enumerate(widths)
            )
        elif node.shape[axis]:
            left = flipped(_continuation(flipped(node, axis), axis, widths[0], mode), axis)
            right = _continuation(node, axis, widths[1], mode)
        else:
            raise ShapeError(f"pad: axis {axis} of {node.shape} has no element to repeat. Use mode='constant'.")
        node = concat([left, node, right], axis)
    return Array(node)
