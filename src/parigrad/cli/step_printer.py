"""Prints a run's steps from a thread, so that the reader of the output cannot keep the run from saving.

Open MPI's launcher stops reading a second before it sends SIGTERM, and a signal to a whole job also ends its `tee`.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from parigrad.cli.display import drop_unread_output, show_error
from parigrad.training.stopping import StopRequest

_HEED_SECONDS = 0.02
_IN_ORDER_SECONDS = 0.1  # For the last steps to show before the error. Open MPI kills a rank 1 s after SIGTERM.
_READER_SECONDS = 5


class StepPrinter:
    def __init__(self, request: StopRequest) -> None:
        self._request, self._thread = request, ThreadPoolExecutor(1, "parigrad-printer")

    def call(self, prints: Callable[..., None], *arguments: Any) -> None:
        """Once there is a request to stop, it neither waits for the call nor raises its error."""
        printed = self._thread.submit(prints, *arguments)
        while self._request.number is None and not printed.done():
            wait([printed], _HEED_SECONDS)
        if self._request.number is None:
            printed.result()

    def end_with_error(self, message: str, status: int) -> None:
        """If the reader stays stalled, or Ctrl-C ends the wait for it, the process exits here with this status."""
        with suppress(KeyboardInterrupt):
            wait([flushed := self._thread.submit(drop_unread_output)], _IN_ORDER_SECONDS)
            with suppress(BrokenPipeError):
                show_error(message)
            if wait([flushed], _READER_SECONDS).done:
                drop_unread_output()
                return
        os._exit(status)  # Python's own exit would hang on the thread, or abort on the stream that it has locked.

    def close(self) -> None:
        self._thread.shutdown(wait=False)
