"""What commands show: notes, progress and errors for people, and JSON lines for programs."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from parigrad.core.text import printable


def show_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)


class Display:
    """With `as_json`, standard output holds records alone, and notes go to standard error."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self._stream = sys.stderr if as_json else sys.stdout

    def note(self, label: str, text: str) -> None:
        print(f"{label:<9} {printable(text)}", file=self._stream, flush=True)

    def passage(self, text: str) -> None:
        if not self.as_json:
            print("\n" + printable(text, keep="\n\t"), flush=True)

    def record(self, fields: Mapping[str, Any]) -> None:
        if self.as_json:
            print(json.dumps(fields, allow_nan=False), flush=True)

    @contextmanager
    def progress(self, total: int) -> Iterator[Callable[[int, str], None]]:
        """Gives `show(done, status)`: a bar on a terminal, and about ten lines in a log."""
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        console = Console(file=self._stream)
        if self.as_json or not console.is_interactive:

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
            task = bar.add_task("compiling", total=total)
            yield lambda done, status: bar.update(task, completed=done, description=status)
