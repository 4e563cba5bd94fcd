"""Linear layers and embeddings."""

import math

from parigrad.arrays import matrix_products, operands
from parigrad.arrays.array import Array
from parigrad.arrays.quantized import Quantized, dequantize
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.modes import modes
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node
from parigrad.library.quantized.op import QUANTIZED_MATMUL
from parigrad.ops import elementwise as _ops
from parigrad.ops import indexing as _indexing

__all__ = ["embedding", "linear"]


def _check_shapes(x: Node, weight: Shape, offset: list[Node]) -> None:
    if len(weight) != 2 or x.shape[-1:] != weight[1:] or any(bias.shape != weight[:1] for bias in offset):
        raise ShapeError(
            f"linear: input {x.shape}, weight {weight} and bias {offset[0].shape if offset else None} "
            "do not fit. They must be [..., in], [out, in] and [out]."
        )


def _quantized_linear(x: Array, weight: Quantized, *bias: Array) -> Node:
    node, *offset = operands.product_operands(
        Array(operands.as_float(Array(operands.as_node(x, weight.device)))), *bias
    )
    _check_shapes(node, weight.shape, offset)
    attrs = {} if modes.matmul_precision == "highest" else {modes.matmul_precision: True}
    if offset and node.wide() is not node:
        attrs["wide"] = True
    rows = node.reshape((math.prod(node.shape[:-1]), node.shape[-1]))
    total = QUANTIZED_MATMUL(rows, weight.data._value, format=weight.format, **attrs)
    return sum(map(Node.wide, offset), total).astype(node.dtype).reshape((*node.shape[:-1], weight.shape[0]))


def linear(x: Array, weight: Array | Quantized, bias: Array | None = None) -> Array:
    """`x @ weight.T + bias`, with `weight` as [out, in]. A quantized weight stays packed; `x` sets the dtype."""
    biases = [] if bias is None else [bias]
    if isinstance(weight, Quantized):
        return Array(_quantized_linear(x, weight, *biases))
    node, matrix, *offset = operands.product_operands(x, weight, *biases)
    _check_shapes(node, matrix.shape, offset)
    return Array(matrix_products.product(node, matrix.transposed(), *offset))


def embedding(indices: Array, weight: Array | Quantized, padding_idx: int | None = None) -> Array:
    """The rows of `weight` at `indices`. Row `padding_idx` gets no gradient. A quantized weight gives float32."""
    if isinstance(weight, Quantized):
        return dequantize(Quantized(embedding(indices, weight.data, padding_idx), weight.format))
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
