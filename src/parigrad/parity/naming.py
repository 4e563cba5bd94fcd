"""Names the ops behind a fault, and the user's line."""

from collections.abc import Collection
from typing import NamedTuple

from parigrad.compiler.plan import Step
from parigrad.core.modes import Source
from parigrad.core.sources import with_part
from parigrad.ir.specs import Call, Fused, Spec
from parigrad.parity.findings import Evidence, Fault, Kind
from parigrad.parity.reference.fused import LEAVES
from parigrad.parity.reference.registered import public_name
from parigrad.parity.stepping import Visit, fused_part


def behind(fused: Fused, last: int, cut: Collection[int] = ()) -> list[int]:
    """The terms that `last` needs, in order, going no further back than those in `cut`."""
    needed = {last}
    for number in range(last, -1, -1):
        if number in needed and number not in cut:
            needed.update(fused.terms[number].args)
    return sorted(needed)


def is_op(fused: Fused, number: int) -> bool:
    """Whether the term does work of its own."""
    return fused.terms[number].op == "product" or fused.terms[number].op not in (*LEAVES, "view")


def op_names(spec: Spec, numbers: Collection[int] | None = None) -> tuple[str, ...]:
    """Of these terms, or else of the whole kernel."""
    call, fused = public_name(spec) if isinstance(spec, Call) else "", fused_part(spec)
    if fused is None:
        return (call,)
    chosen = [n for n in (range(len(fused.terms)) if numbers is None else numbers) if is_op(fused, n)]
    return tuple({"product": call, "partial_column_sum": "sum"}.get(op := fused.terms[n].op, op) for n in chosen) or (
        "copy",
    )


def line_of(step: Step) -> Source:
    """That of its last op that has one. The compiler's own copies have none."""
    terms = step.lines[0] if step.lines else ()
    return next((source for source in (step.source, *reversed(terms)) if any(with_part(source)[1:])), step.source)


class Culprit(NamedTuple):
    """Some terms of a kernel, of which the last is to blame. There are none if the kernel fuses nothing."""

    terms: list[int]
    evidence: Evidence


def evidence_of(visit: Visit) -> Evidence:
    return Evidence(visit.step.spec, visit.inputs, visit.step.on_host)


def fault_at(kind: Kind, visit: Visit, culprit: Culprit, detail: str) -> Fault:
    ops = op_names(visit.step.spec, culprit.terms)
    source = visit.lines[culprit.terms[-1]] if visit.lines and culprit.terms else visit.step.source
    file, line, part = with_part(source)
    return Fault(kind, ops[-1], file, line, visit.kernel, ops, detail, culprit.evidence, part)
