"""This process among the ranks: its number, small agreements with the others, and its end."""

import atexit
import os
import signal
import sys
import threading
from typing import Any, NoReturn, TypeVar

from parigrad.backends import loaded_backends
from parigrad.backends.base import Backend
from parigrad.core.errors import ArgumentError, RankError
from parigrad.core.launcher import is_launched as is_launched
from parigrad.distributed.process_group import ProcessGroup, flush_output
from parigrad.runtime.queues import queue_of

T = TypeVar("T")

_group: ProcessGroup | None = None
_starting = threading.Lock()
_claimant: Backend | None = None  # The last to be given collectives. Its own thread may still be running them.


def process_group() -> ProcessGroup:
    global _group
    if _group is None:
        with _starting:
            if _group is None:
                _group = ProcessGroup()
                if _group.size > 1:
                    atexit.register(_leave)
    return _group


def init() -> None:
    """Connects to the other ranks, if a launcher started any. It is optional, and calling it again is harmless."""
    process_group()


def rank() -> int:
    """This process's number, from 0."""
    return process_group().rank


def world_size() -> int:
    """The number of ranks, which is 1 without a launcher."""
    return process_group().size


def joined_rank() -> int | None:
    """`None` unless this process has joined other ranks. Unlike `rank`, it never does so."""
    return _group.rank if _group is not None and _group.is_open else None


def chosen_transport() -> str | None:
    if (transport := os.environ.get("PARIGRAD_COLLECTIVES") or None) not in (None, "host", "nccl"):
        raise ArgumentError(f"PARIGRAD_COLLECTIVES={transport} is unknown. Use host or nccl, or unset it.")
    return transport


def runs_collectives() -> bool:
    """Whether collectives do any work. With a chosen transport they do in a world of one too, to try it."""
    return chosen_transport() is not None or world_size() > 1


def claim(backend: Backend | None) -> ProcessGroup:
    """Gives the process group to a device's queue, or with `None` to this thread, once its last user is done."""
    global _claimant
    if _claimant is not None and _claimant is not backend:
        _claimant.finish_on_host()
    _claimant = backend
    process_group().check()
    return process_group()


def broadcast_object(value: T, call: str = "broadcast_object") -> T:
    """Rank 0's value, which must pickle. `call` names it if the ranks disagree."""
    (group := claim(None)).agree(call)
    return group.broadcast_object(value)


def all_gather_object(value: Any, call: str = "all_gather_object") -> list[Any]:
    (group := claim(None)).agree(call)
    return group.all_gather_object(value)


def any_rank(flag: bool, call: str = "any_rank") -> bool:
    return claim(None).agree(call, bool(flag))


def barrier(call: str = "barrier") -> None:
    claim(None).agree(call)


def abort(code: int) -> NoReturn:
    """Ends all ranks at once. In a world of one it is `sys.exit`."""
    if _group is not None:
        _group.abort(code)
    if is_launched():
        _die()
    sys.exit(code)


def _die() -> None:
    """Before a rank has joined, MPICH's launcher heeds its death by a signal, but not its exit code."""
    flush_output()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def _leave_unjoined() -> None:
    if _group is None and hasattr(sys, "last_value"):
        _die()


def _leave() -> None:
    """Left to itself, a rank that failed would wait in MPI_Finalize for the others, and they for it."""
    if not process_group().is_open:
        return
    if (uncaught := getattr(sys, "last_value", None)) is not None:
        abort(130 if isinstance(uncaught, KeyboardInterrupt) else 1)
    try:
        claim(None).leave()
        for backend in loaded_backends():  # Another rank's GPU may still need this one's part of a collective.
            queue_of(backend).drain()
    except RankError as error:
        print(f"rank {rank()} stops, because {error}", file=sys.stderr)
        abort(1)
    except KeyboardInterrupt:
        abort(130)


if is_launched():
    atexit.register(_leave_unjoined)
