"""Guesses, from a few samples of some integers, which of them vary and how they depend on each other.

Each later sample is checked against the guess, so a wrong one costs only time.
"""

import itertools
import math
import operator
from collections.abc import Container, Iterator, Sequence

from parigrad.core.sizes.assumptions import Values
from parigrad.core.sizes.evaluation import evaluator
from parigrad.core.sizes.size import variable

_MAX_DIFFERENCE = 2  # As between tokens and their targets. Two samples share a larger one by chance too often.
_MAX_RELATED = 24  # Pairs of more would take long to try.

_Column = tuple[int, ...]


class SizeMap:
    """`sizes` has a constant or a `Size` for each place in a sample."""

    def __init__(self, sizes: Sequence[int], sources: Sequence[tuple[int, int, int]]) -> None:
        """`sources` has each variable's place, its sign there, and its least value."""
        self.sizes, self._sources, self._expected = tuple(sizes), sources, evaluator(sizes)
        self.places = [place for place, _, _ in sources]

    def values_of(self, sample: tuple[int, ...]) -> Values | None:
        """The variables' values, or `None` if the sample does not fit."""
        values = []
        for place, sign, least in self._sources:
            if (value := sample[place] * sign) < least:
                return None
            values.append(value)
        return tuple(values) if self._expected(values) == sample else None


def inferred(samples: Sequence[Sequence[int]], varying: Container[int] = ()) -> SizeMap:
    """The last sample is sure to fit. A place among `varying` gets a variable even if it has not changed."""
    columns = list(zip(*samples, strict=True))
    places = [n for n, column in enumerate(columns) if n in varying or len(set(column)) > 1]
    known: dict[_Column, int] = {}
    sources: list[tuple[int, int, int]] = []
    for place in sorted(places, key=lambda place: sum(map(abs, columns[place]))):  # Factors before their products.
        if (column := columns[place]) in known:
            continue
        if len(set(column)) == 1 or (size := next(_explanations(column, known), None)) is None:
            sign = -1 if column[-1] < 0 else 1
            size = variable(len(sources), least := min(2, column[-1] * sign)) * sign
            sources.append((place, sign, least))
        known[column] = size
    chosen = set(places)
    return SizeMap([known[column] if n in chosen else column[-1] for n, column in enumerate(columns)], sources)


def _explanations(column: _Column, known: dict[_Column, int]) -> Iterator[int]:
    related = [pair for pair in known.items() if len(set(pair[0])) > 1][:_MAX_RELATED]
    pairs = list(itertools.combinations_with_replacement(related, 2))
    products = [(tuple(map(operator.mul, a, b)), (x, y)) for (a, x), (b, y) in pairs]
    for other, factors in [*((other, (size,)) for other, size in related), *products]:
        if other[-1] and (factor := column[-1] // other[-1]) and column == tuple([n * factor for n in other]):
            yield math.prod(factors, start=factor)
    for other, size in related:
        step, *others = set(map(operator.sub, column, other))
        if not others and (abs(step) <= _MAX_DIFFERENCE or len(set(column)) > 2):
            yield size + step
    for (a, x), (b, y) in pairs:
        if column == tuple(map(operator.add, a, b)):
            yield x + y
