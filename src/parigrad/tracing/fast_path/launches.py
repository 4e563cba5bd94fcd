"""Writes out what a call does once its guards have passed: it binds its buffers, launches, and makes its result."""

from collections.abc import Mapping

from parigrad.arrays.array import Array
from parigrad.core.modes import modes
from parigrad.core.trees import unflatten
from parigrad.graph.op import Node
from parigrad.ops.sources import DATA
from parigrad.runtime.bound_executable import BoundExecutable
from parigrad.runtime.faults import STATE
from parigrad.runtime.queues import stop_loops
from parigrad.tracing.calls import launch
from parigrad.tracing.fast_path.source import FunctionSource
from parigrad.tracing.replay import RESULT_SOURCE, Replay
from parigrad.tracing.traced_graph import OutputLeaf, filled


def can_launch_inline(replay: Replay, executable: BoundExecutable) -> bool:
    """Whether a run on ready inputs changes no state, cannot meet a bad index, and needs no wait afterwards."""
    needs_no_wait = executable.direct is not None or not executable.backend.runs_on_host
    return replay.is_pure and needs_no_wait and not executable.plan.bounds_checks


def launch_inline(
    source: FunctionSource, replay: Replay, executable: BoundExecutable, inputs: list[str], arrays: str
) -> None:
    """Returns the result if the `inputs`, which name nodes, are ready. Otherwise the code goes on to what follows."""
    backend, plan, direct = executable.backend, executable.plan, executable.direct
    buffers = [source.assign(f"{node}.buffer") for node in inputs]
    are_ready = [f"{buffer} is not None and {buffer}.backend is not None" for buffer in buffers]
    if direct is not None:
        are_ready += [f"({x}.origin is None or {x}.origin is {source.constant(STATE)})" for x in buffers]
        are_ready.append(source.call(direct.is_possible))
    with source.block(f"if {' and '.join(are_ready) or 'True'}"):
        with source.block("try"):
            outputs = [source.assign(source.call(backend.allocate, str(size))) for size in executable.output_bytes]
            arena = source.call(backend.arena, str(plan.arena_bytes))
            if direct is None:
                memory = ", ".join([*outputs, arena])
                source.line(source.call(executable.run, f"[{', '.join(buffers)}]", f"[{memory}]", "'wait'"))
            else:
                for place, buffer in enumerate([*buffers, *outputs, arena]):
                    source.line(f"{source.constant(direct.addresses)}[{place}] = {buffer}.address")
                source.line(source.call(direct.run))
                source.line(f"{source.constant(backend)}.counters.kernels_launched += {executable.launches}")
        source.line(f"except KeyboardInterrupt: {source.call(stop_loops)}; raise")
        nodes = []
        for buffer, (shape, dtype) in zip(outputs, plan.outputs, strict=True):
            fields = map(source.constant, (shape, dtype, replay.device, RESULT_SOURCE, modes.exact))
            nodes.append(node := source.assign(source.call(Node, source.constant(DATA), "()", "{}", *fields)))
            source.line(f"{node}.buffer = {buffer}")
            if direct is None:
                source.line(f"{node}.is_unchecked = {buffer}.origin is not None and {buffer}.origin.is_suspect")
        source.line(f"return {_result(source, replay, nodes, arrays)}")


def _result(source: FunctionSource, replay: Replay, nodes: list[str], arrays: str) -> str:
    leaves, structure = replay.result
    if not all(type(leaf) is OutputLeaf for leaf in leaves):
        return source.call(filled, source.constant(replay.result), arrays, f"[{', '.join(nodes)}]", "{}")
    made = {leaf.key: source.assign(source.call(Array, nodes[leaf.number])) for leaf in dict.fromkeys(leaves)}
    names = "".join(f"{made[leaf.key]}, " for leaf in leaves)
    if structure is None:
        return made[leaves[0].key]
    if structure == (tuple, None, (None,) * len(leaves)):
        return f"({names})"
    return source.call(unflatten, source.constant(structure), f"[{names}]")


def launch_by_replay(source: FunctionSource, replay: Replay, arrays: str, on_launch: str) -> None:
    """As the general path does, with all its rules, but only for the arrays that are not pinned."""
    source.line(f"arrays = {arrays}")
    source.line(f"is_in_a_loop = {source.call(replay.is_in_a_loop, 'arrays', 'False')}")
    source.line(f"result = {source.call(launch, source.constant(replay), 'arrays', on_launch)}")


def list_of(arrays: Mapping[int, str], count: int) -> str:
    """An expression for the lifted arrays, with `None` for those that are pinned."""
    parts, end = [], 0
    for number, name in [*sorted(arrays.items()), (count, "")]:
        parts += [f"*(None,) * {number - end}"] * (number > end) + [name]
        end = number + 1
    return f"[{', '.join(parts)}]"
