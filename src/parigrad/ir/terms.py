"""Emits the terms of a fused kernel at symbolic indices. The templates around it choose the loops."""

import functools
import itertools
import operator
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias

import numpy as np

from parigrad.core.dtypes import is_float, widened
from parigrad.core.sizes import divides, is_at_least, is_same, is_sized
from parigrad.ir.arithmetic import apply_elementwise
from parigrad.ir.indices import Index
from parigrad.ir.kernel import Builder, Value
from parigrad.ir.low_precision import from_storage, to_storage, write
from parigrad.ir.specs import Fused, Term
from parigrad.ops.reductions import identity

# Yields each term that it needs and where, is sent that value, and returns its own. Long chains then need no recursion.
_Emission: TypeAlias = Generator[tuple[int, Index], Value, Value]


def _is_contiguous(step: int) -> bool:
    """Whether one load serves lanes that lie this far apart."""
    return is_same(step, 0) or is_same(step, 1)


class Terms:
    """Declares the kernel's inputs and outputs on `builder`, and gives the value of any term at any index.

    A value has one lane where it is the same in all. The template puts the results of reductions and of a matmul in
    `given`.
    """

    def __init__(self, builder: Builder, spec: Fused) -> None:
        self.builder, self.spec = builder, spec
        self.inputs = [builder.argument(dtype) for dtype in spec.input_dtypes]
        self.outputs = {number: builder.argument(spec.terms[number].dtype) for number in spec.outputs}
        self.given: dict[int, Value] = {}
        self._known: dict[tuple[int, Index], Value] = {}

    def at(self, number: int, index: Index) -> Value:
        pending = [self._shared(number, index)]
        value = None
        while True:
            try:
                needed = next(pending[-1]) if value is None else pending[-1].send(value)
            except StopIteration as finished:
                pending.pop()
                if not pending:
                    return finished.value
                value = finished.value
            else:
                pending.append(self._shared(*needed))
                value = None

    def supply(self, number: int, index: Index, value: Value) -> None:
        """Notes a value that the template has come by in a way of its own."""
        self._known[number, index] = value

    def reduced_at(self, number: int, index: Index) -> Value:
        """What the reduction with this number takes in."""
        return self.at(self.spec.terms[number].args[0], index).splat(index.lanes)

    def start(self, number: int, lanes: int) -> Value:
        term = self.spec.terms[number]
        return self.builder.const(identity(term.op, term.dtype), term.dtype, lanes)

    def outputs_of_size(self, size: int) -> list[int]:
        terms = self.spec.terms
        return [n for n in self.outputs if terms[n].walked_size == size and terms[n].op != "partial_column_sum"]

    def store(self, numbers: Iterable[int], index: Index, when: Value | bool = True) -> None:
        # All loads come before any store, because an output may take the place of an input.
        self.write({number: self.at(number, index) for number in numbers}, index, when)

    def write(self, values: dict[int, Value], index: Index, when: Value | bool = True) -> None:
        pieces = [
            (n, *piece) for n, value in values.items() for piece in self._pieces(self.spec.terms[n], value, index)
        ]
        with self.builder.when(when):
            for number, first, value in pieces:
                write(self.outputs[number], first.emit(self.builder), value.splat(index.lanes), first.alignment())

    def _pieces(self, term: Term, value: Value, index: Index) -> list[tuple[Index, Value]]:
        """What to write of an output, and where."""
        first, lanes, count = index.first_lane(), index.lanes, len(term.parts)
        start = Index()
        if term.op == "store_row":
            start = Index.of(self.at(term.args[-1], start).convert(self.builder.index_dtype), term.attr[1]) * term.size
        if count < 2:
            return [(start + first, value)]
        outer, within = first.divmod(span := term.attr[0])
        start += outer * (count * span) + within
        return [(start + n * span, value.shuffle(range(n * lanes, (n + 1) * lanes))) for n in range(count)]

    def _shared(self, number: int, index: Index) -> _Emission:
        if number in self.given:
            return self.given[number]
        value = self._known.get((number, index))
        if value is None or not value.block.is_open:
            value = self._known[number, index] = yield from self._emit(self.spec.terms[number], index)
        return value

    def _emit(self, term: Term, index: Index) -> _Emission:
        builder = self.builder
        if term.op in ("load", "element"):
            return from_storage(self._load(term.attr, index if term.op == "load" else Index()), term.dtype)
        if term.op == "constant":
            number = np.frombuffer(term.attr, term.dtype)[0]
            return builder.const(float(number) if is_float(term.dtype) else number.item(), widened(term.dtype))
        if term.op == "size":
            return apply_elementwise("cast", [builder.lift(term.attr)], term.dtype, None)
        if term.op == "iota":
            return self._iota(term, index)
        if term.op == "view":
            return (yield from self._view(term, index))
        if len(term.parts) == 1:
            return (yield term.args[0], index)
        if term.op == "take":
            return (yield from self._take(term, index))
        if term.op == "concat":
            return (yield from self._concat(term, index))
        operands = []
        for arg in term.parts or term.args:
            operands.append((yield arg, index))
        if term.parts:  # Their vectors, end to end.
            return builder.pack([x.splat(index.lanes).shuffle([n]) for x in operands for n in range(index.lanes)])
        return apply_elementwise(term.op, operands, term.dtype, term.attr)

    def _load(self, position: int, index: Index) -> Value:
        builder, memory = self.builder, self.inputs[position]
        split = index.split_lane()
        if split is not None and is_same(split[1], -1) and builder.mask is None:
            forwards = split[0] + (1 - index.lanes) + Index.lane(index.lanes)
            return self._load(position, forwards).shuffle(range(index.lanes)[::-1])
        if split is None or not _is_contiguous(split[1]):
            return builder.load(memory, index.emit(builder), fixed=True)
        return builder.load(memory, split[0].emit(builder), index.lanes, align=split[0].alignment(), fixed=True)

    def _iota(self, term: Term, index: Index) -> Value:
        builder, split = self.builder, index.split_lane()
        if split is not None and is_same(split[1], 1):  # The term's dtype may be narrower than an index.
            return split[0].emit(builder).convert(term.dtype) + builder.lane_numbers(index.lanes, term.dtype)
        return index.emit(builder).convert(term.dtype)

    def _may_try_runs(self, index: Index, *runs: int) -> bool:
        """Whether to test, as the kernel runs, if a vector lies within a run. Its lanes then need no divisions."""
        split = index.split_lane()
        return not self.builder.is_gpu and is_sized(*runs) and split is not None and is_same(split[1], 1)

    def _by_cases(
        self, term: Term, index: Index, cases: list[tuple[Value, int, Index]], anywhere: Callable[[Index], _Emission]
    ) -> _Emission:
        """The term and index of the one case whose condition holds, if any does."""
        builder, lanes = self.builder, index.lanes
        chosen = builder.variable(to_storage(builder.const(0, widened(term.dtype), lanes), term.dtype))
        for condition, number, inside in cases:
            with builder.when(condition):
                chosen.set(to_storage((yield number, inside), term.dtype))
        with builder.when(functools.reduce(operator.or_, [case[0] for case in cases]) ^ True):
            first = builder.variable(index.first_lane().emit(builder)).get()  # Or its divisions would leave the block.
            value = yield from anywhere(Index.of(first, term.size - lanes + 1) + Index.lane(lanes))
            chosen.set(to_storage(value, term.dtype))
        return from_storage(chosen.get(), term.dtype)

    def _view(self, term: Term, index: Index) -> _Emission:
        def anywhere(index: Index) -> _Emission:
            return (yield term.args[0], index.through(term.attr))

        runs, lanes = term.attr.runs(), index.lanes
        run = runs[-1][0] if len(runs) > 1 else 1
        if not self._may_try_runs(index, run) or not index.divmod(run)[0].varies_by_lane:
            return anywhere(index)
        outer, within = index.first_lane().divmod(run)
        place = within.emit(self.builder)
        inside = outer * run + Index.of(place, run - lanes + 1) + Index.lane(lanes)
        return self._by_cases(term, index, [(place <= run - lanes, term.args[0], inside.through(term.attr))], anywhere)

    def _take(self, term: Term, index: Index) -> _Emission:
        (table, picks), (extent, inner) = term.args, term.attr
        rest, within = index.divmod(inner)
        outer, pick = rest.divmod(self.spec.terms[picks].size)
        row = Index.of((yield picks, pick).convert(self.builder.index_dtype), extent)
        return (yield table, (outer * extent + row) * inner + within)

    def _concat(self, term: Term, index: Index) -> _Emission:
        builder, (extents, inner) = self.builder, term.attr
        spans = [extent * inner for extent in extents]
        outer, within = index.divmod(sum(spans))
        lanes, split = within.lanes, within.split_lane()
        whole_vectors = split is not None and _is_contiguous(split[1]) and outer.split_lane() == (outer, 0)
        if whole_vectors and split is not None:
            group, rest = split[0].divmod(lanes)
            whole_vectors = rest == Index() and all(divides(lanes, span) for span in spans)
        if not whole_vectors:
            return (yield from self._across_seams(term, index, spans))
        chosen = builder.variable(builder.const(0, widened(term.dtype), lanes))
        place, start = group.emit(builder), 0
        for part, span in zip(term.args, spans, strict=True):
            count = span // lanes
            with builder.when((place >= start) & (place < start + count)):
                chosen.set((yield part, outer * span + Index.of(place - start, count) * lanes + Index.lane(lanes)))
            start += count
        return chosen.get()

    def _across_seams(self, term: Term, index: Index, spans: list[int]) -> _Emission:
        builder, lanes = self.builder, index.lanes
        parts = list(zip(term.args, itertools.accumulate(spans, initial=0), spans, strict=False))

        def anywhere(index: Index) -> _Emission:
            """Lanes may fall in different parts, so it reads every part at a clamped place and chooses."""
            outer, within = index.divmod(sum(spans))
            place, result = within.emit(builder), None
            for part, start, span in parts:
                value = yield part, outer * span + Index.of((place - start).maximum(0).minimum(span - 1), span)
                result = value if result is None else (place >= start).select(value, result)
            assert result is not None
            return result

        if not self._may_try_runs(index, *spans):
            return anywhere(index)
        outer, within = index.first_lane().divmod(sum(spans))
        place, cases = within.emit(builder), []
        for part, start, span in parts:
            if not is_at_least(lanes - 1, span):
                inside = outer * span + Index.of(place - start, span - lanes + 1) + Index.lane(lanes)
                cases.append(((place >= start) & (place <= start + span - lanes), part, inside))
        return self._by_cases(term, index, cases, anywhere) if cases else anywhere(index)
