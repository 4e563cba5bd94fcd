"""Functions that rearrange, join and split arrays."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.joins import joined
from parigrad.arrays.operands import as_node, device_among, promoted
from parigrad.arrays.writes import view_of
from parigrad.core import shapes
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.ranges import length_of, sliced
from parigrad.core.shapes import Axes, Shape, as_axes, as_axis, as_integers, as_shape
from parigrad.ops import views

__all__ = [
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "concat", "expand_dims", "flip", "meshgrid", "moveaxis",
    "permute_dims", "reshape", "split", "squeeze", "stack", "swapaxes", "transpose", "unstack",
]  # fmt: skip


def reshape(x: Array, /, shape: Any, *, copy: bool | None = None) -> Array:
    node, extents = as_node(x), as_integers(shape, "a shape")
    if -1 in extents:
        known = -math.prod(extents)
        if extents.count(-1) > 1 or known <= 0 or node.size % known:
            raise ShapeError(
                f"reshape: cannot turn {node.shape} into {extents}. Use one -1, and extents that divide {node.size}."
            )
        extents = tuple(node.size // known if extent == -1 else extent for extent in extents)
    result = Array(node.reshape(as_shape(extents)))
    return result if copy else view_of(result, x)


def permute_dims(x: Array, /, axes: Sequence[int]) -> Array:
    node = as_node(x)
    order = as_axes(axes, node.ndim)
    if len(order) != node.ndim:
        raise ShapeError(
            f"permute_dims: {order} does not order the axes of {node.shape}. Name each axis, or use swapaxes."
        )
    return view_of(Array(node.permute(*order)), x)


def transpose(x: Array, /, axes: Sequence[int] | None = None) -> Array:
    if axes is not None:
        return permute_dims(x, axes)
    node = as_node(x)
    return view_of(Array(node.permute(*range(len(node.shape))[::-1])), x)


def swapaxes(x: Array, axis1: int, axis2: int, /) -> Array:
    node = as_node(x)
    order, first, second = list(range(node.ndim)), as_axis(axis1, node.ndim), as_axis(axis2, node.ndim)
    order[first], order[second] = second, first
    return view_of(Array(node.permute(*order)), x)


def moveaxis(x: Array, source: int | Sequence[int], destination: int | Sequence[int], /) -> Array:
    node = as_node(x)
    sources, destinations = as_axes(source, node.ndim), as_axes(destination, node.ndim)
    if len(sources) != len(destinations):
        raise ShapeError(f"moveaxis: give as many destinations as sources, not {destinations} for {sources}.")
    order = [axis for axis in range(node.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return view_of(Array(node.permute(*order)), x)


def expand_dims(x: Array, /, axis: int | Sequence[int] = 0) -> Array:
    node = as_node(x)
    rank, extents = node.ndim + len(as_integers(axis, "axis")), iter(node.shape)
    added = as_axes(axis, rank)
    return view_of(Array(node.reshape(tuple(1 if place in added else next(extents) for place in range(rank)))), x)


def squeeze(x: Array, /, axis: Axes = None) -> Array:
    node = as_node(x)
    axes = [i for i, extent in enumerate(node.shape) if extent == 1] if axis is None else as_axes(axis, node.ndim)
    if any(node.shape[i] != 1 for i in axes):
        raise ShapeError(f"squeeze: axes {axis} of {node.shape} must have extent 1.")
    return view_of(Array(node.reshape(tuple(extent for i, extent in enumerate(node.shape) if i not in axes))), x)


def broadcast_to(x: Array, /, shape: Any) -> Array:
    return Array(as_node(x).broadcast_to(as_shape(shape)))


def broadcast_shapes(*given: Any) -> Shape:
    return shapes.broadcast_shapes("broadcast_shapes", (), *map(as_shape, given))


def broadcast_arrays(*arrays: Array) -> list[Array]:
    nodes = [as_node(x, device_among(*arrays)) for x in arrays]
    shape = shapes.broadcast_shapes("broadcast_arrays", (), *(node.shape for node in nodes))
    return [Array(node.broadcast_to(shape)) for node in nodes]


def meshgrid(*arrays: Array, indexing: str = "xy", sparse: bool = False) -> list[Array]:
    """Grids of coordinates. With "xy" the first two axes are swapped, and with `sparse` none is broadcast."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"meshgrid: the indexing {indexing!r} is unknown. Use 'xy' or 'ij'.")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    nodes = [as_node(x, device_among(*arrays)) for x in arrays]
    lines = [
        Array(node.reshape(shapes.replaced((1,) * len(axes), axis, node.size)))
        for node, axis in zip(nodes, axes, strict=True)
    ]
    return lines if sparse else broadcast_arrays(*lines)


def flip(x: Array, /, axis: Axes = None) -> Array:
    node = as_node(x)
    for along in as_axes(axis, node.ndim):
        node = views.flipped(node, along)
    return view_of(Array(node), x)


def concat(arrays: Sequence[Array], /, axis: int | None = 0) -> Array:
    if not len(arrays):
        raise ArgumentError("concat: there is nothing to join. Pass at least one array.")
    nodes = promoted(*arrays)
    if axis is None:
        nodes, axis = [node.reshape((node.size,)) for node in nodes], 0
    return Array(joined(nodes, as_axis(axis, nodes[0].ndim)))


def stack(arrays: Sequence[Array], /, axis: int = 0) -> Array:
    return concat([expand_dims(Array(node), axis) for node in promoted(*arrays)], axis)


def split(x: Array, indices_or_sections: int | Sequence[int], /, axis: int = 0) -> list[Array]:
    """Splits into that number of equal parts, or before each of the given increasing indices."""
    node = as_node(x)
    axis = as_axis(axis, node.ndim)
    if getattr(indices_or_sections, "ndim", 0):
        indices_or_sections = indices_or_sections.tolist()  # type: ignore[union-attr]
    extent, cuts = node.shape[axis], as_integers(indices_or_sections, "indices_or_sections")
    if isinstance(indices_or_sections, Sequence):
        bounds = [0, *(length_of(sliced(slice(cut), extent)) for cut in cuts), extent]
        sizes = [end - start for start, end in itertools.pairwise(bounds)]
    else:
        sizes = [extent // cuts[0]] * cuts[0] if cuts[0] > 0 else []
    if not sizes or sum(sizes) != extent or any(size < 0 for size in sizes):
        raise ShapeError(
            f"split: cannot cut {extent} elements by {indices_or_sections}. Use a divisor, or rising indices."
        )
    return [view_of(Array(part), x) for part in views.SPLIT.all(node, axis=axis, sizes=tuple(sizes))]


def unstack(x: Array, /, axis: int = 0) -> tuple[Array, ...]:
    node = as_node(x)
    count = node.shape[as_axis(axis, node.ndim)]
    return tuple(squeeze(part, axis) for part in split(x, count, axis)) if count else ()
