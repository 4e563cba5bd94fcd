"""Arrays of indices: grids, triangles, and the way between flat positions and coordinates."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.arrays import creation, manipulation, sorting
from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, device_among
from parigrad.arrays.selection import valid_indices
from parigrad.core.dtypes import bool_, int64
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import as_integer, as_shape, contiguous_strides

__all__ = [
    "argwhere", "diag_indices", "indices", "ix_", "ravel_multi_index", "tril_indices", "triu_indices", "unravel_index",
]  # fmt: skip


def argwhere(x: Array, /) -> Array:
    """One row of coordinates for each element that is not zero."""
    return manipulation.stack(sorting.nonzero(Array(as_node(x))[None]), 1)[:, 1:]


def unravel_index(indices: Any, shape: Any) -> tuple[Array, ...]:
    """The coordinates of flat positions, which are checked and count from the end as in indexing."""
    extents = as_shape(shape)
    flat = Array(valid_indices(indices, math.prod(extents), device_among(indices)))
    return tuple(flat // stride % extent for stride, extent in zip(contiguous_strides(extents), extents, strict=True))


def ravel_multi_index(multi_index: Sequence[Any], dims: Any) -> Array:
    """The flat positions of coordinates, which are checked and count from the end as in indexing."""
    extents, device = as_shape(dims), device_among(*multi_index)
    if len(multi_index) != len(extents):
        raise ShapeError(f"ravel_multi_index: {len(multi_index)} coordinates do not fit {extents}. Give one an axis.")
    flat = creation.zeros((), int64, device=device)
    for index, extent in zip(multi_index, extents, strict=True):
        flat = flat * extent + Array(valid_indices(index, extent, device))
    return flat


def indices(dimensions: Any, dtype: Any = int64, sparse: bool = False, *, device: str | None = None) -> Any:
    """Each element's coordinate along each axis, stacked, or with `sparse` as a tuple that broadcasts."""
    lines = [creation.arange(extent, dtype=dtype, device=device) for extent in as_shape(dimensions)]
    grids = manipulation.meshgrid(*lines, indexing="ij", sparse=sparse)
    return tuple(grids) if sparse else manipulation.stack(grids)


def ix_(*sequences: Any) -> tuple[Array, ...]:
    """A key that selects every combination of these indices or masks."""
    lines = [Array(as_node(line, device_among(*sequences))) for line in sequences]
    if any(line.ndim != 1 for line in lines):
        raise ShapeError(f"ix_: the shapes are {[line.shape for line in lines]}. Give each one axis.")
    lines = [x.nonzero()[0] if x.dtype is bool_ else x if x.size else x.astype(int64) for x in lines]
    return tuple(manipulation.meshgrid(*lines, indexing="ij", sparse=True))


def diag_indices(n: int, ndim: int = 2, *, device: str | None = None) -> tuple[Array, ...]:
    return tuple(creation.arange(n, device=device) for _ in range(as_integer(ndim, "ndim")))


def _triangle(places: Any, n: int, k: int, m: int | None, device: str | None) -> tuple[Array, ...]:
    """They depend on no array, so they are constants, also under `compile`."""
    rows, columns = as_shape((n, n if m is None else m))
    return tuple(creation.asarray(line, int64, device=device) for line in places(rows, as_integer(k, "k"), columns))


def tril_indices(n: int, k: int = 0, m: int | None = None, *, device: str | None = None) -> tuple[Array, ...]:
    return _triangle(np.tril_indices, n, k, m, device)


def triu_indices(n: int, k: int = 0, m: int | None = None, *, device: str | None = None) -> tuple[Array, ...]:
    return _triangle(np.triu_indices, n, k, m, device)
