"""The runtime's one lock, which a fork takes too."""

import os
import threading

from parigrad.backends import loaded_backends
from parigrad.core.interrupts import Uninterrupted

# Guards evaluated nodes, back ends and queues. Threads wait for a device without it wherever they can.
lock = threading.RLock()


def _before_fork() -> None:
    """Leaves the child a whole state."""
    lock.acquire()
    with Uninterrupted():
        for backend in loaded_backends():
            backend.finish_on_host()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
