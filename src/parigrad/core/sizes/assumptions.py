"""The values that sizes have for now, and the conditions under which work that used them holds for other values."""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from parigrad.core.sizes.polynomials import Polynomial, constant, subtract, text_of, value_of, variables_of
from parigrad.core.thread_settings import using_setting

Values: TypeAlias = tuple[int, ...]  # Of the variables, by their numbers.


class Condition(NamedTuple):
    """A polynomial lies from `least` to `most`, and is none of `excluded`."""

    polynomial: Polynomial
    least: float = -math.inf
    most: float = math.inf
    excluded: tuple[int, ...] = ()

    def __str__(self) -> str:
        text = text_of(self.polynomial)
        if self.least == self.most:
            return f"{text} == {self.least}"
        text = f"{self.least} <= " * (self.least > -math.inf) + text + f" <= {self.most}" * (self.most < math.inf)
        return text + f" and not in {self.excluded}" * bool(self.excluded)


class Conditions(tuple[Condition, ...]):
    __slots__ = ()

    def hold(self, values: Sequence[int]) -> bool:
        try:
            return all(least <= (n := value_of(p, values)) <= most and n not in out for p, least, most, out in self)
        except ZeroDivisionError:
            return False

    def pinned(self) -> set[int]:
        """The variables of the conditions that leave a single term just one value."""
        exact = [x.polynomial for x in self if x.least == x.most and len(x.polynomial) == 1]
        return {n for p in exact if all(atom[0] == "var" for atom in p[0][0]) for n in variables_of(p)}


class Assumptions:
    """Within `active()`, this thread compares sizes by these values, and notes here what it has thereby assumed.

    While a user's function is traced, `as_number` stands in for a size in arithmetic that gives no integer.
    `ignores_chance` says that the work relies on no equation between sizes. Then a batch of 10 is not taken to equal a
    width of 10, which would pin it. That ends once an equation is assumed.
    """

    def __init__(
        self, values: Sequence[int], as_number: Callable[[Any], Any] | None = None, ignores_chance: bool = False
    ) -> None:
        self.ignores_chance = ignores_chance
        self.values: Values = tuple(values)
        self.as_number = as_number
        self._conditions: dict[Polynomial, Condition] = {}

    def active(self) -> contextlib.AbstractContextManager[None]:
        return using_setting(current, "assumptions", self)

    @property
    def conditions(self) -> Conditions:
        return Conditions(sorted(self._conditions.values()))

    def require(self, *conditions: Condition) -> None:
        for new in conditions:
            old = self._conditions.get(new.polynomial, new)
            least, most = max(old.least, new.least), min(old.most, new.most)
            self.ignores_chance &= least != most
            excluded = tuple(sorted({n for n in old.excluded + new.excluded if least <= n <= most}))
            self._conditions[new.polynomial] = Condition(new.polynomial, least, most, excluded)

    def is_nonnegative(self, p: Polynomial) -> bool:
        answer = value_of(p, self.values) >= 0
        base, slope, offset = _normalized(p)
        if not answer:
            slope, offset = -slope, -offset - 1
        self.require(Condition(base, least=-(offset // slope)) if slope > 0 else Condition(base, most=offset // -slope))
        return answer

    def pin(self, p: Polynomial) -> int:
        """Its present value, to which it is then held."""
        self.is_zero(subtract(p, constant(value := value_of(p, self.values))))
        return value

    def is_zero(self, p: Polynomial) -> bool:
        answer = value_of(p, self.values) == 0
        base, slope, offset = _normalized(p)
        if offset % slope == 0:
            root = -offset // slope
            self.require(Condition(base, root, root) if answer else Condition(base, excluded=(root,)))
        return answer


def _normalized(p: Polynomial) -> tuple[Polynomial, int, int]:
    """As `base * slope + offset`, so that all conditions on multiples of one base merge."""
    offset, terms = (0, p) if p[0][0] else (p[0][1], p[1:])
    slope = math.gcd(*[factor for _, factor in terms]) * (1 if terms[-1][1] > 0 else -1)
    return tuple([(monomial, factor // slope) for monomial, factor in terms]), slope, offset


class _Current(threading.local):
    assumptions: Assumptions | None = None


current = _Current()


def without_guards() -> contextlib.AbstractContextManager[None]:
    """For work that only needs to be right for the present values, such as a check or a guess at what is fastest."""
    if (outer := current.assumptions) is None:
        return contextlib.nullcontext()
    return Assumptions(outer.values, ignores_chance=outer.ignores_chance).active()
