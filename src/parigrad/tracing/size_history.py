"""Which sizes have changed between a function's calls, and the variables that stand for them in its next trace."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from parigrad.core.cache import LruCache
from parigrad.core.shapes import Shape
from parigrad.core.sizes import Conditions, SizeMap, Values, is_sized, variable
from parigrad.core.sizes.polynomials import Polynomial, variables_of
from parigrad.core.sizes.size import from_polynomial, polynomial_of
from parigrad.tracing.overlay import LiftedArray
from parigrad.tracing.state.reads import Label, Read

_MAX_LAYOUTS, _MAX_SAMPLES = 8, 16
_MAX_PINS = 3  # A size that is pinned at so many values in a row is taken to be pinned at any.
_RETRY_PERIOD = 32


class Extent(NamedTuple):
    array: int  # Its number among the lifted arrays.
    axis: int


class Count(NamedTuple):
    """A size that the function read from an array's values."""

    number: int


Place: TypeAlias = Extent | Count | Label


@dataclass
class _Samples:
    """Of the traces whose arrays had the same ranks and dtypes."""

    latest: list[dict[Place, int]] = field(default_factory=list)
    varying: set[Place] = field(default_factory=set)
    pins: dict[Place, set[int]] = field(default_factory=dict)


class SizeGuess(NamedTuple):
    """A size for each of some places: the extents of whole arrays, then Python integers, and then counts."""

    sizes: dict[Place, int]
    variables: list[Place]  # Where each gets its value from.
    values: Values
    signs: list[int]

    @property
    def is_general(self) -> bool:
        return is_sized(*self.sizes.values()) or bool(self.counts)

    @property
    def counts(self) -> list[int]:
        return [size for place, size in self.sizes.items() if type(place) is Count]

    def with_counts(self, counts: Sequence[int]) -> "SizeGuess":
        """Each has a variable, so that their numbers do not depend on which are 0 or 1, and thus plain."""
        first = len(self.values)
        sizes: dict[Place, int] = {Count(n): variable(first + n) if x > 1 else x for n, x in enumerate(counts)}
        signs = self.signs + [1] * len(counts)
        return SizeGuess(self.sizes | sizes, [*self.variables, *sizes], (*self.values, *counts), signs)

    def without_counts(self) -> "SizeGuess":
        stop = len(self.values) - len(self.counts)
        sizes = {place: size for place, size in self.sizes.items() if type(place) is not Count}
        return SizeGuess(sizes, self.variables[:stop], self.values[:stop], self.signs[:stop])

    def shapes(self) -> dict[int, Shape]:
        """Of the lifted arrays that have run-time sizes, by their numbers."""
        shapes: dict[int, Shape] = {}
        for place, size in self.sizes.items():
            if type(place) is Extent:
                shapes[place.array] = (*shapes.get(place.array, ()), size)
        return shapes

    def least_values(self) -> dict[int, int]:
        """Of the variables that are in use."""
        terms = (term for size in self.sizes.values() for term in polynomial_of(size))
        return {number: least for atoms, _ in terms for _, number, least in atoms}

    def size_map(self) -> SizeMap:
        places, least = list(self.sizes), self.least_values()
        sources = [(places.index(x), self.signs[n], least.get(n, 0)) for n, x in enumerate(self.variables)]
        return SizeMap(list(self.sizes.values()), sources)

    def substituted(self, sizes: Mapping[int, int]) -> "SizeGuess":
        """With these in place of some variables."""
        return self._replace(sizes={x: _substituted(polynomial_of(size), sizes) for x, size in self.sizes.items()})

    def with_values(self, variables: Iterable[int]) -> "SizeGuess":
        return self.substituted({number: self.values[number] for number in variables})

    def as_extents(self, variables: Iterable[int]) -> "SizeGuess":
        """These are extents of arrays, which are 2 or more unless they are plain."""
        return self.substituted({n: variable(n) if self.values[n] > 1 else self.values[n] for n in variables})

    def solved(self, conditions: Conditions) -> "SizeGuess | None":
        """Without the variables that the conditions equate to others, so that equal extents are one polynomial."""
        solutions: dict[int, int] = {}
        for p, least, most, _ in conditions:
            if least == most and len(p) > 1 and all(atom[0] == "var" for atoms, _ in p for atom in atoms):
                rest = polynomial_of(_substituted(p, solutions) - int(least))
                if (found := self._solution(rest)) is not None:
                    solutions = {n: _substituted(polynomial_of(x), found) for n, x in solutions.items()} | found
        return self.substituted(solutions) if solutions else None

    def _solution(self, p: Polynomial) -> dict[int, int] | None:
        """Of `p == 0`, for its largest variable that stands alone, which is then plainly positive."""
        alone = [
            (self.values[atoms[0][1]], atoms[0][1], factor, others)
            for n, (atoms, factor) in enumerate(p)
            if len(atoms) == abs(factor) == 1 and atoms[0][1] not in variables_of(others := p[:n] + p[n + 1 :])
        ]
        if type(self.variables[last := max(variables_of(p), default=0)]) is Count:  # The others are known before it.
            alone = [x for x in alone if x[1] == last and all(factor * x[2] < 0 for _, factor in x[3])]
        if not alone:
            return None
        _, number, factor, others = max(alone)
        return {number: from_polynomial(others) * -factor}


def _substituted(p: Polynomial, sizes: Mapping[int, int]) -> int:
    return sum(math.prod([sizes.get(n, variable(n, least)) for _, n, least in atoms], start=k) for atoms, k in p)


class SizeHistory:
    def __init__(self) -> None:
        self._layouts: LruCache[Hashable, _Samples] = LruCache(_MAX_LAYOUTS)
        self.have_changed = False  # Whether any extent or integer ever has.
        self._samples, self._guesses = _Samples(), 0

    def note(self, lifted: Sequence[LiftedArray], integers: Sequence[Read], varies_arguments: bool) -> bool:
        """Hears of a trace, and says whether its sizes differ from the last one's."""
        layout = tuple([(x.placeholder.ndim, x.placeholder.dtype) for x in lifted])
        self._samples = samples = self._layouts.get(layout) or self._layouts.put(layout, _Samples(), 1)
        sample: dict[Place, int] = {
            Extent(number, axis): extent
            for number, x in enumerate(lifted)
            for axis, extent in enumerate(x.placeholder.shape)
        }
        last = samples.latest[-1] if samples.latest else sample
        changed = [place for place, extent in sample.items() if last[place] != extent]
        samples.varying.update(changed)
        if varies_arguments:
            samples.varying.update(x for x in sample if type(x) is Extent and lifted[x.array].arguments)
        sample |= {read.label: int(read.value) for read in integers}
        if sample not in samples.latest[-1:]:
            samples.latest = [*samples.latest[1 - _MAX_SAMPLES :], sample]
        self.have_changed |= bool(changed or integers)
        return bool(changed)

    def guess(self, integers: Sequence[Read]) -> SizeGuess | None:
        """For the latest trace. Places that have always been equal share a variable, and the trace finds the rest."""
        samples, present = self._samples, self._samples.latest[-1]
        extents = {x for x in samples.varying if present[x] > 1}
        arrays = {x[0] for x in extents}
        places = [*(x for x in present if type(x) is Extent and x.array in arrays), *(x.label for x in integers)]
        guess = SizeGuess({}, [], (), [])
        shared: dict[Hashable, int] = {}
        for place in places:
            value, column = present[place], tuple([sample.get(place) for sample in samples.latest])
            if type(place) is Extent and place not in extents:
                guess.sizes[place] = value
                continue
            if len(set(column) - {None}) == 1:  # It would be equal to others by chance too often.
                column = (place,)  # type: ignore[assignment]
            if column not in shared:
                least = 2 if type(place) is Extent else int(value < 0)
                guess.signs.append(-1 if value < 0 else 1)
                shared[column] = variable(len(guess.variables), least) * guess.signs[-1]
                guess.variables.append(place)
            guess.sizes[place] = shared[column]
        self._guesses += 1
        if not guess.variables or (all(map(self.is_always_pinned, guess.variables)) and self._guesses % _RETRY_PERIOD):
            return None
        return guess._replace(values=tuple([abs(present[place]) for place in guess.variables]))

    def note_pins(self, guess: SizeGuess, pinned: Iterable[int]) -> None:
        for number in pinned:
            if len(values := self._samples.pins.setdefault(guess.variables[number], set())) < _MAX_PINS:
                values.add(guess.values[number])

    def note_general(self, guess: SizeGuess, pinned: Iterable[int]) -> None:
        for number in guess.least_values().keys() - pinned:
            self._samples.pins.pop(guess.variables[number], None)

    def is_always_pinned(self, place: Place) -> bool:
        return len(self._samples.pins.get(place, ())) == _MAX_PINS
