"""A cache that is bounded in bytes, and drops what was used longest ago."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


@dataclass(eq=False, slots=True)
class _CacheEntry(Generic[Key, Value]):
    key: Key
    value: Value
    nbytes: int


class LruCache(Generic[Key, Value]):
    """The newest entry stays however large it is. `get` needs no lock, and those who change the cache take turns."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.nbytes = max_bytes, 0
        self._entries: dict[Key, _CacheEntry[Key, Value]] = {}
        self._by_age: OrderedDict[_CacheEntry[Key, Value], None] = (
            OrderedDict()
        )  # Apart, so that a hit hashes its key once.

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def values(self) -> list[Value]:
        return [entry.value for entry in list(self._entries.values())]

    def get(self, key: Key) -> Value | None:
        if (entry := self._entries.get(key)) is None:
            return None
        try:  # noqa: SIM105 - `suppress` would double the cost of a hit.
            self._by_age.move_to_end(entry)
        except KeyError:  # Another thread has just dropped it.
            pass
        return entry.value

    def put(self, key: Key, value: Value, nbytes: int) -> Value:
        """`nbytes` is roughly what the key and the value keep alive. Gives the value back."""
        self.pop(key)
        entry = _CacheEntry(key, value, nbytes)
        self._by_age[entry] = None
        self.nbytes += nbytes
        self._entries[key] = entry
        while self.nbytes > self.max_bytes and len(self._by_age) > 1:
            self._drop(next(iter(self._by_age)))
        return value

    def pop(self, key: Key) -> Value | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._drop(entry)
        return entry.value

    def clear(self) -> None:
        self._entries, self._by_age, self.nbytes = {}, OrderedDict(), 0

    def _drop(self, entry: _CacheEntry[Key, Value]) -> None:
        if self._entries.get(entry.key) is entry:  # Not so where Ctrl-C landed in `put`, or here.
            del self._entries[entry.key]
        del self._by_age[entry]
        self.nbytes -= entry.nbytes
