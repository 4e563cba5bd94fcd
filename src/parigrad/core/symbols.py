"""Python numbers that change between the calls of a compiled function, and the arithmetic that it does on them."""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

_NUMBERS = int, float, np.integer, np.floating
_ON_SIZES: dict[Any, Callable[..., Any]] = {
    getattr(library, name): getattr(operator, own)
    for own, numpy_name in [("add", "add"), ("sub", "subtract"), ("mul", "multiply"), ("floordiv", "floor_divide"),
                            ("mod", "remainder"), ("neg", "negative")]
    for library, name in ((operator, own), (np, numpy_name))
} | {abs: abs}  # fmt: skip


class ValueNeeded(Exception):
    """Something used a symbol in a way that cannot be redone for another value."""


class Formulas:
    """What one trace worked out from its symbols, so that a later call can do the same with other values."""

    def __init__(self) -> None:
        self.values: list[Any] = []  # First the inputs'. After `update`, those of the present call.
        self.needed: set[Hashable] = set()  # The inputs whose very values the function used.
        self.symbols: weakref.WeakValueDictionary[int, Symbol] = weakref.WeakValueDictionary()
        self.thread: int | None = threading.get_ident()  # To any other, and afterwards, a symbol is just its value.
        self._steps: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
        self._types: list[type] = []
        self._conditions: list[tuple[int, bool]] = []

    def symbol(self, value: Any, inputs: frozenset[Hashable]) -> Symbol:
        self.symbols[len(self.values)] = symbol = Symbol(value, self, len(self.values), inputs)
        self.values.append(value)
        self._types.append(type(value))
        return symbol

    def step(self, function: Callable[..., Any], *operands: Any) -> Any:
        """A comparison gives its plain answer, which a later call must then have too."""
        operands = tuple([operator.index(x) if _is_size(x) else x for x in operands])  # As in `round(x, n)`.
        try:
            value = function(*map(plain, operands))
        except Exception as error:  # If the traced function catches it, a later call must meet it too.
            self.step(functools.partial(_raises, type(error), function), *operands)
            raise
        if self.thread != threading.get_ident():
            return value
        own = {id(x): x for x in operands if type(x) is Symbol and x.formulas is self}
        self._steps.append((function, tuple([_SymbolSlot(x.slot) if id(x) in own else plain(x) for x in operands])))
        symbol = self.symbol(value, frozenset().union(*(x.inputs for x in own.values())))
        if isinstance(value, bool | np.bool_):
            self._conditions.append((symbol.slot, bool(value)))
            return value
        if (
            function in _ON_SIZES
            and type(value) in (int, np.int64)
            and all(parts := [_size_of(x, self) for x in operands])
        ):
            symbol.to_size = functools.partial(_combined, _ON_SIZES[function], parts)
        return symbol

    def require(self, condition: Callable[..., bool], *operands: Any) -> None:
        """As a comparison, but after the function has ended."""
        thread, self.thread = self.thread, threading.get_ident()
        try:
            self.step(condition, *operands)
        finally:
            self.thread = thread

    def update(self, inputs: list[Any]) -> bool:
        """False if the function would have gone another way with these inputs, or have raised."""
        values = list(inputs)
        try:
            for function, operands in self._steps:
                values.append(function(*[values[x] if type(x) is _SymbolSlot else x for x in operands]))
        except Exception:  # A new trace raises it at the user's line.
            return False
        if list(map(type, values)) != self._types or any(values[n] != answer for n, answer in self._conditions):
            return False
        self.values = values
        return True


def _raises(kind: type[Exception], function: Callable[..., Any], *operands: Any) -> bool:
    try:
        function(*operands)
    except Exception as error:
        return type(error) is kind
    return False


class _SymbolSlot(int):
    pass


class Symbol:
    """Stands for a number while a function is traced, and passes for one with `isinstance`.

    An integer may have `to_size`, which gives the run-time size that it is as an index or an extent.
    """

    __slots__ = ("value", "formulas", "slot", "inputs", "to_size", "__weakref__")

    def __init__(self, value: Any, formulas: Formulas, slot: int, inputs: frozenset[Hashable]) -> None:
        self.value, self.formulas, self.slot, self.inputs = value, formulas, slot, inputs
        self.to_size: Callable[[], int] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.value, name):
            raise AttributeError(name)
        return getattr(_needed(self), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """NumPy's scalars do their arithmetic with it this way too."""
        operands = scalars_among(operands)
        if method == "__call__" and not options and ufunc.nout == 1 and all(isinstance(x, _NUMBERS) for x in operands):
            return self.formulas.step(ufunc, *operands)
        return getattr(ufunc, method)(*[_needed(x) if type(x) is Symbol else x for x in operands], **options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(_needed(self), dtype)


def scalars_among(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """To compare itself with an object, a scalar of NumPy's becomes an array with no axes."""
    return tuple([x[()] if type(x) is np.ndarray and not x.ndim else x for x in operands])


def _size_of(value: Any, formulas: Formulas) -> Callable[[], int] | None:
    if type(value) is Symbol:
        return value.to_size if value.formulas is formulas else None
    return functools.partial(int, value) if isinstance(value, int | np.integer) else None


def _combined(function: Callable[..., int], parts: list[Any]) -> int:
    return function(*[part() for part in parts])


def as_size(value: Any) -> Any:
    """The run-time size that a symbol stands for, if it has one. Any other value stays as it is."""
    is_sized = type(value) is Symbol and value.to_size is not None and value.formulas.thread == threading.get_ident()
    return value.to_size() if is_sized else value


def _is_size(value: Any) -> bool:
    return value.__class__ is int and type(value) not in (int, Symbol)


def _needed(symbol: Symbol) -> Any:
    if symbol.formulas.thread != threading.get_ident():
        return symbol.value
    symbol.formulas.needed |= symbol.inputs
    raise ValueNeeded


def _binary(function: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        is_ours = type(other) is not Symbol and type(other).__module__.startswith("parigrad.")  # An array or a size.
        if is_ours or other is None or isinstance(other, str):
            return NotImplemented
        if isinstance(other, _NUMBERS):
            return self.formulas.step(function, *((other, self) if is_reflected else (self, other)))
        return function(other, _needed(self)) if is_reflected else function(_needed(self), other)

    return method


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: self.formulas.step(function, self, *others)


def _by_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(_needed(self), *others)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Symbol, f"__{_name}__", _binary(getattr(operator, _name), False))
    setattr(Symbol, f"__r{_name}__", _binary(getattr(operator, _name), True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Symbol, f"__{_name}__", _binary(getattr(operator, _name), False))
_function: Any
for _function in (operator.neg, operator.pos, abs, bool, round):
    setattr(Symbol, f"__{_function.__name__}__", _unary(_function))
for _function in (float, int, complex, operator.index, hash, str, repr, format):
    setattr(Symbol, f"__{_function.__name__}__", _by_value(_function))


def plain(value: Any) -> Any:
    return value.value if type(value) is Symbol else value


def applied(function: Callable[..., Any], value: Any, *constants: Any) -> Any:
    """`function(value, *constants)`, in a way that a symbol can follow. It must be pure."""
    return value.formulas.step(function, value, *constants) if type(value) is Symbol else function(value, *constants)


def pinned(value: Any) -> Any:
    """The plain value. For a symbol, a later call must then have just this one."""
    if type(value) is Symbol:
        applied(_has_bits, value, np.asarray(value.value).tobytes())
    return plain(value)


def _has_bits(value: Any, bits: bytes) -> bool:
    return np.asarray(value).tobytes() == bits


def later(value: Any) -> Callable[[], Any]:
    """For a step on the host at each call: gives the value, or for a symbol the one that it has in that call."""
    if type(value) is not Symbol:
        return lambda: value
    formulas, slot = value.formulas, value.slot
    return lambda: formulas.values[slot]
