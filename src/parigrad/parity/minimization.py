"""Narrows a wrong fused kernel to the fewest ops that are still wrong in a kernel of their own."""

from collections.abc import Collection

import numpy as np

from parigrad.backends.base import Backend
from parigrad.core.errors import Error
from parigrad.ir.specs import REDUCTIONS, Call, Fused, Spec, Term
from parigrad.parity.comparison import comparable, compare, model_of
from parigrad.parity.findings import Evidence
from parigrad.parity.naming import Culprit, behind, evidence_of, is_op
from parigrad.parity.reference import expected, term_values_of
from parigrad.parity.reference.fused import whole
from parigrad.parity.stepping import SteppedRun, Visit, fused_part, plan_of_one


def unminimized(visit: Visit, output: int) -> Culprit:
    fused = fused_part(visit.step.spec)
    return Culprit([] if fused is None else behind(fused, fused.outputs[output]), evidence_of(visit))


class _Trials:
    def __init__(self, visit: Visit, fused: Fused, backend: Backend) -> None:
        self.visit, self.fused, self.backend, self.model = visit, fused, backend, model_of(backend)
        self.first = len(visit.inputs) - len(fused.input_dtypes)  # The inputs before it are a matmul's operands.

    def _values(self, numbers: Collection[int]) -> dict[int, np.ndarray]:
        """What these terms should be."""
        values = term_values_of(self.visit.step.spec, self.visit.inputs, self.model._replace(mode="rounded"))
        terms, wanted = self.fused.terms, zip(range(max(numbers, default=-1) + 1), values, strict=False)
        return {n: whole(x.value, terms[n].size).astype(terms[n].dtype) for n, x in wanted if n in numbers}

    def part(self, last: int, cut: Collection[int]) -> Culprit:
        """A kernel that gives `last`, and reads the terms in `cut` from memory."""
        call, kept, given = self.visit.step.spec, behind(self.fused, last, cut), self._values(cut)
        terms, inputs = [], []
        for number in kept:
            term = self.fused.terms[number]
            if number in cut or term.op in ("load", "element"):
                inputs.append(given[number] if number in cut else self.visit.inputs[self.first + term.attr])
                term = Term("load" if number in cut else term.op, (), term.dtype, term.size, len(inputs) - 1)
            terms.append(term._replace(args=tuple(map(kept.index, term.args))))
        fused = self.fused._replace(terms=tuple(terms), outputs=(len(terms) - 1,))
        spec: Spec = fused
        if any(term.op == "product" for term in terms):
            assert isinstance(call, Call)
            spec, inputs = call._replace(epilogue=fused), [*self.visit.inputs[: self.first], *inputs]
        elif not any(term.op in (*REDUCTIONS, "partial_column_sum") for term in terms):
            spec = fused._replace(size=terms[-1].walked_size, space=None)
        return Culprit([number for number in kept if number not in cut], Evidence(spec, inputs))

    def is_wrong(self, culprit: Culprit) -> bool:
        spec, inputs, *_ = culprit.evidence
        try:
            (visit,) = SteppedRun(plan_of_one(spec, inputs, False), self.backend, inputs).visits()
        except Error:  # Cut from its kernel, it may have more arguments than the device binds.
            return False
        (actual,), (wanted,) = comparable(spec, visit.outputs), expected(spec, inputs, self.model)
        return compare(actual, wanted).is_wrong

    def wrong_before(self, number: int) -> int | None:
        return next((n for n in self.ops_before(number) if self.is_wrong(self.part(n, ()))), None)

    def ops_before(self, number: int) -> list[int]:
        """The nearest ones, past any views."""
        args = self.fused.terms[number].args
        return sorted({n for arg in args for n in ([arg] if is_op(self.fused, arg) else self.ops_before(arg))})


def minimized(visit: Visit, output: int, backend: Backend) -> Culprit:
    """It drops ops from the end for as long as the rest is wrong, and then as many as it can from the start."""
    fused = fused_part(visit.step.spec)
    if fused is None or sum(is_op(fused, number) for number in range(len(fused.terms))) < 2:
        return unminimized(visit, output)
    trials, last = _Trials(visit, fused, backend), fused.outputs[output]
    if not trials.is_wrong(trials.part(last, ())):
        return unminimized(visit, output)
    while (earlier := trials.wrong_before(last)) is not None:
        last = earlier
    kept = {last}
    while cut := {n for number in kept for n in trials.ops_before(number)} - kept:
        if trials.is_wrong(culprit := trials.part(last, cut)):
            return culprit
        kept.add(max(cut))
    return trials.part(last, ())
