"""Reverse-mode derivatives: a walk back along a tape."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from parigrad.autodiff.tapes import Entries, as_tuple, is_differentiable, watch
from parigrad.core.errors import DTypeError
from parigrad.core.modes import modes
from parigrad.graph.node import Tape
from parigrad.graph.op import Node, Op, results_of
from parigrad.ops.elementwise import STOP_GRADIENT
from parigrad.ops.sources import RESULT

# For ops whose derivative needs autodiff itself. `rule(node, inputs, cotangent, wanted)` gives a cotangent or `None`
# for each input. With several results, `cotangent` is a list of nodes and `None`. `wanted` is a bool for each input.
RULES: dict[Op, Callable[..., Sequence[Node | None]]] = {}


def pull_back(
    entries: Entries, watched: Sequence[Node], seeds: Iterable[tuple[Node, Node | None]]
) -> list[Node | None]:
    """The cotangent of each watched node, given (output, cotangent) pairs. `None` stands for zeros."""
    varying = _varying(entries, watched)
    cotangents: dict[Node, Any] = {}

    def accumulate(node: Node, cotangent: Node | None) -> None:
        if cotangent is not None and node in varying:
            cotangents[node] = cotangents[node] + cotangent if node in cotangents else cotangent

    for output, seed in seeds:
        accumulate(output, seed)
    source, exact = modes.source, modes.exact
    try:  # A scope for each node would cost as much as a small rule.
        for node, inputs in reversed(entries):
            if (cotangent := cotangents.pop(node, None)) is None:
                continue
            modes.source, modes.exact = node.source, node.exact
            if node.op is RESULT:
                slots = cotangents.setdefault(inputs[0], [None] * len(inputs[0].results))
                index = node.attrs["index"]
                slots[index] = cotangent if slots[index] is None else slots[index] + cotangent
                continue
            wanted = list(map(varying.__contains__, inputs))
            for operand, pulled in zip(inputs, input_cotangents(node, inputs, cotangent, wanted), strict=True):
                accumulate(operand, pulled)
    finally:
        modes.source, modes.exact = source, exact
    return [cotangents.get(node) for node in watched]


def _varying(entries: Entries, watched: Sequence[Node]) -> set[Node]:
    """The nodes that can have a derivative with respect to the watched ones."""
    varying = set(filter(is_differentiable, watched))
    for node, inputs in entries:
        if node.op is not STOP_GRADIENT and not varying.isdisjoint(inputs) and is_differentiable(node):
            varying.add(node)
    return varying


def input_cotangents(
    node: Node, inputs: Sequence[Node], cotangent: Any, wanted: Sequence[bool]
) -> Sequence[Node | None]:
    op = node.op
    if op in RULES:
        return RULES[op](node, inputs, cotangent, wanted)
    if op.vjp is not None:
        return op.vjp(cotangent, results_of(node) if node.results else node, *inputs, **node.attrs)
    if (decomposition := op.decomposition) is None:
        raise DTypeError(f"{op.name} has no derivative. Pass its input through pg.stop_gradient, or use pg.custom_vjp.")
    return pull_through(
        lambda *x: decomposition(*x, **node.attrs), inputs, cotangent if node.results else [cotangent], wanted
    )


def pull_through(
    f: Callable[..., Any], inputs: Sequence[Node], cotangents: Sequence[Node | None], wanted: Sequence[bool]
) -> list[Node | None]:
    """The cotangents of the wanted inputs of a function from nodes to one node or several."""
    tape = Tape()
    watched = [watch(tape, x) if is_wanted else x for x, is_wanted in zip(inputs, wanted, strict=True)]
    try:
        outputs = f(*watched)
    finally:
        entries = tape.close()
    seeds = zip(as_tuple(outputs), cotangents, strict=True)
    pulled = iter(pull_back(entries, [x for x, is_wanted in zip(watched, wanted, strict=True) if is_wanted], seeds))
    return [next(pulled) if is_wanted else None for is_wanted in wanted]
