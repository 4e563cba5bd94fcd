"""The places outside a function that it may have read, each with what it held before the function could change it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from parigrad.arrays.array import Array
from parigrad.tracing.context import entered
from parigrad.tracing.state.values import Check, by_identity, by_items, check_for, is_constant, is_identity
from parigrad.tracing.tracked import MISSING, Tracked

Label: TypeAlias = tuple[Hashable, ...]  # The same for one place in every trace.

# Past these, checking the state at each call would cost about as much as running the function.
MAX_READS, MAX_BYTES = 20_000, 64 << 20
_CONSTANTS_PER_READ = 16


class TooMuchState(Exception):
    pass


@dataclass(eq=False, slots=True)
class Read:
    """One place. A root's `get` takes the call's function and leaves, and any other's takes its parent's value."""

    parent: Read | None
    key: Hashable
    text: str  # Its part of a name such as `config.rates['beta']`.
    get: Callable[[Any], Any]
    value: Any
    check: Check | None
    put: Callable[[Any], None] | None = None  # For a variable, a field or an item, which can be given another value.
    undo: Callable[[], object] | None = None  # For any other that can be restored.
    owner: Tracked | None = None  # Of a root that holds a module's or an optimizer's attributes.
    is_whole: bool = False  # Whether all that is in the value has reads too.
    children: dict[Hashable, Read] = field(default_factory=dict)

    def lineage(self) -> list[Read]:
        reads: list[Read] = [self]
        while (parent := reads[-1].parent) is not None:
            reads.append(parent)
        return reads[::-1]

    @property
    def label(self) -> Label:
        return tuple([read.key for read in self.lineage()])

    @property
    def name(self) -> str:
        name = ""
        for read in self.lineage():
            name = name + read.text if read.text[:1] in ".[" else read.text
        return name

    def family(self) -> list[Read]:
        """This read and all below it, parents first."""
        reads = [self]
        for read in reads:
            reads += read.children.values()
        return reads

    def restore(self) -> None:
        for read in reversed(self.lineage()):
            if read.undo is not None:
                read.undo()
                return
            if read.put is not None:
                read.put(read.value)
                return


class Reads:
    """A tree of reads under each root. `on_new` hears of each object, at the place where it is first met."""

    def __init__(self, on_new: Callable[[Read], None]) -> None:
        self.roots: dict[Hashable, Read] = {}
        self.count, self.nbytes = 0, 0
        self.on_new = on_new
        self._firsts: dict[int, Read] = {}

    def __iter__(self) -> Any:
        return (read for root in self.roots.values() for read in root.family())

    def spend(self, count: int, nbytes: int = 0) -> None:
        self.count, self.nbytes = self.count + count, self.nbytes + nbytes
        if self.count > MAX_READS or self.nbytes > MAX_BYTES:
            raise TooMuchState

    def root(self, key: Hashable, text: str, value: Any, get: Callable[[Any], Any] | None = None) -> Read:
        if key not in self.roots:
            self.roots[key] = Read(None, key, text, get or (lambda _: value), value, None)
        return self.roots[key]

    def child(
        self,
        parent: Read,
        key: Hashable,
        text: str,
        get: Callable[[Any], Any],
        put: Callable[[Any], None] | None = None,
    ) -> Read:
        """Gives the place at which the value was first met, since what is in it needs checking only once."""
        if (read := parent.children.get(key)) is None:
            value = get(parent.value)
            read = parent.children[key] = Read(parent, key, text, get, value, check_for(value), put)
            self.spend(parent.owner is None)  # A module's own attributes are checked only after one is set.
            if isinstance(value, Array) or is_constant(value):
                return read
            if (first := self._firsts.setdefault(id(value), read)) is read:
                self.on_new(read)
            else:
                first.check = read.check = by_identity(value)
        return self._firsts.get(id(read.value), read)

    def summary(self, parent: Read, key: Hashable, get: Callable[[Any], Any], check: Callable[[Any], Check]) -> Read:
        """Something worked out from the parent's value, which no code of the user's can reach."""
        if key not in parent.children:
            value = get(parent.value)
            parent.children[key] = Read(parent, key, "", get, value, check(value))
        return parent.children[key]

    def constants(self, parent: Read, key: Hashable, get: Callable[[Any], list[Any]]) -> Read:
        read = self.summary(parent, key, get, by_items)
        self.spend(len(read.value) // _CONSTANTS_PER_READ)
        return read

    def entry(self, parent: Read, key: Any, text: str) -> Read:
        """Of a dict. That an entry is absent is something to check too."""
        table = parent.value
        if dict.__contains__(table, key):
            get = operator.itemgetter(key) if type(table) is dict else lambda table: dict.__getitem__(table, key)
            return self.child(parent, key, text, get, functools.partial(dict.__setitem__, table, key))
        read = self.child(parent, key, text, operator.methodcaller("__contains__", key))
        read.undo = lambda: table.pop(key, None)
        return read

    def item(self, parent: Read, number: int) -> Read:
        """Of a list or a tuple."""
        put = functools.partial(list.__setitem__, parent.value, number) if isinstance(parent.value, list) else None
        return self.child(parent, number, f"[{number}]", operator.itemgetter(number), put)

    def has_met(self, value: Any) -> bool:
        return id(value) in self._firsts

    def is_identified(self, value: Any) -> bool:
        """Whether a later call that passes the checks meets this very object."""
        return self.has_met(value) and is_identity(self._firsts[id(value)].check)

    def changes(self, call: list[Any]) -> list[tuple[Read, Any]]:
        """The places that no longer hold what they did, each with its new value, or the container that changed."""
        pending, changed = [(root, call) for root in self.roots.values()], []
        with entered(None, None):
            for read, holder in pending:
                value = MISSING
                try:
                    value = read.get(holder)
                    is_same = read.check is None or read.check.accepts(value)
                except Exception:  # Such as a key that is gone.
                    is_same = False
                if is_same:
                    pending += [(child, value) for child in read.children.values()]
                else:
                    changed.append((read, holder if read.put is None else value))
        return changed

    def release(self) -> None:
        """Lets go of the values at once. Parents and children form cycles, which would keep a dropped model alive."""
        for read in list(self):
            read.children = {}
        self.roots, self._firsts, self.on_new = {}, {}, lambda read: None
