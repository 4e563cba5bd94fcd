"""Adds an output that reports indices out of range, so that kernels need no way to raise."""

from collections.abc import Sequence
from typing import NamedTuple

from parigrad.compiler.graph import Graph, Mapped, copy_node, rebuild
from parigrad.core.dtypes import int64, limits
from parigrad.core.modes import Source
from parigrad.ops.elementwise import WHERE
from parigrad.ops.indexing import CHECK_INDEX
from parigrad.ops.loops import LOOP, Body
from parigrad.ops.registry import Node, results_of
from parigrad.ops.sources import placeholder
from parigrad.ops.views import concat

_ALL_VALID = limits(int64)[0]


class Guard(NamedTuple):
    size: int
    wrap: bool
    source: Source


def _has_checks(nodes: Sequence[Node]) -> bool:
    return any(x.op is CHECK_INDEX or (x.op is LOOP and _has_checks(x.attrs["body"].nodes)) for x in nodes)


def _guarded_loop(node: Node, inputs: list[Node]) -> tuple[tuple[Node, ...], list[Guard]]:
    """The loop with one more carry, the first, in which the reports of its steps gather."""
    body: Body = node.attrs["body"]
    graph, guards = add_guards(Graph(body.inputs, body.outputs))
    if not guards:
        return results_of(copy_node(node, inputs)), guards
    *outputs, report = graph.outputs
    earlier = placeholder(report.type, report.device)
    guarded = Body([earlier, *body.inputs], [earlier.maximum(report), *outputs], body.carries + 1, body.slices)
    return LOOP.all(report.filled(_ALL_VALID), *inputs, **node.attrs | {"body": guarded}), guards


def add_guards(graph: Graph) -> tuple[Graph, list[Guard]]:
    """If there are guards, the graph gains a last output with one int64 for each."""
    guards: list[Guard] = []
    reports: list[Node] = []

    def visit(node: Node, inputs: list[Node]) -> Mapped:
        if node.op is LOOP:
            results, inner = _guarded_loop(node, inputs)
            reports.extend(results[: bool(inner)])
            guards.extend(inner)
            return results[bool(inner) :]
        if node.op is CHECK_INDEX and node.size:
            index, size, wrap = inputs[0].reshape((node.size,)), node.attrs["size"], node.attrs["wrap"]
            bad = (index >= size) | (index < (-size if wrap else 0))
            reports.append(WHERE(bad, index.maximum(_ALL_VALID + 1), _ALL_VALID).max(keepdims=True))
            guards.append(Guard(size, wrap, node.source))
        return copy_node(node, inputs)

    if not _has_checks(graph.nodes()):
        return graph, guards
    graph = rebuild(graph, visit)
    return Graph(graph.inputs, [*graph.outputs, concat(reports, 0)] if reports else graph.outputs), guards


def first_fault(guards: Sequence[Guard], report: Sequence[int]) -> str | None:
    for (size, wrap, (file, line)), index in zip(guards, report, strict=True):
        if index != _ALL_VALID:
            return (
                f"index {index} is out of range for an axis of size {size}, at {file}:{line}. "
                f"Use indices from {-size if wrap else 0} to {size - 1}."
            )
    return None
