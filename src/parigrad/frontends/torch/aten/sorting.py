"""Rules for sorting, and for what is read from sorted values."""

from typing import Any

from parigrad.arrays import Array
from parigrad.frontends import namespace as pg
from parigrad.frontends.common import at_axis
from parigrad.frontends.torch.aten.table import Rule, promoted, rule


@rule("sort.default sort.stable")
def sort(x: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Array, Array]:
    if not x.ndim:
        return x, pg.zeros((), pg.int64)
    # NaN counts as the largest, so it comes first in a descending order, where ours would put it last.
    order = x.shape[dim] - 1 - pg.flip(pg.argsort(pg.flip(x, dim), dim), dim) if descending else pg.argsort(x, dim)
    return pg.take_along_axis(x, order, dim), order


@rule("topk")
def topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Array, ...]:
    if not x.ndim:
        return sort(x)
    return tuple(pg.topk(x, k, dim) if largest else (pg.dynamic_slice(part, 0, k, dim) for part in sort(x, dim)))


@rule("kthvalue.default")
def kthvalue(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Array, ...]:
    key = slice(k - 1, k) if keepdim else k - 1
    return tuple(each[at_axis(x, dim, key)] if x.ndim else each for each in sort(x, dim))


def _shared_by_ties(value: Array, x: Array) -> Array:
    """One of the values of `x`, whose gradient goes in equal shares to all that equal it."""
    if not pg.isdtype(x.dtype, "real floating"):
        return value
    is_tie = (x == value) & pg.isfinite(value)
    zero = pg.sum(pg.where(is_tie, pg.stop_gradient(x) - x, 0)) / pg.maximum(pg.sum(is_tie), 1).astype(pg.float32)
    return pg.where(pg.isfinite(value), pg.stop_gradient(value) - zero, value)


def _median(skips_nan: bool) -> Rule:
    def median(x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
        """The lower of the two middle values. NaN sorts last."""
        if dim is None:
            return _shared_by_ties(median(x.reshape(x.size), 0)[0], x)
        if not x.ndim:
            return sort(x)
        count = pg.sum(x == x, dim, keepdims=True)
        middle = pg.maximum(count - 1, 0) // 2
        place = middle if skips_nan else pg.where(count < x.shape[dim], count, middle)
        found = [pg.take_along_axis(each, place, dim) for each in sort(x, dim)]
        return found if keepdim else [pg.squeeze(each, dim) for each in found]

    return median


rule("median.default median.dim")(_median(skips_nan=False))
rule("nanmedian.default nanmedian.dim")(_median(skips_nan=True))


@rule("mode.default")
def mode(x: Array, dim: int = -1, keepdim: bool = False) -> Any:
    """The smallest of the most frequent values, and the last of its places."""
    if not x.ndim:
        return sort(x)
    values, order = sort(x, dim)
    places = pg.indices(x.shape, sparse=True)[dim]
    run_starts = pg.cummax(pg.where(values != pg.roll(values, 1, dim), places, 0), dim)
    best = pg.argmax(places - run_starts, dim, keepdims=True)
    found = [pg.take_along_axis(each, best, dim) for each in (values, order)]
    return found if keepdim else [pg.squeeze(each, dim) for each in found]


@rule("_unique2.default")
def unique(x: Array, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    found = pg.unique_all(x)
    return found.values, found.inverse_indices, found.counts


@rule("searchsorted")
def searchsorted(
    edges: Array, x: Any, *, out_int32: bool = False, right: bool = False, side: str | None = None, sorter: Any = None
) -> Array:
    right = right or side == "right"
    edges, x = promoted(edges if sorter is None else pg.take_along_axis(edges, sorter, -1), x)
    if edges.ndim == 1:
        return pg.searchsorted(edges, x, "right" if right else "left")
    edges, x = edges[..., None, :], x[..., None]
    return pg.sum(~(edges > x) if right else ~(edges >= x), -1)


rule("bucketize")(lambda x, edges, **options: searchsorted(edges, x, **options))
