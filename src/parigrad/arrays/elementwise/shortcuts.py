"""Records the commonest calls, on floats that need no promotion or broadcasting, at a third of the usual cost."""

import functools
from collections.abc import Callable
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import active
from parigrad.core.dtypes import FLOATS, float32, widened
from parigrad.core.modes import Source, modes, user_source
from parigrad.graph.op import Node, Op, constant
from parigrad.ops.casts import CAST
from parigrad.ops.views import BROADCAST

_FLOATS = frozenset(FLOATS)
_shared_constant = functools.lru_cache(1024)(constant)


def _partner(x: Node, other: Any, source: Source) -> Node | None:
    if type(other) is Array:
        y = other._value
        return y if y.dtype is x.dtype and y.shape == x.shape and y.device is x.device else None
    if type(other) not in (float, int) or active.tracer is not None:  # A trace records a number as it would a symbol.
        return None
    # As keys, the two zeros would be one. A transform would take a shared node for an array from outside.
    number = (_shared_constant if other and active.scope is None else constant)(other, widened(x.dtype), x.device)
    shape = x.shape
    return Node(BROADCAST, (number,), {"shape": shape}, shape, number.dtype, x.device, source) if shape else number


def _in_float32(op: Op, x: Node, number: Node, is_reflected: bool, source: Source) -> Array:
    """A number meets a low-precision float in float32, and the result is rounded once."""
    shape, device = x.shape, x.device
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
        array, other = (x1, x2) if type(x1) is Array else (x2, x1)
        if type(array) is Array and (a := array._value).dtype in _FLOATS:
            source = user_source(2)
            if (b := _partner(a, other, source)) is not None:
                if b.dtype is not a.dtype:
                    return _in_float32(op, a, b, array is not x1, source)
                return Array(Node(op, (a, b) if array is x1 else (b, a), {}, a.shape, a.dtype, a.device, source))
        return general(x1, x2)

    return apply
