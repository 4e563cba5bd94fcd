"""The methods and operators of `Array` that call the public functions.

Those functions need `Array`, so its own module cannot import them. Importing this one adds the methods to the class.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from types import FunctionType
from typing import Any

import numpy as np

from parigrad.arrays import (
    contraction,
    conveniences,
    creation,
    cumulative,
    diagonals,
    elementwise,
    indexing,
    inspection,
    interchange,
    manipulation,
    matrix_products,
    numpy_dispatch,
    reductions,
    repetition,
    selection,
    sorting,
    writes,
)
from parigrad.arrays.array import Array, Indexer
from parigrad.core.dtypes import as_dtype, is_complex, is_float, is_integer
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.modes import modes, user_source
from parigrad.runtime.evaluate import read
from parigrad.runtime.faults import saving

_KINDS = is_complex, is_float, is_integer
_OPERANDS = Array, float, int, complex, np.ndarray, np.generic, list, tuple


def _binary(function: Callable[[Any, Any], Array], reflected: bool = False) -> Callable[[Array, Any], Array]:
    def method(self: Array, other: Any) -> Array:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


def _operators(name: str) -> tuple[Callable[[Array, Any], Array], ...]:
    """The plain, reflected and in-place methods."""
    function = matrix_products.matmul if name == "matmul" else getattr(elementwise, name)
    plain = _binary(function)

    def in_place(self: Array, other: Any) -> Array:
        if (result := plain(self, other)) is NotImplemented:
            return result
        new, old = result._value, self._value
        if new.shape != old.shape:
            raise ShapeError(
                f"in-place {name}: the result {result.shape} does not fit {self.shape}. Assign it instead."
            )
        if new.dtype is not old.dtype and any(is_kind(new.dtype) != is_kind(old.dtype) for is_kind in _KINDS):
            raise DTypeError(f"in-place {name}: a {result.dtype} result does not fit {self.dtype}. Assign it instead.")
        self._value = new.astype(old.dtype)
        writes.note_write(self)
        return self

    return plain, _binary(function, reflected=True), in_place


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__

    def method(self: Array, *args: Any, **kwargs: Any) -> Array:
        if kwargs:
            for unset in ("dtype", "out"):  # NumPy's functions pass these when they call the method of their name.
                if kwargs.get(unset) is None:
                    kwargs.pop(unset, None)
        outer = modes.source
        try:  # The caller's line is found once, for all the nodes.
            modes.source = outer or user_source(2)
            return function(self, *args, **kwargs)
        finally:
            modes.source = outer

    method.__name__, method.__qualname__, method.__doc__ = name, f"Array.{name}", f"`pg.{name}` of this array."
    return method


class _Methods(Array):
    """Never instantiated. As a subclass, it is type-checked against the declarations in `Array`."""

    __slots__ = ()

    @property
    def T(self) -> Array:
        return manipulation.transpose(self)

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
    def at(self) -> Indexer:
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

    def __float__(self) -> float:
        if (node := self._value).tapes:
            interchange.check_may_be_float(node, sys._getframe(1))
        return float(self._real_item())

    def __iter__(self) -> Iterator[Array]:
        snapshot = writes.view_of(self.copy(), self)
        return (snapshot[index] for index in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(elementwise.equal(self, value).any())

    def __getitem__(self, key: Any) -> Array:
        return writes.view_of(selection.get_item(self, key), self)

    def __setitem__(self, key: Any, value: Any) -> None:
        references = sys.getrefcount(self)
        selection.set_item(self, key, value)
        if references <= writes.TEMPORARY_REFERENCES:
            writes.check_named(self, sys._getframe(1))
        writes.note_write(self)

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
    __lt__, __le__ = _binary(elementwise.less), _binary(elementwise.less_equal)
    __gt__, __ge__ = _binary(elementwise.greater), _binary(elementwise.greater_equal)
    __eq__, __ne__ = _binary(elementwise.equal), _binary(elementwise.not_equal)

    def __neg__(self) -> Array:
        return elementwise.negative(self)

    def __abs__(self) -> Array:
        return elementwise.abs(self)

    def __invert__(self) -> Array:
        return elementwise.bitwise_invert(self)

    def astype(self, dtype: Any, *, copy: bool = True) -> Array:
        return Array(self._value.astype(as_dtype(dtype))) if copy else creation.astype(self, dtype, copy=False)

    def reshape(self, *shape: Any) -> Array:
        return manipulation.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Array:
        return manipulation.transpose(self, (axes[0] if len(axes) == 1 else axes) if axes else None)

    flatten = ravel = _method(conveniences.ravel)
    squeeze, swapaxes = _method(manipulation.squeeze), _method(manipulation.swapaxes)
    diagonal, trace = _method(diagonals.diagonal), _method(diagonals.trace)
    repeat, take, dot = _method(repetition.repeat), _method(indexing.take), _method(contraction.dot)
    clip, round = _method(elementwise.clip), _method(elementwise.round)
    sum, prod, mean = _method(reductions.sum), _method(reductions.prod), _method(reductions.mean)
    var, std = _method(reductions.var), _method(reductions.std)
    max, min = _method(reductions.max), _method(reductions.min)
    argmax, argmin = _method(reductions.argmax), _method(reductions.argmin)
    any, all = _method(reductions.any), _method(reductions.all)
    cumsum, cumprod = _method(cumulative.cumsum), _method(cumulative.cumprod)
    argsort, searchsorted = _method(sorting.argsort), _method(sorting.searchsorted)
    nonzero = _method(sorting.nonzero)


def _add_to_array() -> None:
    for name, member in vars(_Methods).items():
        if isinstance(member, FunctionType):
            member.__qualname__ = member.__qualname__.replace("_Methods.", "Array.")  # Python's errors show it.
        if isinstance(member, FunctionType | property):
            setattr(Array, name, member)


_add_to_array()
