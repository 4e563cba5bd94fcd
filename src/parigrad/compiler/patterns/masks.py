"""Proves that a mask is a triangle, from the way in which it was made and at a cost that does not grow with it."""

from typing import Any, NamedTuple

from parigrad.compiler.patterns.extents import are_equal
from parigrad.compiler.patterns.matcher import Matcher
from parigrad.compiler.patterns.scalars import KnownScalar
from parigrad.core.dtypes import bool_, int32, int64
from parigrad.core.sizes import is_sized
from parigrad.core.symbols import pinned
from parigrad.graph.op import Node
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import ADD, COPY, LESS, LESS_EQUAL, SUBTRACT
from parigrad.ops.sources import IOTA
from parigrad.ops.views import BROADCAST, PERMUTE, RESHAPE, SLICE

_DEEPEST = 24
_SMALL = 1 << 24  # Sums of a few such numbers do not wrap.


def _comparable(a: int, b: int) -> tuple[int, int]:
    """No guard is on both a size and a symbol."""
    return (pinned(a), pinned(b)) if is_sized(a, b) else (a, b)


class Affine(NamedTuple):
    """An integer, as so many times the query's position and the key's, plus a constant."""

    query: int = 0
    key: int = 0
    constant: int = 0

    def plus(self, other: "Affine", times: int = 1) -> "Affine":
        a, b = _comparable(self.constant, other.constant)
        return Affine(self.query + times * other.query, self.key + times * other.key, a + times * b)


class Triangle(NamedTuple):
    """`values[0]` where `key <= query + offset`, and `values[1]` elsewhere."""

    offset: int
    values: tuple[KnownScalar, ...]

    def has_offset(self, offset: int) -> bool:
        own, other = _comparable(self.offset, offset)
        return are_equal([own], [other])


Known = Affine | Triangle | KnownScalar
Place = tuple[Affine | None, ...]  # An element's index along each axis, where the query and the key decide it.


def _beneath(view: Node, place: Place) -> Place:
    x, attrs = view.inputs[0], view.attrs
    if view.op is BROADCAST:
        return place[view.ndim - x.ndim :]
    if view.op is PERMUTE:
        return tuple(place[attrs["axes"].index(axis)] for axis in range(x.ndim))
    if view.op is SLICE:
        axis, at = attrs["axis"], place[attrs["axis"]]
        return (*place[:axis], at and Affine(0, 0, attrs["start"]).plus(at, attrs["step"]), *place[axis + 1 :])
    if view.op is RESHAPE and are_equal(*([n for n in y.shape if n != 1] for y in (x, view))):
        moved = iter(at for at, extent in zip(place, view.shape, strict=True) if extent != 1)
        return tuple(None if extent == 1 else next(moved) for extent in x.shape)
    return (None,) * x.ndim


def _of_integers(node: Node, a: Affine, b: Affine) -> Affine | Triangle | None:
    if node.op is ADD or node.op is SUBTRACT:
        return a.plus(b, 1 if node.op is ADD else -1)
    query, key, constant = a.plus(b, -1)
    if abs(key) != 1 or query != -key:
        return None
    constant += node.op is LESS  # It is then a test of `key * (key's position - query's) + constant <= 0`.
    values = tuple(KnownScalar.of_constant(x, bool_, node) for x in (key == 1, key != 1))
    return Triangle(-constant if key == 1 else constant - 1, values)


def _as_affine(value: Known) -> Affine | None:
    if isinstance(value, Affine | Triangle):
        return value if isinstance(value, Affine) else None
    if value.dtype.kind != "i":
        return None
    number = value.integer()
    return Affine(0, 0, number) if abs(number) < _SMALL else None


def _value(matcher: Matcher, node: Node, place: Place, depth: int) -> Known | None:
    if node in matcher.stands_for:
        if (known := matcher.scalar(node) or _value(matcher, matcher.stands_for[node], place, depth)) is None:
            return None
        if isinstance(known, Triangle):  # A loop's body cannot reach the inputs outside it.
            return Triangle(known.offset, tuple(x.without_inputs() for x in known.values))
        return known.without_inputs() if isinstance(known, KnownScalar) and known.node is not node else known
    place = tuple(Affine() if extent == 1 else at for at, extent in zip(place, node.shape, strict=True))
    if node.op is IOTA:
        return place[0] if node.dtype in (int32, int64) else None
    if not (depth and node.inputs):
        return matcher.scalar(node, 0)
    if node.op.kind == "view":
        return _value(matcher, node.inputs[0], _beneath(node, place), depth - 1)
    if node.op.kind != "elementwise" or node.op is COPY or node.op.reference is None:
        return None
    values: list[Any] = []
    for operand in node.inputs:
        if (value := _value(matcher, operand, place, depth - 1)) is None:
            return None
        values.append(value)
    if any(isinstance(value, Affine) for value in values):
        if node.op is CAST:
            return values[0] if node.dtype in (int32, int64) else None
        if node.op not in (ADD, SUBTRACT, LESS, LESS_EQUAL):
            return None
        a, b = map(_as_affine, values)
        return _of_integers(node, a, b) if a and b else None
    if not (triangles := [value for value in values if isinstance(value, Triangle)]):
        return KnownScalar.of_op(node, values)
    if not all(triangles[0].has_offset(other.offset) for other in triangles[1:]):
        return None
    sides = [[x.values[side] if isinstance(x, Triangle) else x for x in values] for side in (0, 1)]
    return Triangle(triangles[0].offset, tuple(KnownScalar.of_op(node, scalars) for scalars in sides))


def as_triangle(matcher: Matcher, mask: Node, query_axis: int, key_axis: int) -> Triangle | None:
    positions = {query_axis: Affine(1, 0), key_axis: Affine(0, 1)}
    value = _value(matcher, mask, tuple(map(positions.get, range(mask.ndim))), _DEEPEST)
    return value if isinstance(value, Triangle) else None
