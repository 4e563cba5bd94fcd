"""Finds, at each call, the arrays that a trace's placeholders stand for, or finds that the trace no longer applies."""

import itertools
import operator
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from parigrad.arrays.array import Array
from parigrad.core.sizes import Conditions, Values, evaluator
from parigrad.core.sizes.polynomials import variables_of
from parigrad.core.symbols import Formulas
from parigrad.tracing.size_history import SizeGuess
from parigrad.tracing.state.finder import PROBES
from parigrad.tracing.state.reads import Label, Read
from parigrad.tracing.state.values import Check, by_type
from parigrad.tracing.trace import Trace
from parigrad.tracing.tracked import attribute_changes, attributes_of, version_of


class _ValueGuard(NamedTuple):
    """Gets a value from an earlier one, by that one's number, and checks it."""

    parent: int
    get: Callable[[Any], Any]
    expected: Any
    holds: Callable[[Any, Any], bool]


def _passes(guards: Sequence[_ValueGuard], values: list[Any]) -> bool:
    """Appends each guard's value."""
    try:
        for parent, get, expected, holds in guards:
            values.append(value := get(values[parent]))
            if value is not expected and not holds(value, expected):
                return False
    except Exception:  # Such as a key that is gone.
        return False
    return True


def _unknown() -> None:
    """In place of the reference to an array that each call supplies."""


ANYTHING = Check(None, lambda value, _: True)
_ANY_ARRAY = Check(Array, isinstance)
_FEW_ARRAYS = 16


def _guards(reads: Sequence[Read], numbers: dict[Read | None, int], checks: dict[Read, Check]) -> list[_ValueGuard]:
    """`numbers` has those of the values that are there from the start, and gains the rest."""
    guards = []
    for read in reads:
        guards.append(_ValueGuard(numbers[read.parent], read.get, *checks.get(read, read.check or ANYTHING)))
        numbers[read] = len(numbers)
    return guards


@dataclass
class _Attributes:
    """Those of one module or optimizer that cannot change unless one is set."""

    owner: Callable[[], Any]
    kind: Any
    guards: list[_ValueGuard]
    version: int | None = None  # At which they last held. Another thread may have changed them during the trace.


class _AnyShape:
    """Passes for any shape of its rank."""

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def __ne__(self, shape: Any) -> bool:
        return len(shape) != self.rank


class SizeGuard:
    """Finds the values of a trace's variables in a call's shapes and integers."""

    def __init__(self, guess: SizeGuess, conditions: Conditions, is_hot: Callable[[Values], bool]) -> None:
        self.shapes, self.values, self.is_hot = guess.shapes(), guess.values, is_hot
        own = guess.without_counts()
        self._counts = guess.values[len(own.values) :]  # The trace's, until a call's early stages have read its own.
        known = [x for x in conditions if all(n < len(own.values) for n in variables_of(x.polynomial))]
        self._values_of, self._holds = own.size_map().values_of, evaluator((), known)

    def holds(self, arrays: list[Array], integers: list[Any]) -> bool:
        """If so, `values` are this call's."""
        sample: tuple[int, ...] = ()
        for number in self.shapes:
            sample += arrays[number]._node.shape
        values = self._values_of((*sample, *map(int, integers)) if integers else sample)
        if values is None or self._holds(values) is None:
            return False
        self.values = values + self._counts
        return True


class Guards:
    """An array at one of the `varying` places may be any of its type, and so may a number that has a symbol.

    The `integers` have run-time sizes in their place, which `sizes` checks.
    """

    def __init__(
        self,
        trace: Trace,
        varying: Container[Label],
        numbers: Sequence[Read] = (),
        formulas: Formulas | None = None,
        sizes: SizeGuard | None = None,
        integers: Sequence[Read] = (),
    ) -> None:
        reads, lifted = trace.finder.reads, list(trace.lifted.values())
        arrays = [read for read in reads if isinstance(read.value, Array)]
        assigned = {(id(owner), name) for owner, name, _ in trace.assignments}
        followed = {
            read: None
            for read in arrays
            if (label := read.label)[0] != PROBES and (label in varying or label[:2] in assigned)
        }
        checks = dict.fromkeys(followed, _ANY_ARRAY) | {read: by_type(read.value) for read in (*numbers, *integers)}
        places = self._sort_out(list(reads.roots.values()), checks)
        self.formulas, self.numbers = formulas, [places[read] for read in numbers]
        self.sizes, self._integers = sizes, [places[read] for read in integers]

        by_array = {id(each.array): number for number, each in enumerate(lifted)}
        self.followed = [(by_array[id(x.value)], places[x]) for x in followed if id(x.value) in by_array]
        pinned, free = ({id(x.value) for x in arrays if (x in followed) is is_free} for is_free in (False, True))
        # The fixed ones are held weakly too. If one has gone, whatever led the function to it has changed.
        is_fixed = [id(x.array) in pinned or not (x.arguments or id(x.array) in free) for x in lifted]
        self.references = [
            weakref.ref(x.array) if fixed else _unknown for x, fixed in zip(lifted, is_fixed, strict=True)
        ]
        self.open = [number for number, fixed in enumerate(is_fixed) if not fixed]
        self.fixed_ids = frozenset(id(each.array) for each in itertools.compress(lifted, is_fixed))
        self.arguments = [(number, place + 1) for number, each in enumerate(lifted) for place in each.arguments]
        self.types: list[tuple[Any, ...]] = [
            (each.placeholder.shape, each.placeholder.dtype, each.placeholder.device) for each in lifted
        ]
        for number in sizes.shapes if sizes else ():
            shape, dtype, device = self.types[number]
            self.types[number] = _AnyShape(len(shape)), dtype, device
        self._serials = [-1] * len(lifted)
        self.changes: int | None = None

    def _sort_out(self, roots: Sequence[Read], checks: dict[Read, Check]) -> dict[Read | None, int]:
        """Divides the reads into those to check at every call, whose numbers it gives, and the rest."""
        lasting = [root for root in roots if root.owner is None and root.key != "call"]
        self.roots = [root.value for root in lasting]
        self._attributes: list[_Attributes] = []
        volatile: list[Read] = []
        for root in roots:
            if root.owner is None:
                volatile += root.family()[root.key != "call" :]
                continue
            families: dict[bool, list[Read]] = {False: [], True: []}
            for family in (child.family() for child in root.children.values()):
                families[any(x in checks or (x.children and not isinstance(x.value, tuple)) for x in family)] += family
            self._attributes.append(
                _Attributes(weakref.ref(root.owner), type(root.owner), _guards(families[False], {root: 0}, {}))
            )
            volatile += [root, *families[True]] if families[True] else []
        places: dict[Read | None, int] = {root: number for number, root in enumerate([None, *lasting])}
        self.volatile = _guards(volatile, places, checks)
        return places

    @property
    def follows_arrays(self) -> bool:
        return bool(self.followed)

    @property
    def has_owners(self) -> bool:
        return bool(self._attributes)

    @property
    def is_obsolete(self) -> bool:
        """Whether something that the function used is gone, so that no call can pass again."""
        references = [*(each.owner for each in self._attributes), *self.references]
        return any(reference() is None for reference in references if reference is not _unknown)

    def resolve(self, call: list[Any], counts: bool = True) -> list[Array] | None:
        """The lifted arrays, or `None` if the function must be traced anew. `call` is the function and its leaves.

        `fast_path/checks.py` writes these same steps out for one variant, so a new step must be added there too.
        """
        if not _passes(self.volatile, values := [call, *self.roots]):
            return None
        if self.changes != attribute_changes() and not self.attributes_hold():
            return None
        arrays: list[Any] = list(map(operator.call, self.references))
        for found, places in ((call, self.arguments), (values, self.followed)):
            for number, place in places:
                if arrays[number] is None and self.references[number] is _unknown:
                    arrays[number] = found[place]
                elif arrays[number] is not found[place]:
                    return None
        if not self._have_types(arrays):
            return None
        if len(arrays) > 1 and not self._are_distinct(arrays):
            return None
        if self.sizes is not None:
            return arrays if self.sizes_hold(self.sizes, arrays, values, counts) else None
        if self.formulas is not None and not self.formulas.update([values[place] for place in self.numbers]):
            return None
        return arrays

    def sizes_hold(self, sizes: SizeGuard, arrays: list[Array], values: list[Any], counts: bool = True) -> bool:
        """If the call `counts`, sizes that have become hot do not, so that they get a variant of their own."""
        assert self.formulas is not None
        return (
            sizes.holds(arrays, [values[place] for place in self._integers])
            and self.formulas.update([*[values[place] for place in self.numbers], sizes.values])
            and not (counts and sizes.is_hot(sizes.values))
        )

    def set_sizes(self, values: Values) -> bool:
        """After `resolve`, when counts have been read. False if the function would go another way with these."""
        assert self.sizes is not None and self.formulas is not None
        self.sizes.values = values
        return self.formulas.update([*self.formulas.values[: len(self.numbers)], values])

    def _have_types(self, arrays: list[Any]) -> bool:
        """State that is updated in place keeps its node from call to call, and a node keeps its type."""
        if len(arrays) < _FEW_ARRAYS:
            return have_types(arrays, self.types)
        try:
            serials = [array._node.serial for array in arrays]
        except AttributeError:  # One is gone.
            return False
        for number in itertools.compress(itertools.count(), map(operator.ne, serials, self._serials)):
            if not have_types([arrays[number]], [self.types[number]]):
                return False
        self._serials = serials
        return True

    def _are_distinct(self, arrays: list[Array]) -> bool:
        """As they were traced. That matters to a write, and to the gradient of a tied parameter."""
        others = {id(arrays[number]) for number in self.open}
        return len(others) == len(self.open) and others.isdisjoint(self.fixed_ids)

    def attributes_hold(self) -> bool:
        changes = attribute_changes()
        for each in self._attributes:
            if type(owner := each.owner()) is not each.kind:
                return False
            if (version := version_of(owner)) != each.version:
                if not _passes(each.guards, [attributes_of(owner)]):
                    return False
                each.version = version
        self.changes = changes
        return True


def have_types(arrays: Sequence[Array], types: Sequence[tuple[Any, ...]]) -> bool:
    for array, (shape, dtype, device) in zip(arrays, types, strict=True):
        if (
            array is None
            or (node := array._node).shape != shape
            or node.dtype is not dtype
            or node.device is not device
        ):
            return False
    return True
