"""Rules for ops outside Core ATen that PyTorch does not decompose, written with the rules for the others."""

import math
from typing import Any

from parigrad.arrays import Array
from parigrad.core.dtypes import is_float
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.indexing import scatter_reduce
from parigrad.frontends.torch.aten.layers import batch_norm
from parigrad.frontends.torch.aten.reductions import sort
from parigrad.frontends.torch.aten.table import Rule, at_axis, cast, refuse, rule
from parigrad.frontends.torch.aten.views import slice_

rule("unbind_copy.int")(lambda x, dim=0: list(pg.unstack(x, axis=dim)))
rule("angle")(
    lambda x: pg.angle(x) if not is_float(x.dtype) else pg.where(pg.isnan(x), x, cast(x < 0, x.dtype) * math.pi)
)


@rule("narrow_copy.default")
def narrow(x: Array, dim: int, start: int, length: int) -> Array:
    start = start + x.shape[dim] if start < 0 else start
    return slice_(x, dim, start, start + length)


@rule("diagonal_scatter.default")
def diagonal_scatter(x: Array, source: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    steps = pg.arange(source.shape[-1])
    last = pg.moveaxis(x, (dim1, dim2), (-2, -1))
    last = last.at[..., steps + max(-offset, 0), steps + max(offset, 0)].set(cast(source, x.dtype))
    return pg.moveaxis(last, (-2, -1), (dim1, dim2))


@rule("put.default")
def put(x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    places = x.reshape(x.size).at[index.reshape(index.size)]
    return (places.add if accumulate else places.set)(source.reshape(index.size)).reshape(x.shape)


@rule("index_reduce.default")
def index_reduce(x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True) -> Array:
    source = pg.atleast_1d(source)
    along = index.reshape((index.size, *[1] * (source.ndim - 1 - dim % source.ndim)))
    return scatter_reduce(x, dim, pg.broadcast_to(along, source.shape), source, reduce, include_self=include_self)


@rule("addbmm.default")
def addbmm(x: Array, a: Array, b: Array, *, beta: Any = 1, alpha: Any = 1) -> Array:
    inner = b.shape[0] * b.shape[1]
    rows, columns = pg.swapaxes(a, 0, 1).reshape((a.shape[1], inner)), b.reshape((inner, b.shape[2]))
    return pg.addmm(x, rows, columns, alpha=alpha, beta=beta)


@rule("_trilinear.default")
def trilinear(a: Array, b: Array, c: Array, *options: Any) -> Array:
    """Each operand gets axes of one element at the given places, and their product is summed over some axes."""
    *expanded, summed = options[:4]
    count = a.ndim + len(expanded[0])
    kept = [[axis for axis in range(count) if axis not in [n % count for n in axes]] for axes in (*expanded, summed)]
    return pg.einsum(a, kept[0], b, kept[1], c, kept[2], kept[3])


@rule("_batch_norm_with_update_functional.default")
def batch_norm_with_update(x: Array, weight: Any, bias: Any, mean: Array, variance: Array, *options: float) -> Any:
    out, mean, scale, *running = batch_norm(x, weight, bias, mean, variance, True, *options)
    return out, mean, scale, pg.zeros(0, pg.uint8), *running


@rule("kthvalue.default")
def kthvalue(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Array, ...]:
    key = slice(k - 1, k) if keepdim else k - 1
    return tuple(each[at_axis(x, dim, key)] if x.ndim else each for each in sort(x, dim))


def _median(skips_nan: bool) -> Rule:
    def median(x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
        """The lower of the two middle values. NaN sorts last."""
        if dim is None:
            return median(x.reshape(x.size), 0)[0]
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


@rule("nonzero_static.default")
def nonzero_static(x: Array, *, size: int, fill_value: int = -1) -> Array:
    if not x.ndim or not x.size:
        return pg.full((size, x.ndim), fill_value, pg.int64)
    places = pg.searchsorted(pg.cumsum(cast(x != 0, pg.int64)), pg.arange(size), "right")[:, None]
    coordinates = [places // math.prod(x.shape[axis + 1 :]) % n for axis, n in enumerate(x.shape)]
    return pg.where(places < x.size, pg.concat(coordinates, 1), fill_value)


@rule("_pdist_forward.default")
def pdist(x: Array, p: float = 2) -> Array:
    rows, columns = pg.triu_indices(x.shape[0], 1)
    return pg.linalg.vector_norm(x[rows] - x[columns], axis=-1, ord=p)


def _drawn(transform: Rule) -> Rule:
    """From uniform numbers in (0, 1), by the inverse of the distribution function."""

    def draw(x: Array, *parameters: float, generator: Any = None) -> Array:
        if generator is not None or x.dtype is pg.float64:
            raise refuse("this distribution in float64, or with a torch.Generator")
        return transform(((pg.random.bits(x.shape) >> 9).astype(pg.float32) + 0.5) / 2**23, *parameters)

    return draw


rule("exponential.default")(_drawn(lambda u, rate=1: -pg.log(u) / rate))
rule("cauchy.default")(_drawn(lambda u, median=0, sigma=1: median + sigma * pg.tan(math.pi * (u - 0.5))))
rule("geometric.default")(_drawn(lambda u, p: pg.floor(pg.log(u) / math.log1p(-p)) + 1))
rule("randint_like.default")(lambda x, high, dtype=None: pg.random.randint(x.shape, 0, high))
rule("randint_like.low_dtype")(lambda x, low, high, dtype=None: pg.random.randint(x.shape, low, high))
