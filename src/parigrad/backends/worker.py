"""A thread that runs a device's jobs in order, while those who submitted them go on or wait in Python."""

import os
import queue
import threading
from collections.abc import Callable, Sequence

from parigrad.backends.base import PATIENCE_SECONDS
from parigrad.core.devices import Device
from parigrad.core.errors import DeviceError, OutOfMemoryError
from parigrad.core.interrupts import Uninterrupted


class Task:
    """Its own fence. The action gives the bounds report, if there is one."""

    def __init__(self, action: Callable[[], Sequence[int] | None]) -> None:
        self._action: Callable[[], Sequence[int] | None] | None = action
        self._report: Sequence[int] = ()
        self._failure: tuple[type[Exception], str] | None = None
        self._running = threading.Lock()
        self._running.acquire()

    def run(self, device: Device) -> None:
        assert self._action is not None
        try:
            self._report = self._action() or ()
        except (DeviceError, OutOfMemoryError) as error:
            self._failure = type(error), str(error)
        except MemoryError as error:
            self._failure = OutOfMemoryError, f"out of memory on cpu: {error}. Use a smaller batch or model."
        except Exception as error:
            self._failure = DeviceError, f"{device}: queued work failed with {error!r}. Please report this."
        self._action = None
        self._running.release()

    def is_done(self, within: float = 0) -> bool:
        if within and self._action is not None and self._running.acquire(timeout=within):
            self._running.release()
        return self._action is None

    def block(self) -> None:
        while not self.is_done(PATIENCE_SECONDS):
            pass

    def wait(self) -> Sequence[int]:
        self.block()
        if self._failure is not None:
            kind, message = self._failure
            raise kind(message)
        return self._report


class Worker:
    """One submitter at a time. The thread starts with the first job."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._last: Task | None = None
        self._process = 0
        self._thread: threading.Thread | None = None

    def is_idle(self, within: float = 0) -> bool:
        return (last := self._last) is None or last._action is None or last.is_done(within)

    def is_this_thread(self) -> bool:
        return self._thread is threading.current_thread()

    def submit(self, job: Task) -> Task:
        with Uninterrupted():
            if self._process != os.getpid():  # Threads do not survive a fork.
                self._jobs: queue.SimpleQueue[Task] = queue.SimpleQueue()
                self._thread = threading.Thread(target=self._serve, name=f"parigrad-{self._device}", daemon=True)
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
            self._jobs.get().run(self._device)
