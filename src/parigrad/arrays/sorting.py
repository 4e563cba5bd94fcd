"""Sorting, searching and sets. Sorts are stable, -0.0 equals 0.0, and NaN comes last."""

import math
from typing import Any, Literal, NamedTuple

from parigrad.arrays.array import Array
from parigrad.arrays.indexing import valid_indices
from parigrad.arrays.masks import read_extent, true_coordinates, true_positions
from parigrad.arrays.operands import as_float, as_node, comparable, device_among, host_values
from parigrad.core.dtypes import bool_, int64, is_complex, is_inexact, is_integer
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.shapes import Axes, as_axes, as_axis, as_integer, as_shape
from parigrad.graph.op import Node, constant
from parigrad.library.cumulative.op import cumulative
from parigrad.library.sort.op import ARGSORT, SEARCHSORTED, top_positions
from parigrad.ops.complex import imag, real
from parigrad.ops.elementwise import WHERE
from parigrad.ops.indexing import SCATTER, SCATTER_ADD, TAKE, take_along_axis
from parigrad.ops.views import pad

__all__ = [
    "argpartition", "argsort", "bincount", "isin", "lexsort", "median", "nonzero", "partition", "searchsorted", "sort",
    "topk", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values",
]  # fmt: skip

_KINDS = (None, "stable", "mergesort", "quicksort", "heapsort")  # A stable sort keeps the promise of each.


class TopK(NamedTuple):
    values: Array
    indices: Array


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def _ordered(name: str, x: Node) -> Node:
    if is_complex(x.dtype):
        raise DTypeError(f"{name}: complex numbers have no order. Pass their real parts or their magnitudes.")
    return x


def _flat(x: Node) -> Node:
    return x.reshape((x.size,))


def _sorting(name: str, x: Any, axis: int | None, kind: str | None, descending: bool) -> tuple[Node, Node, int]:
    if kind not in _KINDS:
        raise ArgumentError(
            f"{name}: kind={kind!r} is none of NumPy's algorithms. Leave it out, and for falling order pass "
            "descending=True."
        )
    node = _ordered(name, as_node(x))
    node, axis = (_flat(node), 0) if axis is None else (node, as_axis(axis, node.ndim))
    return node, ARGSORT(node, axis=axis, descending=True) if descending else ARGSORT(node, axis=axis), axis


def argsort(
    x: Array, /, axis: int | None = -1, kind: str | None = None, *, descending: bool = False, stable: bool = True
) -> Array:
    """Always stable, with NaN last in either direction."""
    return Array(_sorting("argsort", x, axis, kind, descending)[1])


def sort(
    x: Array, /, axis: int | None = -1, kind: str | None = None, *, descending: bool = False, stable: bool = True
) -> Array:
    """Always stable, with NaN last in either direction."""
    return Array(take_along_axis(*_sorting("sort", x, axis, kind, descending)))


def _check_kth(name: str, x: Any, kth: Any, axis: int | None) -> None:
    """An `Array` is not read for this, since the result is right for any of its values."""
    node, places = as_node(x), host_values(() if isinstance(kth, Array) else kth)
    extent = node.size if axis is None else node.shape[as_axis(axis, node.ndim)]
    if places.size and not (is_integer(places.dtype) and -extent <= places.min() and places.max() < extent):
        raise ArgumentError(f"{name}: kth is {kth!r}. Give integers from {-extent} to {extent - 1}.")


def partition(x: Array, /, kth: Any, axis: int | None = -1) -> Array:
    """It sorts the whole axis, which puts every `kth` in its place. For the few largest, `topk` is faster."""
    _check_kth("partition", x, kth, axis)
    return sort(x, axis)


def argpartition(x: Array, /, kth: Any, axis: int | None = -1) -> Array:
    _check_kth("argpartition", x, kth, axis)
    return argsort(x, axis)


def lexsort(keys: Any, /, axis: int = -1) -> Array:
    """The order by the last key, with ties broken by the one before it, and so on."""
    nodes = [_ordered("lexsort", as_node(key, device_among(*keys))) for key in keys]
    if len({node.shape for node in nodes}) != 1:
        raise ShapeError(f"lexsort: the keys have shapes {[node.shape for node in nodes]}. Give keys of one shape.")
    order = ARGSORT(nodes[0], axis=(axis := as_axis(axis, nodes[0].ndim)))
    for node in nodes[1:]:
        order = take_along_axis(order, ARGSORT(take_along_axis(node, order, axis), axis=axis), axis)
    return Array(order)


def topk(x: Array, k: int, axis: int = -1) -> TopK:
    """Largest first, and ties by lower index. NaN counts as the largest, as it does for `max`."""
    node, k = _ordered("topk", as_node(x)), as_integer(k, "topk: k")
    axis, last = as_axis(axis, node.ndim), node.ndim - 1
    if not 0 <= k <= node.shape[axis]:
        raise ArgumentError(
            f"topk: cannot take {k} from axis {axis} of {node.shape}. Use k from 0 to {node.shape[axis]}."
        )
    chosen = top_positions(node.permute(*range(axis), *range(axis + 1, node.ndim), axis), k)
    chosen = chosen.permute(*range(axis), last, *range(axis, last))
    return TopK(Array(take_along_axis(node, chosen, axis)), Array(chosen))


def median(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """As in NumPy: the mean of the two middle values if there are two, and NaN if any value is."""
    node = _ordered("median", as_float(x))
    axes = as_axes(axis, node.ndim)
    kept = [other for other in range(node.ndim) if other not in axes]
    shape, length = tuple(node.shape[other] for other in kept), math.prod(node.shape[other] for other in axes)
    if length == 0:
        raise ShapeError(f"median: shape {node.shape} is empty along axes {axes}. Give it at least one element.")
    rows = node.permute(*kept, *axes).reshape((*shape, length))
    order = ARGSORT(rows, axis=len(kept))
    low, high, last = (
        take_along_axis(rows, order.slice(-1, place, 1), len(kept)).wide()
        for place in ((length - 1) // 2, length // 2, length - 1)
    )
    middle = WHERE(constant(length % 2, int64, node.device) > 0, low, (low + high) / 2)
    middle = WHERE(last.differs(last), last, middle).astype(node.dtype)
    return Array(
        middle.reshape(tuple(1 if n in axes else size for n, size in enumerate(node.shape)) if keepdims else shape)
    )


def searchsorted(x1: Array, x2: Any, /, side: Literal["left", "right"] = "left", sorter: Array | None = None) -> Array:
    """Where each of `x2` belongs in `x1`, which is ascending, or is so in the order of `sorter`."""
    if side not in ("left", "right"):
        raise ArgumentError(f"searchsorted: side is {side!r}. Use 'left' or 'right'.")
    (table, sought), _ = comparable(x1, x2)
    if _ordered("searchsorted", table).ndim != 1:
        raise ShapeError(f"searchsorted: the sorted array has shape {table.shape}. Give it one axis, or use vmap.")
    if sorter is not None:
        order = valid_indices(sorter, table.size, table.device)
        if order.shape != table.shape:
            raise ShapeError(f"searchsorted: sorter has shape {order.shape}. Pass the argsort, of shape {table.shape}.")
        table = TAKE(table, order, axis=0)
    return Array(SEARCHSORTED(table, _flat(sought), right=side == "right").reshape(sought.shape))


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Array:
    """Whether each of `x1` equals any of `x2`."""
    (sought, table), _ = comparable(x1, x2)
    found = constant(False, bool_, sought.device).broadcast_to(sought.shape)
    if _ordered("isin", table).size:
        table = TAKE(_flat(table), ARGSORT(_flat(table), axis=0), axis=0)
        places = SEARCHSORTED(table, _flat(sought), right=False).minimum(table.size - 1)
        found = TAKE(table, places.reshape(sought.shape), axis=0).equals(sought)
    return Array(~found if invert else found)


def nonzero(x: Array, /) -> tuple[Array, ...]:
    node = as_node(x)
    if node.ndim == 0:
        raise ShapeError("nonzero: the array has no axes to give indices along. Reshape it to (1,).")
    return tuple(map(Array, true_coordinates("nonzero", node.astype(bool_))))


def bincount(x: Array, /, weights: Any = None, minlength: int = 0) -> Array:
    """How often each of 0, 1, 2, ... occurs in `x`, or the sum of the weights at those places."""
    node, length = as_node(x, device_among(x, weights)), as_integer(minlength, "bincount: minlength")
    if node.size and not is_integer(node.dtype) and node.dtype is not bool_:
        raise DTypeError(f"bincount: cannot count {node.dtype} values. Cast them with astype(pg.int64).")
    index = node.astype(int64)
    amounts = index.filled(1) if weights is None else as_float(Array(as_node(weights, node.device)))
    if node.ndim != 1 or amounts.shape != node.shape:
        raise ShapeError(f"bincount: the shapes are {node.shape} and {amounts.shape}. Give both the same single axis.")
    largest = read_extent("bincount", WHERE(index.reduce("min") < 0, -1, index.max())) if node.size else 0
    if largest < 0 or length < 0:
        raise ArgumentError("bincount: a value or minlength is negative. Shift the values so that they start at 0.")
    bins = as_shape(max(length, largest + 1 if node.size else 0))
    return Array(SCATTER_ADD(amounts.filled(0, bins), index, amounts, axis=0))


def _unique(name: str, x: Any, equal_nan: bool = False) -> UniqueAll:
    """All are lazy but for their length, so those that nobody reads cost nothing."""
    node = as_node(x)
    flat, size = _flat(node), node.size
    if is_complex(node.dtype):
        re = WHERE(flat.differs(flat), math.nan, real(flat))  # Last, whichever part is NaN.
        order = ARGSORT(imag(flat), axis=0)
        order = TAKE(order, ARGSORT(TAKE(re, order, axis=0), axis=0), axis=0)
    else:
        order = ARGSORT(flat, axis=0)
    ascending = TAKE(flat, order, axis=0)
    previous, current = (ascending.slice(0, start, max(size - 1, 0)) for start in (0, min(size, 1)))
    is_new = current.differs(previous)
    if equal_nan and is_inexact(node.dtype):
        is_new &= previous.equals(previous)
    is_first = pad(is_new, 0, min(size, 1), 0, True)
    starts = true_positions(name, is_first)
    ends = pad(starts, 0, 0, 1, size).slice(0, 1, starts.size)
    inverse = SCATTER(order.filled(0), order, cumulative(is_first.astype(int64), "sum", 0) - 1, axis=0)
    indices = TAKE(order, starts, axis=0)
    return UniqueAll(*map(Array, (TAKE(flat, indices, axis=0), indices, inverse.reshape(node.shape), ends - starts)))


def unique_all(x: Array, /) -> UniqueAll:
    """The values are ascending, complex ones by real and then imaginary part. Each NaN is distinct."""
    return _unique("unique_all", x)


def unique_counts(x: Array, /) -> UniqueCounts:
    found = _unique("unique_counts", x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Array, /) -> UniqueInverse:
    found = _unique("unique_inverse", x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Array, /) -> Array:
    return _unique("unique_values", x).values


def unique(
    x: Array,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    """NumPy's, over the flattened array: the values alone, or a tuple with what else is asked for."""
    values, *others = _unique("unique", x, equal_nan)
    asked = [
        other for other, wanted in zip(others, (return_index, return_inverse, return_counts), strict=True) if wanted
    ]
    return (values, *asked) if asked else values
