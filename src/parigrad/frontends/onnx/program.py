"""A loaded graph, which holds nothing of `onnx`, and its interpreter."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.core.errors import ArgumentError, Error
from parigrad.core.modes import modes, using_mode
from parigrad.core.sources import ModelSource
from parigrad.frontends.onnx.rules.table import OnnxRule
from parigrad.frontends.onnx.values import Value


@dataclass(eq=False)
class OnnxStep:
    """One node. Its `action` is a rule, or a function's body. An input that was left out has an empty name."""

    label: str
    source: ModelSource
    action: "OnnxRule | OnnxProgram"
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    graphs: dict[str, "OnnxProgram"] = field(default_factory=dict)
    last_uses: list[str] = field(default_factory=list)  # The values that nothing after it needs.

    def names_used(self) -> set[str]:
        """With all that its graphs use, since they see the values around them."""
        graphs = self.graphs.values()
        inner = [step.names_used() for graph in graphs for step in graph.steps]
        return set(self.inputs).union(*inner, *(graph.outputs for graph in graphs))

    def run(self, scope: dict[str, Value], stored: Sequence[Array]) -> Sequence[Value]:
        inputs = [scope[name] if name else None for name in self.inputs]
        if isinstance(self.action, OnnxProgram):
            return self.action.run({}, stored, *inputs)
        bodies = {name: functools.partial(graph.run, scope, stored) for name, graph in self.graphs.items()}
        results = self.action(*inputs, **self.attributes, **bodies)
        return results if isinstance(results, tuple | list) else [results]


@dataclass(eq=False)
class OnnxProgram:
    """`stored` gives the places of its tensors among the module's arrays. `reads` are the values needed on the host."""

    inputs: list[str]
    outputs: list[str]
    steps: list[OnnxStep] = field(default_factory=list)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    stored: dict[str, int] = field(default_factory=dict)
    reads: set[str] = field(default_factory=set)

    def note_last_uses(self) -> None:
        """An array that is still held when the host reads another would be stored, and not fused away."""
        needed = set(self.outputs)
        for step in reversed(self.steps):
            step.last_uses = list(step.names_used().union(step.outputs) - needed)
            needed.update(step.last_uses)

    def run(self, outer: Mapping[str, Value], stored: Sequence[Array], *inputs: Value) -> list[Value]:
        scope = {**outer, **self.constants, **{name: stored[n] for name, n in self.stored.items()}}
        scope.update((name, x) for name, x in zip(self.inputs, inputs, strict=False) if x is not None)
        with using_mode("source", modes.source):
            self._run_steps(scope, stored)
        return [scope[name] if name else None for name in self.outputs]

    def _run_steps(self, scope: dict[str, Value], stored: Sequence[Array]) -> None:
        for step in self.steps:
            modes.source = step.source
            try:
                scope.update(zip(step.outputs, step.run(scope, stored), strict=False))
            except Error as error:
                if step.source.part not in str(error):
                    error.args = (f"{step.label}: {error}",)
                raise
            except (ValueError, IndexError, ZeroDivisionError) as error:
                raise ArgumentError(f"{step.label}: its operands or attributes do not fit together: {error}") from error
            for name in step.last_uses:
                scope.pop(name, None)
