"""Traces a call once more, with symbols for the numbers that change, and run-time sizes for the sizes that do."""

import contextlib
import gc
import operator
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from parigrad.arrays.array import Array
from parigrad.core.errors import Error, raised
from parigrad.core.modes import Source, user_source
from parigrad.core.sizes import Assumptions, Conditions, Size, Values, is_sized, variable
from parigrad.core.sizes.assumptions import Condition
from parigrad.core.sizes.polynomials import value_of, variables_of
from parigrad.core.sizes.size import polynomial_of
from parigrad.core.symbols import Formulas, Symbol, later
from parigrad.graph.node import ArrayType
from parigrad.tracing.arguments import CallArguments
from parigrad.tracing.outlines import do_the_same
from parigrad.tracing.scalars import ScalarHistory, guard_symbols
from parigrad.tracing.size_history import SizeGuess
from parigrad.tracing.size_reads import RepeatedReads
from parigrad.tracing.state.reads import Read
from parigrad.tracing.state.values import is_users_file
from parigrad.tracing.trace import Trace
from parigrad.tracing.traced_graph import TracedGraph


def _length(value: Any, /) -> int:
    """Python's own `len` can give only a plain int."""
    return value.shape[0] if isinstance(value, Array) and value.ndim else len(value)


class _NotingAssumptions(Assumptions):
    def __init__(self, values: Values, as_number: Callable[[Any], Any]) -> None:
        super().__init__(values, as_number)
        self.lines: dict[int, Source] = {}  # That pinned each variable.

    def require(self, *conditions: Condition) -> None:
        super().require(*conditions)
        for number in Conditions(conditions).pinned():
            self.lines.setdefault(number, user_source())


class StandInTrace:
    """The function changed nothing when it was `first` traced, so it can run again.

    A stand-in cannot pass for a number in every way. So this trace counts only if it does what the first one did.
    """

    def __init__(
        self, first: Trace, scalars: ScalarHistory, numbers: Sequence[Read], integers: Sequence[Read], guess: SizeGuess
    ) -> None:
        self.formulas, self.guess = Formulas(), guess
        self.assumptions = _NotingAssumptions(guess.values, self._as_number)
        self.failure = "the function then does something else"  # Why it does not count, if it does not.
        self.trace = Trace(first.finder, scalars)
        self.trace.size_reads = RepeatedReads(first.size_reads, guess.counts)
        self._first = first
        self._shown = [(read, self.formulas.symbol(read.value, frozenset([read.label]))) for read in numbers]
        self._scopes: list[dict[str, Any]] = []
        self._values: Symbol | None = None
        if guess.is_general:  # The last input of the formulas has the values of the variables.
            self._values = self.formulas.symbol(guess.values, frozenset())
            self.trace.sizes, arrays = later(self._values), list(first.lifted)
            for read in integers:  # Another thread may read their places, and to it a symbol is just its value.
                if is_sized(size := guess.sizes[read.label]):
                    self._shown.append((read, self._as_number(size, type(read.value))))
            self.trace.shapes = {arrays[number]: shape for number, shape in guess.shapes().items()}
            uses = (root for root in first.finder.reads.roots.values() if "len" in root.children and not root.owner)
            self._scopes = [root.value for root in uses if type(root.value) is dict and "len" not in root.value]

    @property
    def needed(self) -> set[Hashable]:
        """The labels of the numbers whose very values the function used."""
        return {label for label in self.formulas.needed if type(label) is not int}

    @property
    def pinned(self) -> set[int]:
        """The variables whose very values it used."""
        return self.assumptions.conditions.pinned() | {n for n in self.formulas.needed if type(n) is int}

    def _as_number(self, size: Any, kind: type = int) -> Any:
        if self._values is None or self.formulas.thread is None:
            return operator.index(size)
        symbol = self.formulas.step(lambda values: kind(value_of(size.polynomial, values)), self._values)
        symbol.inputs, symbol.to_size = frozenset(variables_of(size.polynomial)), lambda: size
        return symbol

    def run(self, call: CallArguments, plain: TracedGraph) -> TracedGraph | None:
        trace, guess, errors = self.trace, self.guess, raised.shape_errors
        try:
            with self.assumptions.active() if guess.is_general else contextlib.nullcontext():
                try:
                    self._show()
                    trace.run(call, self._take_back)
                finally:
                    self._take_back()
                if raised.shape_errors != errors:  # It was caught, and that two sizes differ takes no guard in an op.
                    for number, least in guess.least_values().items():
                        operator.index(variable(number, least))
                is_alike = trace.reason is None and list(trace.lifted) == list(self._first.lifted)
                traced = TracedGraph(trace) if is_alike and not self.formulas.needed else None
                if traced is not None and traced.scalars:
                    guard_symbols(self.formulas, traced.work)
            if traced is not None and not self.formulas.needed and do_the_same(plain, traced, guess.values):
                return traced
        except Exception as error:
            lines = [(x.f_code.co_filename, n) for x, n in traceback.walk_tb(error.__traceback__)]
            line = next((line for line in reversed(lines) if is_users_file(line[0])), user_source())
            self.assumptions.lines |= dict.fromkeys(self.pinned - self.assumptions.lines.keys(), line)
            self.failure = "{}:{} then raises {}".format(*line, type(error).__name__)
        trace.undo(keeps_constants=False)
        return None

    def _show(self) -> None:
        for read, stand_in in self._shown:
            read.put(stand_in)  # type: ignore[misc]
        for scope in self._scopes:
            scope["len"] = _length

    def _take_back(self) -> None:
        """A place that was assigned to meanwhile keeps what it was given."""
        self.formulas.thread = self._values = None
        for scope in self._scopes:
            if scope.get("len") is _length:
                del scope["len"]
        shown, self._shown = self._shown, []
        for read, stand_in in shown:
            assert read.parent is not None and read.put is not None
            if read.get(read.parent.value) is stand_in:
                read.put(read.value)
            else:
                self.formulas.needed.add(read.label)

    def close(self) -> bool:
        """Whether no symbol lives on, which would keep this call's value."""
        del self.trace
        self.assumptions.as_number = None
        if self.formulas.symbols:
            gc.collect(1)
        return not self.formulas.symbols


def variables_in_shapes(traced: TracedGraph) -> set[int]:
    extents = {extent for node in traced.work.pending for extent in node.shape if type(extent) is Size}
    return {number for extent in extents for number in variables_of(polynomial_of(extent))}


def needs_no_pins(traced: TracedGraph, values: Values) -> bool:
    """Whether the ops fit each other at other sizes too, even if the Python code would then record other scalars."""
    with (assumptions := Assumptions(values)).active():
        try:
            for node in traced.work.pending:
                node.op.verified_types(node.inputs, node.attrs, ArrayType(node.shape, node.dtype))
        except Error:
            return False
    return not assumptions.conditions.pinned()
