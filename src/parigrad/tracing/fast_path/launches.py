"""Writes out what a call does once its guards have passed: it binds its buffers, launches, and makes its result."""

import struct
from collections.abc import Mapping

from parigrad.arrays.array import Array
from parigrad.compiler.plan import ALL_VALID
from parigrad.core.interrupts import Uninterrupted
from parigrad.core.modes import modes
from parigrad.core.trees import unflatten
from parigrad.graph.op import Node
from parigrad.ops.sources import DATA
from parigrad.runtime.faults import STATE
from parigrad.runtime.pinned_executable import PinnedExecutable
from parigrad.runtime.queues import stop_loops
from parigrad.tracing.calls import launch
from parigrad.tracing.fast_path.source import FunctionSource
from parigrad.tracing.replay import RESULT_SOURCE, Replay
from parigrad.tracing.traced_graph import OutputLeaf, filled


def can_launch_inline(replay: Replay, rest: Replay, executable: PinnedExecutable) -> bool:
    """Whether a run on ready inputs is just a launch. `rest` is the replay without the pinned arrays."""
    if not executable.is_bound:
        return False
    if executable.direct is None and executable.backend.runs_on_host:  # It would have to be awaited.
        return False
    if executable.plan.bounds_checks and (replay.updated or executable.direct is None):
        return False
    return not (rest.updated or replay.has_work_on_host)


def launch_inline(source: FunctionSource, replay: Replay, executable: PinnedExecutable, inputs: list[str]) -> None:
    """Returns the result if the `inputs`, which name nodes, are ready. Otherwise the code goes on to what follows."""
    buffers = [source.assign(f"{node}.buffer") for node in inputs]
    are_ready = [f"{buffer} is not None and {buffer}.backend is not None" for buffer in buffers]
    if replay.updated:
        are_ready += [f"not {node}.is_unchecked" for node in inputs]
    if (direct := executable.direct) is not None:
        are_ready += [f"({x}.origin is None or {x}.origin is {source.constant(STATE)})" for x in buffers]
        are_ready += [f"not {source.constant(replay.queue)}.in_flight", source.call(direct.is_possible)]
    with source.block(f"if {' and '.join(are_ready) or 'True'}"):
        with source.block("try"):
            allocate = executable.backend.allocate
            outputs = [source.assign(source.call(allocate, source.constant(n))) for n in executable.output_bytes]
            (_submit if direct is None else _run_directly)(source, executable, buffers, outputs)
        source.line(f"except KeyboardInterrupt: {source.call(stop_loops)}; raise")
        if count := len(executable.plan.bounds_checks):  # After a bad index the run is repeated, by the general rules.
            report = source.call(struct.Struct(f"{count}q").unpack_from, f"{outputs.pop()}.handle")
            with source.block(f"if {report} == {source.constant((ALL_VALID,) * count)}"):
                _return(source, replay, executable, outputs)
        else:
            _return(source, replay, executable, outputs)
    if buffers:
        source.line(f"del {', '.join(buffers)}")


def _arena(source: FunctionSource, executable: PinnedExecutable) -> str:
    return source.call(executable.backend.arena, source.constant(executable.plan.arena_bytes))


def _submit(source: FunctionSource, executable: PinnedExecutable, inputs: list[str], outputs: list[str]) -> None:
    memory = source.assign(f"[{', '.join([*outputs, _arena(source, executable)])}]")
    run = source.call(executable.run, f"[{', '.join(inputs)}]", memory, "'wait'")
    if executable.plan.updated:  # It may take several launches, and must not be left half done.
        source.line(source.call(executable.queue.wait_for_room))
        source.line(f"with {source.call(Uninterrupted)}: {run}")
    else:
        source.line(run)


def _run_directly(source: FunctionSource, executable: PinnedExecutable, inputs: list[str], outputs: list[str]) -> None:
    direct = executable.direct
    assert direct is not None
    arena = [_arena(source, executable)] if executable.plan.arena_bytes else []
    for place, buffer in enumerate([*inputs, *outputs, *arena]):
        source.line(f"{source.constant(direct.addresses)}[{place}] = {buffer}.address")
    source.line(source.call(direct.run))
    source.line(f"{source.constant(executable.backend)}.counters.kernels_launched += {executable.launches}")


def _return(source: FunctionSource, replay: Replay, executable: PinnedExecutable, outputs: list[str]) -> None:
    nodes, attrs = [], "{'may_be_bad': True}" if executable.plan.bounds_checks else "{}"
    for buffer, (shape, dtype) in zip(outputs, executable.plan.outputs, strict=False):
        fields = map(source.constant, (shape, dtype, replay.device, RESULT_SOURCE, modes.exact))
        nodes.append(node := source.assign(source.call(Node, source.constant(DATA), "()", attrs, *fields)))
        source.line(f"{node}.buffer = {buffer}")
        if executable.direct is None:
            source.line(f"{node}.is_unchecked = {buffer}.origin is not None and {buffer}.origin.is_suspect")
    source.line(f"return {_result(source, replay, nodes)}")


def _result(source: FunctionSource, replay: Replay, nodes: list[str]) -> str:
    leaves, structure = replay.result
    if structure is None and leaves[0] is None:
        return "None"
    if not all(type(leaf) is OutputLeaf for leaf in leaves):
        return source.call(filled, source.constant(replay.result), "[]", f"[{', '.join(nodes)}]", "{}")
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
