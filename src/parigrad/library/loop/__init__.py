"""The loop that `scan`, `while_loop` and `cond` record."""

from parigrad.library.loop import transforms  # Its rules must be known wherever the op is.

__all__ = ["transforms"]
