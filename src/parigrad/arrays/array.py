"""The array: a mutable handle on an immutable node."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from parigrad.arrays.scopes import active
from parigrad.backends import available
from parigrad.core.devices import Device
from parigrad.core.dtypes import LOW_PRECISION_FLOATS, DType, as_dtype, float32, is_complex, is_float, is_integer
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
from parigrad.runtime.queues import saving


def _binary(name: str, reflected: bool = False) -> Callable[[Array, Any], Array]:
    def method(self: Array, other: Any) -> Array:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        function = getattr(matrix_products if name == "matmul" else elementwise, name)
        return function(other, self) if reflected else function(self, other)

    return method


def _operators(name: str) -> tuple[Callable[[Array, Any], Array], ...]:
    """The plain, reflected and in-place methods."""
    plain = _binary(name)

    def in_place(self: Array, other: Any) -> Array:
        if (result := plain(self, other)) is NotImplemented:
            return result
        if result.shape != self.shape:
            raise ShapeError(
                f"in-place {name}: the result {result.shape} does not fit {self.shape}. Assign it instead."
            )
        if any(is_kind(result.dtype) != is_kind(self.dtype) for is_kind in (is_complex, is_float, is_integer)):
            raise DTypeError(f"in-place {name}: a {result.dtype} result does not fit {self.dtype}. Assign it instead.")
        self._value = result._value.astype(self.dtype)
        writes.note_write(self)
        return self

    return plain, _binary(name, reflected=True), in_place


def _method(name: str) -> Callable[..., Array]:
    """The function of that name as a method."""

    def method(self: Array, *args: Any, **kwargs: Any) -> Array:
        for unset in ("dtype", "out"):  # NumPy's functions pass these when they call the method of their name.
            if kwargs.get(unset) is None:
                kwargs.pop(unset, None)
        return getattr(sys.modules["parigrad"], name)(self, *args, **kwargs)

    method.__name__, method.__qualname__, method.__doc__ = name, f"Array.{name}", f"`pg.{name}` of this array."
    return method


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
    _read_at: writes.Instruction | None

    def __init__(self, node: Node) -> None:
        if type(node) is not Node:
            raise DTypeError("make an array with pg.asarray(values), not with Array(values).")
        self._node = node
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

    @property
    def T(self) -> Array:
        return self.transpose()

    @property
    def mT(self) -> Array:
        return matrix_products.matrix_transpose(self)

    @property
    def real(self) -> Array:
        return elementwise.real(self)

    @property
    def imag(self) -> Array:
        return elementwise.imag(self)

    @property
    def at(self) -> selection.At:
        """`x.at[key].set(v)`, `.add(v)` and their kin give a changed copy, as in JAX."""
        return selection.At(self._value)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in inspection.VERSIONS_SERVED:
            raise ArgumentError(
                f"the Array API version {api_version!r} is not served. Use '2024.12' or an earlier one."
            )
        return sys.modules["parigrad"]

    def __dlpack__(
        self, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        interchange.check_may_leave(self._value)
        return interchange.export(self._value, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return interchange.dlpack_device(self.device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        interchange.check_may_leave(self._value)
        return np.array(read(self._value), dtype=dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """`np.sin(x)` and `ndarray + x` are our functions of those names. Any other use reads the values."""
        return numpy_dispatch.call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Collection[type], args: Any, kwargs: Any) -> Any:
        """`np.stack` and `np.linalg.norm` are our functions of those names. Any other use reads the values."""
        return numpy_dispatch.call_function(function, types, args, kwargs)

    def numpy(self) -> np.ndarray:
        """The values, read-only. No derivative passes through them."""
        return read(self._value)

    def tolist(self) -> Any:
        values = self.numpy()
        return (values.astype(float32) if values.dtype in LOW_PRECISION_FLOATS else values).tolist()

    def item(self) -> Any:
        if self.size != 1:
            raise ShapeError(
                f"only one element makes a Python scalar, not shape {self.shape}. Reduce it, as with .any()."
            )
        values = self.numpy().reshape(())
        return float(values) if is_float(self.dtype) else values.item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def _real_item(self) -> Any:
        if is_complex(self.dtype):
            raise DTypeError(f"a {self.dtype} value is not a real number. Take .real or abs() first, or use complex().")
        return self.item()

    def __int__(self) -> int:
        return int(self._real_item())

    def __float__(self) -> float:
        if (node := self._value).tapes:
            interchange.check_may_be_float(node, sys._getframe(1))
        return float(self._real_item())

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

    def __iter__(self) -> Iterator[Array]:
        snapshot = writes.view_of(self.copy(), self)
        return (snapshot[index] for index in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(elementwise.equal(self, value).any())

    def __getitem__(self, key: Any) -> Array:
        return writes.view_of(selection.get_item(self, key), self)

    def __setitem__(self, key: Any, value: Any) -> None:
        references = sys.getrefcount(self)
        node = selection.updated(self._value, key, value)
        if references <= writes.TEMPORARY_REFERENCES:
            writes.check_named(self, sys._getframe(1))
        self._value = node
        writes.note_write(self)

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        with saving():
            return creation.restore, (np.array(self.numpy()), str(self.device))

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __divmod__(self, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Array, Array]:
        return other // self, other % self

    def __neg__(self) -> Array:
        return elementwise.negative(self)

    def __pos__(self) -> Array:
        return self.copy()

    def __abs__(self) -> Array:
        return elementwise.abs(self)

    def __invert__(self) -> Array:
        return elementwise.bitwise_invert(self)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """Only an error, for code that comes from PyTorch."""
        raise DTypeError(
            "an array has no backward pass of its own: gradients are values. Write "
            "`loss, grads = pg.value_and_grad(loss_of_model)(model)`, then `optimizer.step(grads)`."
        )

    def copy(self) -> Array:
        return Array(self._value)

    def conj(self) -> Array:
        return Array(conj(self._value))

    def astype(self, dtype: Any, *, copy: bool = True) -> Array:
        return Array(self._value.astype(as_dtype(dtype))) if copy else creation.astype(self, dtype, copy=False)

    def to_device(self, device: str, /, *, stream: None = None) -> Array:
        if stream is not None:
            raise ArgumentError("to_device: streams are not supported. Leave `stream` out.")
        return Array(transfer(self._value, available(device)))

    def to(self, device: str) -> Array:
        return self.to_device(device)

    def reshape(self, *shape: Any) -> Array:
        return manipulation.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Array:
        return manipulation.transpose(self, (axes[0] if len(axes) == 1 else axes) if axes else None)

    conjugate = conj
    flatten = ravel = _method("ravel")
    squeeze, swapaxes = _method("squeeze"), _method("swapaxes")
    diagonal, trace = _method("diagonal"), _method("trace")
    repeat, take, dot = _method("repeat"), _method("take"), _method("dot")
    clip, round = _method("clip"), _method("round")
    sum, prod, mean = _method("sum"), _method("prod"), _method("mean")
    var, std = _method("var"), _method("std")
    max, min = _method("max"), _method("min")
    argmax, argmin = _method("argmax"), _method("argmin")
    any, all = _method("any"), _method("all")
    cumsum, cumprod = _method("cumsum"), _method("cumprod")
    argsort, searchsorted = _method("argsort"), _method("searchsorted")
    nonzero: Callable[..., Any] = _method("nonzero")


_OPERANDS = Array, float, int, complex, np.ndarray, np.generic, list, tuple

# Last, because these families need `Array`, while its methods need them only when called.
from parigrad.arrays import (  # noqa: E402
    creation,
    elementwise,
    inspection,
    interchange,
    manipulation,
    matrix_products,
    numpy_dispatch,
    selection,
    writes,
)
