"""Lets a package import a public name when it is first used, so that a program pays only for what it needs."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def lazy_attributes(package: str, names_by_module: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for the package. Each module, relative to it, gives the names that follow, split at spaces.

    A module with no names is itself the attribute. Type checkers need the same imports under `TYPE_CHECKING`.
    """
    modules = {name: module for module, names in names_by_module.items() for name in names.split() or [module]}

    def attribute(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}", name=name, obj=sys.modules[package])
        module = importlib.import_module(f"{package}.{modules[name]}")
        value = getattr(module, name) if names_by_module[modules[name]] else module
        setattr(sys.modules[package], name, value)
        return value

    return attribute
