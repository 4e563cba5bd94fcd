"""Follows each NaN and infinity in a plan's results back to the op that made it.

One that reaches no result does no harm, as under a mask or in the branch that `where` drops. One that a constant or
an input brought in has no maker.
"""

import functools
from collections import ChainMap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parigrad.bounds.bounded import ErrorModel, in_float64
from parigrad.core.dtypes import is_float
from parigrad.ir.specs import REDUCTIONS, Fused, Term
from parigrad.parity.findings import Fault
from parigrad.parity.mirror import Mirror
from parigrad.parity.naming import Culprit, behind, evidence_of, fault_at
from parigrad.parity.reference import term_values_of
from parigrad.parity.reference.fused import LEAVES, MOVES, grouped, mover, whole
from parigrad.parity.stepping import SteppedRun, Visit, fused_part

_NOBODY = np.array([np.iinfo(np.int32).max], np.int32)  # Makers are numbered in order, so the least is the first.


def is_nonfinite(values: np.ndarray) -> np.ndarray:
    return ~np.isfinite(in_float64(values)) if is_float(values.dtype) else np.zeros(1, bool)


class _Taint(NamedTuple):
    """For each element of a result, what the operands that it is made from held, and the first maker among them."""

    has_nan: np.ndarray
    has_nonfinite: np.ndarray
    maker: np.ndarray


def _taint_of_call(operands: Sequence[np.ndarray], makers: Sequence[np.ndarray]) -> _Taint:
    """Any element of its operands is taken to reach all of its results."""
    return _Taint(
        np.array(any((x != x).any() for x in operands)),
        np.array(any(is_nonfinite(x).any() for x in operands)),
        np.array(min(each.min(initial=_NOBODY[0]) for each in makers)),
    )


def _taint_of_term(fused: Fused, term: Term, operands: Sequence[np.ndarray], makers: Sequence[np.ndarray]) -> _Taint:
    def most(parts: Sequence[np.ndarray]) -> np.ndarray:
        if term.op in (*REDUCTIONS, "partial_column_sum"):
            return grouped(fused, term, parts[0]).max(1).ravel()
        return functools.reduce(np.maximum, parts)

    first = _NOBODY - most([_NOBODY - each for each in makers])
    return _Taint(most([x != x for x in operands]), most([*map(is_nonfinite, operands)]), first)


class _Makers:
    def __init__(self, model: ErrorModel) -> None:
        self.model, self.mirror = model, Mirror[dict[int, Fault]]()
        self._count = 0
        self._new: dict[int, Fault] = {}

    def _maker(self, visit: Visit, terms: list[int], values: np.ndarray, is_made: np.ndarray, cause: str) -> int:
        first, count = int(np.argmax(is_made)), np.count_nonzero(is_made)
        others = f" In all, {count:,} of the {values.size:,} elements do." if count > 1 else ""
        detail = f"Element {first:,} becomes {values[first]} from {cause}.{others}"
        self._count += 1
        self._new[self._count] = fault_at("nonfinite", visit, Culprit(terms, evidence_of(visit)), detail)
        return self._count

    def _of_result(self, visit: Visit, terms: list[int], values: np.ndarray, taint: _Taint) -> np.ndarray:
        is_bad = is_nonfinite(values)
        makers = np.where(is_bad, taint.maker, _NOBODY)
        causes = {"finite values": is_bad & ~taint.has_nonfinite, "an infinity": (values != values) & ~taint.has_nan}
        for cause, could_be_made in causes.items():
            if (is_made := could_be_made & (makers == _NOBODY)).any():
                makers = np.where(is_made, self._maker(visit, terms, values, is_made, cause), makers)
        return makers

    def _of_term(
        self, visit: Visit, fused: Fused, number: int, values: list[np.ndarray], makers: list[np.ndarray]
    ) -> np.ndarray:
        term = fused.terms[number]
        operands, theirs = [values[arg] for arg in term.args], [makers[arg] for arg in term.args]
        if term.op in MOVES:
            return mover(fused, term, operands[-1])(theirs)
        if term.op == "where":
            return np.where(operands[0], *theirs[1:])
        return self._of_result(visit, [number], values[number], _taint_of_term(fused, term, operands, theirs))

    def _of_fused(self, visit: Visit, fused: Fused, given: list[np.ndarray]) -> list[np.ndarray]:
        spec, first = visit.step.spec, len(given) - len(fused.input_dtypes)
        values = [x.value for x in term_values_of(spec, visit.inputs, self.model._replace(mode="rounded"))]
        makers: list[np.ndarray] = []
        spreading: tuple[int, _Taint] | None = None  # A product of operands that are not all finite.
        for number, term in enumerate(fused.terms):
            if term.op == "product":
                taint = _taint_of_call(visit.inputs[:first], given[:first])
                spreading = (number, taint) if taint.has_nonfinite else None
                makers.append(self._of_result(visit, [number], values[number], taint))
            elif term.op in ("load", "element"):
                makers.append(np.resize(given[first + term.attr], values[number].size))
            elif term.op in LEAVES or not is_nonfinite(values[number]).any():
                makers.append(_NOBODY)
            else:
                makers.append(self._of_term(visit, fused, number, values, makers))
        results = []
        for number, actual in zip(fused.outputs, visit.outputs, strict=True):
            found = np.where(is_nonfinite(actual), makers[number], _NOBODY)
            is_made = is_nonfinite(actual) & ~is_nonfinite(values[number])
            if is_made.any() and spreading is not None:  # The kernel spread it further than NumPy did.
                found = np.where(is_made, self._of_result(visit, [spreading[0]], actual, spreading[1]), found)
            elif is_made.any():
                # The kernel's order of rounding led there, and NumPy's did not.
                needed, bounded = behind(fused, number), enumerate(term_values_of(spec, visit.inputs, self.model))
                culprit = next((n for n, x in bounded if n in needed and (x.slack == np.inf).any()), number)
                found = np.where(is_made, self._maker(visit, [culprit], actual, is_made, "finite values"), found)
            results.append(found)
        return results

    def follow(self, visit: Visit) -> None:
        makers, self._new = [_NOBODY] * len(visit.outputs), {}
        if any(is_nonfinite(x).any() for x in visit.outputs):
            given = [self.mirror.get(place, whole(_NOBODY, place.size)) for place in visit.reads]
            if (fused := fused_part(visit.step.spec)) is not None:
                makers = self._of_fused(visit, fused, given)
            else:
                makers = [self._of_result(visit, [], x, _taint_of_call(visit.inputs, given)) for x in visit.outputs]
        known = ChainMap(self._new, *(note for place in visit.reads for note in self.mirror.notes(place)))
        for place, each in zip(visit.writes, makers, strict=True):
            self.mirror.put(place, whole(each, place.size), {n: known[n] for n in np.unique(each) if n in known})


def first_nonfinite(run: SteppedRun, model: ErrorModel) -> Fault | None:
    makers = _Makers(model)
    with np.errstate(all="ignore"):
        for visit in run.visits():
            makers.follow(visit)
    found: dict[int, Fault] = {}
    for place in (*run.results(), *run.state()):
        present = np.unique(makers.mirror.get(place, whole(_NOBODY, place.size)))
        found |= {n: fault for note in makers.mirror.notes(place) for n, fault in note.items() if n in present}
    return found[min(found)] if found else None
