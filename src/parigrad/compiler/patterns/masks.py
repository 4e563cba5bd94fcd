"""Proves that a mask is a triangle, from the way in which it was made and at a cost that does not grow with it."""

from typing import NamedTuple

import numpy as np

from parigrad.compiler.patterns.matcher import Matcher, on_numbers
from parigrad.core.dtypes import int32, int64
from parigrad.graph.op import Node
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import ADD, COPY, LESS, LESS_EQUAL, SUBTRACT
from parigrad.ops.sources import IOTA
from parigrad.ops.views import BROADCAST, PERMUTE, RESHAPE, SLICE

_DEEPEST = 24
_SMALL = 1 << 24  # Sums of a few such numbers do not wrap.


class Affine(NamedTuple):
    """An integer, as so many times the query's position and the key's, plus a constant."""

    query: int = 0
    key: int = 0
    constant: int = 0

    def plus(self, other: "Affine", times: int = 1) -> "Affine":
        return Affine(*(a + times * b for a, b in zip(self, other, strict=True)))


class Triangle(NamedTuple):
    """`values[0]` where `key <= query + offset`, and `values[1]` elsewhere."""

    offset: int
    values: np.ndarray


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
    if view.op is RESHAPE and [n for n in x.shape if n != 1] == [n for n in view.shape if n != 1]:
        moved = iter(at for at, extent in zip(place, view.shape, strict=True) if extent != 1)
        return tuple(None if extent == 1 else next(moved) for extent in x.shape)
    return (None,) * x.ndim


def _of_integers(node: Node, a: Affine, b: Affine) -> Affine | Triangle | None:
    if node.op is ADD or node.op is SUBTRACT:
        return a.plus(b, 1 if node.op is ADD else -1)
    query, key, constant = a.plus(b, -1)
    if node.op not in (LESS, LESS_EQUAL) or abs(key) != 1 or query != -key:
        return None
    constant += node.op is LESS  # It is then a test of `key * (key's position - query's) + constant <= 0`.
    return Triangle(-constant, np.array([True, False])) if key == 1 else Triangle(constant - 1, np.array([False, True]))


def _as_affine(value: Affine | Triangle | np.ndarray) -> Affine | None:
    if isinstance(value, np.ndarray):
        return Affine(0, 0, int(value)) if value.dtype.kind == "i" and abs(int(value)) < _SMALL else None
    return value if isinstance(value, Affine) else None


def _value(matcher: Matcher, node: Node, place: Place, depth: int) -> Affine | Triangle | np.ndarray | None:
    node = matcher.outside(node)
    place = tuple(Affine() if extent == 1 else at for at, extent in zip(place, node.shape, strict=True))
    if node.op is IOTA:
        return place[0] if node.dtype in (int32, int64) else None
    if not (depth and node.inputs):
        return matcher.scalar(node, 0)
    if node.op.kind == "view":
        return _value(matcher, node.inputs[0], _beneath(node, place), depth - 1)
    if node.op.kind != "elementwise" or node.op is COPY or node.op.reference is None:
        return None
    values = []
    for operand in node.inputs:
        if (value := _value(matcher, operand, place, depth - 1)) is None:
            return None
        values.append(value)
    if any(isinstance(value, Affine) for value in values):
        if node.op is CAST:
            return values[0] if node.dtype in (int32, int64) else None
        a, b = _as_affine(values[0]), _as_affine(values[-1])
        return _of_integers(node, a, b) if a and b and len(values) == 2 else None
    offsets = {value.offset for value in values if isinstance(value, Triangle)}
    made = on_numbers(node, [value.values if isinstance(value, Triangle) else np.asarray(value) for value in values])
    return made if not offsets else Triangle(offsets.pop(), made) if len(offsets) == 1 else None


def as_triangle(matcher: Matcher, mask: Node, query_axis: int, key_axis: int) -> Triangle | None:
    positions = {query_axis: Affine(1, 0), key_axis: Affine(0, 1)}
    before, value = set(matcher.consulted), _value(matcher, mask, tuple(map(positions.get, range(mask.ndim))), _DEEPEST)
    if isinstance(value, Triangle):
        return value
    matcher.consulted = before
    return None
