"""Products in which each row picks its own matrix."""

from parigrad.arrays import operands
from parigrad.arrays.array import Array
from parigrad.library.grouped_matmul.op import GROUPED_MATMUL
from parigrad.ops.indexing import checked


def grouped_matmul(x: Array, weights: Array, experts: Array) -> Array:
    """Row `i` of `x` [M, K] times `weights[experts[i]]` of [E, K, N]. The rows may come in any order."""
    rows, matrices = operands.product_operands(x, weights)
    picks = operands.as_node(experts, rows.device)
    count = matrices.shape[0] if matrices.ndim == 3 else 1  # The op refuses any other rank.
    return Array(GROUPED_MATMUL(rows, matrices, checked(picks, count, wrap=False)))
