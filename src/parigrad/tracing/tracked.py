"""The base of modules and optimizers, whose attributes a trace follows, and the counters that guard them."""

from __future__ import annotations

from typing import Any

from parigrad.core.trees import Stateful
from parigrad.graph.op import Node
from parigrad.runtime.index_checks import require_valid_indices
from parigrad.tracing.context import context, open_traces

MISSING: Any = object()


class Tracked(Stateful):
    """An object whose attributes `compile` follows: modules and optimizers."""

    __slots__ = ("_version", "__dict__", "__weakref__")

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        object.__setattr__(made, "_version", 0)
        for mapping in context.mappings:
            mapping.made.add(id(made))
        if context.tracer is not None:
            context.tracer.adopt(made)
        return made

    def __getattribute__(self, name: str) -> Any:
        tracer = context.tracer
        if tracer is not None:
            return tracer.get_attribute(self, name)
        if name == "__dict__":  # It may be written to.
            _note_change(self)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        for mapping in context.mappings:
            assigned = {} if context.tracer is None else context.tracer.assigned_to(self)
            mapping.check_write(self, assigned.get(name, attributes_of(self).get(name)), value)
        if context.tracer is None and not context.mappings:
            require_valid_indices(_nodes_in(value))
        if context.tracer is None or hasattr(getattr(type(self), name, None), "__set__"):
            assign(self, name, value)
            for reference in open_traces.copy():
                if (trace := reference()) is not None:
                    trace.modules[id(self)] = self
        else:
            context.tracer.set_attribute(self, name, value)

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, MISSING)

    def _host_tables(self) -> list[dict[str, Any]]:
        """The dicts that a compiled call's steps on the host change."""
        return []


def _nodes_in(value: Any) -> list[Node]:
    """Of an array or a tuple of them."""
    leaves = value if type(value) is tuple else (value,)
    return [leaf._node for leaf in leaves if hasattr(type(leaf), "_node")]


def attributes_of(owner: Tracked) -> dict[str, Any]:
    """The attributes as they really are. No trace hears of this read."""
    return object.__getattribute__(owner, "__dict__")


def holders_of(owner: Tracked) -> dict[str, Any]:
    """At least the attributes with arrays or modules in them. Unlike `vars`, it ties no trace to the others."""
    return dict(attributes_of(owner)) if context.tracer is None else context.tracer.get_holders(owner)


_changes = [0]


def attribute_changes() -> int:
    """A count over all tracked objects, so that a compiled call usually checks one number."""
    return _changes[0]


def version_of(owner: Tracked) -> int:
    return object.__getattribute__(owner, "_version")


def _note_change(owner: Tracked) -> None:
    object.__setattr__(owner, "_version", version_of(owner) + 1)
    _changes[0] += 1


def assign(owner: Tracked, name: str, value: Any) -> None:
    """Sets the attribute itself, or deletes it if the value is `MISSING`."""
    if value is MISSING:
        object.__delattr__(owner, name)
    else:
        object.__setattr__(owner, name, value)
    _note_change(owner)
