"""Prints a run's steps from a thread, so that the reader of the output cannot keep the run from saving.

Open MPI's launcher stops reading a second before it sends SIGTERM, and a signal to a whole job also ends its `tee`.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from parigrad.training.stopping import StopRequest

_HEED_SECONDS = 0.02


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

    def catch_up(self, most_seconds: float) -> None:
        wait([self._thread.submit(lambda: None)], most_seconds)

    def close(self) -> None:
        """Waits for every call."""
        self._thread.shutdown()
