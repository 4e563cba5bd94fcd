"""NumPy's statistics beyond the plain reductions: quantiles, covariances and histograms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from parigrad.arrays import creation, elementwise, indexing, manipulation, reductions, sorting
from parigrad.arrays.array import Array
from parigrad.arrays.autocast import sensitive_float, wide_under_autocast
from parigrad.arrays.conveniences import atleast_2d
from parigrad.arrays.cumulative import diff
from parigrad.arrays.host_tables import host_table
from parigrad.arrays.matrix_products import product
from parigrad.arrays.operands import as_float, as_node, comparable, device_among, holds_arrays, host_values, promoted
from parigrad.core.dtypes import DType, float32, float64, int64, is_complex, is_integer
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import Axes, as_axes, as_integer
from parigrad.ops.powers import length_root

__all__ = ["corrcoef", "cov", "digitize", "histogram", "nanstd", "nanvar", "percentile", "quantile"]

_METHODS = {
    "linear": lambda xp, place: place,
    "lower": lambda xp, place: xp.floor(place),
    "higher": lambda xp, place: xp.ceil(place),
    "nearest": lambda xp, place: xp.round(place),
    "midpoint": lambda xp, place: (xp.floor(place) + xp.ceil(place)) / 2,
}


def _quantile(name: str, x: Any, q: Any, whole: int, axis: Axes, method: str, keepdims: bool) -> Array:
    node = as_float(x)
    axes = as_axes(axis, node.ndim)
    kept = [other for other in range(node.ndim) if other not in axes]
    length = math.prod(node.shape[other] for other in axes)
    if length == 0:
        raise ShapeError(f"{name}: shape {node.shape} is empty along axes {axes}. Give it at least one element.")
    if method not in _METHODS:
        raise ArgumentError(f"{name}: the method {method!r} is unknown. Use one of: {', '.join(_METHODS)}.")
    rows = node.permute(*axes, *kept).reshape((length, *(node.shape[other] for other in kept)))
    ascending = sorting.sort(Array(rows.wide()), 0)
    q = creation.asarray(q) if holds_arrays(q) else q
    xp: Any = elementwise if isinstance(q, Array) else np
    shares: Any = Array(as_float(q).wide()) if isinstance(q, Array) else host_values(q, float64).astype(float64)
    is_valid = (shares >= 0) & (shares <= whole)
    if xp is np and not is_valid.all():
        raise ArgumentError(f"{name}: q is {q!r}. Use numbers from 0 to {whole}.")

    def place(length: int) -> Any:
        return _METHODS[method](xp, xp.where(is_valid, shares, 0) / whole * (length - 1))

    def made(function: Callable[[Any], Any], dtype: DType) -> Array:
        if xp is not np:
            return creation.asarray(function(place(length)).astype(dtype), device=node.device)
        return Array(host_table(lambda n: np.asarray(function(place(n)), dtype), length, device=node.device))

    low, high = (indexing.take(ascending, made(end, int64).clip(0, length - 1), 0) for end in (xp.floor, xp.ceil))
    weight = made(lambda place: xp.where(is_valid, place - xp.floor(place), math.nan), low.dtype)
    weight = weight.reshape(weight.shape + (1,) * len(kept))
    between = elementwise.where((weight == 0) | ((low == high) & (weight > 0)), low, low * (1 - weight) + high * weight)
    result = elementwise.where(elementwise.isnan(ascending[-1]), math.nan, between).astype(node.dtype)
    return manipulation.expand_dims(result, [shares.ndim + n for n in axes]) if keepdims else result


def quantile(x: Array, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Array:
    """The axes of `q` come first in the result.

    It is NaN if any of the values is NaN, or if `q` is an `Array` with a value outside 0 to 1.
    """
    return _quantile("quantile", x, q, 1, axis, method, keepdims)


def percentile(x: Array, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Array:
    return _quantile("percentile", x, q, 100, axis, method, keepdims)


def _variance_without_nan(x: Array, axis: Axes, ddof: float, keepdims: bool) -> Array:
    wide = Array(as_float(x).wide())
    distance = elementwise.where(wide == wide, wide - reductions.nanmean(wide, axis, keepdims=True), 0)
    freedom = (wide == wide).sum(axis, keepdims=keepdims).astype(distance.real.dtype) - ddof
    total = (distance * distance.conj()).real.sum(axis, keepdims=keepdims)
    return total / elementwise.where(freedom > 0, freedom, math.nan)


def nanvar(x: Array, /, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    x = Array(sensitive_float(x))
    return _variance_without_nan(x, axis, ddof, keepdims).astype(x.real.dtype)


def nanstd(x: Array, /, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    x = Array(sensitive_float(x))
    return Array(length_root(_variance_without_nan(x, axis, ddof, keepdims)._value)).astype(x.real.dtype)


def _scatter_matrix(name: str, x: Any, y: Any, rowvar: bool) -> tuple[Array, int, Any]:
    """The sums of products about the means, the number of observations, and the dtype of the result."""
    nodes = promoted(*((x,) if y is None else (x, y)), floating=True)
    if any(node.ndim > 2 for node in nodes):
        raise ShapeError(f"{name}: the shapes are {[node.shape for node in nodes]}. Give at most two axes.")
    rows = manipulation.concat(
        [atleast_2d(Array(n.wide())) if rowvar or n.ndim < 2 else Array(n.wide()).T for n in nodes]
    )
    centered = rows - rows.mean(1, keepdims=True)
    return Array(product(centered._value, centered.conj().T._value)), rows.shape[1], wide_under_autocast(nodes[0].dtype)


def cov(x: Array, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: float | None = None) -> Array:
    """The covariances of the rows of `x` and `y`, or without `rowvar` of their columns."""
    products, count, dtype = _scatter_matrix("cov", x, y, rowvar)
    freedom = count - (int(not bias) if ddof is None else ddof)
    return (products / (freedom if freedom > 0 else math.nan)).astype(dtype).squeeze()


def corrcoef(x: Array, y: Any = None, rowvar: bool = True) -> Array:
    products, _, dtype = _scatter_matrix("corrcoef", x, y, rowvar)
    spread = elementwise.sqrt(products.diagonal().real)
    ratios = products / spread[:, None] / spread
    return (ratios if is_complex(dtype) else ratios.clip(-1, 1)).astype(dtype).squeeze()


def digitize(x: Array, bins: Any, right: bool = False) -> Array:
    """The bin of each value, between edges that rise or fall."""
    values, edges = map(Array, comparable(x, bins)[0])
    if edges.ndim != 1:
        raise ShapeError(f"digitize: the bins have shape {edges.shape}. Give them one axis.")
    falls = (edges[:1] > edges[-1:]).any()
    passed = elementwise.where(falls, edges[::-1], edges).searchsorted(values, side="left" if right else "right")
    return elementwise.where(falls, edges.size - passed, passed)


def _even_edges(values: Array, count: int, ends: Any) -> Array:
    if count < 1:
        raise ArgumentError(f"histogram: cannot make {count} bins. Ask for 1 or more.")
    if ends is None:
        ends = (values.min(), values.max()) if values.size else (0, 1)
    if len(ends) != 2:
        raise ArgumentError(f"histogram: the range is {ends!r}. Give the least value and the greatest.")
    if not any(isinstance(end, Array) for end in ends):
        low, high = map(float, ends)
        if not -math.inf < low <= high < math.inf:
            raise ArgumentError(f"histogram: the range is {ends!r}. Give two finite numbers, the least first.")
        widen = 0.5 * (low == high)
        return creation.linspace(low - widen, high + widen, count + 1, dtype=values.dtype, device=values.device)
    first, last = (creation.asarray(end, values.dtype, device=values.device) for end in ends)
    margin = (first == last).astype(values.dtype) / 2
    first, last = first - margin, last + margin
    steps = creation.arange(count, dtype=values.dtype, device=values.device)
    return manipulation.concat([first + steps * (last - first) / count, last[None]])


def histogram(
    x: Array, bins: Any = 10, range: Any = None, density: bool = False, weights: Any = None
) -> tuple[Array, Array]:
    """The counts and the edges. `bins` is a count or rising edges, and only the last bin holds its upper edge."""
    node = as_node(x, device_among(x, bins, weights))
    if isinstance(bins, list | tuple) or np.ndim(bins):
        values, edges = map(Array, promoted(Array(node), bins))
    else:
        values = Array(node.astype(float32) if is_integer(node.dtype) else as_float(Array(node)).wide())
        edges = _even_edges(values, as_integer(bins, "histogram: bins"), range)
    amounts = node.astype(int64).filled(1) if weights is None else as_node(weights, node.device)
    if edges.ndim != 1 or edges.size < 2 or amounts.shape != node.shape:
        raise ShapeError(
            f"histogram: the edges are {edges.shape} and the weights {amounts.shape}. "
            f"Give two edges or more along one axis, and weights of shape {node.shape}."
        )
    passed = elementwise.where(values == edges[-1], edges.size - 1, edges.searchsorted(values, side="right"))
    amounts = reductions.accumulated(Array(amounts.wide()), None)
    counts = indexing.scatter_add(Array(amounts.filled(0, (edges.size + 1,))), passed, Array(amounts))[1:-1]
    return counts / diff(edges) / counts.sum() if density else counts, edges
