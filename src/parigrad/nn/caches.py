"""Notices the arrays that a module gains while `forward` runs, such as a cached mask, so that they are not trained.

An assignment finds out for itself whether it is inside `forward`. A list or a dict cannot, so the outermost `forward`
of the user's compares those of its modules before and after.
"""

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from parigrad.arrays.array import Array
from parigrad.tracing.context import context
from parigrad.tracing.tracked import Tracked, attribute_changes, attributes_of
from parigrad.transforms.compile import Compiled
from parigrad.transforms.recording import record

_MAX_COMPARED_ITEMS = 1024  # Of a longer list or dict, such as a vocabulary, only what is added at the end is noticed.
_CONTAINERS = list, dict, tuple
_LEAVES = frozenset([Array, int, float, bool, str, frozenset, type(None)])

_declared: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def declare_parameter(array: Array) -> Array:
    """The next module that is given this array trains it, even if that happens in `forward`."""
    _declared[id(array)] = array
    return array


def take_declaration(array: Array) -> bool:
    return _declared.pop(id(array), None) is not None


def present_attributes(owner: Tracked) -> dict[str, Any]:
    """With what this thread's trace has set. The trace does not come to depend on them."""
    tracer = context.tracer
    return attributes_of(owner) if tracer is None else attributes_of(owner) | tracer.assigned_to(owner)


class _ContainerSnapshot(NamedTuple):
    """A list or a dict at `path` in a module's attribute, as it was."""

    owner: Any
    attribute: str
    path: str
    items: Any
    length: int
    before: dict[Any, Any] | None

    def changes(self) -> Iterator[tuple[str, Any, Any]]:
        """The path of each item that is new, what was there, and the item."""
        items = self.items
        if self.before is None:
            keys = reversed(items) if isinstance(items, dict) else reversed(range(len(items)))
            for key in itertools.islice(keys, max(len(items) - self.length, 0)):
                yield f"{self.path}.{key}", None, items[key]
            return
        for key, item in _entries(items):
            if (old := self.before.get(key)) is not item:
                yield f"{self.path}.{key}", old, item


def _entries(items: Any) -> Any:
    return list(items.items() if isinstance(items, dict) else enumerate(items))


class _ModuleSnapshot(NamedTuple):
    """The ids of a module and those in its attributes, however deep, and their attributes that hold containers."""

    modules: dict[int, None]
    containers: list[tuple[weakref.ref[Tracked], str]]


def _is_module(value: Any) -> bool:
    return hasattr(type(value), "_note_gains")


def _layout(module: Tracked) -> _ModuleSnapshot:
    layout, pending = _ModuleSnapshot({}, []), [module]
    for owner in pending:
        if id(owner) not in layout.modules:
            layout.modules[id(owner)] = None
            for name, value in present_attributes(owner).copy().items():
                if issubclass(type(value), _CONTAINERS):
                    layout.containers.append((weakref.ref(owner), name))
                elif type(value) not in _LEAVES and _is_module(value):
                    pending.append(value)
    return layout


@functools.lru_cache(maxsize=1)
def _layouts(changes: int) -> dict[int, _ModuleSnapshot]:
    """By a module's id. They hold until any module's attribute is set, as happens whenever one is made."""
    return {}


def _layout_of(module: Tracked) -> _ModuleSnapshot:
    if context.tracer is not None:
        return _layout(module)
    layouts = _layouts(attribute_changes())
    return layouts.get(id(module)) or layouts.setdefault(id(module), _layout(module))


class _ForwardWatch(threading.local):
    def __init__(self) -> None:
        self.seen: dict[int, Any] = {}  # By the ids of modules and containers.
        self.containers: list[_ContainerSnapshot] = []

    def add_module(self, module: Tracked) -> None:
        if id(module) not in self.seen:
            layout = _layout_of(module)
            self.seen.update(layout.modules)
            for reference, name in layout.containers:
                if (owner := reference()) is not None:
                    self.add(owner, name, name, present_attributes(owner).get(name, ()))

    def add(self, owner: Tracked, attribute: str, path: str, value: Any) -> None:
        if id(value) in self.seen or not isinstance(value, _CONTAINERS):
            return
        self.seen[id(value)] = value
        before = dict(_entries(value)) if len(value) <= _MAX_COMPARED_ITEMS else None
        if not isinstance(value, tuple):
            self.containers.append(_ContainerSnapshot(owner, attribute, path, value, len(value), before))
        for key, item in (before or {}).items():
            if (kind := type(item)) in _LEAVES:
                continue
            if _is_module(item):
                self.add_module(item)
            elif issubclass(kind, _CONTAINERS):
                self.add(owner, attribute, f"{path}.{key}", item)

    def finish(self) -> None:
        containers, self.containers, self.seen = self.containers, [], {}
        for container in containers:
            if changes := list(container.changes()):
                container.owner._note_gains(container.attribute, changes, True)


_watch = _ForwardWatch()


def watch_assigned(owner: Tracked, name: str, value: Any) -> None:
    """A list or dict that `forward` assigns may be filled afterwards."""
    if _watch.seen:
        _watch.add(owner, name, name, value)


def run_watched(method: Callable[..., Any], module: Tracked, args: Any, kwargs: Any) -> Any:
    if id(module) in _watch.seen:
        return method(module, *args, **kwargs)
    is_outermost = not _watch.seen
    try:
        _watch.add_module(module)
        return method(module, *args, **kwargs)
    finally:
        if is_outermost:
            _watch.finish()


def watch_method(kind: type, name: str) -> None:
    """Wraps a method that the user wrote. The library's own layers keep nothing, and pay nothing."""
    method = next(vars(base)[name] for base in kind.__mro__ if name in vars(base))
    function = method._function if isinstance(method, Compiled) else method
    if not isinstance(function, FunctionType) or function.__globals__.get("__name__", "").startswith("parigrad."):
        return

    @functools.wraps(function)
    def watched(self: Tracked, /, *args: Any, **kwargs: Any) -> Any:
        return run_watched(function, self, args, kwargs)

    if isinstance(method, Compiled):
        method._function = watched  # Inside the trace, so that a replay pays nothing.
    else:
        setattr(kind, name, watched)


def is_in_forward(call: Callable[..., Any]) -> bool:
    """`call` is the modules' `__call__`. A function that is being differentiated is a forward pass too.

    A layer that is built in the midst of `forward` is only being built.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code).co_name != "__init__":
        if code is call.__code__ or code is run_watched.__code__ or code is record.__code__:
            return True
        frame = frame.f_back
    return False
