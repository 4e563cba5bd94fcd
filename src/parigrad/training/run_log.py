"""A run's metrics on disk: JSON lines and, if asked for, TensorBoard's event files. Both follow a resume."""

import json
import math
import numbers
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from parigrad.core.errors import ArgumentError, StateError
from parigrad.io.atomic import unwritable

MAX_POINTS = 4096
# TensorBoard reads files in the order of their names. A count keeps that order where a clock would not.
_EVENTS = "events.out.tfevents.{}.parigrad"


class RunLog:
    """Opening forgets what was logged after `resumed_step`, and with 0 everything."""

    def __init__(self, folder: str | os.PathLike[str], resumed_step: int, tensorboard: bool) -> None:
        self.path, self._boards = Path(folder) / "metrics.jsonl", Path(folder) / "tensorboard"
        if tensorboard:
            require_tensorboard()
        with ExitStack() as files:
            self._lines = files.enter_context(_Appender(self.path))
            with _writing(self.path):
                self._lines.cut(self._length_up_to(resumed_step) if resumed_step else 0)
            with _writing(self._boards):
                earlier = sorted(self._boards.glob(_EVENTS.format("[0-9]" * 10)))
                while earlier and not resumed_step:
                    earlier.pop().unlink()
            self._events = None
            if tensorboard:
                number = int(earlier[-1].name.split(".")[3]) + 1 if earlier else 0
                file = files.enter_context(_Appender(self._boards / _EVENTS.format(f"{number:010}")))
                self._events = _Events(file, resumed_step + 1)
            self._files = files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._files.close()

    def write(self, record: Mapping[str, Any]) -> None:
        """JSON has no NaN or infinity, so those become null."""
        values = _as_numbers(record)
        line = json.dumps({name: value if math.isfinite(value) else None for name, value in values.items()})
        self._lines.write(line.encode() + b"\n")
        if self._events is not None:
            self._events.write(int(values.pop("step")), values)

    def sync(self) -> None:
        """For just before a checkpoint, so that even a power cut leaves no gap before the step that it resumes at."""
        self._lines.sync()
        if self._events is not None:
            self._events.file.sync()

    def losses(self) -> tuple[list[int], list[float]]:
        """Of the whole run. Beyond `MAX_POINTS`, each but the first and the last is the mean of some neighbours."""
        pairs = ((x["step"], x["loss"]) for x, _ in self._records() if isinstance(x.get("loss"), int | float))
        if (first := next(pairs, None)) is None:
            return [], []
        groups: list[tuple[int, float, int]] = []  # The sum of steps, the sum of losses, and their count.
        size, last = 1, None
        for pair in pairs:
            if last is not None:
                if len(groups) == MAX_POINTS - 2 and groups[-1][2] == size:
                    halves = zip(groups[::2], groups[1::2], strict=True)
                    groups, size = [(a[0] + b[0], a[1] + b[1], 2 * size) for a, b in halves], 2 * size
                steps, total, count = groups.pop() if groups and groups[-1][2] < size else (0, 0.0, 0)
                groups.append((steps + last[0], total + last[1], count + 1))
            last = pair
        points = [first, *((steps // n, total / n) for steps, total, n in groups), *([last] if last else [])]
        return [step for step, _ in points], [loss for _, loss in points]

    def _records(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole record, and the offset of its end."""
        with _writing(self.path), self.path.open("rb") as file:
            end = 0
            for line in file:
                end += len(line)
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                if line.endswith(b"\n") and isinstance(record, dict) and isinstance(record.get("step"), int):
                    yield record, end

    def _length_up_to(self, step: int) -> int:
        length = 0
        for record, end in self._records():
            if record["step"] > step:
                break
            length = end
        return length


def require_tensorboard() -> None:
    try:
        import tensorboard.compat.proto.event_pb2
        import tensorboard.summary.writer.record_writer  # noqa: F401
    except ImportError as error:
        raise StateError(
            f'logging to TensorBoard needs its package ({error}). Install it with: pip install "parigrad[tensorboard]"'
        ) from None


def _as_numbers(record: Mapping[str, Any]) -> dict[str, int | float]:
    if not isinstance(record.get("step"), numbers.Integral):
        raise ArgumentError(f"a record of metrics needs a whole number as its 'step', and has {record.get('step')!r}.")
    for name, value in record.items():
        if not isinstance(value, numbers.Real):
            raise ArgumentError(f"the metric {name!r} is a {type(value).__name__}. Give a Python number.")
    return {name: int(x) if isinstance(x, numbers.Integral) else float(x) for name, x in record.items()}


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unwritable(path, error) from None


class _Appender:
    """A file with no buffer, so that a kill loses nothing that was written. A write that fails leaves no trace."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab", buffering=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with _writing(self._path):
            self._file.close()

    def write(self, content: bytes) -> None:
        with _writing(self._path):
            start, done = self._file.tell(), 0
            try:
                while done < len(content):
                    done += self._file.write(content[done:])
            except OSError:
                with suppress(OSError):
                    self.cut(start)
                raise

    def cut(self, length: int) -> None:
        """One system call, so a kill finds it either done or not begun."""
        self._file.truncate(length)
        self._file.seek(length)

    def sync(self) -> None:
        with _writing(self._path):
            os.fsync(self._file.fileno())


class _Events:
    """TensorBoard's own encoding without its writer's thread, which would hold events back and hide a full disk."""

    def __init__(self, file: _Appender, first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self.file, self._event, self._records = file, Event, RecordWriter(file)
        self._add(file_version="brain.Event:2")
        # Tells a reader to drop what earlier files hold from this step on.
        self._add(step=first_step, session_log={"status": SessionLog.START})

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._add(step=step, summary={"value": [{"tag": name, "simple_value": x} for name, x in values.items()]})

    def _add(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())
