"""Products in which each row picks its own matrix."""

from parigrad.arrays import operands
from parigrad.arrays.array import Array
from parigrad.core.errors import ShapeError
from parigrad.library.grouped_matmul.op import GROUPED_MATMUL
from parigrad.ops.indexing import checked


def grouped_matmul(x: Array, weights: Array, experts: Array) -> Array:
    """Row `i` of `x` [M, K] times `weights[experts[i]]` of [E, K, N]. The rows may come in any order."""
    rows, matrices = operands.product_operands(x, weights)
    picks = operands.as_node(experts, rows.device)
    if rows.ndim != 2 or matrices.ndim != 3 or rows.shape[1] != matrices.shape[1] or picks.shape != rows.shape[:1]:
        raise ShapeError(
            f"grouped_matmul: x {rows.shape}, weights {matrices.shape} and experts {picks.shape} do not fit. "
            "They must be [M, K], [E, K, N] and [M]."
        )
    return Array(GROUPED_MATMUL(rows, matrices, checked(picks, matrices.shape[0], wrap=False)))
