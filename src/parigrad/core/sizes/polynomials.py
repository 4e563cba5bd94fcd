"""Polynomials with integer coefficients, as nested tuples in one canonical form, and proofs about their signs.

An atom is `("var", number, least)`, or an operation on polynomials: `("div", a, b)` rounds down and has `b > 0`;
`("min", a, b)` and `("max", a, b)`; `("if", test, a, b)` is `a` where `test >= 0`; and `("oblivious", a)` is `a`.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

Atom: TypeAlias = tuple[Any, ...]
Monomial: TypeAlias = tuple[Atom, ...]  # Sorted, with an atom repeated for a power.
Polynomial: TypeAlias = tuple[tuple[Monomial, int], ...]  # Sorted, so any constant comes first.

_cached = functools.lru_cache(4096)


def constant(number: int) -> Polynomial:
    return (((), number),) if number else ()


def of_atom(*atom: Any) -> Polynomial:
    return (((atom,), 1),)


ONE = constant(1)


def as_constant(p: Polynomial) -> int | None:
    return 0 if not p else p[0][1] if len(p) == 1 and not p[0][0] else None


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    return tuple(sorted([term for term in sums.items() if term[1]]))


def add(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected(a + b) if a and b else a or b


def scaled(p: Polynomial, factor: int) -> Polynomial:
    return tuple([(monomial, own * factor) for monomial, own in p]) if factor else ()


def subtract(a: Polynomial, b: Polynomial) -> Polynomial:
    return add(a, scaled(b, -1))


@_cached
def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected((tuple(sorted(left + right)), x * y) for left, x in a for right, y in b)


def _leading(p: Polynomial) -> tuple[Monomial, int]:
    return max(p, key=lambda term: (len(term[0]), term[0]))


@_cached
def long_division(a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial]:
    """A quotient and a rest such that `a == quotient * b + rest`. The rest is 0 if `b` is a factor of `a`."""
    (lead, lead_factor), quotient, rest = _leading(b), [], []
    needed = Counter(lead)
    while a:
        monomial, factor = term = _leading(a)
        if factor % lead_factor or not needed <= (atoms := Counter(monomial)):
            rest.append(term)
            a = subtract(a, (term,))
        else:
            quotient.append(part := (tuple(sorted((atoms - needed).elements())), factor // lead_factor))
            a = subtract(a, multiply((part,), b))
    return _collected(quotient), _collected(rest)


def content(*polynomials: Polynomial) -> Polynomial:
    """The greatest single term that divides all their terms. It is 0 only if they all are."""
    if not (terms := [term for p in polynomials for term in p]):
        return ()
    shared = functools.reduce(Counter.__and__, [Counter(monomial) for monomial, _ in terms])
    positive = tuple(sorted(atom for atom in shared.elements() if is_positive(of_atom(*atom))))
    return ((positive, math.gcd(*[factor for _, factor in terms])),)


@_cached
def floor_divide(a: Polynomial, b: Polynomial) -> Polynomial:
    """`b` must be positive."""
    quotient, rest = long_division(a, b)
    if not rest:
        return quotient
    if (divisor := as_constant(b)) is not None and not rest[0][0]:
        carry = rest[0][1] // divisor
        quotient, rest = add(quotient, constant(carry)), subtract(rest, constant(carry * divisor))
    for carry in (0, -1):
        if is_nonnegative(left := subtract(rest, scaled(b, carry))) and is_positive(subtract(b, left)):
            return add(quotient, constant(carry))
    shared = content(rest, b)
    return add(quotient, of_atom("div", long_division(rest, shared)[0], long_division(b, shared)[0]))


def is_positive(p: Polynomial) -> bool:
    return is_nonnegative(subtract(p, ONE))


def _depth(atom: Atom) -> int:
    if atom[0] == "var":
        return 0
    return 1 + max([_depth(inner) for p in atom[1:] for monomial, _ in p for inner in monomial], default=0)


@_cached
def is_nonnegative(p: Polynomial) -> bool:
    """Whether that can be proved for all values of the variables. It may hold all the same."""
    if not (atoms := {atom for monomial, _ in p for atom in monomial}):
        return not p or p[0][1] > 0
    atom = max(atoms, key=lambda atom: (_depth(atom), atom))
    if atom[0] == "var":
        return all(factor > 0 for _, factor in _from_least(p))
    if _has_counterexample(p):  # A search that must fail takes time exponential in the number of atoms.
        return False
    slope, rest = long_division(p, of_atom(*atom))

    def holds_at(bound: Polynomial, scale: int = 1) -> bool:
        return is_nonnegative(add(multiply(slope, bound), scaled(rest, scale)))

    kind, *_, a, b = atom if atom[0] != "oblivious" else (*atom, atom[1])
    if kind != "div":  # It is one of the two.
        if holds_at(a) and holds_at(b):
            return True
        is_bounded = kind in ("min", "max") and is_nonnegative(slope if kind == "max" else scaled(slope, -1))
        return is_bounded and (holds_at(a) or holds_at(b))
    rises = is_nonnegative(slope)
    if not rises and not is_nonnegative(scaled(slope, -1)):
        return False
    multiple = subtract(a, subtract(b, ONE)) if rises else a  # A bound on the atom times its divisor.
    if (divisor := as_constant(b)) is not None:
        if is_nonnegative(add(add(multiply(slope, multiple), scaled(rest, divisor)), constant(divisor - 1))):
            return True
    elif not (division := long_division(slope, b))[1] and is_nonnegative(add(multiply(division[0], multiple), rest)):
        return True
    if not is_nonnegative(a):
        return False
    return holds_at(ONE if is_nonnegative(subtract(a, b)) else ()) if rises else holds_at(a)


def _has_counterexample(p: Polynomial) -> bool:
    """Whether it is negative when all variables are least, or when all are huge."""
    values = [_sample(p, excess) for excess in (0, 1 << 64)]
    return any(value is not None and value < 0 for value in values)


@_cached
def _sample(p: Polynomial, excess: int) -> int | None:
    """Its value when each variable is so far above its least, or `None` if a divisor is then not positive."""
    total = 0
    for monomial, factor in p:
        for kind, *operands in monomial:
            if kind == "var":
                factor *= operands[1] + excess
                continue
            values: list[Any] = [_sample(x, excess) for x in operands]
            if None in values or (kind == "div" and values[1] <= 0):
                return None
            factor *= _OPERATIONS[kind](*values)
        total += factor
    return total


def _from_least(p: Polynomial) -> Polynomial:
    """With each variable counted from its least value, so that all start at 0."""
    total: Polynomial = ()
    for monomial, factor in p:
        term = constant(factor)
        for atom in monomial:
            term = multiply(term, add(constant(atom[2]), of_atom(*atom)))
        total = add(total, term)
    return total


def value_of(p: Polynomial, values: Sequence[int]) -> int:
    total = 0
    for monomial, factor in p:
        for atom in monomial:
            factor *= (
                values[atom[1]] if atom[0] == "var" else _OPERATIONS[atom[0]](*[value_of(x, values) for x in atom[1:]])
            )
        total += factor
    return total


_OPERATIONS: dict[str, Any] = {
    "div": int.__floordiv__,
    "min": min,
    "max": max,
    "if": lambda test, a, b: a if test >= 0 else b,
    "oblivious": int,
}


def variables_of(p: Polynomial) -> set[int]:
    atoms = {atom for monomial, _ in p for atom in monomial}
    return {n for atom in atoms for n in ([atom[1]] if atom[0] == "var" else variables_of(sum(atom[1:], ())))}


def text_of(p: Polynomial) -> str:
    def named(atom: Atom) -> str:
        if atom[0] == "var":
            return f"s{atom[1]}" + f"_from_{atom[2]}" * (atom[2] != 2)
        return f"{atom[0]}({', '.join(map(text_of, atom[1:]))})"

    terms = ["*".join([*[str(n)] * (n != 1 or not atoms), *map(named, atoms)]) for atoms, n in reversed(p)]
    return "+".join(terms).replace("+-", "-") or "0"
