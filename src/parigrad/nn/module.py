"""The base of all layers and models."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.creation import asarray
from parigrad.arrays.quantized import Quantized
from parigrad.core.classes import cached_properties_of
from parigrad.core.dtypes import as_dtype, is_float, widened
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.namings import named
from parigrad.core.trees import Stateful
from parigrad.nn import caches
from parigrad.nn.state_dicts import received, snapshot
from parigrad.runtime.queues import settle_attributes
from parigrad.tracing.tracked import MISSING, Tracked, holders_of


class _NamedArray(NamedTuple):
    """One array of a module, under its dotted `name`. `owner` holds it as `attribute`."""

    name: str
    array: Array
    owner: Module
    attribute: str

    @property
    def is_cached(self) -> bool:
        return _is_cached(self.owner, self.owner._cached, self.attribute)


def _is_cached(owner: Module, cached: frozenset[str], path: str) -> bool:
    attribute = path.partition(".")[0]
    if attribute in cached_properties_of(type(owner)):
        return True
    return bool(cached) and (path in cached or attribute in cached) and path not in owner._declared


_HOLD_NOTHING = frozenset({type(None), bool, int, float, str, frozenset})


class _Members(NamedTuple):
    arrays: list[tuple[str, Array]]
    modules: list[tuple[str, Module]]


def _collect(items: Iterable[tuple[Any, Any]], prefix: str, found: _Members) -> _Members:
    """Adds the arrays and modules among named values, through any lists, tuples and dicts."""
    for key, value in items:
        if (kind := type(value)) in _HOLD_NOTHING:
            continue
        if kind is not Array and isinstance(value, Module):
            found.modules.append((f"{prefix}{key}", value))
        elif isinstance(value, Array):
            found.arrays.append((f"{prefix}{key}", value))
        elif isinstance(value, Quantized):  # Before tuples, since it is one.
            found.arrays.append((f"{prefix}{key}", value.data))
        elif isinstance(value, (list, tuple)):
            if not _HOLD_NOTHING.issuperset(map(type, value)):
                _collect(enumerate(value), f"{prefix}{key}.", found)
        elif isinstance(value, dict):
            _collect(value.items(), f"{prefix}{key}.", found)
    return found


def _members_of(module: Module) -> _Members:
    return _collect(holders_of(module).items(), "", _Members([], []))


def _arrays(name: str, value: Any) -> dict[str, Array]:
    return dict(_collect([(name, value)], "", _Members([], [])).arrays)


class Parameters(Stateful, Mapping[str, Array]):
    """A module's trainable arrays by dotted name, as they are at each moment, with a tied weight once."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def _identity(self) -> object:
        return self._module

    def _trainable(self) -> dict[str, Array]:
        return self._module._trainable()

    _state = _trainable

    def __getitem__(self, name: str) -> Array:
        return self._trainable()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._trainable())

    def __len__(self) -> int:
        return len(self._trainable())

    def items(self) -> Any:
        return self._trainable().items()

    def values(self) -> Any:
        return self._trainable().values()

    def __repr__(self) -> str:
        return f"Parameters({', '.join(f'{name}: {array._value.type}' for name, array in self.items())})"


class Module(Tracked):
    """Define `forward`. Floating arrays set as attributes are parameters, unless given to `register_buffer`.

    An array that is first assigned inside `forward` is neither trained nor saved, unless it comes from `Parameter`.
    """

    training = True
    _buffers: frozenset[str] = frozenset()
    _transient: frozenset[str] = frozenset()
    _frozen: frozenset[str] = frozenset()
    _cached: frozenset[str] = frozenset()  # The attributes, or items in them, whose arrays `forward` first put there.
    _declared: frozenset[str] = frozenset()  # Those among them that are parameters all the same.
    _running: tuple[str, ...] = ()  # Buffers that add up small changes, and so are never narrower than float32.
    _hooks: tuple[tuple[object, Callable[..., Any]], ...] = ()
    _pre_hooks: tuple[tuple[object, Callable[..., Any]], ...] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("forward", "__call__"):
            caches.watch_method(cls, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(value, Array | Quantized | list | tuple | dict):
            super().__setattr__(name, value)
            if value is MISSING:
                self._forget_gains(name)
            return
        old, is_running = caches.present_attributes(self).get(name), caches.is_in_forward(Module.__call__)
        super().__setattr__(name, value)
        if value is not old and name in caches.present_attributes(self):  # A property may have taken it.
            self._note_gains(name, [(name, old, value)], is_running)
            if is_running:
                caches.watch_assigned(self, name, value)

    def _note_gains(self, attribute: str, changes: list[tuple[str, Any, Any]], is_running: bool) -> None:
        """Each change has a path in the attribute, what was there, and what is there now."""
        declared, gained = set(), set()
        for place, old, new in changes:
            arrays = _arrays(place, new)
            declared |= {path for path, array in arrays.items() if caches.take_declaration(array)}
            gained |= arrays.keys() - _arrays(place, old).keys() if is_running else set()
        gained -= declared
        if gained and attribute not in self._cached and attribute not in self._buffers and gained - self._cached:
            held = _arrays(attribute, caches.present_attributes(self).get(attribute))
            self._cached |= {attribute} if held.keys() <= gained | declared else gained
        if declared and self._cached and declared - self._declared:
            self._declared |= declared

    def _forget_gains(self, attribute: str) -> None:
        for name in ("_cached", "_declared"):
            if paths := {path for path in getattr(self, name) if path.split(".")[0] == attribute}:
                setattr(self, name, getattr(self, name) - paths)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise DTypeError(f"{type(self).__name__} cannot be called. Give it a `forward` method.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._pre_hooks or self._hooks:
            return caches.run_watched(Module._call_with_hooks, self, args, kwargs)
        return self.forward(*args, **kwargs)

    def _call_with_hooks(self, *args: Any, **kwargs: Any) -> Any:
        for _, hook in self._pre_hooks:
            if (replacement := hook(self, args)) is not None:
                args = replacement if isinstance(replacement, tuple) else (replacement,)
        output = self.forward(*args, **kwargs)
        for _, hook in self._hooks:
            if (replacement := hook(self, args, output)) is not None:
                output = replacement
        return output

    def register_forward_hook(self, hook: Callable[[Module, tuple[Any, ...], Any], Any]) -> HookHandle:
        """Calls `hook(module, args, output)` after each `forward`. Whatever it returns replaces the output."""
        handle = HookHandle(self)
        self._hooks = (*self._hooks, (handle, hook))
        return handle

    def register_forward_pre_hook(self, hook: Callable[[Module, tuple[Any, ...]], Any]) -> HookHandle:
        """Calls `hook(module, args)` before each `forward`. Whatever it returns replaces the positional arguments."""
        handle = HookHandle(self)
        self._pre_hooks = (*self._pre_hooks, (handle, hook))
        return handle

    def _add_member(self, name: str, member: Any, kind: type) -> None:
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise ArgumentError(
                f"{name!r} cannot name a member. Use a string without dots that {type(self).__name__} does not use."
            )
        if member is not None and not isinstance(member, kind):
            raise DTypeError(f"{name!r} is a {type(member).__name__}. Pass an instance of {kind.__name__}.")
        setattr(self, name, member)

    def add_module(self, name: str, module: Module | None) -> None:
        self._add_member(name, module, Module)

    def register_parameter(self, name: str, param: Array | None) -> None:
        self._add_member(name, caches.declare_parameter(param) if isinstance(param, Array) else param, Array)

    def register_buffer(self, name: str, array: Array | None, persistent: bool = True) -> None:
        """Holds state that is not trained. Only a persistent buffer is part of `state_dict`."""
        self._forget_gains(name)
        self._buffers |= {name}
        self._transient = self._transient - {name} if persistent else self._transient | {name}
        setattr(self, name, array)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return iter(_members_of(self).modules)

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def _walk(self) -> Iterator[tuple[str, Module, list[tuple[str, Array]]]]:
        """Each module under each of its names, with its arrays. A reference back to an ancestor is not followed."""
        pending: list[tuple[str, Module, tuple[int, ...]]] = [("", self, ())]
        while pending:
            path, module, above = pending.pop()
            arrays, children = _members_of(module)
            yield path, module, arrays
            if children:
                above += (id(module),)
                pending += [
                    (f"{path}.{name}".lstrip("."), x, above) for name, x in children[::-1] if id(x) not in above
                ]

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module, named "", and all below it, each once."""
        firsts: dict[int, tuple[str, Module]] = {}
        for path, module, _ in self._walk():
            firsts.setdefault(id(module), (path, module))
        return iter(firsts.values())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def get_submodule(self, target: str) -> Module:
        """The module with this dotted name."""
        modules = {path: module for path, module, _ in self._walk()}
        if target not in modules:
            raise ArgumentError(f"no module is named {target!r}. See the names in named_modules().")
        return modules[target]

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Calls `fn` once on every module, each after those below it."""
        seen = {id(self)}

        def visit(module: Module) -> None:
            for child in module.children():
                if id(child) not in seen:
                    seen.add(id(child))
                    visit(child)
            fn(module)

        visit(self)
        return self

    def _entries(self) -> list[_NamedArray]:
        return [
            _NamedArray(f"{path}.{name}".lstrip("."), array, module, name)
            for path, module, arrays in self._walk()
            for name, array in arrays
        ]

    def _parameter_entries(self) -> list[_NamedArray]:
        entries = []
        for path, module, arrays in self._walk():
            if arrays:
                cached, buffers = module._cached, module._buffers
                may_cache = cached or cached_properties_of(type(module))
                for name, array in arrays:
                    if may_cache and _is_cached(module, cached, name):
                        continue
                    if is_float(array._value.dtype) and name.partition(".")[0] not in buffers:
                        entries.append(_NamedArray(f"{path}.{name}".lstrip("."), array, module, name))
        return entries

    def _trainable(self) -> dict[str, Array]:
        entries = self._parameter_entries()
        frozen = {id(entry.array) for entry in entries if entry.attribute in entry.owner._frozen}
        firsts: dict[int, tuple[str, Array]] = {}
        for entry in entries:
            firsts.setdefault(id(entry.array), (entry.name, entry.array))
        arrays = named(dict(firsts.values()))
        return {name: array for name, array in arrays.items() if id(array) not in frozen} if frozen else arrays

    def _state(self) -> dict[str, Array]:
        return {entry.name: entry.array for entry in self._entries()}

    def parameters(self) -> Parameters:
        return Parameters(self)

    def named_parameters(self) -> Iterator[tuple[str, Array]]:
        return iter(self._trainable().items())

    def named_buffers(self) -> Iterator[tuple[str, Array]]:
        """The arrays that are not parameters, each once."""
        taken = {id(entry.array) for entry in self._parameter_entries()}
        for name, array in self._state().items():
            if id(array) not in taken:
                taken.add(id(array))
                yield name, array

    def buffers(self) -> Iterator[Array]:
        return (array for _, array in self.named_buffers())

    def _set_frozen(self, patterns: tuple[str, ...], frozen: bool) -> Self:
        import fnmatch

        entries, chosen = self._parameter_entries(), set()
        for pattern in patterns or ("*",):
            found = {
                id(x.array) for x in entries if any(fnmatch.fnmatchcase(x.name, p) for p in (pattern, f"{pattern}.*"))
            }
            if patterns and not found:
                raise ArgumentError(f"no parameter matches {pattern!r}. Use a dotted name or a glob, such as '*.bias'.")
            chosen |= found
        for _, array, owner, attribute in entries:
            if id(array) in chosen:
                owner._frozen = owner._frozen | {attribute} if frozen else owner._frozen - {attribute}
        return self

    def freeze(self, *patterns: str) -> Self:
        """Removes from `parameters()` those that match a glob or belong to a named submodule, or by default all."""
        return self._set_frozen(patterns, True)

    def unfreeze(self, *patterns: str) -> Self:
        return self._set_frozen(patterns, False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """PyTorch's way to say `unfreeze()` or `freeze()`."""
        return self._set_frozen((), not requires_grad)

    def _persistent(self) -> dict[str, Array]:
        kept = (x for x in self._entries() if not x.is_cached)
        return {x.name: x.array for x in kept if x.attribute.split(".")[0] not in x.owner._transient}

    def state_dict(self) -> dict[str, Array]:
        """A snapshot of the parameters and persistent buffers, with a tied weight under each of its names."""
        settle_attributes()
        return snapshot(self._persistent())

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> LoadResult:
        """Copies values in. Each array keeps its identity, dtype and device, and an error changes nothing."""
        state = {name: x.data if isinstance(x, Quantized) else x for name, x in received(state).items()}
        own = self._persistent()
        for entry in self._entries():  # A cache is loaded if it is given, unless it has since taken another shape.
            if entry.is_cached and entry.name in state:
                if np.shape(state[entry.name]) == entry.array.shape:
                    own[entry.name] = entry.array
                else:
                    del state[entry.name]
        given = {id(array) for name, array in own.items() if name in state}
        result = LoadResult(
            [n for n, array in own.items() if id(array) not in given], [n for n in state if n not in own]
        )
        if strict and any(result):
            raise ArgumentError(
                f"load_state_dict: missing {result.missing_keys}, unexpected {result.unexpected_keys}. "
                "Load into a model of the same design, or pass strict=False."
            )
        loaded = {name: asarray(state[name], x.dtype, device=x.device) for name, x in own.items() if name in state}
        for name, values in loaded.items():
            if values.shape != own[name].shape:
                raise ShapeError(
                    f"load_state_dict: {name} has shape {values.shape}, but the model's is {own[name].shape}. "
                    "Load into a model of the same size."
                )
        # Of a tied weight's entries, one that was edited wins over one that is still the weight itself.
        for name in [name for name, values in loaded.items() if values._value is not own[name]._value]:
            own[name]._value = loaded[name]._value
        return result

    def to(self, *where: Any, device: str | None = None, dtype: Any = None) -> Self:
        """Moves every array to a device, casts the floating-point ones to a dtype, or both, in place."""
        for value in where:
            device, dtype = (value, dtype) if isinstance(value, str) and "float" not in value else (device, value)
        dtype = None if dtype is None else as_dtype(dtype)
        if dtype is not None and not is_float(dtype):
            raise DTypeError(f"a module cannot be cast to {dtype}. Use a float dtype.")
        for _, array, owner, attribute in self._entries():
            wanted = dtype if is_float(array.dtype) else None
            wanted = widened(wanted) if wanted is not None and attribute in owner._running else wanted
            array._value = asarray(array, wanted, device=device)._value
        return self

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def extra_repr(self) -> str:
        return ", ".join(f"{k}={v}" for k, v in vars(self).items() if type(v) in (int, float, str) and k[0] != "_")

    def __repr__(self) -> str:
        children = [f"({name}): {child!r}" for name, child in self.named_children() if self not in child.modules()]
        if not children:
            return f"{type(self).__name__}({self.extra_repr()})"
        return f"{type(self).__name__}(\n  " + "\n".join(children).replace("\n", "\n  ") + "\n)"


class LoadResult(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class HookHandle:
    def __init__(self, module: Module) -> None:
        self._module = module

    def remove(self) -> None:
        module = self._module
        module._hooks = tuple(entry for entry in module._hooks if entry[0] is not self)
        module._pre_hooks = tuple(entry for entry in module._pre_hooks if entry[0] is not self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
