"""Lets a package import a public name when it is first used, so that a program pays only for what it needs."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from parigrad.core.source_digest import is_importing_own_module

# Python locks a module before its package, and a package before its modules. Two threads that load ours from both ends
# would be handed modules that are half made, so first uses take turns.
_turn = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turn._at_fork_reinit)  # type: ignore[attr-defined]


def lazy_attributes(package: str, names_by_module: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for the package. Each module, relative to it, gives the names that follow, split at spaces.

    A module with no names is itself the attribute. Type checkers need the same imports under `TYPE_CHECKING`.
    """
    modules = {name: module for module, names in names_by_module.items() for name in names.split() or [module]}

    def attribute(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}", name=name, obj=sys.modules[package])
        # A module that is loading holds its own lock, for which the thread whose turn it is may be waiting.
        with contextlib.nullcontext() if is_importing_own_module() else _turn:
            module = importlib.import_module(f"{package}.{modules[name]}")
        value = getattr(module, name) if names_by_module[modules[name]] else module
        setattr(sys.modules[package], name, value)
        return value

    return attribute
