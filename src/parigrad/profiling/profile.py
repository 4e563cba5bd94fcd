"""`profile`, whose machinery loads at its first call."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Self

from parigrad.core.errors import ArgumentError, StateError
from parigrad.runtime.loaded_executable import watchers
from parigrad.runtime.lock import lock

if TYPE_CHECKING:
    from parigrad.profiling.kernels import KernelProfile


class Profile:
    """The kernels that were launched inside its `with` blocks, by any thread. Reading it waits for them."""

    def __init__(self) -> None:
        from parigrad.profiling.recorder import Recorder

        self._recorder = Recorder()

    def __enter__(self) -> Self:
        with lock:
            if any(isinstance(watcher, type(self._recorder)) for watcher in watchers):
                raise StateError("profile: another profile is open, and one sees every thread. End that one first.")
            watchers.append(self._recorder)
        return self

    def __exit__(self, *error: object) -> None:
        watchers.remove(self._recorder)

    @property
    def kernels(self) -> "list[KernelProfile]":
        """By total time, the longest first."""
        return self._recorder.kernels()

    def table(self, rows: int | None = 20) -> str:
        """The kernels that took longest, or with `None` all."""
        from parigrad.profiling.table import table

        if rows is not None and (not isinstance(rows, int) or rows < 0):
            raise ArgumentError(f"table: rows is {rows!r}. Give a count of kernels, or None for all.")
        return table(self.kernels, rows)

    def __repr__(self) -> str:
        return self.table()

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline of the last 100,000 launches, as JSON that Perfetto opens."""
        from parigrad.profiling.trace import write_trace

        launches = self._recorder.launches()
        write_trace(Path(path), launches, left_out=sum(kernel.calls for kernel in self.kernels) - len(launches))


def profile() -> Profile:
    """`with pg.profile() as profile:` times each kernel that runs in the block. Results and state stay the same."""
    return Profile()
