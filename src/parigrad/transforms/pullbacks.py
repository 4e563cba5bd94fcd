"""The pullback that `vjp` gives, and how one outlives the trace in which it was made."""

from collections.abc import Callable
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import active
from parigrad.core.errors import TraceError
from parigrad.core.trees import Stateful
from parigrad.graph.closed import substitute
from parigrad.graph.node import ancestors
from parigrad.graph.op import Node
from parigrad.ops.sources import PLACEHOLDER, RESULT, placeholder
from parigrad.tracing.context import depend_on
from parigrad.tracing.trace import ResidualHolder


class Backward(Stateful):
    """Gives gradients from a cotangent for each of `outputs`. `arrange` puts them in the caller's pytrees."""

    def __init__(
        self,
        outputs: list[Node],
        pull: Callable[[list[Node]], list[Node]],
        arrange: Callable[[list[Node]], tuple[Any, ...]],
        seeds_of: Callable[[Any, list[Node]], list[Node]],
    ) -> None:
        self.outputs, self.pull, self.arrange, self.seeds_of = outputs, pull, arrange, seeds_of

    def on_arrays(self) -> "Backward":
        """The same, but it reads the forward pass's residuals from arrays, which a replay refreshes."""
        seeds = [placeholder(output.type, output.device) for output in self.outputs]
        start = min((seed.serial for seed in seeds), default=0)
        gradients = self.pull(seeds)
        residuals: dict[Node, Array] = {}
        steps: set[Node] = set()
        pending = list(gradients)
        while pending:
            node = pending.pop()
            if node in steps or node in residuals or node in seeds or not (node.inputs or node.op is PLACEHOLDER):
                continue
            made_by = node.inputs[0] if node.op is RESULT else node
            if made_by.serial < start and node.op.kind != "view":  # A view costs less to redo than to store.
                residuals[node] = Array(node)
            else:
                steps.add(node)
                pending += node.inputs
        ordered = [node for node in ancestors(steps) if node in steps]

        def pull(given: list[Node]) -> list[Node]:
            copies = dict(zip(seeds, given, strict=True)) | {node: array._value for node, array in residuals.items()}
            copies = substitute(ordered, copies)
            return [copies.get(node, node) for node in gradients]

        return Backward(seeds, pull, self.arrange, self.seeds_of)


class Pullback(ResidualHolder):
    """Takes a cotangent like the output, and gives a tuple with a gradient for each primal."""

    def __init__(self, backward: Backward) -> None:
        self.backward: Backward | None = backward
        self.is_captured = False
        if active.tracer is not None:
            active.tracer.adopt(self)

    def move_residuals_to_arrays(self) -> None:
        self.backward = self.backward and self.backward.on_arrays()

    def __call__(self, cotangent: Any) -> tuple[Any, ...]:
        if self.is_captured:
            depend_on(lambda: self.backward)
        if (backward := self.backward) is None:
            raise TraceError(
                "the captured function that made this pullback was traced anew, and no longer makes it. Capture both "
                "passes again."
            )
        return backward.arrange(backward.pull(backward.seeds_of(cotangent, backward.outputs)))
