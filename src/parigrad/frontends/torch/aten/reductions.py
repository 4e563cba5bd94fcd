"""Rules for reductions, scans and sorting."""

from typing import Any

from parigrad.arrays import Array
from parigrad.core.dtypes import is_inexact, widened
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.table import Rule, cast, rule


def _axes(x: Array, dim: Any) -> Any:
    """In ATen an empty list means every axis, and an array with no axes takes 0 and -1."""
    return None if not x.ndim or dim is None or dim == [] else tuple(dim) if isinstance(dim, list) else dim


def _accumulated(x: Array, dtype: Any) -> Array:
    return cast(x, pg.int64 if dtype is None and not is_inexact(x.dtype) else dtype)


def _reduction(function: Rule, prepared: Rule = cast) -> Rule:
    def reduce(x: Array, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
        return function(prepared(x, dtype), _axes(x, dim), keepdims=keepdim)

    return reduce


def _logical(function: Rule) -> Rule:
    def reduce(x: Array, dim: Any = None, keepdim: bool = False) -> Array:
        return cast(x, pg.bool_) if dim == [] else function(cast(x, pg.bool_), _axes(x, dim), keepdims=keepdim)

    return reduce


rule("sum")(_reduction(pg.sum, _accumulated))
rule("prod")(_reduction(pg.prod, _accumulated))
rule("mean")(_reduction(pg.mean))
rule("amax max.default")(_reduction(pg.max))
rule("amin min.default")(_reduction(pg.min))
rule("argmax")(_reduction(pg.argmax))
rule("argmin")(_reduction(pg.argmin))
rule("logsumexp")(_reduction(pg.logsumexp))
rule("any")(_logical(pg.any))
rule("all")(_logical(pg.all))


def _scan(function: Rule) -> Rule:
    return lambda x, dim, dtype=None: function(pg.atleast_1d(_accumulated(x, dtype)), dim).reshape(x.shape)


rule("cumsum")(_scan(pg.cumsum))
rule("cumprod")(_scan(pg.cumprod))
rule("logcumsumexp.default _logcumsumexp.default")(_scan(pg.logcumsumexp))


def _running_extreme(function: Rule) -> Rule:
    def scan(x: Array, dim: int) -> tuple[Array, Array]:
        """The index is that of the latest among equal elements."""
        if not x.ndim:
            return x, pg.zeros((), pg.int64)
        values = function(x, dim)
        is_record = (values == x) | pg.isnan(x)
        return values, pg.cummax(pg.where(is_record, pg.indices(x.shape, sparse=True)[dim], 0), dim)

    return scan


rule("cummax")(_running_extreme(pg.cummax))
rule("cummin")(_running_extreme(pg.cummin))


def _extreme(find: Rule) -> Rule:
    def reduce(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
        if not x.ndim:
            return x, pg.zeros((), pg.int64)
        index = find(x, dim, keepdims=True)
        values = pg.take_along_axis(x, index, dim)  # So that one element takes the whole gradient.
        return (values, index) if keepdim else (pg.squeeze(values, dim), pg.squeeze(index, dim))

    return reduce


rule("max.dim")(_extreme(pg.argmax))
rule("min.dim")(_extreme(pg.argmin))


@rule("var.correction")
def var(x: Array, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Array:
    return pg.var(x, _axes(x, dim), correction=1 if correction is None else correction, keepdims=keepdim)


@rule("var_mean.correction")
def var_mean(x: Array, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Array, Array]:
    return var(x, dim, correction=correction, keepdim=keepdim), pg.mean(x, _axes(x, dim), keepdims=keepdim)


def root(squares: Array) -> Array:
    """A square root with a slope of zero at zero, as PyTorch gives its distances and deviations."""
    is_zero = squares <= 0
    return pg.where(is_zero, 0, pg.sqrt(pg.where(is_zero, 1, squares)))


@rule("std.correction")
def std(x: Array, dim: Any = None, **options: Any) -> Array:
    return root(var(cast(x, widened(x.dtype)), dim, **options))


@rule("std_mean.correction")
def std_mean(x: Array, dim: Any = None, **options: Any) -> tuple[Array, Array]:
    return std(x, dim, **options), var_mean(x, dim, **options)[1]


@rule("linalg_vector_norm")
def vector_norm(x: Array, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    return pg.linalg.vector_norm(cast(x, dtype), axis=_axes(x, dim), keepdims=keepdim, ord=ord)


@rule("bincount")
def bincount(x: Array, weights: Array | None = None, minlength: int = 0) -> Array:
    return pg.bincount(x, weights, minlength)


@rule("histc")
def histc(x: Array, bins: int = 100, min: float = 0, max: float = 0) -> Array:
    values = x.reshape(x.size).astype(pg.float64 if x.dtype is pg.float64 else pg.float32)
    low, high = (pg.min(values), pg.max(values)) if min == max and x.size else pg.asarray([min, max], values.dtype)
    low, high = low - (low == high).astype(values.dtype), high + (low == high).astype(values.dtype)
    inside = (values >= low) & (values <= high)
    places = pg.minimum(pg.where(inside, (values - low) * bins / (high - low), 0).astype(pg.int64), bins - 1)
    return pg.scatter_add(pg.zeros(bins, pg.int32), places, inside.astype(pg.int32)).astype(x.dtype)
