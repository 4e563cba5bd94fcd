"""Graph to graph: reverse and forward derivatives, and batching."""

from parigrad.autodiff import batching, custom, forward, loops, recurrent, reverse

__all__ = ["batching", "custom", "forward", "loops", "recurrent", "reverse"]
