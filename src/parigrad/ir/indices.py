"""Symbolic flat indices. Known ranges let most divisions cancel, and show which vector accesses are contiguous."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from parigrad.ir.kernel import Builder, Value
from parigrad.ir.layout import Layout


class Atom(NamedTuple):
    """A quantity from 0 to `extent` - 1: a "value" of the IR, the "lane", or a "div" or "rem" of an index."""

    kind: str
    extent: int
    operand: Value | Index | None = None
    divisor: int = 1

    @property
    def varies_by_lane(self) -> bool:
        if isinstance(self.operand, Index):
            return self.operand.varies_by_lane
        return self.operand is None or self.operand.lanes > 1


class Index:
    """A constant plus multiples of atoms."""

    __slots__ = ("terms", "constant", "varies_by_lane", "_hash")

    def __init__(self, terms: Iterable[tuple[Atom, int]] = (), constant: int = 0) -> None:
        merged: dict[Atom, int] = {}
        for atom, factor in terms:
            merged[atom] = merged.get(atom, 0) + factor
        self.terms = tuple((atom, factor) for atom, factor in merged.items() if factor and atom.extent > 1)
        self.constant = constant
        self.varies_by_lane: bool = any(atom.varies_by_lane for atom, _ in self.terms)
        self._hash = hash((self.terms, constant))

    @staticmethod
    def of(value: Value | int, extent: int) -> Index:
        """A value that is known to lie from 0 to `extent` - 1."""
        if isinstance(value, int):
            return Index((), value)
        return Index((), value.attr) if value.op == "const" else Index([(Atom("value", extent, value), 1)])

    @staticmethod
    def lane(lanes: int) -> Index:
        return Index([(Atom("lane", lanes), 1)])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and (self.terms, self.constant) == (other.terms, other.constant)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        return Index(self.terms + other.terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Index:
        return Index([(atom, own * factor) for atom, own in self.terms], self.constant * factor)

    def bounds(self) -> tuple[int, int]:
        spans = [factor * (atom.extent - 1) for atom, factor in self.terms]
        return self.constant + sum(s for s in spans if s < 0), self.constant + sum(s for s in spans if s > 0)

    def divmod(self, divisor: int) -> tuple[Index, Index]:
        whole = Index([(atom, factor // divisor) for atom, factor in self.terms if factor % divisor == 0])
        rest = Index([(atom, factor) for atom, factor in self.terms if factor % divisor], self.constant)
        carry = rest.bounds()[0] // divisor
        whole, rest = whole + carry, rest + -carry * divisor
        high = rest.bounds()[1]
        if high < divisor:
            return whole, rest
        # If rest is unit * coarse + fine, with fine below a unit that divides the divisor, then fine stays out of it.
        for unit in sorted({math.gcd(factor, divisor) for _, factor in rest.terms} - {1}, reverse=True):
            fine = Index([term for term in rest.terms if term[1] % unit], rest.constant % unit)
            if fine.bounds()[0] >= 0 and fine.bounds()[1] < unit:
                coarse = [(atom, factor // unit) for atom, factor in rest.terms if factor % unit == 0]
                quotient, remainder = Index(coarse, rest.constant // unit).divmod(divisor // unit)
                return whole + quotient, remainder * unit + fine
        quotient_atom = Atom("div", high // divisor + 1, rest, divisor)
        return whole + Index([(quotient_atom, 1)]), Index([(Atom("rem", divisor, rest, divisor), 1)])

    def through(self, layout: Layout) -> Index:
        """The position beneath a view of the view's element with this index."""
        runs = layout.runs()
        position, rest = Index((), layout.offset), self
        for extent, stride in reversed(runs[1:]):
            rest, coordinate = rest.divmod(extent)
            position += coordinate * stride
        return position + rest * runs[0][1] if runs else position

    def split_lane(self) -> tuple[Index, int] | None:
        """The index of lane 0 and the step from lane to lane, if that is constant."""
        base = Index([term for term in self.terms if term[0].kind != "lane"], self.constant)
        if base.varies_by_lane:
            return None
        return base, sum(factor for atom, factor in self.terms if atom.kind == "lane")

    def first_lane(self) -> Index:
        """The index of lane 0, where the step from lane to lane is constant."""
        split = self.split_lane()
        assert split is not None
        return split[0]

    @property
    def lanes(self) -> int:
        return max((atom.extent for atom, _ in self.terms if atom.kind == "lane"), default=1)

    def alignment(self, most: int = 64) -> int:
        return math.gcd(most, self.constant, *(factor for _, factor in self.terms))

    def emit(self, builder: Builder) -> Value:
        return _emit_index(self, builder, {})


def _emit_index(index: Index, builder: Builder, emitted: dict[Index, Value]) -> Value:
    """Many atoms divide the same index, so without `emitted` the time would be exponential in their nesting."""
    if index not in emitted:
        parts = [_emit_atom(atom, builder, emitted) * factor for atom, factor in index.terms]
        # Outer terms first and vectors last, so that partial sums leave the inner loops and stay scalar.
        parts.sort(key=lambda part: (part.lanes, part.block.depth))
        emitted[index] = sum(parts, builder.lift(0)) + index.constant
    return emitted[index]


def _emit_atom(atom: Atom, builder: Builder, emitted: dict[Index, Value]) -> Value:
    if atom.operand is None:
        return builder.lane_numbers(atom.extent)
    if isinstance(atom.operand, Value):
        return atom.operand
    return divide(_emit_index(atom.operand, builder, emitted), atom.divisor)[atom.kind == "rem"]


def divide(value: Value, divisor: int) -> tuple[Value, Value]:
    """Quotient and remainder of a value that is not negative."""
    if divisor == 1:
        return value, value.builder.lift(0)
    if divisor & (divisor - 1) == 0:
        return value >> (divisor.bit_length() - 1), value & (divisor - 1)
    return value // divisor, value % divisor


def coordinates(flat: Value, shape: Iterable[int]) -> list[Value]:
    """The place along each axis of an element with this flat index."""
    places, extents = [], list(shape)
    for extent in reversed(extents[1:]):
        flat, place = divide(flat, extent)
        places.append(place)
    return [flat, *reversed(places)] if extents else []
