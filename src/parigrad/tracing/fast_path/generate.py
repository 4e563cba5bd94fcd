"""Generates a variant's fast call, from a call that has just taken the general path."""

import weakref
from collections.abc import Callable
from typing import Any

from parigrad.arrays.array import Array
from parigrad.compiler.plan import Plan
from parigrad.graph.op import Node
from parigrad.runtime.loaded_executable import LoadedExecutable, watchers
from parigrad.runtime.lock import lock
from parigrad.runtime.lost_writes import check_lost_writes
from parigrad.runtime.pinned_executable import PinnedExecutable, PinnedInputs
from parigrad.tracing.arguments import CallArguments, pass_on_writes
from parigrad.tracing.calls import finish_call, wait_for_turn
from parigrad.tracing.fast_path import checks, launches
from parigrad.tracing.fast_path.pins import can_pin, is_settled, pin
from parigrad.tracing.fast_path.source import FunctionSource
from parigrad.tracing.history import Variant
from parigrad.tracing.replay import LoadedPlan


class _FixedPlan:
    """Stands for a `LoadedPlan`, with some inputs pinned."""

    def __init__(self, whole: LoadedExecutable, inputs: PinnedInputs) -> None:
        self.plan, self.executable = whole.plan, PinnedExecutable(whole, inputs)
        self.executable.bind()


class _PlanAtCallSizes:
    """The same, where each call's sizes choose the executable."""

    def __init__(self, loaded: LoadedPlan, inputs: PinnedInputs) -> None:
        self._loaded, self._inputs = loaded, inputs

    @property
    def plan(self) -> Plan:
        return self._loaded.plan

    @property
    def executable(self) -> PinnedExecutable:
        whole = self._loaded.executable
        assert whole is not None
        return PinnedExecutable(whole, self._inputs)


def _fixed_arrays(variant: Variant) -> dict[int, Array]:
    """Reading the node of an array of another class would count as a use of it."""
    arrays = (reference() for reference in variant.guards.references)
    return {number: array for number, array in enumerate(arrays) if type(array) is Array}


def fixed_nodes(variant: Variant) -> dict[int, weakref.ref[Node]]:
    return {number: weakref.ref(array._node) for number, array in _fixed_arrays(variant).items()}


def _to_pin(variant: Variant, earlier: dict[int, weakref.ref[Node]]) -> dict[int, tuple[Array, Node]]:
    """The fixed arrays that have kept their nodes since the call before, and that the call needs only as buffers."""
    guards, replay, pinned = variant.guards, variant.replay, {}
    if earlier and can_pin():
        named = replay.named_arrays().union(number for number, _ in [*guards.arguments, *guards.followed])
        read = set(replay.inputs.lifted)
        for number, array in _fixed_arrays(variant).items():
            node = array._node
            is_steady = number in earlier and earlier[number]() is node and (number not in read or is_settled(node))
            if is_steady and number not in named and (node.shape, node.dtype, node.device) == guards.types[number]:
                pinned[number] = array, node
    return pinned


def generate(
    variant: Variant, call: CallArguments, is_plain: bool, earlier: dict[int, weakref.ref[Node]], hits: list[int]
) -> tuple[Callable[..., Any], bool] | None:
    """The function, and whether it takes the caller's own arguments. The caller holds the lock."""
    guards, replay = variant.guards, variant.replay
    if replay.spans_devices or (whole := replay.loaded.executable) is None:
        return None
    lifted, _, constants = replay.inputs
    if not all(map(is_settled, constants)):
        return None
    pinned = _to_pin(variant, earlier)
    fixed = {slot: pinned[number][1].buffer for slot, number in enumerate(lifted) if number in pinned}
    fixed |= {slot: node.buffer for slot, node in enumerate(constants, len(whole.plan.inputs) - len(constants))}
    inputs, is_sized = PinnedInputs(whole, fixed), guards.sizes is not None
    loaded = _PlanAtCallSizes(replay.loaded, inputs) if is_sized else _FixedPlan(whole, inputs)
    rest, executable = replay.without(pinned, loaded), loaded.executable

    takes_arguments = is_plain and not (is_sized or replay.written_arguments) and checks.has_plain_arguments(call)
    source = FunctionSource("args, kwargs" if takes_arguments else "call, device, on_launch")
    names = (checks.unpack_arguments if takes_arguments else checks.unpack_call)(source, call)
    # The arguments' types come first, since they most often tell one variant from another.
    nodes = {n: checks.check_node(source, names[at], guards.types[n]) for n, at in dict(guards.arguments).items()}
    checks.check_modes(source)
    source.miss_if(source.constant(watchers))
    source.line(source.call(check_lost_writes))
    source.line(f"if {source.constant(replay.queue)}.in_flight: {source.call(wait_for_turn, source.constant(variant))}")
    with source.block(f"with {source.constant(lock)}"):
        values = checks.check_state(source, guards, names)
        arrays = checks.find_arrays(source, guards, names, values, pinned)
        source.miss_if(*(f"{arrays[number]}._node is not {node}" for number, node in nodes.items()))
        nodes |= {n: checks.check_node(source, name, guards.types[n]) for n, name in arrays.items() if n not in nodes}
        if pinned:  # Another thread may replace an array at any time, and its memory must not be reused meanwhile.
            source.miss_if(f"(held := {source.call(pin(pinned, set(lifted), set(replay.updated)))}) is None")
        listed = launches.list_of(arrays, len(guards.references))
        checks.check_numbers(source, guards, listed, values)
        source.line(f"{source.constant(hits)}[0] += 1")
        if launches.can_launch_inline(replay, rest, executable) and (takes_arguments or not replay.updated):
            launches.launch_inline(source, replay, executable, [nodes[n] for n in lifted if n in nodes])
        if nodes:  # Or they would count as shared.
            source.line(f"del {', '.join(nodes.values())}")
        launches.launch_by_replay(source, rest, listed, "None" if takes_arguments else "on_launch")
    source.line(source.call(finish_call, source.constant(rest), "result", "is_in_a_loop"))
    if replay.written_arguments:
        source.line(
            f"if device is None: {source.call(pass_on_writes, 'call', source.constant(replay.written_arguments))}"
        )
    source.line("return result")
    return source.function(), takes_arguments
