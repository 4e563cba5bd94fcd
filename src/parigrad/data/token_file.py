"""A file of tokens that is read through short-lived memory maps, so that none of it stays resident.

It holds the tokens, a JSON description, the description's SHA-256, and the description's length.
"""

import hashlib
import json
import mmap
import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import asdict, fields
from typing import IO, Any

import numpy as np

from parigrad.core.errors import FileError
from parigrad.data.reading import Tally

_DIGEST_BYTES, _LENGTH_BYTES, _MAX_DESCRIPTION_BYTES = 32, 4, 1 << 16
_CHECKED_BYTES = 1 << 20
_WINDOWS_A_MAP = 8  # Touching one byte can make 2 MB resident, until the map is dropped.


class TokenFile:
    """Keeps `file` open, so that it outlives its removal from the cache."""

    def __init__(self, file: IO[bytes], description: dict[str, Any]) -> None:
        self._file, self._count, self.dtype = file, description["count"], np.dtype(description["dtype"])
        self.fingerprint: str = description["fingerprint"]
        self.largest: int = description["largest"]
        self.tally = Tally(**{x.name: description["tally"].get(x.name, x.default) for x in fields(Tally)})
        weakref.finalize(self, file.close)

    def __len__(self) -> int:
        return self._count

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        windows = np.empty((len(starts), length), self.dtype)
        for first in range(0, len(starts), _WINDOWS_A_MAP):
            rows = slice(first, first + _WINDOWS_A_MAP)
            windows[rows] = self._mapped_windows(length)[starts[rows]]
        return windows

    def _mapped_windows(self, length: int) -> np.ndarray:
        size = self.dtype.itemsize
        try:
            mapped = mmap.mmap(self._file.fileno(), self._count * size, access=mmap.ACCESS_READ)
        except ValueError:
            raise FileError("the text's cached tokens were cut short while in use. Run again to renew them.") from None
        if length * size < _CHECKED_BYTES and hasattr(mmap, "MADV_RANDOM"):
            mapped.madvise(mmap.MADV_RANDOM)  # Or the disk reads far ahead of each window.
        return np.ndarray((self._count - length + 1, length), self.dtype, mapped, strides=(size, size))


def write(file: IO[bytes], chunks: Iterable[np.ndarray], dtype: np.dtype, tally: Tally, key: str) -> dict[str, Any]:
    """Gives the description. `tally` is read once the chunks have ended."""
    digest, count, largest = hashlib.sha256(), 0, 0
    for chunk in chunks:
        file.write(chunk.data)
        digest.update(chunk.data)
        count, largest = count + len(chunk), max(largest, int(chunk.max(initial=0)))
    description = {"key": key, "dtype": dtype.str, "count": count, "largest": largest}
    description |= {"fingerprint": digest.hexdigest(), "tally": asdict(tally)}
    stored = json.dumps(description).encode()
    file.write(stored + hashlib.sha256(stored).digest() + len(stored).to_bytes(_LENGTH_BYTES, "little"))
    file.flush()
    return description


def checked_description(file: IO[bytes], key: str, report: Callable[[int, int], None]) -> dict[str, Any] | None:
    """`None` unless the file was written with this key, and every byte is still as it was."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - _MAX_DESCRIPTION_BYTES, 0))
    tail = file.read()
    length, tail = int.from_bytes(tail[-_LENGTH_BYTES:], "little"), tail[:-_LENGTH_BYTES]
    stored = tail[-length - _DIGEST_BYTES : -_DIGEST_BYTES]
    if hashlib.sha256(stored).digest() != tail[-_DIGEST_BYTES:] or (description := json.loads(stored))["key"] != key:
        return None
    digest, total = hashlib.sha256(), description["count"] * np.dtype(description["dtype"]).itemsize
    file.seek(0)
    for done in range(0, total, _CHECKED_BYTES):
        report(done, total)
        digest.update(file.read(min(_CHECKED_BYTES, total - done)))
    return description if digest.hexdigest() == description["fingerprint"] else None
