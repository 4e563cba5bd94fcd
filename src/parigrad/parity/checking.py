"""Checks a plan: for passes that changed it, then for wrong kernels, then for NaN and infinity, then for drift."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.backends import available, backend_for
from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Backend
from parigrad.compiler.lower import lower
from parigrad.compiler.plan import Plan, Step, first_fault, kernels_of
from parigrad.core.dtypes import as_dtype
from parigrad.core.errors import IndexingError
from parigrad.core.sources import with_part
from parigrad.ir.specs import Call, Spec
from parigrad.parity.comparison import Comparison, comparable, compare, model_of
from parigrad.parity.drift import Shadow
from parigrad.parity.findings import Evidence, Fault, KernelCheck, RecordedGraph
from parigrad.parity.minimization import minimized, unminimized
from parigrad.parity.miscompilation import find_miscompilation
from parigrad.parity.naming import fault_at, line_of, op_names
from parigrad.parity.nonfinite import first_nonfinite, is_nonfinite
from parigrad.parity.reference import expected
from parigrad.parity.report import Report
from parigrad.parity.stepping import SteppedRun, Visit, fused_part, output_types, plan_of_one, values_of
from parigrad.runtime.collectives import collective_of

_OVERRUN = Comparison(0, math.inf, 0, "It writes past the end of an output.")
_MAX_WITH_EVIDENCE = 4  # Each holds its kernel's inputs.


class _Judge:
    def __init__(self, run: SteppedRun, backend: Backend, shadow: Shadow) -> None:
        self._run, self._backend, self._shadow, self._model = run, backend, shadow, model_of(backend)
        self.figures = np.zeros((len(run.kernels), 4))  # Error, share of the bound, undecided share, and drift.
        self.faults: dict[int, Fault] = {}

    def judge(self, visit: Visit) -> None:
        step = visit.step
        actual = comparable(step.spec, visit.outputs)
        wanted = expected(step.spec, visit.inputs, self._model, step.on_host)
        found = [compare(*pair) for pair in zip(actual, wanted, strict=True)]
        if visit.has_overrun and not any(x.is_wrong for x in found):
            found[-1] = _OVERRUN
        if wrong := [number for number, x in enumerate(found) if x.is_wrong]:
            self._note_fault(visit, wrong, found)
            for number in range(len(wanted)):  # Later kernels must not meet stray indices, or be judged on NaN.
                place = visit.writes[number]
                with np.errstate(all="ignore"):
                    self._run.write(place, wanted[number].value.astype(place.dtype))
        del wanted
        figures = [*np.max([x[:3] for x in found], 0), self._shadow.follow(visit, actual)]
        self.figures[visit.kernel] = np.maximum(self.figures[visit.kernel], figures)

    def _note_fault(self, visit: Visit, wrong: list[int], found: list[Comparison]) -> None:
        if visit.kernel in self.faults:
            return
        fused = fused_part(visit.step.spec)
        output = wrong[0] if fused is None else min(wrong, key=fused.outputs.__getitem__)
        culprit = unminimized(visit, output) if self.faults else minimized(visit, output, self._backend)
        fault = fault_at("wrong", visit, culprit, found[output].detail)
        is_kept = len(self.faults) < _MAX_WITH_EVIDENCE
        self.faults[visit.kernel] = fault if is_kept else dataclasses.replace(fault, evidence=None)

    def kernels(self) -> list[KernelCheck]:
        codes: dict[Spec, str] = {}
        checks = []
        for step, (error, share, undecided, drift) in zip(self._run.kernels, self.figures.tolist(), strict=True):
            if step.spec not in codes:
                codes[step.spec] = "# NumPy, on the host" if step.on_host else self._backend.source(step)
            figures: dict[str, Any] = {"error": error, "share_of_bound": share, "drift": drift, "undecided": undecided}
            checks.append(dataclasses.replace(_listed(step), **figures, code=codes[step.spec], has_run=True))
        return checks


def _listed(step: Step) -> KernelCheck:
    file, line, part = with_part(line_of(step))
    return KernelCheck(op_names(step.spec), file, line, _outputs(step), 0, 0, 0, "# Not run.", has_run=False, part=part)


def _outputs(step: Step) -> str:
    spec = step.spec
    types = spec.results if isinstance(spec, Call) and spec.epilogue is None else output_types(spec)
    return ", ".join(map(str, types)) + (f", {len(step.arguments)} times" if len(step.arguments) > 1 else "")


def _check(
    start: Callable[[], SteppedRun], backend: Backend, precise: Sequence[np.ndarray] | None = None, raises: bool = False
) -> Report:
    """Tracing a NaN or a drift to its cause takes a second run, so that the first need keep nothing for it."""
    run, model = start(), model_of(backend)
    judge = _Judge(run, backend, shadow := Shadow(run, model, precise))
    for visit in run.visits():
        judge.judge(visit)
    kernels, faults = judge.kernels(), list(judge.faults.values())
    if faults:
        return Report(backend.device, kernels, faults)
    if (
        raises
        and run.plan.bounds_checks
        and (message := first_fault(run.plan.bounds_checks, run.bounds_check_report()))
    ):
        raise IndexingError(message)
    has_nonfinite = any(is_nonfinite(run.read(place)).any() for place in (*run.results(), *run.state()))
    far_off = shadow.first_far_off(start)
    del run, judge, shadow
    fault = first_nonfinite(start(), model) if has_nonfinite else None
    if fault is None and far_off is not None:
        fault = Shadow(start(), model, precise).blame(*far_off)
    return Report(backend.device, kernels, [] if fault is None else [fault])


def check_plan(plan: Plan, backend: Backend, inputs: Sequence[Buffer | np.ndarray], raises: bool = False) -> Report:
    """It changes no input. With `raises`, an index out of range is an error, as in a real run."""
    found = None
    if not any(map(collective_of, plan.steps)):  # Running those is refused, with the reason.
        found = find_miscompilation(plan, values_of(plan, backend, inputs))
    if found is None:
        return _check(lambda: SteppedRun(plan, backend, inputs), backend, raises=raises)
    return Report(backend.device, [*map(_listed, kernels_of(plan.steps))], [found])  # They could stray if they ran.


def check_recording(recording: RecordedGraph, device: str) -> Report:
    """Compiles the graph anew, and runs it on the inputs that it had."""
    inputs, backend = [x.view(as_dtype(x.dtype)) for x in recording.inputs], backend_for(available(device))
    return check_plan(lower(recording.graph, backend.target, recording.updates), backend, inputs)


def check_kernel(evidence: Evidence, device: str) -> Report:
    """Generates the kernel anew, and runs it on the inputs that it had."""
    inputs, backend = [x.view(as_dtype(x.dtype)) for x in evidence.inputs], backend_for(available(device))
    plan = plan_of_one(evidence.spec, inputs, evidence.on_host)
    return _check(lambda: SteppedRun(plan, backend, inputs), backend, evidence.precise)
