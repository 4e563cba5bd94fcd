"""The plan, and the passes that make it."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from parigrad.compiler.batch import batch
from parigrad.compiler.describe import Launch, Stored, describe
from parigrad.compiler.fuse import fuse
from parigrad.compiler.graph import Graph
from parigrad.compiler.guards import Guard, add_guards
from parigrad.compiler.legalize import legalize
from parigrad.compiler.memory import Address, blocked_updates, place
from parigrad.compiler.simplify import simplify
from parigrad.compiler.target import Target
from parigrad.core.modes import Source, using_mode
from parigrad.core.node import ArrayType
from parigrad.kernels.specs import Fused, Spec, Term
from parigrad.ops.sources import placeholder


class Region(NamedTuple):
    address: Address
    nbytes: int


class Step(NamedTuple):
    """One kernel, run once for each set of arguments. The sets are independent of each other."""

    spec: Spec
    arguments: tuple[tuple[Region, ...], ...]
    input_count: int  # The rest of each set is written.
    ops: tuple[str, ...]
    source: Source
    on_host: bool


@dataclass(frozen=True)
class Plan:
    """`outputs` omits updated state, which is written over its input. With `guards`, it ends with their report."""

    inputs: tuple[ArrayType, ...]
    outputs: tuple[ArrayType, ...]
    updated: tuple[int, ...]
    steps: tuple[Step, ...]
    arena_bytes: int
    guards: tuple[Guard, ...]


def make_plan(graph: Graph, updates: Mapping[int, int], target: Target) -> Plan:
    """`updates` maps the number of an output to that of the input, of the same type, that it replaces."""
    with using_mode("source", ("<plan>", 0)):
        graph, guards = add_guards(simplify(graph))
        types = [node.type for number, node in enumerate(graph.outputs) if number not in updates]
        graph = legalize(graph, target)
        launches = describe(graph, fuse(graph, target), target.matmul_epilogues)
        outputs = [Stored.of(node) for node in graph.outputs]
        replaces = {outputs[new]: Stored(graph.inputs[old]) for new, old in updates.items()}
        steps = batch(launches, replaces)
        blocked = blocked_updates(steps, replaces)
        copies = [_copy(stored) for stored in replaces if stored in blocked]
        replaces.update({copy.outputs[0]: replaces.pop(copy.inputs[0]) for copy in copies})
        steps += batch(copies, {})
    fresh = [stored for number, stored in enumerate(outputs) if number not in updates]
    fixed = {stored: Address(slot) for slot, stored in enumerate([*map(Stored, graph.inputs), *fresh])}
    addresses, arena_bytes = place(steps, fixed | {new: fixed[old] for new, old in replaces.items()})
    return Plan(
        tuple(node.type for node in graph.inputs),
        tuple(types),
        tuple(updates.values()),
        tuple(_step(step, addresses) for step in steps),
        arena_bytes,
        tuple(guards),
    )


def _copy(stored: Stored) -> Launch:
    array_type, source = stored.type, stored.node.source
    size = math.prod(array_type.shape)
    spec = Fused((Term("load", (), array_type.dtype, size, 0),), (0,), size, None)
    return Launch(spec, [stored], [Stored(placeholder(array_type, stored.node.device))], [], ("copy",), source)


def _step(launches: list[Launch], addresses: dict[Stored, Address]) -> Step:
    first = launches[0]

    def region(stored: Stored, skipped: int | None) -> Region:
        slot, offset = addresses[stored]
        return Region(Address(slot, offset + (skipped or 0)), stored.type.nbytes - (skipped or 0))

    arguments = tuple(
        tuple(itertools.starmap(region, itertools.zip_longest((*launch.inputs, *launch.outputs), launch.offsets)))
        for launch in launches
    )
    return Step(first.spec, arguments, len(first.inputs), first.ops, first.source, first.on_host)
