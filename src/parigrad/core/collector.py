"""Keeps Python's cycle collector from walking a large graph again and again while it grows."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pausing_collection() -> Iterator[None]:
    """Only for work that makes few cycles. If threads overlap, the first to come turns the collector back on."""
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
