"""Each op once: its type rule, NumPy reference, derivative and sample inputs."""

from parigrad.ops import attention, elementwise, indexing, layers, matmul, random, reductions, sources, views

__all__ = ["attention", "elementwise", "indexing", "layers", "matmul", "random", "reductions", "sources", "views"]
