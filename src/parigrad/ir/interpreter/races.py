"""Finds two threads that use one element of shared memory with no barrier between them, if either writes it."""

import numpy as np


class Races:
    """A mark holds a thread and how many barriers its program had passed, so that a barrier has nothing to clear."""

    def __init__(self, programs: int, threads: int, shared_memory_bytes: int) -> None:
        self._threads = threads
        self._marks = threads + np.arange(programs * threads) % threads
        self._writer, self._first_reader, self._last_reader = np.zeros((3, programs * shared_memory_bytes), np.int64)

    def pass_barrier(self, active: np.ndarray) -> None:
        self._marks = self._marks + self._threads * active

    def _by_another(self, earlier: np.ndarray, marks: np.ndarray) -> bool:
        return ((earlier != marks) & (earlier // self._threads == marks // self._threads)).any()

    def _uses(self, addresses: np.ndarray, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        addresses = addresses[:, active]
        return addresses.ravel(), np.tile(self._marks[active], len(addresses))

    def on_read(self, addresses: np.ndarray, active: np.ndarray) -> bool:
        """Whether it races. `addresses` are [lanes, programs * threads], in bytes."""
        addresses, marks = self._uses(addresses, active)
        # The lowest and the highest of the readers are enough to tell whether one thread was alone.
        is_stale = self._first_reader[addresses] // self._threads != marks // self._threads
        self._first_reader[addresses[is_stale]] = marks[is_stale]
        np.minimum.at(self._first_reader, addresses, marks)
        np.maximum.at(self._last_reader, addresses, marks)
        return self._by_another(self._writer[addresses], marks)

    def on_write(self, addresses: np.ndarray, active: np.ndarray) -> bool:
        addresses, marks = self._uses(addresses, active)
        earlier = [uses[addresses] for uses in (self._writer, self._first_reader, self._last_reader)]
        self._writer[addresses] = marks
        return any(self._by_another(uses, marks) for uses in (*earlier, self._writer[addresses]))
