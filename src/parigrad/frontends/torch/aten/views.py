"""Rules for the ops that rearrange elements. Our arrays are values, so a view and a copy are the same."""

import itertools
from typing import Any

from parigrad.arrays import Array
from parigrad.core.sizes import is_sized
from parigrad.frontends import namespace as pg
from parigrad.frontends.common import at_axis
from parigrad.frontends.torch.aten.table import cast, result_type, rule
from parigrad.nn import functional as F

_OPEN_END = 1 << 62  # PyTorch writes `x[a:]` with the largest int64.

rule("alias clone lift_fresh lift_fresh_copy")(lambda x: x)
rule("detach")(pg.stop_gradient)
rule("view.default _unsafe_view reshape view_copy.default")(lambda x, shape: x.reshape(tuple(shape)))
rule("permute permute_copy")(lambda x, dims: pg.permute_dims(x, tuple(dims)))
rule("transpose.int")(lambda x, a, b: pg.swapaxes(x, a, b) if x.ndim else x)
rule("t")(pg.transpose)
rule("unsqueeze")(pg.expand_dims)
rule("select.int")(lambda x, dim, index: x[at_axis(x, dim, index)])
rule("flip")(lambda x, dims: pg.flip(x, tuple(dims)) if x.ndim else x)
rule("repeat")(lambda x, repeats: pg.tile(x, tuple(repeats)))
rule("diagonal.default diagonal_copy")(pg.diagonal)
rule("tril")(pg.tril)
rule("triu")(pg.triu)
rule("constant_pad_nd")(lambda x, pad, value=0: F.pad(x, tuple(pad), value=value))
rule("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda x, pad: F.pad(x, tuple(pad), "reflect"))
rule("replication_pad1d replication_pad2d replication_pad3d")(lambda x, pad: F.pad(x, tuple(pad), "replicate"))


@rule("expand")
def expand(x: Array, size: list[int], *, implicit: bool = False) -> Array:
    old = (1,) * (len(size) - x.ndim) + x.shape
    return pg.broadcast_to(x, tuple(kept if new < 0 else new for kept, new in zip(old, size, strict=True)))


@rule("squeeze")
def squeeze(x: Array, dims: Any = None) -> Array:
    dims = range(x.ndim) if dims is None else dims if isinstance(dims, list) else [dims]
    return pg.squeeze(x, tuple(dim for dim in dims if x.shape[dim] == 1)) if x.ndim else x


def _span(start: int | None, end: int | None, step: int) -> slice:
    return slice(start, None if end is None or (not is_sized(end) and end >= _OPEN_END) else end, step)


@rule("slice.Tensor slice_copy.Tensor")
def slice_(x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    return x[at_axis(x, dim, _span(start, end, step))]


@rule("slice_scatter")
def slice_scatter(
    x: Array, source: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    return x.at[at_axis(x, dim, _span(start, end, step))].set(cast(source, x.dtype))


@rule("select_scatter")
def select_scatter(x: Array, source: Array, dim: int, index: int) -> Array:
    return x.at[at_axis(x, dim, index)].set(cast(source, x.dtype))


@rule("split_with_sizes split_with_sizes_copy")
def split_with_sizes(x: Array, sizes: list[int], dim: int = 0) -> list[Array]:
    return [slice_(x, dim, *bounds) for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@rule("cat")
def cat(arrays: list[Array], dim: int = 0) -> Array:
    dtype = result_type(*arrays)
    kept = [x for x in arrays if x.ndim != 1 or x.shape[0] != 0]  # PyTorch lets an empty vector join any array.
    return pg.concat([cast(x, dtype) for x in kept], dim) if kept else cast(arrays[0], dtype)


@rule("unfold unfold_copy")
def unfold(x: Array, dim: int, size: int, step: int) -> Array:
    if not x.ndim:
        return x.reshape(1)[:size]
    dim %= x.ndim
    starts = pg.arange((x.shape[dim] - size) // step + 1) * step
    return pg.moveaxis(pg.take(x, starts[:, None] + pg.arange(size), dim), dim + 1, -1)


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


rule("unbind_copy.int")(lambda x, dim=0: list(pg.unstack(x, axis=dim)))
