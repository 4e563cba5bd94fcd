"""Python's `range` and its slices, for bounds that may be run-time sizes."""

import operator
from typing import Any, NamedTuple, TypeAlias

from parigrad.core.shapes import as_index
from parigrad.core.sizes import Size, expect_at_least, is_sized
from parigrad.core.symbols import Symbol

_STAND_INS = Size, Symbol


class SizedRange(NamedTuple):
    start: int
    length: int
    step: int


IndexRange: TypeAlias = range | SizedRange


def index_range(start: int, length: int, step: int = 1) -> IndexRange:
    if type(start) is Size or type(length) is Size:
        return SizedRange(start, length, step)
    return range(start, start + length * step, step)


def length_of(part: IndexRange) -> int:
    return part.length if type(part) is SizedRange else len(part)


def sliced(entry: slice, size: int) -> IndexRange:
    """`range(size)[entry]`. An unused start or step, which may be of any size, is dropped."""
    if type(size) is not Size and type(entry.start) not in _STAND_INS and type(entry.stop) not in _STAND_INS:
        part = range(size)[entry]
        return part if len(part) > 1 else range(part[0], part[0] + 1) if part else range(0)
    if (step := 1 if entry.step is None else operator.index(entry.step)) == 0:
        raise ValueError("slice step cannot be zero")
    least, most = (0, size) if step > 0 else (-1, size - 1)
    first, last = (least, most) if step > 0 else (most, least)
    start = first if entry.start is None else _clamped(entry.start, size, least, most)
    stop = last if entry.stop is None else _clamped(entry.stop, size, least, most)
    if (span := stop - start if step > 0 else start - stop) < 0:
        return range(0)
    length = (span + abs(step) - 1) // abs(step)
    if not is_sized(length) and length < 2:
        return index_range(start if length else 0, length)
    return index_range(start, length, step if abs(step) == 1 or length > 1 else 1)


def _clamped(bound: Any, size: int, least: int, most: int) -> int:
    """By guards, and not by `minimum`, so that the length of `table[:n]` is `n` itself."""
    if (index := as_index(bound)) < 0:
        expect_at_least(index + size, least)
        return least if index + size < least else index + size
    expect_at_least(most, index)
    return most if index > most else index
