"""Records the commonest calls, on floats that need no promotion or broadcasting, at a third of the usual cost."""

import functools
import math
from collections.abc import Callable
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import active
from parigrad.core.devices import Device
from parigrad.core.dtypes import FLOATS, DType, float32, widened
from parigrad.core.modes import modes, user_source
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, Op, constant
from parigrad.ops.casts import CAST

_FLOATS = frozenset(FLOATS)


def _filled(number: float, dtype: DType, shape: Shape, device: Device) -> Node:
    node = (scalar := constant(number, dtype, device)).broadcast_to(shape)
    node.serial, scalar.serial = -1, -2  # Before all work, so that its first use has the same order as later ones.
    return node


_shared = functools.lru_cache(1024)(_filled)


def _partner(x: Node, other: Any) -> Node | None:
    if type(other) is Array:
        y = other._value
        return y if y.dtype is x.dtype and y.shape == x.shape and y.device is x.device else None
    if type(other) not in (float, int) or active.tracer is not None:  # A trace records a number as it would a symbol.
        return None
    if active.scope is not None:  # A transform would take such a node for an array from outside.
        return constant(other, widened(x.dtype), x.device).broadcast_to(x.shape)
    # As keys, the two zeros would be one. Only a small node is shared, since it may come to hold a buffer.
    return (_shared if other and math.prod(x.shape) <= 4096 else _filled)(other, widened(x.dtype), x.shape, x.device)


def _in_float32(op: Op, x: Node, number: Node, is_reflected: bool) -> Array:
    """A number meets a low-precision float in float32, and the result is rounded once."""
    shape, device, source = x.shape, x.device, user_source(3)
    wide = Node(CAST, (x,), {"dtype": float32}, shape, float32, device, source)
    result = Node(op, (number, wide) if is_reflected else (wide, number), {}, shape, float32, device, source)
    return Array(Node(CAST, (result,), {"dtype": x.dtype}, shape, x.dtype, device, source))


def with_unary_shortcut(op: Op, general: Callable[[Any], Array], widens: bool = False) -> Callable[[Any], Array]:
    """For an op that gives a float of its operand's dtype, unless it `widens` that under `autocast`."""

    @functools.wraps(general)
    def apply(x: Any, /) -> Array:
        if type(x) is Array and (a := x._value).dtype in _FLOATS and not (widens and modes.autocast is not None):
            return Array(Node(op, (a,), {}, a.shape, a.dtype, a.device, user_source(2)))
        return general(x)

    return apply


def with_binary_shortcut(op: Op, general: Callable[[Any, Any], Array]) -> Callable[[Any, Any], Array]:
    """For an op that gives a float of its operands' dtype."""

    @functools.wraps(general)
    def apply(x1: Any, x2: Any, /) -> Array:
        if type(x1) is Array:
            if (a := x1._value).dtype in _FLOATS and (b := _partner(a, x2)) is not None:
                if b.dtype is not a.dtype:
                    return _in_float32(op, a, b, is_reflected=False)
                return Array(Node(op, (a, b), {}, a.shape, a.dtype, a.device, user_source(2)))
        elif type(x2) is Array and (a := x2._value).dtype in _FLOATS and (b := _partner(a, x1)) is not None:
            if b.dtype is not a.dtype:
                return _in_float32(op, a, b, is_reflected=True)
            return Array(Node(op, (b, a), {}, a.shape, a.dtype, a.device, user_source(2)))
        return general(x1, x2)

    return apply
