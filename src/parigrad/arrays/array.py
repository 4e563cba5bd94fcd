"""The array: a mutable handle on an immutable node. `methods.py` adds the methods that call the public functions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator
from types import CodeType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from parigrad.arrays.scopes import active
from parigrad.backends import available
from parigrad.core.devices import Device
from parigrad.core.dtypes import LOW_PRECISION_FLOATS, DType, float32, is_complex, is_float, is_integer
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError, TraceError
from parigrad.core.shapes import Shape
from parigrad.graph.node import BORROWED_DEPTH
from parigrad.graph.op import Node
from parigrad.ops.complex import conj
from parigrad.ops.sources import transfer
from parigrad.runtime.backlog import MAX_DEPTH, MAX_WEIGHT, submit_backlog
from parigrad.runtime.borrowed import detach_from_borrowed
from parigrad.runtime.evaluate import read
from parigrad.runtime.index_checks import require_valid_indices

Instruction: TypeAlias = tuple[CodeType, int]


def _bound_lazy_work(node: Node) -> None:
    if node.depth >= BORROWED_DEPTH:
        detach_from_borrowed(node, may_evaluate=active.tracer is None)
    if active.scope is None:
        submit_backlog(node)


class Array:
    """An n-dimensional array on one device, computed when it is read. Make one with `asarray`.

    Arrays are values: `x += y` and `x[i] = v` change `x` alone, never a slice or transpose taken from it.
    """

    __slots__ = ("_node", "_base", "_read_at", "__weakref__")
    # Only what other libraries would make as a view has these: its base, and the first read after a write to it.
    _base: Callable[[], object] | None
    _read_at: Instruction | None
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, node: Node) -> None:
        if type(node) is not Node:
            raise DTypeError("make an array with pg.asarray(values), not with Array(values).")
        self._node, self._base = node, None
        if active.mappings:
            for mapping in active.mappings:
                mapping.made.add(id(self))
        if active.tracer is not None:
            active.tracer.adopt(self)
        if node.depth > MAX_DEPTH or node.weight > MAX_WEIGHT:
            _bound_lazy_work(node)

    @property
    def _value(self) -> Node:
        """The node, as this thread's open transforms see it."""
        scope = active.scope
        return self._node if scope is None else scope.read(self)

    @_value.setter
    def _value(self, node: Node) -> None:
        if node.is_unchecked and active.tracer is None:  # Or this array could never be read again.
            require_valid_indices([node])
        if active.scope is None:
            self._node = node
        else:
            active.scope.write(self, node)
        if node.depth > MAX_DEPTH or node.weight > MAX_WEIGHT:
            _bound_lazy_work(node)

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def device(self) -> Device:
        return self._value.device

    @property
    def ndim(self) -> int:
        return self._value.ndim

    @property
    def size(self) -> int:
        return self._value.size

    @property
    def nbytes(self) -> int:
        return self._value.type.nbytes

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_evaluated(self) -> bool:
        return self._value.buffer is not None

    def numpy(self) -> np.ndarray:
        """The values, read-only. No derivative passes through them."""
        return read(self._value)

    def tolist(self) -> Any:
        values = self.numpy()
        return (values.astype(float32) if values.dtype in LOW_PRECISION_FLOATS else values).tolist()

    def item(self) -> Any:
        if (node := self._value).shape and node.size != 1:
            raise ShapeError(
                f"only one element makes a Python scalar, not shape {node.shape}. Reduce it, as with .any()."
            )
        value = read(node).item()
        return float(value) if is_float(node.dtype) else value

    def __bool__(self) -> bool:
        return bool(self.item())

    def _real_item(self) -> Any:
        if is_complex(self.dtype):
            raise DTypeError(f"a {self.dtype} value is not a real number. Take .real or abs() first, or use complex().")
        return self.item()

    def __int__(self) -> int:
        return int(self._real_item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._real_item(), ndigits)

    def __index__(self) -> int:
        if not is_integer(self.dtype) or self.ndim:
            raise DTypeError(f"only an integer scalar can be an index, not {self._value.type}.")
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        shows_shape = 0 < self.size <= np.get_printoptions()["threshold"] or self.shape == (0,)
        shape = "" if shows_shape else f"shape={self.shape}, "
        try:
            return f"Array({self._text('Array(')}, {shape}dtype={self.dtype}, device='{self.device}')"
        except TraceError:
            return f"Array(traced {self._value.type}, device='{self.device}')"

    def __str__(self) -> str:
        return self._text("")

    def _text(self, prefix: str) -> str:
        values = self.numpy()
        values = values.astype(float32) if values.dtype in LOW_PRECISION_FLOATS else values
        return np.array2string(values, separator=", " if prefix else " ", prefix=prefix)

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("an array with no axes has no length. Read it with .item().")
        return self.shape[0]

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def __divmod__(self, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Array, Array]:
        return other // self, other % self

    def __pos__(self) -> Array:
        return self.copy()

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """Raises an error that says how to port code from PyTorch. Use `pg.grad` instead."""
        raise DTypeError(
            "an array has no backward pass of its own: gradients are values. Write "
            "`loss, grads = pg.value_and_grad(loss_of_model)(model)`, then `optimizer.step(grads)`."
        )

    def copy(self) -> Array:
        return Array(self._value)

    def conj(self) -> Array:
        return Array(conj(self._value))

    def to_device(self, device: str, /, *, stream: None = None) -> Array:
        if stream is not None:
            raise ArgumentError("to_device: streams are not supported. Leave `stream` out.")
        return Array(transfer(self._value, available(device)))

    def to(self, device: str) -> Array:
        return self.to_device(device)

    conjugate = conj

    if TYPE_CHECKING:  # What `methods.py` adds, for type checkers.
        # fmt: off
        @property
        def T(self) -> Array: ...
        @property
        def mT(self) -> Array: ...
        @property
        def real(self) -> Array: ...
        @property
        def imag(self) -> Array: ...
        @property
        def at(self) -> Indexer: ...
        def __array_namespace__(self, /, *, api_version: str | None = None) -> Any: ...
        def __dlpack__(
            self, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
        ) -> Any: ...
        def __dlpack_device__(self) -> tuple[int, int]: ...
        def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray: ...
        def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any: ...
        def __array_function__(self, function: Any, types: Collection[type], args: Any, kwargs: Any) -> Any: ...
        def __float__(self) -> float: ...
        def __iter__(self) -> Iterator[Array]: ...
        def __contains__(self, value: Any) -> bool: ...
        def __getitem__(self, key: Any) -> Array: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...
        def __reduce__(self) -> tuple[Any, ...]: ...
        def __neg__(self) -> Array: ...
        def __abs__(self) -> Array: ...
        def __invert__(self) -> Array: ...
        def __add__(self, other: Any, /) -> Array: ...
        def astype(self, dtype: Any, *, copy: bool = True) -> Array: ...
        def reshape(self, *shape: Any) -> Array: ...
        def transpose(self, *axes: Any) -> Array: ...
        def sum(self, *args: Any, **kwargs: Any) -> Array: ...
        def nonzero(self) -> tuple[Array, ...]: ...
        # fmt: on

        __radd__ = __iadd__ = __sub__ = __rsub__ = __isub__ = __mul__ = __rmul__ = __imul__ = __add__
        __truediv__ = __rtruediv__ = __itruediv__ = __floordiv__ = __rfloordiv__ = __ifloordiv__ = __add__
        __mod__ = __rmod__ = __imod__ = __pow__ = __rpow__ = __ipow__ = __matmul__ = __rmatmul__ = __imatmul__ = __add__
        __and__ = __rand__ = __iand__ = __or__ = __ror__ = __ior__ = __xor__ = __rxor__ = __ixor__ = __add__
        __lshift__ = __rlshift__ = __ilshift__ = __rshift__ = __rrshift__ = __irshift__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __add__  # type: ignore[assignment]
        flatten = ravel = squeeze = swapaxes = diagonal = trace = repeat = take = dot = clip = round = sum
        prod = mean = var = std = max = min = argmax = argmin = any = all = sum
        cumsum = cumprod = argsort = searchsorted = sum


class Indexer(Protocol):
    """The type of `x.at`."""

    def __getitem__(self, key: Any) -> Indexer: ...
    def get(self) -> Array: ...
    def set(self, values: Any) -> Array: ...
    def add(self, values: Any) -> Array: ...
    def subtract(self, values: Any) -> Array: ...
    def multiply(self, values: Any) -> Array: ...
    def min(self, values: Any) -> Array: ...
    def max(self, values: Any) -> Array: ...
