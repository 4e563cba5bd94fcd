"""Rules for the ops that read or write at indices."""

import math
from typing import Any

from parigrad.arrays import Array
from parigrad.frontends import namespace as pg
from parigrad.frontends.common import gather_elements, scatter_elements
from parigrad.frontends.torch.aten.derivatives import pulled_back
from parigrad.frontends.torch.aten.table import cast, filled, refuse, rule
from parigrad.nn import functional as F
from parigrad.ops.indexing import checked


def _key(indices: list[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if x is None else cast(x, pg.bool_) if x.dtype is pg.uint8 else x for x in indices)


def _from_start(index: Array, x: Array, dim: int) -> Array:
    """Only in `x[index]` does PyTorch count a negative index from the end. Elsewhere it is out of range."""
    return Array(checked(index._value, x.shape[dim] if x.ndim else 1, wrap=False)) if index.size else index


rule("index.Tensor _unsafe_index.Tensor")(lambda x, indices: x[_key(indices)])
rule("nonzero")(pg.argwhere)
rule("masked_select")(lambda x, mask: pg.Array.__getitem__(*pg.broadcast_arrays(x, mask)))


@rule("index_put _unsafe_index_put")
def index_put(x: Array, indices: list[Array | None], values: Array, accumulate: bool = False) -> Array:
    key, values = _key(indices), cast(values, x.dtype)
    if accumulate and x.dtype is pg.bool_:
        return index_put(x.astype(pg.int32), indices, values, accumulate) != 0
    return x.at[key].add(values) if accumulate else x.at[key].set(values)


@rule("index_select")
def index_select(x: Array, dim: int, index: Array) -> Array:
    return pg.take(x, _from_start(index, x, dim).reshape(index.size), dim) if x.ndim else x


@rule("index_add.default")
def index_add(x: Array, dim: int, index: Array, source: Array, *, alpha: Any = 1) -> Array:
    rows, index = pg.atleast_1d(x), _from_start(index, x, dim).reshape(index.size)
    key: list[Any] = [*[None] * (dim % rows.ndim), index]
    return index_put(rows, key, source if alpha == 1 else source * alpha, accumulate=True).reshape(x.shape)


@rule("embedding")
def embedding(
    weight: Array, indices: Array, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Array:
    if scale_grad_by_freq:
        raise refuse("an embedding with scale_grad_by_freq")
    return F.embedding(indices, weight, None if padding_idx < 0 else padding_idx)


@rule("gather")
def gather(x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    return gather_elements(pg.atleast_1d(x), pg.atleast_1d(_from_start(index, x, dim)), dim).reshape(index.shape)


def _scattered(x: Array, dim: int, index: Array, source: Any, how: str) -> Array:
    """`how` names a method of `Array.at`. The source may be larger than the index."""
    if index.size == 0:
        return x
    index = pg.atleast_1d(_from_start(index, x, dim))
    source = pg.atleast_1d(source) if isinstance(source, Array) else filled(index.shape, source, x.dtype)
    return scatter_elements(pg.atleast_1d(x), index, source[tuple(map(slice, index.shape))], dim, how).reshape(x.shape)


@rule("scatter")
def scatter(x: Array, dim: int, index: Array, source: Any, *, reduce: str = "set") -> Array:
    return _scattered(x, dim, index, source, reduce)


@rule("scatter_add")
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    if x.dtype is pg.bool_:
        return scatter_add(x.astype(pg.int32), dim, index, source.astype(pg.int32)) != 0
    return _scattered(x, dim, index, source, "add")


@rule("scatter_reduce.two")
def scatter_reduce(x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True) -> Array:
    how = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    if not include_self:
        low, high = (-math.inf, math.inf) if pg.isdtype(x.dtype, "real floating") else _integer_limits(x.dtype)
        x = _scattered(x, dim, index, {"add": 0, "multiply": 1, "max": low, "min": high}[how], "set")
    total = _scattered(x, dim, index, source, how)
    if reduce != "mean":
        return total
    count = pg.maximum(_scattered(filled(x.shape, int(include_self)), dim, index, 1, "add"), 1)
    return total // count if pg.isdtype(x.dtype, "integral") else total / count.astype(x.dtype)


def _integer_limits(dtype: Any) -> tuple[int, int]:
    return (0, 1) if dtype is pg.bool_ else (pg.iinfo(dtype).min, pg.iinfo(dtype).max)


@rule("repeat_interleave.Tensor")
def repeat_interleave(repeats: Array, *, output_size: int | None = None) -> Array:
    if output_size is None:
        return pg.repeat(pg.arange(repeats.size), repeats)
    return pg.searchsorted(pg.cumsum(repeats.astype(pg.int64)), pg.arange(output_size), "right")


@rule("masked_scatter")
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = pg.broadcast_arrays(x, mask)
    if source.size == 0:
        return x
    places = pg.maximum(pg.cumsum(mask.astype(pg.int64)) - 1, 0).reshape(x.shape)
    return pg.where(mask, pg.take(source, places), x)


@rule("masked_scatter_backward")
def masked_scatter_backward(grad: Array, mask: Array, shape: list[int]) -> Array:
    return pulled_back(lambda source: masked_scatter(grad, mask, source), grad, pg.zeros(tuple(shape), grad.dtype))[0]


@rule("put.default")
def put(x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    places = x.reshape(x.size).at[index.reshape(index.size)]
    return (places.add if accumulate else places.set)(source.reshape(index.size)).reshape(x.shape)


@rule("index_reduce.default")
def index_reduce(x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True) -> Array:
    source = pg.atleast_1d(source)
    along = index.reshape((index.size, *[1] * (source.ndim - 1 - dim % source.ndim)))
    return scatter_reduce(x, dim, pg.broadcast_to(along, source.shape), source, reduce, include_self=include_self)


@rule("nonzero_static.default")
def nonzero_static(x: Array, *, size: int, fill_value: int = -1) -> Array:
    if not x.ndim or not x.size:
        return pg.full((size, x.ndim), fill_value, pg.int64)
    places = pg.searchsorted(pg.cumsum(cast(x != 0, pg.int64)), pg.arange(size), "right")[:, None]
    coordinates = [places // math.prod(x.shape[axis + 1 :]) % n for axis, n in enumerate(x.shape)]
    return pg.where(places < x.size, pg.concat(coordinates, 1), fill_value)
