"""Evaluates a large kernel a chunk of rows at a time. Whole, GPT-2's loss alone takes over 90 GB in float64."""

import math
from collections.abc import Sequence

import numpy as np

from parigrad.bounds import pieces
from parigrad.bounds.bounded import Bounded, ErrorModel, loaded
from parigrad.bounds.pieces import end_to_end, in_threads, pieces_of
from parigrad.core.shapes import ceil_div, round_up
from parigrad.ir.layout import Layout
from parigrad.ir.specs import REDUCTIONS, Call, Fused, RaggedSpace, Term
from parigrad.parity.reference.calls import call_results
from parigrad.parity.reference.fused import LEAVES, computed, fused_outputs, leaf, spread, walk
from parigrad.parity.reference.registered import find_reference

_SHARED_BELOW = 1 / 8  # Of the largest term. One so small, if made of no larger one, is computed once and whole.
_PIECES_IN_A_PRODUCT = 32  # BLAS wants more rows at once, and has threads of its own.


def call_in_row_chunks(call: Call, inputs: Sequence[np.ndarray], model: ErrorModel, on_host: bool) -> list[Bounded]:
    """As `call_results`. A matmul's chunk is no smaller than the right operand, which each chunk widens anew."""
    by_rows = (reference := find_reference(call.op)) is not None and reference.by_rows
    if not by_rows or call.largest <= pieces.ELEMENTS or any(len(x.shape) != 2 for x in call.operands[:2]):
        return call_results(call, inputs, model, on_host)
    (left, *others), (result,) = call.operands, call.results
    rows, depth, width = *left.shape, others[0].shape[1]

    def evaluate(row_chunk: slice) -> list[Bounded]:
        layout = left.layout.sliced(0, row_chunk.start, row_chunk.stop - row_chunk.start, 1)
        operands, shape = (left._replace(layout=layout), *others), (layout.shape[0], width)
        return call_results(
            call._replace(operands=operands, results=(result._replace(shape=shape),)), inputs, model, on_host
        )

    step = max(ceil_div(_PIECES_IN_A_PRODUCT * pieces.ELEMENTS, max(depth, width, 1)), min(depth, width))
    return end_to_end(map(evaluate, pieces_of(rows, step)), [rows * width])


def _shared_terms(spec: Fused) -> set[int]:
    shared, most = set[int](), spec.largest * _SHARED_BELOW
    for number, term in enumerate(spec.terms):
        if term.size < most and term.op != "product" and shared.issuperset(term.args):
            shared.add(number)
    return shared


def _stays_in_its_row(layout: Layout, source_size: int, rows: int) -> bool:
    (extent, stride), *rest = layout.runs()
    reaches = [(n - 1) * step for n, step in ((extent // rows, stride), *rest)]
    first, last = (layout.offset + sum(end(reach, 0) for reach in reaches) for end in (min, max))
    return extent * stride == source_size and first >= 0 and last < source_size // rows


def _independent_rows(spec: Fused, shared: set[int]) -> int:
    """Into how many equal rows the other terms fall, such that no row reads another."""
    terms = [term for number, term in enumerate(spec.terms) if number not in shared]
    if not terms or any(term.op in ("take", "concat", "store_row") or term.parts or not term.size for term in terms):
        return 1
    views = [term for term in terms if term.op == "view"]
    counts = [term.size for term in terms if term.op != "partial_column_sum"]
    counts += [extent for term in views for extent, _ in term.attr.runs()[:1]]
    if (space := spec.space) and any(term.op in (*REDUCTIONS, "partial_column_sum") for term in terms):
        counts.append(space.outer // space.chunks if isinstance(space, RaggedSpace) else space.outer)
    if (rows := math.gcd(*counts)) == 1:
        return 1
    sources = ((term.attr, spec.terms[term.args[0]].size) for term in views if term.args[0] not in shared)
    return rows if all(_stays_in_its_row(*source, rows) for source in sources) else 1


class _RowChunks:
    def __init__(
        self, spec: Fused, inputs: Sequence[np.ndarray], model: ErrorModel, product: Bounded | None, rows: int
    ) -> None:
        self._spec, self._inputs, self._model, self._product, self._rows = spec, inputs, model, product, rows
        self._shared: dict[int, Bounded] = {}
        for number in sorted(_shared_terms(spec)):
            term = spec.terms[number]
            operands = [self._shared[arg] for arg in term.args]
            is_leaf = term.op in LEAVES
            self._shared[number] = leaf(term, inputs, model) if is_leaf else computed(spec, term, operands, model)

    def _elements(self, size: int, row_chunk: slice) -> slice:
        return slice(row_chunk.start * size // self._rows, row_chunk.stop * size // self._rows)

    def _part(self, x: Bounded, row_chunk: slice) -> Bounded:
        return x if x.value.size == 1 else x.moved(lambda flat: flat[self._elements(flat.size, row_chunk)])

    def _restricted(self, row_chunk: slice) -> Fused:
        """The kernel as if it had these rows alone. A view of a shared term still reads all of that."""
        count, space = row_chunk.stop - row_chunk.start, self._spec.space
        space = space and space._replace(outer=space.outer * count // self._rows)

        def restricted(number: int, term: Term) -> Term:
            if space and term.op == "partial_column_sum":
                return term._replace(size=ceil_div(space.outer, term.attr) * space.length)
            if term.op == "view" and number not in self._shared:
                shape, strides = zip(*term.attr.runs(), strict=True)
                each = shape[0] // self._rows
                start = row_chunk.start * each if term.args[0] in self._shared else 0
                term = term._replace(attr=Layout(shape, strides, term.attr.offset).sliced(0, start, count * each, 1))
            return term._replace(size=term.size * count // self._rows)

        return self._spec._replace(terms=tuple(restricted(*pair) for pair in enumerate(self._spec.terms)), space=space)

    def _leaf(self, number: int, term: Term, row_chunk: slice) -> Bounded:
        place = self._elements(self._spec.terms[number].size, row_chunk)
        if term.op == "product":
            assert self._product is not None
            return self._part(self._product, row_chunk)
        if term.op == "iota":
            return loaded(np.arange(place.start, place.stop).astype(term.dtype), self._model)
        if term.op == "load":
            return leaf(term._replace(attr=0), [self._inputs[term.attr][place]], self._model)
        return leaf(term, self._inputs, self._model)

    def evaluate(self, row_chunk: slice) -> list[Bounded]:
        spec, shared = self._restricted(row_chunk), self._shared

        def value_of(number: int, term: Term, operands: list[Bounded]) -> Bounded:
            if number in shared:
                return shared[number]
            if term.op in LEAVES:
                return self._leaf(number, term, row_chunk)
            if term.op != "view":
                pairs = zip(term.args, operands, strict=True)
                operands = [self._part(x, row_chunk) if arg in shared else x for arg, x in pairs]
            return computed(spec, term, operands, self._model)

        values = {n: x for n, x in enumerate(walk(spec, value_of)) if n in spec.outputs}
        return [spread(values[n], spec.terms[n].size) for n in spec.outputs if n not in shared]

    def outputs(self) -> list[Bounded]:
        spec = self._spec
        step = max(1, pieces.ELEMENTS * self._rows // spec.largest)
        step = round_up(step, math.lcm(*(spec.terms[number].attr for number in spec.partial_column_sums)))
        cut = [number for number in spec.outputs if number not in self._shared]
        joined = end_to_end(in_threads(self.evaluate, pieces_of(self._rows, step)), [spec.terms[n].size for n in cut])
        values = self._shared | dict(zip(cut, joined, strict=True))
        return [spread(values[number], spec.terms[number].size) for number in spec.outputs]


def fused_in_row_chunks(
    spec: Fused, inputs: Sequence[np.ndarray], model: ErrorModel, product: Bounded | None = None
) -> list[Bounded]:
    """As `fused_outputs`, which takes a kernel that is small or whose rows read each other."""
    if spec.largest <= pieces.ELEMENTS or (rows := _independent_rows(spec, _shared_terms(spec))) == 1:
        return fused_outputs(spec, inputs, model, product)
    return _RowChunks(spec, inputs, model, product, rows).outputs()
