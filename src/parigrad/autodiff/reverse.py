"""Reverse-mode derivatives: a walk back along a tape."""

from collections.abc import Iterable, Sequence
from typing import Any

from parigrad.core.dtypes import is_float
from parigrad.core.modes import using_mode
from parigrad.core.node import Tape
from parigrad.ops.elementwise import COPY
from parigrad.ops.registry import Node, results_of
from parigrad.ops.sources import RESULT

Entries = Sequence[tuple[Node, tuple[Node, ...]]]


def watch(tape: Tape, x: Node) -> Node:
    """A fresh node with the value of `x`, whose uses the tape records."""
    fresh = COPY(x)
    fresh.tapes += (tape,)
    return fresh


def pull_back(entries: Entries, watched: Sequence[Node], seeds: Iterable[tuple[Node, Node]]) -> list[Node | None]:
    """The cotangent of each watched node, given (output, cotangent) pairs. `None` stands for zeros."""
    recorded = {node for node, _ in entries}.union(watched)
    cotangents: dict[Node, Any] = {}

    def accumulate(node: Node, cotangent: Node | None) -> None:
        if cotangent is not None and node in recorded and is_float(node.dtype):
            cotangents[node] = cotangents[node] + cotangent if node in cotangents else cotangent

    for output, seed in seeds:
        accumulate(output, seed)
    for node, inputs in reversed(entries):
        if (cotangent := cotangents.pop(node, None)) is None:
            continue
        with using_mode("source", node.source):
            if node.op is RESULT:
                slots = cotangents.setdefault(inputs[0], [None] * len(inputs[0].results))
                index = node.attrs["index"]
                slots[index] = cotangent if slots[index] is None else slots[index] + cotangent
                continue
            for operand, pulled in zip(inputs, _input_cotangents(node, inputs, cotangent), strict=True):
                accumulate(operand, pulled)
    return [cotangents.get(node) for node in watched]


def _input_cotangents(node: Node, inputs: tuple[Node, ...], cotangent: Any) -> Sequence[Node | None]:
    op = node.op
    if op.vjp is not None:
        return op.vjp(cotangent, results_of(node) if node.results else node, *inputs, **node.attrs)
    assert op.twin is not None, f"{op.name} gives floats, so it needs a derivative or a twin"
    tape = Tape()
    watched = [watch(tape, operand) for operand in inputs]
    outputs = op.twin(*watched, **node.attrs)
    seeds = zip(outputs, cotangent, strict=True) if node.results else [(outputs, cotangent)]
    return pull_back(tape.close(), watched, seeds)
