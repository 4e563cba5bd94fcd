"""Opens transforms on this thread, and lets the code that runs under a trace speak to it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from parigrad.arrays.scopes import MappedScope, Scope, TraceHooks, active
from parigrad.core.thread_settings import using_setting, value_after_close


class Tracer(TraceHooks, Protocol):
    """What a trace offers to modules and optimizers, beyond what arrays need of it."""

    def reference(self, owner: Any) -> Callable[[], Any]:
        """For a step on the host. It is weak, unless the traced function made the object."""

    def get_attribute(self, owner: Any, name: str) -> Any: ...

    def get_holders(self, owner: Any) -> dict[str, Any]: ...

    def set_attribute(self, owner: Any, name: str, value: Any) -> None: ...

    def assigned_to(self, owner: Any) -> dict[str, Any]:
        """The attributes that the traced function has set, which the owner does not have yet."""

    def depend_on(self, probe: Callable[[], object]) -> None: ...


class _OpenTransforms(Protocol):
    scope: Scope | None
    tracer: Tracer | None
    mappings: tuple[MappedScope, ...]


context: _OpenTransforms = active  # type: ignore[assignment]  # The same object, with the tracer's whole interface.
open_traces: list[weakref.ref[Any]] = []  # Each `OpenTrace` of any thread, until it is closed or dropped.


@contextmanager
def entered(scope: Scope | None, tracer: TraceHooks | None) -> Iterator[None]:
    outer_scope, outer_tracer = active.scope, active.tracer
    try:
        active.scope, active.tracer = scope, tracer
        yield
    except GeneratorExit:
        outer_scope = value_after_close(active, "scope", scope, outer_scope)
        outer_tracer = value_after_close(active, "tracer", tracer, outer_tracer)
        raise
    finally:
        active.scope, active.tracer = outer_scope, outer_tracer


def mapping_over(mapping: MappedScope) -> AbstractContextManager[None]:
    return using_setting(active, "mappings", (*active.mappings, mapping))


def depend_on(probe: Callable[[], object]) -> None:
    """Under `compile`, the trace applies only while `probe()` gives what it gives now."""
    if context.tracer is not None:
        context.tracer.depend_on(probe)
