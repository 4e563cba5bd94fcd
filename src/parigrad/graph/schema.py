"""What an op declares about its calls: named operands, typed attributes, and the checks that type rules share."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from parigrad.core.dtypes import ALL_DTYPES, FLOATS, DType, as_dtype, is_complex, widened
from parigrad.core.errors import ArgumentError, AxisError, DTypeError, ShapeError
from parigrad.core.shapes import Shape
from parigrad.core.sizes import Size
from parigrad.graph.node import ArrayType, GraphNode

# The attribute that names the optional operands that a call leaves out before one that it gives. Those that it leaves
# out at the end need no mention, so an op can gain an operand without a change to any call or file.
ABSENT = "absent"
REQUIRED: Any = object()
_MAX_PRODUCTS = 1 << 56  # A product without a kernel is composed from an array of them all, whose bytes must count.

Range = tuple[int, int]  # The least and the greatest value.


class Operands:
    """The names in a signature such as `"q k v mask? kv_length?"`. The last may end in `*`, for one or more."""

    __slots__ = ("counts", "is_variadic", "names", "optional", "required")

    def __init__(self, signature: str) -> None:
        words = signature.split()
        self.names = tuple(word.rstrip("?*") for word in words)
        self.optional = tuple(word[:-1] for word in words if word[-1] == "?")
        self.is_variadic = signature.endswith("*")
        self.required = len(words) - len(self.optional)
        self.counts = range(self.required, sys.maxsize if self.is_variadic else len(words) + 1)
        if self.names[self.required :] != self.optional or signature.count("*") > self.is_variadic:
            raise ArgumentError(f"operands {signature!r}: put the optional ones, or the variadic one, last.")

    def __str__(self) -> str:
        marked = [*self.names[: self.required], *(f"{name}?" for name in self.optional)]
        return ", ".join(marked) + "..." * self.is_variadic

    def with_gaps(self, values: Iterable[Any], absent: Sequence[str]) -> list[Any]:
        """One value for each name, which is `None` for an operand that is left out."""
        given = iter(values)
        return [None if name in absent else next(given, None) for name in self.names]

    def by_name(self, values: Sequence[Any], absent: Sequence[str]) -> dict[str, Any]:
        if self.is_variadic:
            last = len(self.names) - 1
            return dict(zip(self.names, [*values[:last], tuple(values[last:])], strict=True))
        return dict(zip(self.names, self.with_gaps(values, absent), strict=True))

    def packed(self, op: str, values: tuple[Any, ...], attrs: dict[str, Any]) -> tuple[Any, ...]:
        """The operands that are given, by place or by name. The names leave `attrs`, and `ABSENT` may enter it."""
        if ABSENT in attrs or (attrs.keys().isdisjoint(self.optional) and None not in values):
            return values
        slots = [*values, *[None] * (len(self.names) - len(values))]
        for place, name in enumerate(self.optional, self.required):
            if (value := attrs.pop(name, None)) is not None:
                if slots[place] is not None:
                    raise ArgumentError(f"{op}: the operand {name} is given twice. Pass it by place or by name.")
                slots[place] = value
        if None in slots[: self.required]:
            raise ArgumentError(f"{op}: the operand {self.names[slots.index(None)]} is missing. It takes {self}.")
        while slots[-1] is None:
            slots.pop()
        if None in slots:
            attrs[ABSENT] = tuple(name for name, value in zip(self.names, slots, strict=False) if value is None)
        return tuple(value for value in slots if value is not None)

    def check(self, op: str, count: int, absent: Sequence[str]) -> None:
        slots = count + len(absent)
        if count not in self.counts or slots not in self.counts:
            raise ArgumentError(f"{op}: it takes the operands ({self}), but was given {count}.")
        if absent and list(absent) != [name for name in self.names[self.required : slots - 1] if name in absent]:
            raise ArgumentError(f"{op}: {absent} are not optional operands that come before one that is given.")


class SizeParts(NamedTuple):
    """`split` gives the sizes in an attribute's value, and all the rest. `join` gives the value with other sizes."""

    split: Callable[[Any], tuple[Sequence[int], Hashable]]
    join: Callable[[Any, Sequence[int]], Any]


class Attr(NamedTuple):
    """A kind of attribute. `wanted` says in words what `allows` accepts.

    A file holds the value as JSON, with lists for tuples. Any other value needs `encode` and `decode`.
    """

    wanted: str
    allows: Callable[[Any], object]
    default: Any = REQUIRED  # A node leaves out an attribute that has this value.
    is_mark: bool = False  # Whether it is a note from one pass to later ones, which no rule of the op takes.
    is_stored: bool = True  # Whether a file may hold it.
    encode: Callable[[Any], Any] | None = None
    decode: Callable[[Any], Any] | None = None
    sizes: SizeParts | None = None  # For one that changes with the extents of arrays.

    def optional(self, default: Any = None) -> Attr:
        return self._replace(default=default)

    def internal(self) -> Attr:
        """As one that only the compiler sets."""
        return self._replace(is_stored=False)


def integer(least: int = 1 - (1 << 63), most: int = (1 << 63) - 1) -> Attr:
    bounds = f" from {least} to {most}" if most < 1 << 62 else f" of {least} or more" if least > -1 << 62 else ""
    return Attr(f"an int{bounds or ' that fits in 64 bits'}", lambda x: type(x) in (int, Size) and least <= x <= most)


def number(wanted: str, least: float, most: float) -> Attr:
    return Attr(wanted, lambda x: type(x) in (float, int) and least <= x <= most)


def one_of(*choices: str) -> Attr:
    return Attr(f"one of {', '.join(map(repr, choices))}", lambda x: type(x) is str and x in choices)


def tuple_of(item: Attr) -> Attr:
    return Attr(f"a tuple in which each item is {item.wanted}", lambda x: type(x) is tuple and all(map(item.allows, x)))


def instance_of(kind: type) -> Attr:
    """An object that no file can hold."""
    return Attr(f"a {kind.__name__}", lambda x: isinstance(x, kind), is_stored=False)


BOOL = Attr("True or False", lambda x: x is True or x is False)
FLAG = BOOL.optional(False)
MARK = FLAG._replace(is_mark=True, is_stored=False)
COUNT = AXIS = integer(0)
POSITIVE = integer(1)
AXES = tuple_of(AXIS)
SIZE = COUNT._replace(sizes=SizeParts(lambda size: ((size,), None), lambda _, sizes: sizes[0]))
SHAPE = AXES._replace(sizes=SizeParts(lambda shape: (shape, len(shape)), lambda _, sizes: tuple(sizes)))
# Sizes of 0 and 1 get plans of their own, which these offsets do not need.
OFFSET = integer()._replace(sizes=SizeParts(lambda start: ((start + 2,), None), lambda _, sizes: sizes[0] - 2))
# A long step follows the extents, as a diagonal's does.
STEP = integer()._replace(
    sizes=SizeParts(
        lambda step: ((step,), None) if step > 2 else ((), step), lambda step, sizes: sizes[0] if sizes else step
    )
)
STRING = Attr("a string", lambda x: type(x) is str)
FLOAT = Attr(  # JSON has no infinities and no NaN, so a file holds those as strings.
    "a float",
    lambda x: type(x) is float or (type(x) is int and abs(x) < 1 << 64),
    encode=lambda x: x if math.isfinite(x) else repr(x),
    decode=lambda x: float(x) if x in ("inf", "-inf", "nan") else x,
)
FINITE = Attr("a finite float", lambda x: type(x) in (float, int) and abs(x) <= sys.float_info.max)
_DTYPES = frozenset(map(id, ALL_DTYPES))  # Dtypes are compared with `is`.
DTYPE = Attr("a dtype", lambda x: id(x) in _DTYPES, encode=lambda dtype: dtype.name, decode=as_dtype)


def checked_attrs(op: str, declared: Mapping[str, Attr], attrs: dict[str, Any]) -> dict[str, Any]:
    """The attributes that differ from their defaults."""
    kept = {}
    for name, value in attrs.items():
        attr = declared.get(name)
        if attr is None:
            known = ", ".join(name for name, attr in declared.items() if not attr.is_mark and name != ABSENT)
            raise ArgumentError(f"{op}: it has no attribute {name!r:.40}. It takes {known or 'none'}.")
        if value is not attr.default:
            if not attr.allows(value):
                raise ArgumentError(f"{op}: {name}={value!r:.80} is not valid. It must be {attr.wanted}.")
            if attr.default is REQUIRED or value != attr.default:
                kept[name] = value
    if len(attrs) < len(declared):
        for name, attr in declared.items():
            if attr.default is REQUIRED and name not in attrs:
                raise ArgumentError(f"{op}: the attribute {name} is missing. It must be {attr.wanted}.")
    return kept


def check_dtype(name: str, dtype: DType, allowed: tuple[DType, ...]) -> None:
    if dtype not in allowed:
        if is_complex(dtype):
            raise DTypeError(f"{name}: {dtype} is not supported. Apply it to pg.real(x) and pg.imag(x), or pg.abs(x).")
        raise DTypeError(f"{name}: {dtype} is not supported. Cast with astype, for example to {allowed[0]}.")


def check_shape(op: str, name: str, x: GraphNode[Any], shape: Shape) -> None:
    if x.shape != shape:
        raise ShapeError(f"{op}: {name} has shape {x.shape}, but the other operands need it to have shape {shape}.")


def check_type(op: str, name: str, x: GraphNode[Any], shape: Shape, dtype: DType) -> None:
    if x.shape != shape or x.dtype is not dtype:
        error = DTypeError if x.shape == shape else ShapeError
        raise error(f"{op}: {name} must be {ArrayType(shape, dtype)}, not {x.type}.")


def check_same_dtype(op: str, *operands: GraphNode[Any]) -> None:
    for x in operands:
        if x.dtype is not operands[0].dtype:
            raise DTypeError(f"{op}: operands are {operands[0].dtype} and {x.dtype}. Cast one with astype.")


def check_widens_to(op: str, wide: DType, *operands: GraphNode[Any]) -> None:
    """For floats that may differ in dtype, since each is widened as it is read."""
    for x in operands:
        check_dtype(op, x.dtype, FLOATS)
        if widened(x.dtype) is not wide:
            raise DTypeError(f"{op}: it computes in {wide}, so an operand cannot be {x.dtype}. Cast it with astype.")


def check_products(op: str, *extents: int) -> None:
    if math.prod(n or 1 for n in extents) > _MAX_PRODUCTS:
        raise ShapeError(f"{op}: it needs more than 2**56 multiplications. Use smaller operands.")


def misfit(op: str, operands: Iterable[GraphNode[Any] | None], layouts: str) -> ShapeError:
    shapes = ", ".join(str(x.shape) for x in operands if x is not None)
    return ShapeError(f"{op}: shapes {shapes} do not fit. They must be {layouts}.")


def hull(*ranges: Range) -> Range:
    return min(least for least, _ in ranges), max(most for _, most in ranges)


def check_axis(op: str, x: GraphNode[Any], axis: int) -> None:
    if not 0 <= axis < len(x.shape):
        raise AxisError(f"{op}: {x.type} has no axis {axis}.")
