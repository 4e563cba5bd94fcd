"""Works through large arrays a piece at a time, so that the float64 temporaries stay small and every core helps."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from parigrad.bounds.bounded import Bounded
from parigrad.core.host import thread_count
from parigrad.core.pools import submit_or_run

Item = TypeVar("Item")
Result = TypeVar("Result")

ELEMENTS = 1 << 17  # In a piece: a megabyte in float64.
_MIN_FOR_THREADS = 16  # Fewer pieces do not repay their start.


def pieces_of(length: int, step: int | None = None) -> list[slice]:
    """There is always one, if only an empty one."""
    step = step or ELEMENTS
    return [slice(start, min(start + step, length)) for start in range(0, length or 1, step)]


def in_threads(f: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """As `map`, with NumPy's warnings off. It runs only a little ahead of its reader, whom a Ctrl-C may stop."""

    def quietly(item: Item) -> Result:
        with np.errstate(all="ignore"):
            return f(item)

    if len(items) < _MIN_FOR_THREADS:
        yield from map(quietly, items)
        return
    threads, started = thread_count(), deque[Future[Result]]()
    with ThreadPoolExecutor(threads, "parigrad-check") as pool:
        for item in items:
            started.append(submit_or_run(pool, quietly, item))
            if len(started) > 2 * threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def end_to_end(pieces: Iterable[Sequence[Bounded]], sizes: Sequence[int]) -> list[Bounded]:
    """Each piece has the next part of every flat result. None is kept once it is copied."""
    values: dict[int, np.ndarray] = {}
    radii: dict[int, np.ndarray] = {}
    ends = [0] * len(sizes)
    for piece in pieces:
        for number, (value, radius) in enumerate(piece):
            place = slice(ends[number], ends[number] + value.size)
            if number not in values:
                values[number] = np.empty(sizes[number], value.dtype)
            values[number][place], ends[number] = value, place.stop
            if radius is not None:
                if number not in radii:
                    radii[number] = np.zeros(sizes[number])
                radii[number][place] = radius
    assert ends == list(sizes)
    return [Bounded(value, radii.get(number)) for number, value in values.items()]
