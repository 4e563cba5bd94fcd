"""What the walks along a tape share."""

from collections.abc import Iterable, Sequence

from parigrad.core.dtypes import is_inexact
from parigrad.graph.node import Tape
from parigrad.graph.op import Node
from parigrad.ops.custom import CHECKPOINT, CUSTOM_VJP
from parigrad.ops.elementwise import COPY, STOP_GRADIENT

Entries = Sequence[tuple[Node, tuple[Node, ...]]]


def watch(tape: Tape, x: Node) -> Node:
    """A fresh node with the value of `x`, whose uses the tape records."""
    fresh = Node(COPY, (x,), {}, x.shape, x.dtype, x.device)
    fresh.tapes += (tape,)
    return fresh


def is_differentiable(node: Node) -> bool:
    return bool(node.results) or is_inexact(node.dtype)


def varies_along(tape: Tape, node: Node) -> bool:
    """Whether a node on an open tape has a derivative with respect to the nodes that the tape watches."""
    entries = tape.entries[(start := tape.examined) :]
    for made, inputs in entries:
        is_cut = made.op is STOP_GRADIENT or not is_differentiable(made)
        if is_cut or all(x in tape.fixed or tape not in x.tapes for x in inputs):
            tape.fixed.add(made)
    tape.examined = start + len(entries)
    return node not in tape.fixed


def leading_to(entries: Entries, outputs: Iterable[Node], for_derivatives: bool = False) -> Entries:
    """The entries that the outputs depend on. A derivative needs none of those that only a custom rule stands for."""
    needed, kept = set(outputs), []
    for entry in reversed(entries):
        node, inputs = entry
        if node in needed:
            is_custom = for_derivatives and (node.op is CUSTOM_VJP or node.op is CHECKPOINT)
            needed.update(inputs[node.attrs["held"] :] if is_custom else inputs)
            kept.append(entry)
    return kept[::-1]


def as_tuple(results: Node | Sequence[Node]) -> tuple[Node, ...]:
    return (results,) if isinstance(results, Node) else tuple(results)
