"""Finds whether the compiler changed what a program computes, in which pass, and at which of the user's lines."""

import bisect
from collections.abc import Callable, Sequence

import numpy as np

from parigrad.bounds.bounded import ErrorModel
from parigrad.compiler.lower import link
from parigrad.compiler.pipeline import PASSES, UP_TO_PATTERNS, Draft, Pass, body_draft, for_loops
from parigrad.compiler.plan import Plan, Recorded, kernels_of
from parigrad.compiler.verifier import MalformedError, run_verified
from parigrad.core.modes import using_mode
from parigrad.core.sources import with_part
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ancestors
from parigrad.graph.op import Node
from parigrad.library.loop.lowering import REPEAT
from parigrad.ops.indexing import CHECK_INDEX
from parigrad.ops.sources import RESULT
from parigrad.parity.differences import Difference, Expectation, models_for
from parigrad.parity.findings import Fault, RecordedGraph
from parigrad.parity.interpreting import Interpreted, applied, run_draft, run_plan
from parigrad.parity.reference.graphs import Arrays

_PAIRS_TO_ACCUSE, _PAIRS_TO_LOCATE = 4, 1  # Of noisy runs that must fail to explain a difference.
_LINK = "link"  # What follows the last pass.


def find_miscompilation(plan: Plan, inputs: Arrays) -> Fault | None:
    """`inputs` are flat and real. No device takes part: each kernel answers to its own reference later."""
    assert plan.recorded is not None
    recorded = Draft(*plan.recorded)
    with np.errstate(all="ignore"), using_mode("source", ("<plan>", 0)), using_mode("exact", False):
        try:
            _verify(recorded, PASSES)
        except MalformedError as error:
            detail = f"The pass '{error.pass_name}' breaks a rule of the compiler: {error.node!r} {error.reason}."
            return _fault(plan, inputs, error.node, detail)
        # A pattern may leave out roundings, so it answers to float64 alone. Later passes answer to what it made.
        simplified = applied(recorded, UP_TO_PATTERNS[:-1])
        if (rewritten := applied(simplified, UP_TO_PATTERNS[-1:])) is not simplified:
            search = _Search(plan, recorded, inputs, ErrorModel("precise"), only_patterns=True)
            if (fault := search.fault()) is not None:
                return fault
            recorded = rewritten
        for model in models_for(recorded):
            if (fault := _Search(plan, recorded, inputs, model).fault()) is not None:
                return fault
    return None


def _verify(draft: Draft, passes: Sequence[Pass]) -> None:
    for each in passes:
        draft = run_verified(each, draft)
    for node in draft.graph.nodes():
        if node.op is REPEAT:
            _verify(body_draft(node.attrs["repeated"], draft.target), for_loops(passes))


def _fault(plan: Plan, inputs: Arrays, node: Node, detail: str) -> Fault:
    assert plan.recorded is not None
    node = node.inputs[0] if node.op is RESULT else node
    lines = [{step.source, *(line for each in step.lines for line in each)} for step in kernels_of(plan.steps)]
    kernel = next((number for number, own in enumerate(lines) if node.source in own), len(lines) - 1)
    op = node.attrs.get("how", node.op.name)
    evidence = RecordedGraph(plan.recorded.graph, dict(plan.recorded.updates), inputs)
    file, line, part = with_part(node.source)
    return Fault("miscompiled", op, file, line, kernel, (op,), detail, evidence, part)


def _differs(expectation: Expectation, run: Callable[[], Interpreted]) -> Difference | None:
    try:
        found = run()
    except IndexError as error:  # The recorded graph has run, so the compiler made this index.
        return Difference(None, f"a kernel goes astray ({error})")
    return expectation.difference(found)


class _Search:
    def __init__(
        self, plan: Plan, recorded: Draft, inputs: Arrays, model: ErrorModel, only_patterns: bool = False
    ) -> None:
        self._only_patterns = only_patterns
        self._plan, self._recorded, self._inputs, self._model = plan, recorded, inputs, model

    def fault(self) -> Fault | None:
        recorded = self._recorded
        expectation = Expectation(recorded, self._inputs, self._model, _PAIRS_TO_ACCUSE, self._only_patterns)
        if self._only_patterns:
            difference = _differs(expectation, lambda: self._run(recorded, len(UP_TO_PATTERNS) - 1))
        else:
            difference = _differs(expectation, lambda: run_plan(self._plan, self._inputs, self._model))
        if difference is None:
            return None

        def is_wrong_after(number: int) -> bool:
            return _differs(expectation, lambda: self._run(recorded, number)) is not None

        guilty = bisect.bisect_left(
            range(len(UP_TO_PATTERNS if self._only_patterns else PASSES)), True, key=is_wrong_after
        )
        name, number = PASSES[guilty].name if guilty < len(PASSES) else _LINK, difference.output
        if number is None:
            what, checks = "the indices", [x for x in recorded.graph.nodes() if x.op is CHECK_INDEX]
            node = next((x for x in checks if self._is_wrong_alone(x, guilty)), recorded.graph.outputs[0])
        else:
            what, node = "updated state" if number in recorded.updates else "a result", recorded.graph.outputs[number]
        detail = f"The pass '{name}' changes {what}: {difference.detail}."
        return _fault(self._plan, self._inputs, self._first_wrong(node, guilty), detail)

    def _run(self, draft: Draft, last: int) -> Interpreted:
        """As it stands after the pass with this number."""
        passes = PASSES[: last + 1]
        if last < len(PASSES):
            return run_draft(applied(draft, passes), passes, self._inputs, self._model)
        return run_plan(link(applied(draft, passes), Recorded(*draft[:3])), self._inputs, self._model)

    def _is_wrong_alone(self, node: Node, last: int) -> bool:
        part = Draft(ClosedGraph(self._recorded.graph.inputs, [node]), {}, self._recorded.target)
        expectation = Expectation(part, self._inputs, self._model, _PAIRS_TO_LOCATE, self._only_patterns)
        return _differs(expectation, lambda: self._run(part, last)) is not None

    def _first_wrong(self, wrong: Node, last: int) -> Node:
        """Bisects the nodes behind a wrong one, each compiled as the only result."""
        suspects = [x for x in ancestors([wrong]) if x is wrong or (x.inputs and not x.results)]
        while len(suspects) > 1:
            middle = suspects[len(suspects) // 2 - 1]
            behind, is_wrong = set(ancestors([middle])), self._is_wrong_alone(middle, last)
            suspects = [x for x in suspects if (x in behind) == is_wrong]
        return suspects[0]
