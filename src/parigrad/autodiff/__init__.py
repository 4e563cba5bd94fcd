"""Graph to graph: reverse and forward derivatives, and batching."""

from parigrad.autodiff import batching, custom, forward, reverse

__all__ = ["batching", "custom", "forward", "reverse"]
