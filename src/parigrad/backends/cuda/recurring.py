"""Launches uncompiled work that recurs from a table of calls, with no Python for each launch."""

import itertools
from collections.abc import Sequence
from typing import Any

from parigrad.backends.allocator import Buffer
from parigrad.backends.cuda.blas import Matmul
from parigrad.backends.cuda.context import Context
from parigrad.backends.cuda.segments import GeneratedKernel, Launcher, Launches
from parigrad.backends.cuda.sized import ChainedLaunches, LaunchTable
from parigrad.compiler.plan import Step

MIN_STEPS = 8  # A table takes as long to fill in as a few launches from Python.
_MIN_RUNS, _MIN_LAUNCHES = 4, 2048  # By then they have cost what making a table does, with loading LLVM.


class RecurringLaunches(Launches):
    """Its buffers move from run to run, so a CUDA graph would not pay."""

    def __init__(self, context: Context, steps: Sequence[Step], launchers: Sequence[Launcher]) -> None:
        self.context, self.count, self.steps, self.launchers = context, len(steps), steps, launchers
        self._form = Launches(context, steps, launchers)
        self._runs_left = max(_MIN_RUNS, _MIN_LAUNCHES // len(steps))

    def run(self, buffers: Sequence[Buffer]) -> None:
        self._count_run()
        self._form.run(buffers)

    def run_part(self, buffers: Sequence[Buffer], start: int, count: int) -> None:
        if start == 0:
            self._count_run()
        self._form.run_part(buffers, start, count)

    def _count_run(self) -> None:
        self._runs_left -= 1
        if self._runs_left == 0:
            pairs = zip(self.steps, self.launchers, strict=True)
            groups = itertools.groupby(pairs, lambda pair: isinstance(pair[1], GeneratedKernel | Matmul))
            with self.context:
                form = ChainedLaunches([self._piece(fits, *zip(*group, strict=True)) for fits, group in groups])
            self._form, self.count = form, form.count

    def _piece(self, fits_a_table: bool, steps: Sequence[Step], launchers: Sequence[Any]) -> Launches:
        if not fits_a_table or len(steps) < MIN_STEPS:
            return Launches(self.context, steps, launchers)
        gemms = {x: x.numbers for x in launchers if isinstance(x, Matmul)}
        return LaunchTable(self.context, steps, launchers, gemms)(())  # type: ignore[arg-type]
