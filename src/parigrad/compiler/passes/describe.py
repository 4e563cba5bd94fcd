"""Turns each group into a launch: a spec that names no node, and the nodes that fill its arguments."""

import math
from typing import Any, NamedTuple

from parigrad.compiler.passes.fuse import ALIGNED, FusionGroup
from parigrad.core.modes import Source
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node
from parigrad.ir.specs import Call, Fused, Spec, Strided, Term
from parigrad.library.collective.op import COLLECTIVE
from parigrad.library.impl import choose_impl
from parigrad.library.loop.lowering import parts_in_step
from parigrad.library.lowered import (
    HOST,
    PARTIAL_COLUMN_SUM,
    REDUCE,
    VIEW,
    as_view,
    is_one_element,
    is_ordered,
)
from parigrad.library.target import Target
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import CONSTANT, RESULT, SIZE, placeholder
from parigrad.ops.views import CONCAT


class Stored(NamedTuple):
    """An array in memory: one result of a node."""

    node: Node
    result: int = 0

    @staticmethod
    def of(node: Node) -> "Stored":
        return Stored(node.inputs[0], node.attrs["index"]) if node.op is RESULT else Stored(node)

    @property
    def type(self) -> ArrayType:
        return self.node.results[self.result] if self.node.results else self.node.type


class Launch(NamedTuple):
    spec: Spec
    inputs: list[Stored]
    outputs: list[Stored]
    replaceable: list[Stored]  # Inputs that an output of the same size may overwrite as the kernel runs.
    ops: tuple[str, ...]
    source: Source
    on_host: bool = False
    offsets: tuple[int, ...] = ()  # For each input, the bytes that its argument skips; empty if none does.
    lines: tuple[Source, ...] = ()  # For each fused term, where it came from.


def describe(graph: ClosedGraph, groups: list[FusionGroup], target: Target) -> list[Launch]:
    needed = {*graph.outputs, *(node for group in groups for node in group.reads)}
    return [_launch(group, needed, target) for group in groups if group.size]


def copying(array_type: ArrayType) -> Fused:
    size = math.prod(array_type.shape)
    return Fused((Term("load", (), array_type.dtype, size, 0),), (0,), size, None)


def copy_of(stored: Stored) -> Launch:
    target = Stored(placeholder(stored.type, stored.node.device))
    return Launch(copying(stored.type), [stored], [target], [], ("copy",), stored.node.source)


def _launch(group: FusionGroup, needed: set[Node], target: Target) -> Launch:
    call, members = group.call, group.members
    ops = tuple(node.attrs["how"] if node.op is REDUCE else node.op.name for node in members)
    inputs: list[tuple[Node, int]] = []
    lines: tuple[Source, ...] = ()
    impl = None if call is None else choose_impl(call, target, with_epilogue=len(members) > 1)
    if call is None or (impl is not None and impl.takes_epilogue):
        written = [node for node in members if node in needed]
        fused, inputs, lines = _fused(group, written)
        outputs = [Stored(node) for node in written]
    else:
        fused, outputs = None, [Stored(call, result) for result in range(len(call.results) or 1)]
    replaceable = [Stored.of(node) for node, _ in inputs if group.reads[node] == ALIGNED and node.size == group.size]
    if group.space is not None and any(len(parts_in_step(node)) > 1 for node in members):
        replaceable = []  # Joined totals may be as many as an input's elements, but lie in another order.
    spec: Spec | None = fused
    on_host = call is not None and call.op is HOST
    if call is not None:
        views = [as_view(operand) for operand in call.inputs]
        name, attrs = (call.attrs["op"], call.attrs["attrs"]) if on_host else (call.op.name, tuple(call.attrs.items()))
        operands = tuple(Strided(layout, base.dtype) for base, layout in views)
        spec = Call(name, operands, call.results or (call.type,), attrs, fused, impl.name if impl else "")
        inputs, ops = [(base, 0) for base, _ in views] + inputs, (name,) if on_host else ops
        if impl is not None and impl.works_in_place and _can_work_in_place(call):
            replaceable = [Stored.of(views[0][0])]
        on_host = on_host or call.op is COLLECTIVE
    assert spec is not None
    stored, offsets = [Stored.of(node) for node, _ in inputs], tuple(offset for _, offset in inputs)
    return Launch(spec, stored, outputs, replaceable, ops, (call or members[-1]).source, on_host, offsets, lines)


def _can_work_in_place(call: Node) -> bool:
    """Whether the array that it changes is laid out as the result, and is not the source of the changes too."""
    (base, layout), *others = map(as_view, call.inputs)
    return layout.is_whole(base.size) and all(Stored.of(other) != Stored.of(base) for other, _ in others)


def _fused(group: FusionGroup, written: list[Node]) -> tuple[Fused, list[tuple[Node, int]], tuple[Source, ...]]:
    """Numbers the terms in the order of a walk from the outputs, which depends on structure alone."""
    numbers: dict[Node, int] = {}
    terms: list[Term] = []
    inputs: list[tuple[Node, int]] = []
    pending = written[::-1]
    while pending:
        node = pending[-1]
        is_element = node.op is VIEW and node.inputs[0] in group.reads and is_one_element(node)
        is_leaf = node in group.reads or node is group.call or is_element
        if not is_leaf and (missing := [operand for operand in node.inputs if operand not in numbers]):
            pending += missing[::-1]
            continue
        if pending.pop() in numbers:
            continue
        numbers[node] = len(terms)
        if node is group.call:
            terms.append(Term("product", (), node.dtype, node.size))
        elif node in group.reads:
            terms.append(Term("load", (), node.dtype, node.size, len(inputs)))
            inputs.append((node, 0))
        elif is_leaf:
            terms.append(Term("element", (), node.dtype, node.size, len(inputs)))
            inputs.append((node.inputs[0], node.attrs["layout"].offset * node.dtype.itemsize))
        else:
            name = node.attrs["how"] if node.op is REDUCE else node.op.name
            terms.append(Term(name, tuple(numbers[x] for x in node.inputs), node.dtype, node.size, _attr(node)))
    fused = Fused(tuple(terms), tuple(numbers[node] for node in written), group.size, group.space)
    return fused, inputs, tuple(node.source for node in numbers)


def _attr(node: Node) -> Any:
    if node.op is VIEW:
        return node.attrs["layout"]
    if node.op is REDUCE:
        return "ordered" if is_ordered(node) else None
    if node.op is PARTIAL_COLUMN_SUM:
        return node.attrs["row_tile"]
    if parts_in_step(node):
        return node.attrs["span"], node.attrs.get("rows", 1)
    if node.op is CONSTANT:
        return node.attrs["bits"]
    if node.op is SIZE:
        return node.attrs["value"]
    if node.op is TAKE or node.op is CONCAT:
        axis, first = node.attrs["axis"], node.inputs[0]
        extents = first.shape[axis] if node.op is TAKE else tuple(part.shape[axis] for part in node.inputs)
        return extents, math.prod(first.shape[axis + 1 :])
    return "fast_math" if "fast_math" in node.attrs else node.attrs.get("word")
