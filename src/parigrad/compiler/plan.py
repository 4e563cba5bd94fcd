"""The plan, and the passes that make it."""

import dataclasses
import functools
import gc
import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, ParamSpec, TypeVar

from parigrad.compiler.bands import stage_column_sums
from parigrad.compiler.batch import batch
from parigrad.compiler.describe import Launch, Stored, describe
from parigrad.compiler.fuse import fuse
from parigrad.compiler.graph import Graph
from parigrad.compiler.guards import Guard, add_guards
from parigrad.compiler.joined import join_attention_gradients
from parigrad.compiler.legalize import legalize
from parigrad.compiler.loops import prune_loops
from parigrad.compiler.losses import join_losses
from parigrad.compiler.memory import ARENA, Address, blocked_updates, place
from parigrad.compiler.overlap import await_exchanges, hoist_exchanges
from parigrad.compiler.simplify import simplify
from parigrad.compiler.stages.loop import REPEAT, Repeated
from parigrad.compiler.target import Target
from parigrad.core.modes import Source, modes, using_mode
from parigrad.core.node import ArrayType
from parigrad.kernels.specs import Call, Fused, Spec, Term
from parigrad.ops.elementwise import COPY
from parigrad.ops.indexing import SCATTER, SCATTER_ADD
from parigrad.ops.registry import Node
from parigrad.ops.sources import placeholder

P = ParamSpec("P")
T = TypeVar("T")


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
    """`outputs` omits updated state, which is written over its input. With `guards`, it ends with their report."""

    inputs: tuple[ArrayType, ...]
    outputs: tuple[ArrayType, ...]
    updated: tuple[int, ...]
    steps: tuple[Step, ...]
    arena_bytes: int
    guards: tuple[Guard, ...]


def _planning(make: Callable[P, T]) -> Callable[P, T]:
    """Pauses the cycle collector, which would walk a large graph again and again while it grows."""

    @functools.wraps(make)
    def paused(*args: P.args, **kwargs: P.kwargs) -> T:
        source, collects = modes.source, gc.isenabled()
        try:  # Not a context manager, whose exit Ctrl-C can skip.
            modes.source = "<plan>", 0
            if collects:
                gc.disable()
            return make(*args, **kwargs)
        finally:
            modes.source = source
            if collects:
                gc.enable()

    return paused


@_planning
def make_plan(graph: Graph, updates: Mapping[int, int], target: Target) -> Plan:
    """`updates` maps the number of an output to that of the input, of the same type, that it replaces."""
    graph, guards = add_guards(hoist_exchanges(join_losses(simplify(prune_loops(graph)), target)))
    types = [node.type for number, node in enumerate(graph.outputs) if number not in updates]
    return _schedule(_with_loops_in_arena(legalize(graph, target)), types, updates, guards, target)


def _schedule(
    graph: Graph, types: list[ArrayType], updates: Mapping[int, int], guards: list[Guard], target: Target
) -> Plan:
    graph = stage_column_sums(join_attention_gradients(graph, target), target)
    launches = describe(graph, fuse(graph, target), target.matmul_epilogues)
    outputs = [Stored.of(node) for node in graph.outputs]
    launches = await_exchanges(launches, {*map(Stored, graph.inputs), *outputs})
    replaces = {outputs[new]: Stored(graph.inputs[old]) for new, old in updates.items()}
    steps = batch(launches, replaces)
    blocked = blocked_updates(steps, replaces)
    copies = [_copy(stored) for stored in replaces if stored in blocked]
    replaces.update({copy.outputs[0]: replaces.pop(copy.inputs[0]) for copy in copies})
    steps += batch(copies, {})
    fresh = [stored for number, stored in enumerate(outputs) if number not in updates]
    fixed = {stored: Address(slot) for slot, stored in enumerate([*map(Stored, graph.inputs), *fresh])}
    fixed |= {new: fixed[old] for new, old in replaces.items()}
    addresses, arena_bytes = place(steps, fixed, target.runs_side_by_side)
    placed, loop_bytes = [], 0
    for step in (_step(launches, addresses) for launches in steps):
        if isinstance(step.spec, Call) and step.spec.op == REPEAT.name:
            repeated: Repeated = step.spec.attr("repeated")
            body = _plan_body(repeated, target)
            placed += _loop_steps(step, body, repeated.times, arena_bytes)
            loop_bytes = max(loop_bytes, body.arena_bytes)
        else:
            placed.append(step)
    return Plan(
        tuple(node.type for node in graph.inputs),
        tuple(types),
        tuple(updates.values()),
        tuple(placed),
        arena_bytes + loop_bytes,
        tuple(guards),
    )


def _with_loops_in_arena(graph: Graph) -> Graph:
    """A back end may move a plan's results between segments, and a loop's must stay where they are."""

    def copied(x: Node) -> Node:
        with using_mode("source", x.source):
            return COPY(x)

    return Graph(graph.inputs, [copied(x) if Stored.of(x).node.op is REPEAT else x for x in graph.outputs])


def _plan_body(repeated: Repeated, target: Target) -> Plan:
    """It needs no guards, since the loop carries their report."""
    graph = _with_loops_in_arena(legalize(simplify(prune_loops(repeated.graph)), target))
    return _schedule(graph, [], {number: number for number in range(repeated.carries)}, [], target)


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
        Step(_copying(array_type), (pair,), 1, ("copy",), call.source, False)
        for array_type, pair in zip(body.inputs[:carries], zip(inputs, outputs, strict=False), strict=False)
    ]
    return [*starts, call._replace(ops=("scan",), body=tuple(map(relocated, body.steps)), times=times)]


def _copying(array_type: ArrayType) -> Fused:
    size = math.prod(array_type.shape)
    return Fused((Term("load", (), array_type.dtype, size, 0),), (0,), size, None)


def _copy(stored: Stored) -> Launch:
    target = Stored(placeholder(stored.type, stored.node.device))
    return Launch(_copying(stored.type), [stored], [target], [], ("copy",), stored.node.source)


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
