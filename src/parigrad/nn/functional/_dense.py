"""Linear layers and embeddings."""

from parigrad.arrays import linear_algebra, operands
from parigrad.arrays.array import Array
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.ops import elementwise as _ops
from parigrad.ops import indexing as _indexing

__all__ = ["embedding", "linear"]


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`x @ weight.T + bias`, with `weight` as [out, in]."""
    node, matrix, *offset = operands.product_operands(x, weight, *([] if bias is None else [bias]))
    if matrix.ndim != 2 or node.shape[-1:] != matrix.shape[1:] or any(b.shape != matrix.shape[:1] for b in offset):
        raise ShapeError(
            f"linear: input {node.shape}, weight {matrix.shape} and bias {offset[0].shape if offset else None} "
            "do not fit. They must be [..., in], [out, in] and [out]."
        )
    return Array(linear_algebra.product(node, matrix.transposed(), *offset))


def embedding(indices: Array, weight: Array, padding_idx: int | None = None) -> Array:
    """The rows of `weight` at `indices`. Row `padding_idx` gets no gradient."""
    table = operands.as_node(weight)
    if table.ndim != 2:
        raise ShapeError(f"embedding: the weight must be [rows, width], not {table.shape}. The indices come first.")
    index = _indexing.checked(operands.as_node(indices, table.device), table.shape[0], wrap=False)
    rows = _indexing.TAKE(table, index, axis=0)
    if padding_idx is not None:
        if not -table.shape[0] <= padding_idx < table.shape[0]:
            raise ArgumentError(f"embedding: padding_idx must be one of the {table.shape[0]} rows, not {padding_idx}.")
        is_padding = index.equals(padding_idx % table.shape[0]).reshape((*index.shape, 1))
        rows = _ops.WHERE(is_padding, _ops.STOP_GRADIENT(rows), rows)
    return Array(rows)
