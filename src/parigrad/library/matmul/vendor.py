"""Which matmuls cuBLASLt takes, and in which layouts."""

import itertools
from typing import NamedTuple

from parigrad.core.dtypes import float32, float64, widened
from parigrad.graph.op import Node, named_operands
from parigrad.ir.gpu.hardware import VECTOR_BYTES
from parigrad.ir.layout import Layout
from parigrad.library.lowered import is_ordered
from parigrad.library.target import Target


class Matrices(NamedTuple):
    """A layout as cuBLASLt takes it."""

    by_rows: bool
    leading: int
    batch_stride: int


def as_matrices(layout: Layout) -> Matrices | None:
    (rows, columns), (row_stride, column_stride) = layout.shape[-2:], layout.strides[-2:]
    batch = Layout(layout.shape[:-2], layout.strides[:-2]).runs() or [(1, 0)]
    # Unlike a comparison of two sizes, this takes a guard. Where the runs happen to merge, a fixed plan makes no copy.
    if any(outer - n * stride != 0 for (_, outer), (n, stride) in itertools.pairwise(batch)) or batch[0][1] < 0:
        return None
    if column_stride == 1 and row_stride >= columns:
        return Matrices(True, row_stride, batch[0][1])
    return Matrices(False, column_stride, batch[0][1]) if row_stride == 1 and column_stride >= rows else None


def suits_cublas(node: Node, target: Target) -> bool:
    """It has no bias in float64, and chooses its own order of sums."""
    has_dtype = widened(node.dtype) is float32 or (node.dtype is float64 and named_operands(node).bias is None)
    return has_dtype and not is_ordered(node)


def reads_layout(node: Node, position: int, layout: Layout) -> bool:
    if position == 2:
        return layout.strides == (1,) and _is_aligned(layout.offset, node)
    if (matrices := as_matrices(layout)) is None:
        return False
    # Whole rows of a matrix are aligned as well as those of a copy would be, wherever they start.
    is_dense = matrices.leading == layout.shape[-1 if matrices.by_rows else -2]
    return (is_dense and layout.offset % matrices.leading == 0) or _is_aligned(layout.offset, node)


def _is_aligned(offset: int, node: Node) -> bool:
    return offset * node.dtype.itemsize % VECTOR_BYTES == 0
