"""`lower`: runs the passes on a graph, and links the launches that they leave into a plan."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from parigrad.compiler.passes.describe import Launch, Stored, copying
from parigrad.compiler.pipeline import PASSES, Draft, body_draft, for_loops, run_passes
from parigrad.compiler.plan import ARENA, Address, Plan, Recorded, Region, Step
from parigrad.core.heap import collector_paused
from parigrad.core.modes import modes
from parigrad.core.sizes import maximum
from parigrad.graph.closed import ClosedGraph
from parigrad.ir.specs import Call
from parigrad.library.loop.lowering import REPEAT, STORE_ROW, Repeated, stored_type
from parigrad.library.target import Target

P = ParamSpec("P")
T = TypeVar("T")


def _planning(make: Callable[P, T]) -> Callable[P, T]:
    """Gives the nodes that belong to no line of the user's a source, which spares the search for one."""

    @collector_paused
    @functools.wraps(make)
    def paused(*args: P.args, **kwargs: P.kwargs) -> T:
        previous = modes.source, modes.exact
        try:  # Not a context manager, whose exit Ctrl-C can skip.
            modes.source, modes.exact = ("<plan>", 0), False
            return make(*args, **kwargs)
        finally:
            modes.source, modes.exact = previous

    return paused


@_planning
def lower(graph: ClosedGraph, target: Target, updates: Mapping[int, int] | None = None) -> Plan:
    """It needs no device. `updates` maps the number of an output to that of the input that it overwrites."""
    recorded = Recorded(graph, updates or {}, target)
    return link(run_passes(Draft(*recorded), PASSES), recorded)


def link(draft: Draft, recorded: Recorded | None = None) -> Plan:
    """Gives each launch its addresses, and plans the bodies of loops."""
    assert draft.steps is not None and draft.addresses is not None
    placed, loop_bytes = [], 0
    for step in (_step(launches, draft.addresses) for launches in draft.steps):
        if isinstance(step.spec, Call) and step.spec.op == REPEAT.name:
            repeated: Repeated = step.spec.attr("repeated")
            body = link(run_passes(body_draft(repeated, draft.target), for_loops(PASSES)))
            placed += _loop_steps(step, body, repeated, draft.arena_bytes)
            loop_bytes = maximum(loop_bytes, body.arena_bytes)
        else:
            placed.append(step)
    return Plan(
        tuple(node.type for node in draft.graph.inputs),
        tuple(draft.results),
        tuple(draft.updates.values()),
        tuple(placed),
        draft.arena_bytes + loop_bytes,
        tuple(draft.bounds_checks),
        recorded,
    )


def _loop_steps(call: Step, body: Plan, repeated: Repeated, free_offset: int) -> list[Step]:
    """Copies the first carries into place, then repeats the body there, with its arena above the plan's own."""
    inputs, outputs = call.arguments[0][: call.input_count], call.arguments[0][call.input_count :]
    carries = len(body.updated)
    homes = [region.address for region in (*outputs[:carries], *inputs[carries:], *outputs[carries:])]

    def moved(region: Region) -> Region:
        slot, offset = region.address
        home = Address(ARENA, free_offset) if slot == ARENA else homes[slot]
        return Region(Address(home.slot, home.offset + offset), region.nbytes)

    def relocated(step: Step) -> Step:
        arguments = tuple(tuple(map(moved, regions)) for regions in step.arguments)
        return step._replace(arguments=arguments, body=tuple(map(relocated, step.body)))

    starts = [
        Step(copying(array_type), (pair,), 1, ("copy",), call.source, False)
        for array_type, pair in zip(body.inputs[:carries], zip(inputs, outputs, strict=False), strict=False)
    ]
    assert isinstance(call.spec, Call)
    spec = call.spec._replace(attrs=())  # They hold the body's graph, and a plan is plain data.
    name = "scan" if not repeated.guarded else "while_loop" if repeated.times > 1 else "cond"
    steps = tuple(map(relocated, body.steps))
    return [*starts, call._replace(spec=spec, ops=(name,), body=steps, times=repeated.times, guarded=repeated.guarded)]


def _step(launches: list[Launch], addresses: dict[Stored, Address]) -> Step:
    first = launches[0]

    def region(stored: Stored, skipped: int | None) -> Region:
        slot, offset = addresses[stored]
        nbytes = (stored_type(stored.node) if stored.node.op is STORE_ROW else stored.type).nbytes
        return Region(Address(slot, offset + (skipped or 0)), nbytes - (skipped or 0))

    arguments = tuple(
        tuple(itertools.starmap(region, itertools.zip_longest((*launch.inputs, *launch.outputs), launch.offsets)))
        for launch in launches
    )
    lines = tuple(launch.lines for launch in launches)
    spec = first.spec
    if isinstance(spec, Call) and spec.epilogue is None and first.replaceable:
        base, *_, result = arguments[0]
        if base.address == result.address:  # The kernel then leaves alone all that it does not change.
            spec = spec._replace(attrs=(*spec.attrs, ("in_place", True)))
    return Step(spec, arguments, len(first.inputs), first.ops, first.source, first.on_host, lines=lines)
