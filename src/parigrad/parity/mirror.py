"""Keeps something on the host for each element of a plan's memory, for as long as that element is there."""

import bisect
from collections import defaultdict
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from parigrad.parity.stepping import PlacedArray

Note = TypeVar("Note")


class _Mirrored(NamedTuple):
    start: int
    end: int
    values: np.ndarray


class Mirror(Generic[Note]):
    """Each array that is written can carry a note as well."""

    def __init__(self) -> None:
        self._slots: dict[int, list[tuple[_Mirrored, Note]]] = defaultdict(list)

    def _overlapping(self, place: PlacedArray) -> slice:
        entries, start = self._slots[place.address.slot], place.address.offset
        first = bisect.bisect_right(entries, start, key=lambda entry: entry[0].end)
        return slice(first, bisect.bisect_left(entries, start + place.nbytes, first, key=lambda entry: entry[0].start))

    def put(self, place: PlacedArray, values: np.ndarray, note: Note) -> None:
        slot, start = place.address
        self._slots[slot][self._overlapping(place)] = [(_Mirrored(start, start + place.nbytes, values), note)]

    def notes(self, place: PlacedArray) -> list[Note]:
        return [note for _, note in self._slots[place.address.slot][self._overlapping(place)]]

    def get(self, place: PlacedArray, otherwise: np.ndarray) -> np.ndarray:
        """`otherwise` has the elements that were never written. A loop writes its results a row at a time."""
        entries = [entry for entry, _ in self._slots[place.address.slot][self._overlapping(place)]]
        start, itemsize = place.address.offset, place.dtype.itemsize
        if not entries:
            return otherwise
        if entries[0].start <= start and start + place.nbytes <= entries[0].end:
            return entries[0].values[(start - entries[0].start) // itemsize :][: place.size]
        values = otherwise.astype(entries[0].values.dtype)
        for entry in entries:
            values[(entry.start - start) // itemsize :][: entry.values.size] = entry.values
        return values
