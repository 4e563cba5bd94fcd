"""How a transform sees, on its own thread only, the arrays and attributes that a function reads and writes."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from parigrad.core.devices import Device
from parigrad.core.trees import Stateful
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node
from parigrad.runtime.evaluate import upload
from parigrad.runtime.index_checks import require_valid_indices


class Scope(Protocol):
    def read(self, array: Any) -> Node: ...

    def write(self, array: Any, node: Node) -> None: ...


class Tracer(Scope, Protocol):
    def adopt(self, made: Any) -> None:
        """Hears of an array or a tracked object that the traced function made."""

    def reference(self, owner: Tracked) -> Callable[[], Any]:
        """For a step on the host. It is weak, unless the traced function made the object."""

    def get_attribute(self, owner: Tracked, name: str) -> Any: ...

    def get_holders(self, owner: Tracked) -> dict[str, Any]: ...

    def set_attribute(self, owner: Tracked, name: str, value: Any) -> None: ...

    def assigned_to(self, owner: Tracked) -> dict[str, Any]:
        """The attributes that the traced function has set, which the owner does not have yet."""

    def depend_on(self, probe: Callable[[], object]) -> None: ...

    def host_input(self, produce: Callable[[], np.ndarray], array_type: ArrayType, device: Device) -> Node: ...

    def before_each_call(self, effect: Callable[[], object]) -> None: ...

    def after_each_call(self, effect: Callable[[Any], object], tree: Any) -> None: ...


class Mapping(Protocol):
    """A transform that runs a function once, on values that stand for many: the examples of a batch."""

    made: set[int]  # The identities of the arrays and tracked objects that the function made.

    def own_key(self, key: Node) -> Node:
        """A random key that differs for each of the many."""

    def check_write(self, target: Any, old: Any, value: Any) -> None:
        """Refuses to let a value that stands for many replace `old` in an array or a tracked object from outside."""


class _Active(threading.local):
    scope: Scope | None = None
    tracer: Tracer | None = None
    mappings: tuple[Mapping, ...] = ()  # Outermost first.


active = _Active()


@contextmanager
def entered(scope: Scope | None, tracer: Tracer | None) -> Iterator[None]:
    previous = active.scope, active.tracer
    active.scope, active.tracer = scope, tracer
    try:
        yield
    finally:
        active.scope, active.tracer = previous


@contextmanager
def mapping_over(mapping: Mapping) -> Iterator[None]:
    previous = active.mappings
    active.mappings += (mapping,)
    try:
        yield
    finally:
        active.mappings = previous


def stream_key(key: Node) -> Node:
    """The key to draw with, given one from the global stream."""
    for mapping in active.mappings:
        key = mapping.own_key(key)
    return key


def host_input(produce: Callable[[], np.ndarray], array_type: ArrayType, device: Device) -> Node:
    """Values from the host: made now, or under `compile` anew before each call, in the order asked for."""
    if active.tracer is None:
        return upload(produce(), device)
    return active.tracer.host_input(produce, array_type, device)


def host_effect(effect: Callable[[], object]) -> None:
    """Runs now, or under `compile` before each call, in order with the host inputs."""
    if active.tracer is None:
        effect()
    else:
        active.tracer.before_each_call(effect)


def depend_on(probe: Callable[[], object]) -> None:
    """Under `compile`, the trace applies only while `probe()` gives what it gives now."""
    if active.tracer is not None:
        active.tracer.depend_on(probe)


MISSING: Any = object()


class Tracked(Stateful):
    """An object whose attributes `compile` follows: modules and optimizers."""

    __slots__ = ("_version", "__dict__", "__weakref__")

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        object.__setattr__(made, "_version", 0)
        for mapping in active.mappings:
            mapping.made.add(id(made))
        if active.tracer is not None:
            active.tracer.adopt(made)
        return made

    def __getattribute__(self, name: str) -> Any:
        tracer = active.tracer
        if tracer is not None:
            return tracer.get_attribute(self, name)
        if name == "__dict__":  # It may be written to.
            _note_change(self)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        for mapping in active.mappings:
            assigned = {} if active.tracer is None else active.tracer.assigned_to(self)
            mapping.check_write(self, assigned.get(name, attributes_of(self).get(name)), value)
        if active.tracer is None and not active.mappings:
            require_valid_indices(_nodes_in(value))
        if active.tracer is None or hasattr(getattr(type(self), name, None), "__set__"):
            assign(self, name, value)
        else:
            active.tracer.set_attribute(self, name, value)

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, MISSING)


def _nodes_in(value: Any) -> list[Node]:
    """Of an array or a tuple of them."""
    leaves = value if type(value) is tuple else (value,)
    return [leaf._node for leaf in leaves if hasattr(type(leaf), "_node")]


def attributes_of(owner: Tracked) -> dict[str, Any]:
    """The attributes as they really are. No trace hears of this read."""
    return object.__getattribute__(owner, "__dict__")


def holders_of(owner: Tracked) -> dict[str, Any]:
    """At least the attributes with arrays or modules in them. Unlike `vars`, it ties no trace to the others."""
    return dict(attributes_of(owner)) if active.tracer is None else active.tracer.get_holders(owner)


_changes = [0]


def attribute_changes() -> int:
    """A count over all tracked objects, so that a compiled call usually checks one number."""
    return _changes[0]


def version_of(owner: Tracked) -> int:
    return object.__getattribute__(owner, "_version")


def _note_change(owner: Tracked) -> None:
    object.__setattr__(owner, "_version", version_of(owner) + 1)
    _changes[0] += 1


class AssignmentLog:
    """While it lives, it keeps every tracked object that has an attribute set."""

    def __init__(self) -> None:
        self.owners: dict[int, Tracked] = {}
        _logs.append(weakref.ref(self, _logs.remove))


_logs: list[weakref.ref[AssignmentLog]] = []


def assign(owner: Tracked, name: str, value: Any) -> None:
    """Sets the attribute itself, or deletes it if the value is `MISSING`."""
    if value is MISSING:
        object.__delattr__(owner, name)
    else:
        object.__setattr__(owner, name, value)
    _note_change(owner)
    for reference in _logs.copy():
        if (log := reference()) is not None:
            log.owners[id(owner)] = owner
