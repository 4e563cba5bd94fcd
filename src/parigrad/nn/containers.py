"""Modules that hold other modules or parameters as attributes, by number or by name."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from parigrad.arrays.array import Array
from parigrad.arrays.creation import asarray
from parigrad.core.dtypes import is_float
from parigrad.core.errors import ArgumentError, DTypeError, IndexingError
from parigrad.nn.caches import declare_parameter
from parigrad.nn.module import Module


def Parameter(data: Any, requires_grad: bool = True) -> Array:
    """A copy of `data` that a module trains. Only inside `forward` is it needed: elsewhere any float array will do."""
    array = asarray(data)
    if not requires_grad or not is_float(array.dtype):
        raise ArgumentError(
            f"a Parameter is a float array that is trained, not {array.dtype} with requires_grad={requires_grad}. "
            "Hold a fixed array with module.register_buffer(name, array), or call module.freeze(name)."
        )
    return declare_parameter(array)


class _Container(Module):
    _holds: type = Module

    def _checked(self, item: Any) -> Any:
        if self._holds is Array:
            return declare_parameter(item) if isinstance(item, Array) else Parameter(item)
        if not callable(item):
            raise DTypeError(f"{type(self).__name__} holds modules, not a {type(item).__name__}. Unpack a list with *.")
        return item

    def _items(self) -> dict[str, Any]:
        """A numbered item may be any function."""
        return {name: item for name, item in vars(self).items() if name.isdecimal() or isinstance(item, self._holds)}

    def __len__(self) -> int:
        return len(self._items())


class _Sequence(_Container):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._items().values())

    def _name_at(self, index: int) -> str:
        names = list(self._items())
        if isinstance(index, str):
            raise DTypeError(
                f"a {type(self).__name__} is indexed by position. For a name, use .get_submodule({index!r})."
            )
        if not -len(names) <= index < len(names):
            raise IndexingError(f"index {index} is out of range for {len(names)} items.")
        return names[index]

    def _sliced(self, items: dict[str, Any]) -> Module:
        return (ParameterList if self._holds is Array else ModuleList)(items.values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._sliced(dict(list(self._items().items())[index]))
        return getattr(self, self._name_at(index))

    def __setitem__(self, index: int, item: Any) -> None:
        setattr(self, self._name_at(index), self._checked(item))

    def _append(self, item: Any) -> Self:
        taken = self._items()
        setattr(self, next(str(n) for n in itertools.count(len(taken)) if str(n) not in taken), self._checked(item))
        return self


class ModuleList(_Sequence):
    """Its items are the attributes "0", "1" and so on, and those from `add_module`. Other attributes are not items."""

    _named: frozenset[str] = frozenset()

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def append(self, module: Module) -> Self:
        return self._append(module)

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def add_module(self, name: str, module: Module | None) -> None:
        super().add_module(name, module)
        self._named |= {name}

    def _items(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name.isdecimal() or (name in self._named and callable(x))}


class ParameterList(_Sequence):
    _holds = Array

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        self.extend(() if values is None else values)

    def append(self, value: Any) -> Self:
        return self._append(value)

    def extend(self, values: Iterable[Any]) -> Self:
        for value in values:
            self.append(value)
        return self


class Sequential(ModuleList):
    """Calls its modules in turn. Given one dict, it names them by its keys."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            super().__init__(modules)

    def _items(self) -> dict[str, Any]:
        """As in PyTorch, a module set as an attribute is a step too, unless another `forward` may call it."""
        items = super()._items()
        if type(self).forward is not Sequential.forward:
            return items
        return {name: x for name, x in vars(self).items() if name in items or isinstance(x, Module)}

    def _sliced(self, items: dict[str, Any]) -> Module:
        part = Sequential()
        for name, item in items.items():
            if name.isdecimal():
                part.append(item)
            else:
                part.add_module(name, None)  # The item may be a plain function.
                setattr(part, name, item)
        return part

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class _Dictionary(_Container):
    def __init__(self, items: Any = None) -> None:
        self.update(() if items is None else items)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __contains__(self, name: object) -> bool:
        return name in self._items()

    def __getitem__(self, name: str) -> Any:
        return self._items()[name]

    def __setitem__(self, name: str, item: Any) -> None:
        if self._holds is Array:
            self.register_parameter(name, self._checked(item))
        else:
            self.add_module(name, item)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, name: str) -> Any:
        item = self[name]
        delattr(self, name)
        return item

    def keys(self) -> Iterable[str]:
        return self._items().keys()

    def values(self) -> Iterable[Any]:
        return self._items().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._items().items()

    def update(self, items: Any) -> None:
        for name, item in dict(items).items():
            self[name] = item


class ModuleDict(_Dictionary):
    """Modules by name, in the order given."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__(modules)


class ParameterDict(_Dictionary):
    _holds = Array

    def __init__(self, parameters: Any = None) -> None:
        super().__init__(parameters)
