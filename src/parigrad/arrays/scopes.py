"""The hooks through which this thread's open transforms see the arrays that a function reads, writes and makes."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from parigrad.core.devices import Device
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node
from parigrad.runtime.evaluate import upload


class Scope(Protocol):
    """An overlay on the arrays' nodes, which only one thread sees."""

    def read(self, array: Any) -> Node: ...

    def write(self, array: Any, node: Node) -> None: ...


class TraceHooks(Scope, Protocol):
    def adopt(self, made: Any) -> None:
        """Hears of an array or another object with state that the traced function made."""

    def host_input(self, produce: Callable[[], np.ndarray], array_type: ArrayType, device: Device) -> Node: ...

    def read_sizes(self, node: Node) -> list[Any]:
        """The node's elements in this call, for a shape that depends on them."""

    def at_each_call(self, value: Any) -> Callable[[], Any]:
        """For a step on the host: gives the value, or the plain number that a size or a symbol has in that call."""

    def before_each_call(self, effect: Callable[[], object]) -> None: ...

    def after_each_call(self, effect: Callable[[Any], object], tree: Any) -> None: ...


class MappedScope(Protocol):
    """A transform that runs a function once, on values that stand for many: the examples of a batch."""

    made: set[int]  # The identities of the arrays and tracked objects that the function made.

    def own_key(self, key: Node) -> Node:
        """A random key that differs for each of the many."""

    def check_write(self, target: Any, old: Any, value: Any) -> None:
        """Refuses to let a value that stands for many replace `old` in an array or a tracked object from outside."""

    def check_host_effect(self) -> None:
        """Refuses a change to state on the host, if the function may not run at all."""


class _Active(threading.local):
    scope: Scope | None = None
    tracer: TraceHooks | None = None
    mappings: tuple[MappedScope, ...] = ()  # Outermost first.
    written: Mapping[int, weakref.ref[Any]] = {}  # The arrays that differentiated functions have written to.


active = _Active()


def note_written_state(arrays: Mapping[int, weakref.ref[Any]]) -> None:
    """By their identities. Such state, as a batch norm's statistics, is seldom read, and so would stay lazy."""
    active.written = {key: x for key, x in active.written.items() if x() is not None} | dict(arrays)


def take_written_state() -> list[Any]:
    """For an optimizer, which evaluates it with its own step, so that every step has the same plan."""
    written, active.written = active.written, {}
    return [array for reference in written.values() if (array := reference()) is not None]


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


def at_each_call(value: Any) -> Callable[[], Any]:
    return (lambda: value) if active.tracer is None else active.tracer.at_each_call(value)


def host_effect(effect: Callable[[], object]) -> None:
    """Runs now, or under `compile` before each call, in order with the host inputs."""
    for mapping in active.mappings:
        mapping.check_host_effect()
    if active.tracer is None:
        effect()
    else:
        active.tracer.before_each_call(effect)
