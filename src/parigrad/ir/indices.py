"""Symbolic flat indices. Known ranges let most divisions cancel, and show which vector accesses are contiguous."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from parigrad.core.dtypes import uint32, uint64
from parigrad.core.sizes import (
    Size,
    common_divisor,
    constant_factor,
    divides,
    is_at_least,
    is_same,
    is_sized,
    maximum,
    split_off,
)
from parigrad.ir.kernel import Builder, Value
from parigrad.ir.layout import Layout

_UNBOUNDED = 1 << 62


class Atom(NamedTuple):
    """A quantity from 0 to `extent` - 1: a "value" of the IR, the "lane", or a "div" or "rem" of an index."""

    kind: str
    extent: int
    operand: Value | Index | None = None
    divisor: int = 1
    lanes: int = 0  # Of the "lane". They are more than its extent where a mask leaves out the last ones.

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
        self.terms = tuple(
            (atom, factor)
            for atom, factor in merged.items()
            if (type(factor) is Size or factor) and (type(atom.extent) is Size or atom.extent > 1)
        )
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
    def lane(lanes: int, active: int | None = None) -> Index:
        """`active` is the run-time count that `Builder.masked` has been given."""
        return Index([(Atom("lane", int(lanes) if active is None else active, lanes=int(lanes)), 1)])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Index) or self._hash != other._hash:  # So that unlike sizes take no guard.
            return False
        return (self.terms, self.constant) == (other.terms, other.constant)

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
        if is_sized(divisor, self.constant, *[n for atom, factor in self.terms for n in (atom.extent, factor)]):
            return self._divmod_by_proof(divisor)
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

    def _bound_by_proof(self, sign: int) -> int | None:
        """The greatest value, or with a negative sign the least. `None` if a factor may have either sign."""
        total = self.constant
        for atom, factor in self.terms:
            if is_at_least(factor * sign, 0):
                total += factor * (atom.extent - 1)
            elif not is_at_least(0, factor * sign):
                return None
        return total

    def _lies_below(self, bound: int) -> bool:
        low, high = self._bound_by_proof(-1), self._bound_by_proof(1)
        return low is not None and high is not None and is_at_least(low, 0) and is_at_least(bound, high + 1)

    def _multiples(self, unit: int) -> tuple[Index, Index]:
        """As `coarse * unit + fine`."""
        whole, left = split_off(self.constant, unit)
        coarse = Index([(atom, factor // unit) for atom, factor in self.terms if divides(unit, factor)], whole)
        return coarse, Index([term for term in self.terms if not divides(unit, term[1])], left)

    def _divmod_by_proof(self, divisor: int) -> tuple[Index, Index]:
        """As `divmod`, from what holds for all values of the sizes. It takes no guard."""
        whole, rest = self._multiples(divisor)
        if (low := rest._bound_by_proof(-1)) is not None and not is_at_least(low, 0):
            whole, rest, low = whole + -1, rest + divisor, low + divisor
        if low is None or not is_at_least(low, 0):
            whole, rest = Index(), self
        if rest._lies_below(divisor):
            return whole, rest
        units = dict.fromkeys(common_divisor(factor, divisor) for _, factor in rest.terms)
        for unit in sorted(units, key=lambda unit: (is_sized(unit), constant_factor(unit)), reverse=True):
            coarse, fine = rest._multiples(unit)
            if not is_same(unit, 1) and not is_same(unit, divisor) and fine._lies_below(unit):
                quotient, remainder = coarse.divmod(divisor // unit)
                return whole + quotient, remainder * unit + fine
        high = rest._bound_by_proof(1)
        quotient_atom = Atom("div", _UNBOUNDED if high is None else high // divisor + 1, rest, divisor)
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
        return max((atom.lanes for atom, _ in self.terms if atom.kind == "lane"), default=1)

    def alignment(self, most: int = 64) -> int:
        return constant_factor(most, self.constant, *(factor for _, factor in self.terms))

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
        return builder.lane_numbers(atom.lanes)
    if isinstance(atom.operand, Value):
        return atom.operand
    return divide(_emit_index(atom.operand, builder, emitted), atom.divisor)[atom.kind == "rem"]


def divide(value: Value, divisor: int) -> tuple[Value, Value]:
    """Quotient and remainder of a value that is not negative."""
    if type(divisor) is Size and value.builder.multiplies_to_divide():
        return _divide_by_multiplying(value, divisor)
    if type(divisor) is Size:
        quotient = value // divisor
        return quotient, value - quotient * divisor
    if divisor == 1:
        return value, value.builder.lift(0)
    if divisor & (divisor - 1) == 0:
        return value >> (divisor.bit_length() - 1), value & (divisor - 1)
    return value // divisor, value % divisor


def _divide_by_multiplying(value: Value, divisor: int) -> tuple[Value, Value]:
    """The host passes a reciprocal, rounded down. For a value below 2**31 the quotient is then at most 1 too small."""
    reciprocal = value.builder.lift((2**31 - 1) // maximum(divisor, 1))
    product = value.convert(uint32).convert(uint64) * reciprocal.convert(uint32).convert(uint64)
    quotient = (product >> 31).convert(value.dtype)
    rest = value - quotient * divisor
    is_short = rest >= divisor
    return is_short.select(quotient + 1, quotient), is_short.select(rest - divisor, rest)


def coordinates(flat: Value, shape: Iterable[int]) -> list[Value]:
    """The place along each axis of an element with this flat index."""
    places, extents = [], list(shape)
    for extent in reversed(extents[1:]):
        flat, place = divide(flat, extent)
        places.append(place)
    return [flat, *reversed(places)] if extents else []
