"""What commands show: notes, progress and errors for people, and JSON lines for programs."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from parigrad.cli.curve import loss_curve
from parigrad.core.text import printable

_MAX_CURVE_WIDTH = 100


def show_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)


def drop_unread_output() -> None:
    """If its reader has gone or its disk is full, Python would try it again at exit, and change the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Display:
    """With `as_json`, standard output holds records alone, and notes go to standard error."""

    def __init__(self, as_json: bool, is_silent: bool = False) -> None:
        self.as_json, self.is_silent = as_json, is_silent
        self._stream = sys.stderr if as_json else sys.stdout

    def note(self, label: str, text: str) -> None:
        if not self.is_silent:
            print(f"{label:<9} {printable(text)}", file=self._stream, flush=True)

    def passage(self, text: str) -> None:
        if not (self.as_json or self.is_silent):
            print("\n" + printable(text, keep="\n\t"), flush=True)

    def table(self, text: str) -> None:
        if not self.is_silent:
            print("\n" + printable(text, keep="\n") + "\n", file=self._stream, flush=True)

    def curve(self, steps: Sequence[int], losses: Sequence[float]) -> None:
        width = min(shutil.get_terminal_size().columns, _MAX_CURVE_WIDTH)
        if not self.as_json:
            self.table(loss_curve(steps, losses, width, getattr(sys.stdout, "encoding", None)))

    def record(self, fields: Mapping[str, Any]) -> None:
        if self.as_json and not self.is_silent:
            print(json.dumps(fields, allow_nan=False), flush=True)

    @contextmanager
    def progress(self, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
        """Gives `show(done, status)`: a bar on a terminal, and about ten lines in a log."""
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        console = Console(file=self._stream)
        if self.as_json or self.is_silent or not console.is_interactive:

            def log(done: int, status: str) -> None:
                if not self.as_json and (done in (1, total) or done % max(1, total // 10) == 0):
                    self.note("step", f"{done}/{total}  {status}")

            yield log
            return
        columns = (
            TextColumn("step     "),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        )
        with Progress(*columns, console=console, refresh_per_second=4) as bar:
            task = bar.add_task("compiling", total=total, completed=done)
            yield lambda done, status: bar.update(task, completed=done, description=status)
