"""The plan, and how the launches that the passes leave are linked into one."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, ParamSpec, TypeVar

from parigrad.compiler.passes.bounds_checks import BoundsCheck
from parigrad.compiler.passes.describe import Launch, Stored, copying
from parigrad.compiler.passes.memory import ARENA, Address
from parigrad.compiler.pipeline import PASSES, Draft, body_draft, for_loops, run_passes
from parigrad.core.heap import collector_paused
from parigrad.core.modes import Source, modes
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.ir.specs import Call, Spec
from parigrad.library.loop.lowering import REPEAT, Repeated
from parigrad.library.target import Target
from parigrad.ops.indexing import SCATTER, SCATTER_ADD

P = ParamSpec("P")
T = TypeVar("T")

_PLAN_BYTES, _NODE_BYTES, _ITEM_BYTES = 8192, 700, 200  # As measured with tracemalloc.


class Region(NamedTuple):
    address: Address
    nbytes: int


class Step(NamedTuple):
    """One kernel, run once for each set of arguments. The sets are independent of each other.

    A loop is a step too. It runs its `body` so many `times`, and has no kernel of its own.
    """

    spec: Spec
    arguments: tuple[tuple[Region, ...], ...]
    input_count: int  # The rest of each set is written.
    ops: tuple[str, ...]
    source: Source
    on_host: bool
    body: tuple["Step", ...] = ()
    times: int = 1
    lines: tuple[tuple[Source, ...], ...] = ()  # For each set, where each fused term came from.


@dataclasses.dataclass(frozen=True)
class Plan:
    """`outputs` omits updated state, which is written over its input.

    With `bounds_checks`, it ends with their report.
    """

    inputs: tuple[ArrayType, ...]
    outputs: tuple[ArrayType, ...]
    updated: tuple[int, ...]
    steps: tuple[Step, ...]
    arena_bytes: int
    bounds_checks: tuple[BoundsCheck, ...]
    recorded: Draft | None = dataclasses.field(default=None, compare=False, repr=False)  # Before the first pass.


def kernels_of(steps: Sequence[Step]) -> list[Step]:
    """A loop's body counts once."""
    return [kernel for step in steps for kernel in (kernels_of(step.body) if step.body else [step])]


def plan_bytes(plan: Plan) -> int:
    """Roughly what a plan holds on the host, with the structure by which a cache finds it. Kernels are not counted."""
    kernels = kernels_of(plan.steps)
    nodes = len(plan.recorded.graph.nodes()) if plan.recorded else 0
    terms = sum(len(lines) for step in kernels for lines in step.lines)
    arguments = sum(len(regions) for step in kernels for regions in step.arguments)
    return _PLAN_BYTES + nodes * _NODE_BYTES + (terms + arguments) * _ITEM_BYTES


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
def make_plan(graph: ClosedGraph, updates: Mapping[int, int], target: Target) -> Plan:
    """`updates` maps the number of an output to that of the input, of the same type, that it replaces."""
    recorded = Draft(graph, updates, target)
    return link(run_passes(recorded, PASSES), recorded)


def link(draft: Draft, recorded: Draft | None = None) -> Plan:
    """Gives each launch its addresses, and plans the bodies of loops."""
    assert draft.steps is not None and draft.addresses is not None
    placed, loop_bytes = [], 0
    for step in (_step(launches, draft.addresses) for launches in draft.steps):
        if isinstance(step.spec, Call) and step.spec.op == REPEAT.name:
            repeated: Repeated = step.spec.attr("repeated")
            body = link(run_passes(body_draft(repeated, draft.target), for_loops(PASSES)))
            placed += _loop_steps(step, body, repeated.times, draft.arena_bytes)
            loop_bytes = max(loop_bytes, body.arena_bytes)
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


def _loop_steps(call: Step, body: Plan, times: int, free_offset: int) -> list[Step]:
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
    return [*starts, call._replace(ops=("scan",), body=tuple(map(relocated, body.steps)), times=times)]


def _step(launches: list[Launch], addresses: dict[Stored, Address]) -> Step:
    first = launches[0]

    def region(stored: Stored, skipped: int | None) -> Region:
        slot, offset = addresses[stored]
        return Region(Address(slot, offset + (skipped or 0)), stored.type.nbytes - (skipped or 0))

    arguments = tuple(
        tuple(itertools.starmap(region, itertools.zip_longest((*launch.inputs, *launch.outputs), launch.offsets)))
        for launch in launches
    )
    lines = tuple(launch.lines for launch in launches)
    spec = first.spec
    if isinstance(spec, Call) and spec.op in (SCATTER.name, SCATTER_ADD.name):
        base, *_, result = arguments[0]
        if base.address == result.address:  # The kernel then leaves alone all that it does not change.
            spec = spec._replace(attrs=(*spec.attrs, ("in_place", True)))
    return Step(spec, arguments, len(first.inputs), first.ops, first.source, first.on_host, lines=lines)
