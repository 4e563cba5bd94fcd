"""Says in words which of a function's sizes are run-time sizes, and why the others cannot be."""

import inspect
import re

from parigrad.arrays.array import Array
from parigrad.core.sources import source_text
from parigrad.tracing.arguments import CallArguments
from parigrad.tracing.size_history import Count, Extent, Place
from parigrad.tracing.stand_ins import StandInTrace
from parigrad.tracing.trace import Trace

_MAX_LISTED = 8
_HUGE = 1 << 24  # A bound beyond it comes from the width of an integer, and would tell nobody anything.


class SizeNotes:
    """Of the traces with run-time sizes that one call made."""

    def __init__(self, call: CallArguments, trace: Trace) -> None:
        self._call, self._trace = call, trace
        self._names: dict[Place, str] = {}
        self.lines: list[str] = []

    def note_pins(self, attempt: StandInTrace) -> None:
        for number in sorted(attempt.pinned):
            where = source_text(line) if (line := attempt.assumptions.lines.get(number)) else "the function"
            note = f"{self._name(attempt.guess.variables[number])} is not a run-time size: {where} needs its value"
            self.lines += [note] * (note not in self.lines)

    def note_failure(self, attempt: StandInTrace) -> None:
        names = _listed([self._name(attempt.guess.variables[n]) for n in attempt.guess.least_values()])
        self.lines.append(f"{names} cannot be run-time sizes: {attempt.failure}")

    def note_success(self, attempt: StandInTrace) -> None:
        guess, pinned = attempt.guess, attempt.pinned
        names = {n: self._name(guess.variables[n]) for n in guess.least_values()}
        conditions = [
            str(x)
            for x in attempt.assumptions.conditions
            if (x.least > -_HUGE or x.most < _HUGE or x.excluded) and x.least != x.most
        ]
        sizes = list(dict.fromkeys(name for n, name in names.items() if n not in pinned)) or ["none"]
        line = f"run-time sizes: {_listed(sizes)}" + f"; while {_listed(conditions)}" * bool(conditions)
        self.lines.insert(
            0, re.sub(r"(?<![\w.])s(\d+)(_from_\d+)?(?![\w.])", lambda x: names.get(int(x[1]), x[0]), line)
        )

    def _name(self, place: Place) -> str:
        return self._names.get(place) or self._names.setdefault(place, self._find_name(place))

    def _find_name(self, place: Place) -> str:
        reads = self._trace.finder.reads
        if type(place) is Count:
            sources = [each.source for each in self._trace.size_reads.reads for _ in each.values]
            return "the count at {}:{}".format(*sources[place.number])
        if type(place) is not Extent:
            return next(read.name for read in reads if read.label == place)
        lifted = list(self._trace.lifted.values())[place.array]
        if lifted.arguments:
            return f"{self._parameter(lifted.arguments[0])}.shape[{place.axis}]"
        found = (read.name for read in reads if isinstance(read.value, Array) and read.value is lifted.array)
        return f"{next(found, 'an array')}.shape[{place.axis}]"

    def _parameter(self, number: int) -> str:
        call = self._call
        try:
            named = inspect.signature(call.values[0]).bind(*call.args, **call.kwargs).arguments
        except (TypeError, ValueError):
            named = {}
        return next((name for name, value in named.items() if value is call.given[number]), f"leaves[{number}]")


def _listed(items: list[str]) -> str:
    return ", ".join(items[:_MAX_LISTED]) + f" and {len(items) - _MAX_LISTED} more" * (len(items) > _MAX_LISTED)
