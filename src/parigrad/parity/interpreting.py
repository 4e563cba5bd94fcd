"""Runs a plan on the references alone, as it is linked or as it stands after some of the passes."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from parigrad.bounds.bounded import ErrorModel, in_float64
from parigrad.compiler.passes.describe import Launch, Stored
from parigrad.compiler.pipeline import Draft, Pass, body_draft, for_loops
from parigrad.compiler.plan import Plan, Step, first_fault
from parigrad.core.dtypes import complex128, float64, int32, is_complex
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.op import Node
from parigrad.ir.specs import Call
from parigrad.library.loop.lowering import REPEAT, Repeated
from parigrad.parity.mirror import Mirror
from parigrad.parity.reference import expected
from parigrad.parity.reference.graphs import Arrays, Interpreter, body_of, held_dtype, run_repeated
from parigrad.parity.reference.noise import Noise
from parigrad.parity.stepping import PlacedArray, fused_part, reads_of, whole_place, writes_of


class Interpreted(NamedTuple):
    """`outputs` are flat and real, in the order of the recorded graph's, and so include new state."""

    outputs: Arrays
    has_bad_index: bool | None  # `None` if it was met inside a loop, whose dead work a plan may drop.


def applied(draft: Draft, passes: Sequence[Pass]) -> Draft:
    for each in passes:
        draft = each.apply(draft)
    return draft


def _outcome(draft: Draft, outputs: Arrays, has_bad_index: bool | None = False) -> Interpreted:
    flat = [np.ascontiguousarray(x).view(float64).ravel() if x.dtype is complex128 else x.ravel() for x in outputs]
    if draft.bounds_checks:
        has_bad_index = first_fault(draft.bounds_checks, flat.pop().tolist()) is not None
    return Interpreted(flat, has_bad_index)


def run_draft(
    draft: Draft, passes: Sequence[Pass], inputs: Arrays, model: ErrorModel, noise: Noise | None = None
) -> Interpreted:
    """`passes` are those that it has been through, which the bodies of its loops then go through as well.

    Fusion only groups the nodes of the graph, and the verifier answers for that.
    """
    if draft.steps is not None:
        return _outcome(draft, _LaunchInterpreter(passes, model).run(draft, inputs))

    def prepare(loop: Node) -> ClosedGraph:
        if loop.op is REPEAT:
            return applied(body_draft(loop.attrs["repeated"], draft.target), for_loops(passes)).graph
        return applied(Draft(body_of(loop), {}, draft.target), for_loops(passes)).graph

    pairs = zip(map(in_float64, inputs), draft.graph.inputs, strict=True)
    interpreter = Interpreter(model, prepare, noise)
    outputs = interpreter.run(draft.graph, [x.view(complex128) if is_complex(n.dtype) else x for x, n in pairs])
    if any(each.name == "bounds_checks" for each in passes):  # From then on, only their report counts.
        return _outcome(draft, outputs)
    if interpreter.has_bad_index:  # Such a step leaves its state as it was.
        outputs = [in_float64(inputs[draft.updates[n]]) if n in draft.updates else x for n, x in enumerate(outputs)]
    is_unknown = interpreter.has_bad_index_in_loop and not interpreter.has_bad_index
    return _outcome(draft, outputs, None if is_unknown else interpreter.has_bad_index)


class _LaunchInterpreter:
    """Runs launches on arrays that are found by their address, or by their node until they have one."""

    def __init__(self, passes: Sequence[Pass], model: ErrorModel) -> None:
        self._passes, self._model = for_loops(passes), model
        self._bodies: dict[Repeated, Draft] = {}

    def run(self, draft: Draft, inputs: Arrays) -> Arrays:
        def key(stored: Stored) -> Hashable:
            return stored if draft.addresses is None else draft.addresses[stored]

        def read(stored: Stored) -> np.ndarray:
            return memory[key(stored)] if stored.type.nbytes else np.empty(0, held_dtype(stored.type.dtype))

        steps, outputs = draft.steps or [], draft.outputs
        if draft.addresses is not None:
            outputs = [draft.inputs[draft.updates[n]] if n in draft.updates else x for n, x in enumerate(outputs)]
        memory = {key(stored): values.ravel() for stored, values in zip(draft.inputs, inputs, strict=True)}
        last_read = {key(stored): step for step in steps for launch in step for stored in launch.inputs}
        last_read |= dict.fromkeys(map(key, outputs), [])
        for step in steps:  # Its launches run together, and all take the first one's kernel.
            made = [self._launch(draft, x._replace(spec=step[0].spec), [*map(read, x.inputs)]) for x in step]
            for name in {key(stored) for launch in step for stored in launch.inputs}:
                if last_read[name] is step:
                    memory.pop(name, None)
            for launch, results in zip(step, made, strict=True):
                memory.update(zip(map(key, launch.outputs), map(np.ravel, results), strict=True))
        return [*map(read, outputs)]

    def _launch(self, draft: Draft, launch: Launch, inputs: Arrays) -> Arrays:
        spec = launch.spec
        if isinstance(spec, Call) and spec.op == REPEAT.name:
            if (repeated := spec.attr("repeated")) not in self._bodies:
                self._bodies[repeated] = applied(body_draft(repeated, draft.target), self._passes)
            return run_repeated(repeated, inputs, lambda given: self.run(self._bodies[repeated], given))
        fused, first = fused_part(spec), len(spec.operands) if isinstance(spec, Call) else 0
        for term in fused.terms if fused else ():
            if term.op == "element":
                place = first + term.attr
                inputs[place] = inputs[place][launch.offsets[place] // term.dtype.itemsize :][:1]
        return [x.value for x in expected(spec, inputs, self._model, launch.on_host)]


def run_plan(plan: Plan, inputs: Arrays, model: ErrorModel) -> Interpreted:
    """On a mirror of its memory, in which what was never written, or was written over in part, is NaN or zero."""
    memory = Mirror[None]()
    for slot, (values, array_type) in enumerate(zip(inputs, plan.inputs, strict=True)):
        memory.put(whole_place(slot, array_type), values, None)

    def read(place: PlacedArray) -> np.ndarray:
        unwritten = np.array(np.nan if (dtype := held_dtype(place.dtype)) is float64 else 0, dtype)
        return in_float64(memory.get(place, np.broadcast_to(unwritten, place.size)))

    def run(steps: Sequence[Step]) -> None:
        for step in steps:
            if step.body:
                for _ in step.rounds(lambda guard: read(PlacedArray(guard, 1, int32))[0]):
                    run(step.body)
                continue
            operands = [[*map(read, reads_of(step.spec, regions))] for regions in step.arguments]
            for regions, given in zip(step.arguments, operands, strict=True):
                results = expected(step.spec, given, model, step.on_host)
                for place, result in zip(writes_of(step, regions, given), results, strict=True):
                    memory.put(place, result.value, None)

    run(plan.steps)
    assert plan.recorded is not None
    updates, fresh = plan.recorded.updates, iter(enumerate(plan.outputs, len(plan.inputs)))
    numbers = range(len(plan.outputs) + len(updates))
    slots = [(updates[n], plan.inputs[updates[n]]) if n in updates else next(fresh) for n in numbers]
    return _outcome(
        Draft(*plan.recorded, bounds_checks=plan.bounds_checks), [read(whole_place(*slot)) for slot in slots]
    )
