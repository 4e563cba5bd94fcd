"""Forward-mode derivatives: a walk along a tape, in which each op's rule is the transpose of its `vjp`."""

from collections.abc import Callable, Sequence
from typing import Any

from parigrad.autodiff.reverse import input_cotangents, pull_back
from parigrad.autodiff.tapes import Entries, as_tuple, is_differentiable, leading_to, watch
from parigrad.core.errors import TraceError
from parigrad.core.modes import modes, using_mode
from parigrad.graph.node import Tape, on_behalf_of
from parigrad.graph.op import Node, Op, results_of
from parigrad.ops.sources import RESULT

Tangents = Sequence[Node | None]

# For ops whose derivative needs autodiff itself. `rule(node, inputs, tangents)` takes a tangent or `None` for each
# input, and gives the same for each result.
RULES: dict[Op, Callable[[Node, Sequence[Node], Tangents], Tangents]] = {}


def push_forward(entries: Entries, watched: Sequence[Node], tangents: Tangents, outputs: Sequence[Node]) -> Tangents:
    """The tangent of each output, given that of each watched node. `None` stands for zeros."""
    known: dict[Node, Any] = dict(zip(watched, tangents, strict=True))
    for node, inputs in leading_to(entries, outputs, for_derivatives=True):
        given = [known.get(operand) for operand in inputs]
        if all(tangent is None for tangent in given) or not is_differentiable(node):
            continue
        if node.op is RESULT:
            known[node] = known[inputs[0]][node.attrs["index"]]
            continue
        with on_behalf_of(node):
            pushed = _result_tangents(node, inputs, given)
        known[node] = pushed if node.results else pushed[0]
    return [known.get(node) for node in outputs]


def push_through(f: Callable[..., Any], inputs: Sequence[Node], tangents: Tangents) -> Tangents:
    """The tangents of the results of a function from nodes to one node or several."""
    tape = Tape()
    watched = [x if tangent is None else watch(tape, x) for x, tangent in zip(inputs, tangents, strict=True)]
    try:
        outputs = as_tuple(f(*watched))
    finally:
        entries = tape.close()
    return push_forward(entries, watched, tangents, outputs)


def _result_tangents(node: Node, inputs: Sequence[Node], tangents: Tangents) -> Tangents:
    op = node.op
    if op in RULES:
        return RULES[op](node, inputs, tangents)
    if op.vjp is None and (decomposition := op.decomposition) is not None:
        return push_through(lambda *x: decomposition(*x, **node.attrs), inputs, tangents)
    return transposed(node, inputs, tangents)


def transposed(node: Node, inputs: Sequence[Node], tangents: Tangents) -> Tangents:
    """A reverse rule is linear in the cotangent, so its own reverse derivative, at any point, is the forward rule."""
    tape = Tape()
    points = [watch(tape, out.filled(0)) if is_differentiable(out) else None for out in results_of(node)]
    if not (watched := [point for point in points if point is not None]):
        return points
    try:
        with using_mode("derivatives", modes.derivatives + 1):
            wanted = [tangent is not None for tangent in tangents]
            pulled = input_cotangents(node, inputs, points if node.results else points[0], wanted)
    finally:
        entries = tape.close()
    seeds = [(cotangent, tangent) for cotangent, tangent in zip(pulled, tangents, strict=True) if cotangent is not None]
    is_cut = any(tangent is not None and tape not in cotangent.tapes for cotangent, tangent in seeds)
    if is_cut and any(x.buffer is not None for x in (*watched, *(made for made, _ in entries))):
        file, line = node.source
        raise TraceError(
            f"the reverse rule of the function called at {file}:{line} reads its cotangent, so no forward derivative "
            "follows from it. Write the rule in parigrad's functions, or use vjp or jacrev."
        )
    pushed = iter(pull_back(entries, watched, seeds))
    return [None if point is None else next(pushed) for point in points]
