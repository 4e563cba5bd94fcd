"""Diagonals and triangles of matrices."""

from typing import Any

from parigrad.arrays import manipulation, reductions
from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, chosen_device
from parigrad.arrays.writes import view_of
from parigrad.core.devices import Device
from parigrad.core.dtypes import as_dtype, float32
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape, as_integer, as_shape
from parigrad.core.sizes import maximum, minimum
from parigrad.graph.op import Node
from parigrad.ops.elementwise import WHERE
from parigrad.ops.sources import positions
from parigrad.ops.views import pad

__all__ = ["diag", "diagonal", "eye", "identity", "trace", "tri", "tril", "triu"]


def _columns_and_diagonal(shape: Shape, k: int, device: Device) -> tuple[Node, Node]:
    """Each element's column, and the column in which diagonal `k` crosses its row."""
    k = minimum(maximum(as_integer(k, "k"), -shape[-2]), shape[-1])
    return positions(shape, -1, device), positions(shape, -2, device) + k


def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: str | None = None
) -> Array:
    shape = as_shape((n_rows, n_rows if n_cols is None else n_cols))
    column, crossing = _columns_and_diagonal(shape, k, chosen_device(device))
    return Array(column.equals(crossing).astype(float32 if dtype is None else as_dtype(dtype)))


def identity(n: int, dtype: Any = None, *, device: str | None = None) -> Array:
    return eye(n, dtype=dtype, device=device)


def tri(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: str | None = None
) -> Array:
    """Ones on and below diagonal `k`."""
    shape = as_shape((n_rows, n_rows if n_cols is None else n_cols))
    column, crossing = _columns_and_diagonal(shape, k, chosen_device(device))
    return Array((column <= crossing).astype(float32 if dtype is None else as_dtype(dtype)))


def _triangle(x: Array, k: int, lower: bool) -> Array:
    node = as_node(x)
    if node.ndim < 2:
        raise ShapeError(f"a triangle needs at least two axes, not shape {node.shape}.")
    column, crossing = _columns_and_diagonal(node.shape, k, node.device)
    return Array(WHERE(column <= crossing if lower else column >= crossing, node, 0))


def tril(x: Array, /, k: int = 0) -> Array:
    return _triangle(x, k, lower=True)


def triu(x: Array, /, k: int = 0) -> Array:
    return _triangle(x, k, lower=False)


def diagonal(x: Array, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """As in NumPy, of the first two axes unless told otherwise. `linalg.diagonal` takes the last two."""
    node, offset = manipulation.moveaxis(x, (axis1, axis2), (-2, -1))._value, as_integer(offset, "the offset")
    *batch, rows, columns = node.shape
    length = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    start = max(offset, -offset * columns) if length else 0
    flat = node.reshape((*batch, rows * columns))
    return view_of(Array(flat.slice(-1, start, length, columns + 1 if length > 1 else 1)), x)


def trace(x: Array, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return reductions.sum(diagonal(x, offset, axis1, axis2), -1, dtype=dtype)


def diag(x: Array, /, k: int = 0) -> Array:
    """Diagonal `k` of a matrix, or the matrix that has a vector there."""
    node, k = as_node(x), as_integer(k, "k")
    if node.ndim == 2:
        return diagonal(x, k)
    if node.ndim != 1:
        raise ShapeError(f"diag: needs a vector or a matrix, not shape {node.shape}. Use diagonal for more axes.")
    by_column = pad(node, 0, max(k, 0), max(-k, 0))
    column, crossing = _columns_and_diagonal(as_shape(by_column.shape * 2), k, node.device)
    return Array(WHERE(column.equals(crossing), by_column, 0))
