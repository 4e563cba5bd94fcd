"""Finds the indices that kernels would trust, though nothing in the graph proves them to be in range.

The proof is by intervals, from each op's `value_range`. It spares a saved graph the checks that a direct call lacks.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from parigrad.core.dtypes import int64, limits
from parigrad.graph.closed import ClosedGraph, copy_node, rebuild
from parigrad.graph.op import Node, named_operands
from parigrad.graph.schema import Range
from parigrad.library.loop.op import LOOP, Body
from parigrad.ops.indexing import checked

Guard = Callable[[Node, int], Node]  # From indices and a size to indices that are provably below it.


def clamped(index: Node, size: int) -> Node:
    """For indices that the functions that recorded them vouch for. It fuses with whatever computes them."""
    return index.maximum(0).minimum(size - 1)


def reported(index: Node, size: int) -> Node:
    """For indices that nobody vouches for. One that is out of range raises an error when the graph runs."""
    return checked(index.astype(int64), size, wrap=False).astype(index.dtype)


def with_safe_indices(graph: ClosedGraph, known: Mapping[Node, np.ndarray | Range], guard: Guard) -> ClosedGraph:
    """The same graph if every index is proved. `known` has the values, or the range, of some of its inputs."""
    nodes, given = graph.nodes(), set(graph.inputs)  # An input that was computed beforehand still has its op.
    bounds = {node: _bounds(node) for node in nodes if node.op.trusted_indices is not None and node not in given}
    loops = [node for node in nodes if node.op is LOOP]
    asked = [node.inputs[place] for node, sizes in bounds.items() for place in sizes]
    ranges = _ranges(nodes, [*asked, *(x for loop in loops for x in loop.inputs)], known)
    unproved = {node: left for node, sizes in bounds.items() if (left := _unproved(sizes, node.inputs, ranges))}
    bodies = {loop: body for loop in loops if (body := _safe_body(loop, ranges, guard)) is not loop.attrs["body"]}
    if not (unproved or bodies):
        return graph

    def visit(node: Node, inputs: list[Node]) -> Node:
        for place, size in unproved.get(node, {}).items():
            inputs[place] = guard(inputs[place], size)
        return LOOP(*inputs, **node.attrs | {"body": bodies[node]}) if node in bodies else copy_node(node, inputs)

    return rebuild(graph, visit)


def _bounds(node: Node) -> dict[int, int]:
    """The size that each index operand must stay below, by its place."""
    assert node.op.trusted_indices is not None
    places = named_operands(node, range(len(node.inputs)))
    return {getattr(places, name): size for name, size in node.op.trusted_indices(*node.inputs, **node.attrs).items()}


def _unproved(sizes: Mapping[int, int], inputs: Sequence[Node], ranges: Mapping[Node, Range]) -> dict[int, int]:
    def is_proved(index: Node, size: int) -> bool:
        return not index.size or (ranges[index][0] >= 0 and ranges[index][1] < size)

    return {place: size for place, size in sizes.items() if not is_proved(inputs[place], size)}


def _safe_body(loop: Node, ranges: Mapping[Node, Range], guard: Guard) -> Body:
    body: Body = loop.attrs["body"]
    fixed = list(zip(body.inputs, loop.inputs, strict=True))[body.carries :]  # A carry may become anything.
    graph = ClosedGraph(body.inputs, body.outputs)
    safe = with_safe_indices(graph, {inner: ranges[outer] for inner, outer in fixed if outer in ranges}, guard)
    return body if safe is graph else Body(body.inputs, safe.outputs, body.carries, body.slices)


def _ranges(nodes: list[Node], asked: list[Node], known: Mapping[Node, np.ndarray | Range]) -> dict[Node, Range]:
    """Of the integers among `asked`. A node with several results has the range of those that are integers."""
    needed = {node for node in asked if node.dtype.kind in "iub"}
    for node in reversed(nodes):
        if node in needed and (node.op.value_range is not None or node.op.kind == "view"):
            needed.update(x for x in node.inputs if x.dtype.kind in "iub")
    ranges: dict[Node, Range] = {}
    for node in filter(needed.__contains__, nodes):
        found = _range(node, ranges, known) if node.size else None
        least, most = map(int, limits(node.dtype))
        if found is not None and (node.results or least <= found[0] <= found[1] <= most):
            ranges[node] = found
        elif not node.results:  # What overflows may wrap to any value.
            ranges[node] = least, most
    return ranges


def _range(node: Node, ranges: Mapping[Node, Range], known: Mapping[Node, np.ndarray | Range]) -> Range | None:
    if (values := known.get(node)) is not None:
        return (int(values.min()), int(values.max())) if isinstance(values, np.ndarray) else values
    if node.op.kind == "view":
        return ranges.get(node.inputs[0])
    return None if node.op.value_range is None else node.op.value_range(node, *map(ranges.get, node.inputs))
