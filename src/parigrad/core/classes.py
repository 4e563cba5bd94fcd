"""Where an instance keeps its fields."""

import functools
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def per_class(f: F) -> F:
    """Caches a function of a class, for as many classes as a program is likely to use."""
    return functools.lru_cache(1024)(f)  # type: ignore[return-value]


@per_class
def slots_of(kind: type) -> tuple[str, ...]:
    declared = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return tuple(name for members in declared for name, x in members.items() if type(x) is types.MemberDescriptorType)


def instance_dict(instance: Any) -> dict[str, Any] | None:
    """Past any `__getattr__` of the class."""
    if issubclass(type(instance), threading.local):
        return vars(instance)
    try:
        return object.__getattribute__(instance, "__dict__")
    except AttributeError:
        return None


@per_class
def cached_properties_of(kind: type) -> frozenset[str]:
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    return frozenset(name for name, member in members if isinstance(member, functools.cached_property))
