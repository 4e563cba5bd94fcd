"""The places in an object, by its kind: items, fields, an array's elements, or what a built-in type refers to."""

import contextvars
import functools
import gc
import operator
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.operands import host_values
from parigrad.core.classes import instance_dict, per_class, slots_of
from parigrad.tracing.state.reads import MAX_BYTES, Read, Reads
from parigrad.tracing.state.values import by_contents, is_constant, is_foreign_array
from parigrad.tracing.tracked import MISSING

_MAX_SINGLE_CONSTANTS = 64  # More in one container are checked together, so none of them can become an input.
_MAX_SINGLE_ARRAYS = 1024  # Likewise, as in a log of losses.
_PLAIN_BASES = object, dict, list, tuple, set, frozenset, deque, types.SimpleNamespace, threading.local
_IS_IMMUTABLE_TYPE = 1 << 8  # The flag of the types that are written in C.


def fields_of(reads: Reads, read: Read) -> Read:
    return reads.child(read, "__dict__", "", operator.attrgetter("__dict__"))


def places_in(reads: Reads, read: Read) -> Iterator[Read]:
    """Makes reads for all that is directly in the value, and gives those that may hold more."""
    value = read.value
    is_array = is_foreign_array(type(value)) or _has_buffer(value)
    if isinstance(value, np.void):
        yield reads.child(read, "row", "", np.void.tobytes)
    elif is_array:
        yield from _elements(reads, read)
    elif isinstance(value, dict):
        yield from _entries(reads, read)
    elif isinstance(value, list | tuple):
        yield from _items(reads, read)
    elif isinstance(value, set | frozenset | deque):
        yield reads.child(read, tuple, "", tuple)
        read.children[tuple].undo = _refiller(value)
    elif isinstance(value, weakref.ref):
        yield reads.child(read, "referent", "", operator.call)
    elif isinstance(value, contextvars.ContextVar):
        yield reads.child(read, "value", "", operator.methodcaller("get", None))
    elif _is_built_in(type(value)):
        yield reads.child(read, "referents", "", _referents)
    if (own := instance_dict(value)) is not None and own is not value:
        yield fields_of(reads, read)
    for name in slots_of(type(value)):
        yield reads.child(read, name, f".{name}", functools.partial(_in_slot, name), _slot_setter(value, name))


def _entries(reads: Reads, read: Read) -> Iterator[Read]:
    table, are_fields = read.value, read.key == "__dict__"
    (keys := reads.constants(read, list, list)).undo = _refiller(table)
    if not all(map(is_constant, keys.value)):
        yield reads.child(read, tuple, "", tuple)
    if _are_many_constants(dict.values(table)):
        reads.constants(read, dict.values, lambda table: list(dict.values(table))).undo = keys.undo
        return
    for key in dict.keys(table):
        yield reads.entry(read, key, f".{key}" if are_fields else f"[{key!r}]" if is_constant(key) else "[...]")


def _items(reads: Reads, read: Read) -> Iterator[Read]:
    items = read.value
    if _are_many_constants(items) or (len(items) > _MAX_SINGLE_ARRAYS and all(isinstance(x, Array) for x in items)):
        reads.constants(read, list, list).undo = _refiller(items)
        return
    reads.child(read, len, "", len).undo = _refiller(items)
    yield from (reads.item(read, number) for number in range(len(items)))


def _are_many_constants(items: Any) -> bool:
    return len(items) > _MAX_SINGLE_CONSTANTS and all(map(is_constant, items))


def _refiller(container: Any) -> Callable[[], None] | None:
    if isinstance(container, tuple | frozenset):
        return None
    saved = dict(dict.items(container)) if isinstance(container, dict) else list(container)

    def refill() -> None:
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(saved)

    return refill


def _has_buffer(value: Any) -> bool:
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True


def _elements(reads: Reads, read: Read) -> Iterator[Read]:
    value = read.value
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUSmM":
        yield reads.child(read, "elements", "", lambda array: (array.shape, *array.flat))
        return
    elements = host_values(value)
    if reads.nbytes + elements.nbytes > MAX_BYTES and _is_read_only(value):
        return
    reads.spend(1, elements.nbytes)
    found = reads.summary(read, "elements", host_values, by_contents)
    assert found.check is not None
    saved = np.frombuffer(found.check.expected[-1], elements.dtype).reshape(elements.shape)
    found.undo = functools.partial(np.copyto, elements, saved) if elements.flags.writeable else None


def _is_read_only(array: Any) -> bool:
    if not isinstance(array, np.ndarray):
        return False
    return not array.flags.writeable and (not isinstance(array.base, np.ndarray) or _is_read_only(array.base))


@per_class
def _is_built_in(kind: type) -> bool:
    """As a partial, a property or a cache of results is: it keeps objects where only the garbage collector looks."""
    return any(base.__flags__ & _IS_IMMUTABLE_TYPE and base not in _PLAIN_BASES for base in kind.__mro__)


def _referents(value: Any) -> tuple[Any, ...]:
    own = instance_dict(value)
    return tuple([x for x in gc.get_referents(value) if x is not own and x is not type(value)])


def _in_slot(name: str, instance: Any) -> Any:
    return getattr(instance, name, MISSING)


def _slot_setter(instance: Any, name: str) -> Callable[[Any], None]:
    return lambda x: object.__delattr__(instance, name) if x is MISSING else object.__setattr__(instance, name, x)
