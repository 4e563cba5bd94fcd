"""The replay of a trace whose sizes depend on values. Its early stages find the counts, and change no state."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from parigrad.arrays.array import Array
from parigrad.core.sizes import Assumptions, Conditions, Evaluator, Values, evaluator
from parigrad.core.sizes.polynomials import variables_of
from parigrad.graph.node import serial_of
from parigrad.graph.op import Node
from parigrad.ops.sources import data
from parigrad.runtime.evaluate import evaluate, read, upload_buffer
from parigrad.runtime.extract import Subgraph
from parigrad.tracing.guards import Guards
from parigrad.tracing.host_steps import foreseen
from parigrad.tracing.replay import OnLaunch, Replay
from parigrad.tracing.size_history import SizeGuess
from parigrad.tracing.sized_plans import SizedPlans
from parigrad.tracing.stages import Stages
from parigrad.tracing.traced_graph import GraphInputs, TracedGraph


class SplitReplay(Replay):
    """It is itself the last stage, which takes what the early ones computed after its constants."""

    is_split = True

    def __init__(
        self, traced: TracedGraph, stages: Stages, guards: Guards, guess: SizeGuess, conditions: Conditions
    ) -> None:
        lifted, host, constants = traced.inputs
        self._stages, self._guards, self._guess = stages.early, guards, guess
        self._plans: list[SizedPlans] = []
        self._checks = _checks(guess, conditions)
        self._placeholders = {traced.lifted[number].placeholder: number for number in lifted}
        self._host_steps = [host[: host_steps_for(stage, host)] for stage in stages.early]
        early = {node for steps in self._host_steps for _, node in steps if node is not None}
        late = [(produce, None if node in early else node) for produce, node in host]
        own = [node for node in traced.work.inputs if node not in early]
        carried = sorted(set(stages.last.inputs).difference(own), key=serial_of)
        self._carried_values = {node: data(None, node.type, node.device) for node in carried}
        last = copy.copy(traced)
        last.inputs = GraphInputs(lifted, late, [*constants, *self._carried_values.values()])
        last.work = stages.last._replace(inputs=[*own, *carried])
        super().__init__(last)

    def load_sized(self, values: Callable[[], Values], share: Callable[[Subgraph, dict[int, int]], SizedPlans]) -> None:
        with Assumptions(values()).active():
            self._plans = [share(stage, {}) for stage in self._stages]
        super().load_sized(values, share)

    def run_early_stages(self, arrays: list[Array], seen: list[int]) -> bool:
        """False if this call's counts need another trace. The caller holds the lock until `run` has ended.

        `seen` has the counts that other variants have read in this call, and gains those that this one reads.
        """
        values, first = list(self._values()), len(self._guess.values) - len(self._checks)
        if not all(self._takes(values, first + n, count) for n, count in enumerate(seen[: len(self._checks)])):
            return False
        backend, position = self.queue.backend, first
        given = {node: arrays[number]._node for node, number in self._placeholders.items()}
        evaluate(given.values())
        buffers = {node: real.buffer for node, real in given.items()}
        if any(buffer.backend is None for buffer in buffers.values()):  # Its owner may have queued work on it.
            backend.wait_for_other_libraries()
        for stage, plans, steps in zip(self._stages, self._plans, self._host_steps, strict=True):
            if steps:
                new = {node: x for node, x in foreseen(steps).items() if node not in buffers}
                buffers |= {node: upload_buffer(x, self.device) for node, x in new.items()}
            # The counts that are still unknown have their least value, so that they do not hide a known binding.
            executable = plans.at((*values[:position], *[2] * (len(values) - position)))
            inputs = [buffers[node] if node.buffer is None else node.buffer for node in stage.inputs]
            buffers |= zip(stage.outputs, executable.run(inputs, executable.reserve(), "wait"), strict=True)
            counts = stage.outputs[0]
            for count in read(data(buffers[counts], counts.type, self.device)).tolist():
                seen[position - first :] = [count]
                if not self._takes(values, position, count):
                    return False
                position += 1
            if not self._guards.set_sizes(tuple(values)):
                return False
        for node, holder in self._carried_values.items():
            holder.buffer = buffers[node]
        return True

    def _takes(self, values: list[int], position: int, count: int) -> bool:
        values[position] = max(count, 2)
        return self._checks[position - len(values)](values) == (count,)

    def run(self, arrays: list[Array], on_launch: OnLaunch | None = None) -> Any:
        try:
            return super().run(arrays, on_launch)
        finally:
            for holder in self._carried_values.values():
                holder.buffer = None


def host_steps_for(stage: Subgraph, host: Sequence[tuple[Callable[[], Any], Node | None]]) -> int:
    """How many of a call's steps on the host must come before the stage."""
    inputs = set(stage.inputs)
    return max((number for number, (_, node) in enumerate(host, 1) if node in inputs), default=0)


def _checks(guess: SizeGuess, conditions: Conditions) -> list[Evaluator]:
    """For each count: gives what it must be, or `None` if a condition fails that has no later variable."""
    latest = [max(variables_of(condition.polynomial)) for condition in conditions]
    return [
        evaluator([count], [x for x, last in zip(conditions, latest, strict=True) if last == number])
        for number, count in enumerate(guess.counts, len(guess.values) - len(guess.counts))
    ]
