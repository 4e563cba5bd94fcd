"""The cpu's queue: a thread that runs jobs in order, while those who submitted them go on or wait in Python."""

import ctypes
import os
import queue
import threading
from collections.abc import Callable, Sequence

from parigrad.backends.base import PATIENCE_SECONDS
from parigrad.backends.cpu.jit import keep_forever
from parigrad.core.errors import DeviceError, OutOfMemoryError
from parigrad.core.interrupts import Uninterrupted


class Job:
    """Its own fence. The action gives the guard report, if there is one, and should end early once `stop` is set."""

    def __init__(self, action: Callable[[], Sequence[int] | None], stop: ctypes.c_int64 | None = None) -> None:
        self.stop = stop
        self._action: Callable[[], Sequence[int] | None] | None = action
        self._report: Sequence[int] = ()
        self._failure: tuple[type[Exception], str] | None = None
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        assert self._action is not None
        try:
            self._report = self._action() or ()
        except MemoryError as error:
            self._failure = OutOfMemoryError, f"out of memory on cpu: {error}. Use a smaller batch or model."
        except Exception as error:
            self._failure = DeviceError, f"cpu: queued work failed with {error!r}. Please report this."
        self._action = None
        self._running.release()

    def is_done(self) -> bool:
        return self._action is None

    def block(self) -> None:
        while self._action is not None:
            if self._running.acquire(timeout=PATIENCE_SECONDS):
                self._running.release()

    def wait(self) -> Sequence[int]:
        self.block()
        if self._failure is not None:
            kind, message = self._failure
            raise kind(message)
        return self._report


class Worker:
    """One submitter at a time. The thread starts with the first job."""

    def __init__(self) -> None:
        self._last: Job | None = None
        self._running: Job | None = None
        self._process = 0
        self._thread: threading.Thread | None = None
        keep_forever(self)  # And with it the memory of a job that is still running when the interpreter ends.

    def is_idle(self) -> bool:
        return self._last is None or self._last.is_done()

    def is_this_thread(self) -> bool:
        return self._thread is threading.current_thread()

    def submit(self, job: Job) -> Job:
        with Uninterrupted():
            if self._process != os.getpid():  # Threads do not survive a fork.
                self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
                self._thread = threading.Thread(target=self._serve, name="parigrad-cpu", daemon=True)
                self._thread.start()
                self._process = os.getpid()
            self._last = job
            self._jobs.put(job)
        return job

    def drain(self) -> None:
        if self._last is not None:
            self._last.block()

    def _serve(self) -> None:
        while True:
            self._running = self._jobs.get()
            self._running.run()
