"""A graph's named sizes as plain data: the formulas that stand for integers in it, and the conditions on them."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.sizes import Size, if_at_least, maximum, minimum
from parigrad.core.sizes.assumptions import Condition
from parigrad.core.sizes.polynomials import Atom, Polynomial

_FUNCTIONS: dict[str, tuple[int, Callable[..., int]]] = {
    "div": (2, operator.floordiv),
    "min": (2, minimum),
    "max": (2, maximum),
    "if": (3, lambda test, a, b: if_at_least(test, 0, a, b)),
}
# They keep a file's formulas from taking long to evaluate.
_MAX_DEPTH, _MAX_DEGREE, _MAX_TERMS = 40, 8, 64


@dataclass(frozen=True)
class Formula:
    """A sum of terms. Each is an integer times some factors, and a factor is a name or `(function, *formulas)`."""

    terms: tuple[tuple[Any, ...], ...]

    @property
    def name(self) -> str | None:
        """If it is nothing but a name."""
        is_bare = len(self.terms) == 1 and len(term := self.terms[0]) == 2 and term[0] == 1 and type(term[1]) is str
        return term[1] if is_bare else None

    def at(self, sizes: Mapping[str, int]) -> int:
        def of_factor(x: Any) -> int:
            return sizes[x] if type(x) is str else _FUNCTIONS[x[0]][1](*[operand.at(sizes) for operand in x[1:]])

        return sum([math.prod(map(of_factor, term[1:]), start=term[0]) for term in self.terms])

    def __repr__(self) -> str:
        def of_factor(x: Any) -> str:
            return x if type(x) is str else f"{x[0]}({', '.join(map(str, x[1:]))})"

        terms = ["*".join([str(n)] * (n != 1 or not rest) + list(map(of_factor, rest))) for n, *rest in self.terms]
        return " + ".join(terms).replace("+ -1*", "- ").replace("+ -", "- ") or "0"

    def encoded(self) -> Any:
        def of_factor(x: Any) -> Any:
            return x if type(x) is str else [x[0], *(operand.encoded() for operand in x[1:])]

        return self.name or [[n, *map(of_factor, rest)] for n, *rest in self.terms]


class SizeCondition(NamedTuple):
    size: Formula
    least: int | None = None
    most: int | None = None
    excluded: tuple[int, ...] = ()

    def holds(self, sizes: Mapping[str, int]) -> bool:
        value = self.size.at(sizes)
        is_within = (self.least is None or value >= self.least) and (self.most is None or value <= self.most)
        return is_within and value not in self.excluded

    def __str__(self) -> str:
        if self.least is not None and self.least == self.most:
            return f"{self.size} is {self.least}"
        parts = [f"at least {self.least}"] * (self.least is not None) + [f"at most {self.most}"] * (
            self.most is not None
        )
        return f"{self.size} is " + " and ".join(parts + [f"not {n}" for n in self.excluded])


def formula_of(p: Polynomial, names: Mapping[int, str]) -> Formula:
    def of_atom(atom: Atom) -> Any:
        if atom[0] == "var":
            if atom[1] not in names:
                raise ArgumentError("the graph uses a named size of another graph. Use each in its own.")
            return names[atom[1]]
        kind, *operands = ("max", atom[1], atom[1]) if atom[0] == "oblivious" else atom
        return kind, *(formula_of(operand, names) for operand in operands)

    return Formula(tuple((factor, *map(of_atom, monomial)) for monomial, factor in reversed(p)))


def condition_of(condition: Condition, names: Mapping[int, str]) -> SizeCondition:
    least, most = (int(x) if abs(x) < math.inf else None for x in (condition.least, condition.most))
    return SizeCondition(formula_of(condition.polynomial, names), least, most, condition.excluded)


def _mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if type(value) is kind:
        return function(value)
    if type(value) is dict:
        return {key: _mapped(item, kind, function) for key, item in value.items()}
    if issubclass(type(value), tuple | list):
        items = [_mapped(item, kind, function) for item in value]
        return items if type(value) is list else tuple.__new__(type(value), items)
    return value


def with_formulas(value: Any, names: Mapping[int, str]) -> Any:
    """With a formula for each run-time size, through tuples, lists and dicts."""
    return _mapped(value, Size, lambda size: formula_of(size.polynomial, names))


def with_sizes(value: Any, sizes: Mapping[str, int]) -> Any:
    """With the value of each formula."""
    return _mapped(value, Formula, lambda formula: formula.at(sizes))


def check_conditions(name: str, conditions: tuple[SizeCondition, ...], sizes: Mapping[str, int]) -> None:
    for condition in conditions:
        try:
            if condition.holds(sizes):
                continue
        except ZeroDivisionError:
            pass
        raise ShapeError(
            f"graph {name!r} cannot run with {sizes_text(sizes)}: the code that built it holds only where {condition}. "
            "Use such sizes, or build a graph for the others."
        )


def sizes_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in sizes.items())


def is_integer(value: Any) -> bool:
    return type(value) is int and abs(value) < 1 << 64


def decoded_formula(value: Any, names: Mapping[str, int], depth: int = 0) -> Formula:
    """From a file, which may hold anything."""

    def factor(x: Any) -> Any:
        if type(x) is str and x in names:
            return x
        if not (type(x) is list and x and type(x[0]) is str and len(x) - 1 == _FUNCTIONS.get(x[0], (-1,))[0]):
            raise ArgumentError(f"{x!r:.40} is neither a size that the graph names nor a function of formulas.")
        return x[0], *(decoded_formula(operand, names, depth + 1) for operand in x[1:])

    if type(value) is str:
        return Formula(((1, factor(value)),))
    is_sum = type(value) is list and len(value) <= _MAX_TERMS and depth <= _MAX_DEPTH
    if not (is_sum and all(type(x) is list and 0 < len(x) <= _MAX_DEGREE + 1 and is_integer(x[0]) for x in value)):
        raise ArgumentError(f"{value!r:.40} is not a formula of sizes, or is too large a one.")
    return Formula(tuple((term[0], *map(factor, term[1:])) for term in value))
