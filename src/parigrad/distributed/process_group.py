"""The ranks, over MPI. They agree on each call before it starts, so that a rank that strays or ends is an error."""

import contextlib
import hashlib
import os
import sys
import time
from typing import Any, NoReturn

import numpy as np

from parigrad.core import launcher
from parigrad.core.errors import RankError

_INSTALL = "Run: pip install 'parigrad[mpi]', and unless the system has an MPI, also: pip install mpich."
_MATCH = "With the mpich package use the mpiexec beside python, and for the system's MPI run: pip uninstall mpich."
_DIGEST_BYTES, _TEXT_BYTES = 16, 239
_ENDED = "has ended"
_SPIN_SECONDS, _MAX_NAP_SECONDS = 1e-4, 0.01
_MAX_MESSAGE_BYTES = 1 << 30  # Some MPIs count in 32 bits.
_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))


def _load_mpi() -> Any:
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except ModuleNotFoundError:
        raise RankError(f"this process was started by an MPI launcher, but mpi4py is missing. {_INSTALL}") from None
    except (ImportError, RuntimeError) as error:
        raise RankError(f"mpi4py cannot load an MPI library ({str(error).splitlines()[0]}). {_INSTALL}") from None
    return MPI


def _start_mpi() -> Any:
    mpi = _load_mpi()
    vendor = mpi.get_vendor()[0]
    if not mpi.Is_initialized():
        # MPICH would end the process, with a message that names no cure.
        speaks_pmix = vendor != "MPICH" or "pmix" in mpi.Get_library_version().lower()
        if "PMIX_RANK" in os.environ and "PMI_RANK" not in os.environ and not speaks_pmix:
            raise RankError(f"the launcher speaks PMIx, as Open MPI's does, and mpi4py's MPICH does not. {_MATCH}")
        mpi.Init_thread()
    if (size := mpi.COMM_WORLD.Get_size()) != (launcher.launched_size() or size):
        raise RankError(
            f"the launcher started {launcher.launched_size()} ranks, but mpi4py's {vendor} sees {size}, so each would "
            f"work alone. {_MATCH}"
        )
    if mpi.Query_thread() < mpi.THREAD_SERIALIZED:
        raise RankError("MPI was started for one thread only. Leave mpi4py.rc.thread_level at its default.")
    return mpi


def _messages(array: np.ndarray) -> list[np.ndarray]:
    content = array.view(np.uint8)
    return [content[start : start + _MAX_MESSAGE_BYTES] for start in range(0, content.size, _MAX_MESSAGE_BYTES)]


class ProcessGroup:
    """For one thread at a time. Without a launcher it has one rank, and no MPI."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.failure: str | None = None  # Once set, the ranks are out of step for good.
        self._process = os.getpid()
        if why := launcher.why_ranks_cannot_join():
            raise RankError(why)
        if launcher.is_launched():
            self._mpi = _start_mpi()
            self._ranks = self._mpi.COMM_WORLD.Dup()  # The user's own messages cannot meet ours.
            self.rank, self.size = self._ranks.Get_rank(), self._ranks.Get_size()

    @property
    def is_open(self) -> bool:
        return self.size > 1 and self._process == os.getpid() and not self._mpi.Is_finalized()

    def check(self) -> None:
        if self.failure is not None:
            raise RankError(self.failure)

    def agree(self, call: str, flag: bool = False) -> bool:
        """Waits until all ranks are in the same `call`, and tells whether any raised its flag."""
        self.check()
        if self.size == 1:
            return flag
        if not self.is_open:
            raise RankError("a forked child, or a process that has finalized MPI, cannot reach the other ranks.")
        text = call.encode(errors="replace")
        shown = text if len(text) <= _TEXT_BYTES else text[: _TEXT_BYTES - 3] + b"..."
        header = bytes([flag]) + hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest() + shown.ljust(_TEXT_BYTES)
        headers = np.empty((self.size, len(header)), np.uint8)
        try:
            _await_rank(self._ranks.Iallgather(header, headers))
        except BaseException:
            self.failure = f"rank {self.rank} was interrupted while it waited for the others. Start the program again."
            self._abandoned = header, headers  # MPI may yet write there.
            raise
        if (headers[:, 1:] != headers[0, 1:]).any():
            self.failure = _disagreement(headers[:, 1:])
            self.check()
        return bool(headers[:, 0].any())

    def all_gather_object(self, value: Any) -> list[Any]:
        """Each rank's value. Like all that follow, it comes after `agree`."""
        return self._ranks.allgather(value) if self.size > 1 else [value]

    def broadcast_object(self, value: Any) -> Any:
        return self._ranks.bcast(value) if self.size > 1 else value

    def broadcast(self, array: np.ndarray, root: int) -> None:
        for message in _messages(array) if self.size > 1 else ():
            self._ranks.Bcast(message, root)

    def send_recv(self, sent: list[tuple[int, np.ndarray]], received: list[tuple[int, np.ndarray]]) -> None:
        """Flat arrays, each with the rank at its other end. Those between two ranks pair up in order."""
        requests = [self._ranks.Irecv(message, rank) for rank, array in received for message in _messages(array)]
        requests += [self._ranks.Isend(message, rank) for rank, array in sent for message in _messages(array)]
        while requests and not self._mpi.Request.Testall(requests):
            _yield_core()  # The backward pass may share it, and gets on while the other rank catches up.

    def leave(self) -> None:
        """Waits for the others to end too. One that still counts on this rank gets an error."""
        self.agree(_ENDED)

    def abort(self, code: int) -> NoReturn:
        flush_output()
        if self.is_open:
            time.sleep(0.2)  # The launcher drops the output that it has not yet passed on.
            self._mpi.COMM_WORLD.Abort(code)
            os._exit(code)
        sys.exit(code)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # A closed pipe must not keep the job alive.
            stream.flush()


def _await_rank(request: Any) -> None:
    """MPI's own wait is deaf to signals, and spins on a core that the awaited rank may need."""
    start = time.perf_counter()
    while not request.Test():
        if (waited := time.perf_counter() - start) > _SPIN_SECONDS:
            time.sleep(min(waited / 20, _MAX_NAP_SECONDS))


def _disagreement(headers: np.ndarray) -> str:
    calls = [header[_DIGEST_BYTES:].tobytes().decode(errors="replace").rstrip() for header in headers]
    if _ENDED in calls:
        waiting = next(rank for rank, call in enumerate(calls) if call != _ENDED)
        return (
            f"rank {calls.index(_ENDED)} has ended, while rank {waiting} waits for it in {calls[waiting]}. Unless it "
            "failed, give every rank the same number of steps."
        )
    other = next(rank for rank, header in enumerate(headers) if (header != headers[0]).any())
    return (
        f"the ranks disagree: rank 0 is in {calls[0]}, and rank {other} in {calls[other]}. Every rank must make the "
        "same calls in the same order, on arrays of the same shapes, dtypes and kind of device."
    )
