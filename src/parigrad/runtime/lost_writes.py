"""Reports the writes that nobody can have seen: those to a copy that was then freed without being used."""

import threading
import weakref
from typing import Any

from parigrad.core.errors import LostWriteError
from parigrad.core.modes import Source


class _Write(weakref.ref[Any]):
    """Reports its array's death with no Python code. A Ctrl-C that landed in a callback would be lost."""

    __slots__ = ("key", "source", "thread")
    key: int
    source: Source
    thread: threading.Thread


_unused: dict[int, _Write] = {}  # By the identity of the array.
_lost: list[_Write] = []
_lock = threading.Lock()


def expect_use(array: object, source: Source) -> None:
    """The line at `source` wrote to the array. That is an error if it is freed before `note_use` hears of it."""
    write = _Write(array, _lost.append)
    write.key, write.source, write.thread = id(array), source, threading.current_thread()
    _unused[write.key] = write


def note_use(array: object) -> None:
    _unused.pop(id(array), None)


def check_lost_writes() -> None:
    """Raises, once, for the writes that this thread has lost, and for those of threads that have ended."""
    if not _lost:
        return
    with _lock:
        writes = _lost.copy()
        is_due = [write.thread is threading.current_thread() or not write.thread.is_alive() for write in writes]
        _lost[: len(writes)] = [write for write, due in zip(writes, is_due, strict=True) if not due]
    lines = []
    for write, due in zip(writes, is_due, strict=True):
        if _unused.get(write.key) is write:
            del _unused[write.key]
        if due:
            lines.append("{}:{}".format(*write.source))
    if lines:
        raise LostWriteError(
            f"{', '.join(dict.fromkeys(lines))} wrote to a slice, a row or a state-dict entry that was never used. "
            "That is a copy, so the array that it came from did not change. Write to that array itself, as in "
            "x[i] /= 2 or b[1:3] = 1, or pass the changed dict to load_state_dict."
        )
