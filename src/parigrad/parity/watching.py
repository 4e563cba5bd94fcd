"""Checks the plans that a program runs, just before it runs them."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from parigrad.backends.allocator import Buffer
from parigrad.parity.checking import check_plan
from parigrad.parity.report import Report
from parigrad.runtime import loaded_executable


@dataclass(eq=False)
class _Seen:
    runs: int = 0
    is_settled: bool = False


class Watch:
    """Checks a plan's first run and, with `every`, one in so many of the later ones, until it shows a fault."""

    def __init__(self, every: int | None = None) -> None:
        self.failures: list[str] = []  # Why some checks could not finish.
        self._every = every
        self._seen: dict[int, _Seen] = {}  # By the plan's id, since hashing one is slow.
        self._reports: dict[_Seen, Report] = {}

    @property
    def reports(self) -> list[Report]:
        """One for each plan: that of its last check. Faults come in the order in which they arose."""
        return list(self._reports.values())

    @contextmanager
    def watching(self) -> Iterator[None]:
        """It sees every thread."""
        loaded_executable.watchers.append(self._before_run)
        try:
            yield
        finally:
            loaded_executable.watchers.remove(self._before_run)

    def _before_run(self, loaded: loaded_executable.LoadedExecutable, inputs: Sequence[Buffer]) -> None:
        if (seen := self._seen.get(key := id(loaded.plan))) is None:
            seen = self._seen[key] = _Seen()
            weakref.finalize(loaded.plan, self._seen.pop, key)
        is_due = not seen.is_settled and seen.runs % (self._every or 1) == 0
        seen.runs += 1
        if not is_due:
            return
        try:
            with np.errstate(all="ignore"):  # The program may have asked NumPy to raise.
                report = check_plan(loaded.plan, loaded.backend, inputs)
        except Exception as error:  # The program must go on as it would have.
            self.failures.append(f"{type(error).__name__}: {error}")
            seen.is_settled = True
            return
        if not report.ok:
            self._reports.pop(seen, None)
        self._reports[seen] = report
        seen.is_settled = self._every is None or not report.ok
