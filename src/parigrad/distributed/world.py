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
from parigrad.distributed.channel import Channel, flush_output
from parigrad.runtime.queues import queue_of

T = TypeVar("T")

_channel: Channel | None = None
_starting = threading.Lock()
_claimant: Backend | None = None  # The last to be given exchanges. Its own thread may still be running them.


def channel() -> Channel:
    global _channel
    if _channel is None:
        with _starting:
            if _channel is None:
                _channel = Channel()
                if _channel.size > 1:
                    atexit.register(_leave)
    return _channel


def init() -> None:
    """Connects to the other ranks, if a launcher started any. It is optional, and calling it again is harmless."""
    channel()


def rank() -> int:
    """This process's number, from 0."""
    return channel().rank


def world_size() -> int:
    """The number of ranks, which is 1 without a launcher."""
    return channel().size


def joined_rank() -> int | None:
    """`None` unless this process has joined other ranks. Unlike `rank`, it never does so."""
    return _channel.rank if _channel is not None and _channel.is_open else None


def chosen_route() -> str | None:
    if (route := os.environ.get("PARIGRAD_COLLECTIVES") or None) not in (None, "host", "nccl"):
        raise ArgumentError(f"PARIGRAD_COLLECTIVES={route} is unknown. Use host or nccl, or unset it.")
    return route


def exchanges() -> bool:
    """Whether collectives do any work. With a chosen route they do in a world of one too, which tries that route."""
    return chosen_route() is not None or world_size() > 1


def claim(backend: Backend | None) -> Channel:
    """Gives the channel to a device's queue, or with `None` to this thread, once its last user has done with it."""
    global _claimant
    if _claimant is not None and _claimant is not backend:
        _claimant.finish_on_host()
    _claimant = backend
    channel().check()
    return channel()


def share(value: T, doing: str = "share") -> T:
    """Rank 0's value, which must pickle. `doing` names the call if the ranks disagree."""
    (line := claim(None)).agree(doing)
    return line.share(value)


def gather(value: Any, doing: str = "gather") -> list[Any]:
    (line := claim(None)).agree(doing)
    return line.gather(value)


def any_rank(flag: bool, doing: str = "any_rank") -> bool:
    return claim(None).agree(doing, bool(flag))


def barrier(doing: str = "barrier") -> None:
    claim(None).agree(doing)


def abort(code: int) -> NoReturn:
    """Ends all ranks at once. In a world of one it is `sys.exit`."""
    if _channel is not None:
        _channel.abort(code)
    if is_launched():
        _die()
    sys.exit(code)


def _die() -> None:
    """Before a rank has joined, MPICH's launcher heeds its death by a signal, but not its exit code."""
    flush_output()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def _leave_unjoined() -> None:
    if _channel is None and hasattr(sys, "last_value"):
        _die()


def _leave() -> None:
    """Left to itself, a rank that failed would wait in MPI_Finalize for the others, and they for it."""
    if not channel().is_open:
        return
    if (uncaught := getattr(sys, "last_value", None)) is not None:
        abort(130 if isinstance(uncaught, KeyboardInterrupt) else 1)
    try:
        claim(None).leave()
        for backend in loaded_backends():  # Another rank's GPU may still need this one's part of an exchange.
            queue_of(backend).drain()
    except RankError as error:
        print(f"rank {rank()} stops, because {error}", file=sys.stderr)
        abort(1)
    except KeyboardInterrupt:
        abort(130)


if is_launched():
    atexit.register(_leave_unjoined)
