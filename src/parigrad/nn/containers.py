"""Modules that hold other modules by number."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from parigrad.core.errors import DTypeError, IndexingError
from parigrad.nn.module import Module


class ModuleList(Module):
    """Its items are the attributes "0", "1" and so on, which gives their parameters PyTorch's names."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.extend(modules)

    def __iter__(self) -> Iterator[Any]:
        return iter([value for name, value in vars(self).items() if name.isdecimal()])

    def __len__(self) -> int:
        return sum(name.isdecimal() for name in vars(self))

    def _position(self, index: int) -> str:
        if not -len(self) <= index < len(self):
            raise IndexingError(f"index {index} is out of range for {len(self)} modules.")
        return str(index % len(self))

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else getattr(self, self._position(index))

    def __setitem__(self, index: int, module: Module) -> None:
        setattr(self, self._position(index), module)

    def append(self, module: Module) -> Self:
        if not callable(module):
            raise DTypeError(
                f"{type(self).__name__} holds modules, not a {type(module).__name__}. Unpack a list with *."
            )
        setattr(self, str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self


class Sequential(ModuleList):
    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x
