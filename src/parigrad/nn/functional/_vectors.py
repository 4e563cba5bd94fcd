"""Vectors along an axis: their directions and distances, and those that stand for classes."""

from typing import Any

from parigrad.arrays import creation, manipulation, norms, operands
from parigrad.arrays.array import Array
from parigrad.arrays.autocast import wide_under_autocast
from parigrad.core.dtypes import INTEGERS, int64
from parigrad.core.errors import ArgumentError
from parigrad.core.shapes import as_integer
from parigrad.graph.schema import check_dtype
from parigrad.nn.functional._norms import normalize
from parigrad.ops import indexing as _indexing

__all__ = ["cosine_similarity", "one_hot", "pairwise_distance"]


def cosine_similarity(x1: Array, x2: Array, axis: int = 1, eps: float = 1e-8) -> Array:
    nodes, dtype = operands.wide_operands(x1, x2, floating=True)
    a, b = (normalize(x, 2, axis, eps) for x in manipulation.broadcast_arrays(*map(Array, nodes)))
    return (a * b).sum(axis).astype(wide_under_autocast(dtype))


def pairwise_distance(x1: Array, x2: Array, p: float = 2.0, eps: float = 1e-6, keepdims: bool = False) -> Array:
    """The `p`-norm of `x1 - x2 + eps` along the last axis."""
    (a, b), dtype = operands.wide_operands(x1, x2, floating=True)
    return norms.vector_norm(Array(a - b) + eps, axis=-1, keepdims=keepdims, ord=p).astype(wide_under_autocast(dtype))


def one_hot(labels: Any, num_classes: int = -1) -> Array:
    """int64, with a new last axis. Without `num_classes` it reads the largest label, which `compile` cannot do."""
    node = operands.as_node(labels)
    check_dtype("one_hot", node.dtype, (int64, *INTEGERS))
    classes = as_integer(num_classes, "num_classes")
    if classes == -1 and node.size:
        classes = max(int(Array(node).max()), 0) + 1
    if classes < 1:
        raise ArgumentError(
            f"one_hot: cannot make {classes} classes for labels {node.shape}. Pass num_classes of 1 or more."
        )
    index = Array(_indexing.checked(node, classes, wrap=False))
    return (index[..., None] == creation.arange(classes, dtype=index.dtype, device=node.device)).astype(int64)
