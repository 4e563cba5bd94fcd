"""Gives sizes their values: once within any structure, or quickly at every call."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from parigrad.core.sizes.assumptions import Condition
from parigrad.core.sizes.polynomials import Atom, Monomial, Polynomial, value_of
from parigrad.core.sizes.size import Size, polynomial_of

T = TypeVar("T")
Evaluator: TypeAlias = Callable[[Sequence[int]], Any]

_OPERATIONS = {
    "div": "{0} // {1}",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "if": "{1} if {0} >= 0 else {2}",
    "oblivious": "{0}",
}


def _fields(value: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(type(value)) or not type(value).__dataclass_params__.eq:
        return {}
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}


def at(value: T, values: Sequence[int]) -> T:
    """With an int for each size in it, through tuples, lists, dicts and dataclasses that compare by value."""
    given: Any = value
    if (kind := type(given)) is Size:
        return value_of(given.polynomial, values)  # type: ignore[return-value]
    if kind is tuple or kind is list:
        return kind([item if type(item) is int else at(item, values) for item in given])
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [at(item, values) for item in given])  # type: ignore[return-value]
    if kind is dict:
        return {key: at(item, values) for key, item in given.items()}  # type: ignore[return-value]
    return dataclasses.replace(given, **at(fields, values)) if has_sizes(fields := _fields(given)) else value


def has_sizes(value: Any) -> bool:
    """Whether `at` would find any."""
    if (kind := type(value)) is Size:
        return True
    if kind is dict:
        return any(map(has_sizes, value.values()))
    if issubclass(kind, tuple | list):
        return any(type(item) is not int and has_sizes(item) for item in value)
    return any(map(has_sizes, _fields(value).values()))


def evaluator(sizes: Sequence[int], conditions: Sequence[Condition] = ()) -> Evaluator:
    """A function from the variables' values to a tuple of these sizes', or to `None` if a condition fails.

    It is straight-line code that works out each part once, so a whole plan's sizes take some microseconds.
    """
    lines: list[str] = []
    names: dict[str | Atom, str] = {}

    def named(expression: str) -> str:
        if expression.isalnum():
            return expression
        if expression not in names:
            names[expression] = f"t{len(names)}"
            lines.append(f"{names[expression]} = {expression}")
        return names[expression]

    def of_atom(atom: Atom) -> str:
        if (name := names.get(atom)) is None:
            operands = [] if atom[0] == "var" else list(map(of_polynomial, atom[1:]))
            name = names[atom] = named(_OPERATIONS[atom[0]].format(*operands) if operands else f"values[{atom[1]}]")
        return name

    def of_term(monomial: Monomial, factor: int) -> str:
        if not monomial:
            return str(factor)
        product = named(" * ".join(map(of_atom, monomial)))
        return product if factor == 1 else named(f"{factor} * {product}")

    def of_polynomial(p: Polynomial) -> str:
        total = "0"
        for monomial, factor in p:  # Offsets in a plan share their first terms.
            total = of_term(monomial, factor) if total == "0" else named(f"{total} + {of_term(monomial, factor)}")
        return total

    for p, least, most, excluded in conditions:
        name = of_polynomial(p)
        tests = [f"{name} < {least}"] * (least > -math.inf) + [f"{name} > {most}"] * (most < math.inf)
        if tests := tests + [f"{name} in {excluded}"] * bool(excluded):
            lines.append(f"if {' or '.join(tests)}: return None")
    results = [of_polynomial(polynomial_of(size)) + "," for size in sizes]
    body = "\n  ".join([*lines, f"return ({''.join(results)})"])
    scope: dict[str, Any] = {}
    exec(f"def evaluate(values):\n try:\n  {body}\n except ZeroDivisionError:\n  return None", scope)
    return scope.pop("evaluate")
