"""The loop that `scan` records."""

from parigrad.library.loop import transforms  # Its rules must be known wherever the op is.

__all__ = ["transforms"]
