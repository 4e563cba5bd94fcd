"""Which matmuls cuBLASLt takes, and in which layouts."""

import itertools
from typing import NamedTuple

from parigrad.core.dtypes import float32, float64, widened
from parigrad.core.sizes import divides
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
    offset_bytes = layout.offset * node.dtype.itemsize
    if position == 2:
        return layout.strides == (1,) and offset_bytes % VECTOR_BYTES == 0
    if (matrices := as_matrices(layout)) is None:
        return False
    if divides(VECTOR_BYTES, offset_bytes):
        return True
    # A copy of whole rows would be no better aligned. So a slice of rows needs no guard on where it starts.
    gap = matrices.leading - layout.shape[-1 if matrices.by_rows else -2]
    return (gap == 0 and layout.offset % matrices.leading == 0) or offset_bytes % VECTOR_BYTES == 0
