"""Rules for the ops that reduce runs of consecutive rows: embedding bags, and `segment_reduce`."""

import math
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from parigrad.arrays import Array
from parigrad.core.dtypes import widened
from parigrad.frontends import namespace as pg
from parigrad.frontends.common import at_axis, scatter_elements
from parigrad.frontends.torch.aten.sorting import searchsorted
from parigrad.frontends.torch.aten.table import cast, refuse, rule
from parigrad.nn import functional as F

_SUM, _MEAN, _MAX = range(3)
_REDUCTIONS = {
    "sum": ("add", 0),
    "mean": ("add", 0),
    "prod": ("multiply", 1),
    "max": ("max", -math.inf),
    "min": ("min", math.inf),
}


def _bags(indices: Array, offsets: Array, count: int, padding_idx: int) -> tuple[Array, Array, Array]:
    """Each index's bag, whether it counts, and how many count in each bag."""
    bags = pg.searchsorted(cast(offsets, pg.int64), pg.arange(indices.size), "right") - 1
    counts = (bags < count) & (indices != padding_idx) if padding_idx >= 0 else bags < count
    bags = pg.minimum(bags, count - 1)
    return bags, counts, pg.scatter_add(pg.zeros(count, pg.int32), bags, counts.astype(pg.int32))


@rule("_embedding_bag.default _embedding_bag_forward_only.default", takes_node=True)
def embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
    *,
    node: Any,
) -> tuple[Array, ...]:
    """The result, each index's bag, the bags' sizes, and the indices of the maxima."""
    if scale_grad_by_freq:
        raise refuse("an embedding with scale_grad_by_freq")
    shape = offsets.size - include_last_offset, weight.shape[1]
    bags, counts, sizes = _bags(indices, offsets, shape[0], padding_idx)
    rows = cast(F.embedding(indices, weight), widened(weight.dtype))
    if mode == _MAX:
        largest = pg.full(shape, -math.inf, rows.dtype).at[bags].max(pg.where(counts[:, None], rows, -math.inf))
        places, wins = pg.arange(indices.size)[:, None], counts[:, None] & ((rows == largest[bags]) | (rows != rows))
        firsts = pg.full(shape, indices.size, pg.int64).at[bags].min(pg.where(wins, places, indices.size))
        winners = pg.take(pg.pad(indices, (0, 1)), firsts)
        out = pg.where(sizes[:, None] > 0, pg.take_along_axis(weight, winners, 0), 0)
    else:
        rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
        out = pg.scatter_add(pg.zeros(shape, rows.dtype), bags, pg.where(counts[:, None], rows, 0))
        out, winners = out / pg.maximum(sizes, 1)[:, None] if mode == _MEAN else out, sizes
    # What only the backward ops read has a shape that depends on PyTorch's device and its choice of kernel.
    fakes = node.meta["val"]
    if not statically_known_true(fakes[2].shape[0] == fakes[0].shape[0]):
        sizes = pg.pad(sizes, (0, offsets.size - shape[0]))
    bags, winners = (
        x[:0] if statically_known_true(fakes[n].shape[0] == 0) else x for n, x in ((1, bags), (3, winners))
    )
    return out, bags, sizes, winners


@rule("_embedding_bag_backward.default")
def embedding_bag_backward(grad: Array, indices: Array, offsets: Array, *others: Any) -> Array:
    _, _, winners, rows, scale_grad_by_freq, mode, sparse, per_sample_weights, *padding = others
    if scale_grad_by_freq or sparse:
        raise refuse("an embedding with scale_grad_by_freq or a sparse gradient")
    bags, counts, sizes = _bags(indices, offsets, grad.shape[0], padding[0] if padding else -1)
    grad = cast(grad, widened(grad.dtype))
    table = pg.zeros((rows, grad.shape[1]), grad.dtype)
    if mode == _MAX:
        return pg.scatter_add_along_axis(table, pg.maximum(winners, 0), pg.where(sizes[:, None] > 0, grad, 0), 0)
    each = (grad / pg.maximum(sizes, 1)[:, None] if mode == _MEAN else grad)[bags]
    each = each if per_sample_weights is None else each * per_sample_weights[:, None]
    return pg.scatter_add(table, indices, pg.where(counts[:, None], each, 0))


@rule("_embedding_bag_per_sample_weights_backward.default")
def per_sample_weights_backward(
    grad: Array, weight: Array, indices: Array, offsets: Array, _: Array, mode: int, padding_idx: int = -1
) -> Array:
    bags, counts, _ = _bags(indices, offsets, grad.shape[0], padding_idx)
    return pg.where(counts, pg.vecdot(grad[bags], weight[indices]), 0)


@rule("segment_reduce.default")
def segment_reduce(
    x: Array,
    reduce: str,
    *,
    lengths: Any = None,
    indices: Any = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Array:
    """The runs' lengths or offsets have the leading axes of `x`. An element that is in no run goes to an extra one."""
    if indices is not None:
        raise refuse("segment_reduce by indices")
    axis %= x.ndim
    edges = pg.cumulative_sum(lengths, axis=-1, include_initial=True) if offsets is None else offsets
    count, ones = edges.shape[-1] - 1, (1,) * (x.ndim - 1 - axis)
    runs = (searchsorted(edges, pg.arange(x.shape[axis]), right=True) - 1) % (count + 1)
    how, identity = _REDUCTIONS[reduce]
    x = cast(x, widened(x.dtype))
    start = pg.full(
        (*x.shape[:axis], count + 1, *x.shape[axis + 1 :]), identity if initial is None else initial, x.dtype
    )
    total = scatter_elements(start, pg.broadcast_to(runs.reshape(runs.shape + ones), x.shape), x, axis, how)
    total, sizes = total[at_axis(x, axis, slice(count))], pg.diff(edges).reshape((*edges.shape[:-1], count, *ones))
    return total / (sizes if initial is None else pg.maximum(sizes, 1)) if reduce == "mean" else total
