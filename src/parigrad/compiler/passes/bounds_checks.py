"""Adds an output that reports indices out of range, so that kernels need no way to raise.

A plan that updates state keeps the old state if it meets such an index, on this rank or on any other.
"""

import functools
from collections.abc import Mapping, Sequence

from parigrad.compiler.checked_indices import is_checked
from parigrad.compiler.plan import ALL_VALID, OTHER_RANKS, BoundsCheck
from parigrad.core.dtypes import float32, int64
from parigrad.graph.closed import ClosedGraph, Mapped, copy_node, rebuild
from parigrad.graph.node import ancestors, on_behalf_of
from parigrad.graph.op import Node, constant
from parigrad.library.collective.op import COLLECTIVE
from parigrad.library.loop.op import LOOP, Body
from parigrad.ops.elementwise import WHERE
from parigrad.ops.indexing import SCATTER, SCATTER_ADD
from parigrad.ops.sources import placeholder
from parigrad.ops.views import RESHAPE, concat


def _checked_loop(node: Node, inputs: list[Node]) -> tuple[tuple[Node, ...], list[BoundsCheck]]:
    """The loop with one more carry, the first, in which the reports of its steps gather."""
    body: Body = node.attrs["body"]
    graph, bounds_checks = add_bounds_checks(ClosedGraph(body.inputs, body.outputs), {})
    *outputs, report = graph.outputs
    if node.attrs.get("guarded"):  # With its indices clamped, a search might never end.
        outputs[-1] = WHERE(report.max().equals(ALL_VALID), outputs[-1], 0)
    earlier = placeholder(report.type, report.device)
    checked = Body([earlier, *body.inputs], [earlier.maximum(report), *outputs], body.carries + 1, body.slices)
    return LOOP.all(report.filled(ALL_VALID), *inputs, **node.attrs | {"body": checked}), bounds_checks


def _without_reshapes(node: Node) -> Node:
    while node.op is RESHAPE:
        node = node.inputs[0]
    return node


def _scatters_in_place(graph: ClosedGraph, updates: Mapping[int, int], checks: Sequence[Node]) -> dict[int, Node]:
    """By output, those that can skip their rows. Choosing between whole arrays would cost a copy of each."""
    ends = {new: _without_reshapes(graph.outputs[new]) for new in updates}
    scatters = {
        new: node
        for new, node in ends.items()
        if node.op in (SCATTER, SCATTER_ADD) and _without_reshapes(node.inputs[0]) is graph.inputs[updates[new]]
    }
    before_verdict = set(ancestors(checks)) if scatters else set()
    return {new: node for new, node in scatters.items() if node not in before_verdict}


def add_bounds_checks(graph: ClosedGraph, updates: Mapping[int, int]) -> tuple[ClosedGraph, list[BoundsCheck]]:
    """If there are bounds checks, the graph gains a last output with one int64 for each.

    `updates` maps the number of an output to that of the input whose values it must keep if a check fails.
    """
    nodes = graph.nodes()
    checks = [node for node in nodes if is_checked(node)]
    collectives = [node for node in nodes if node.op is COLLECTIVE] if updates else []
    if not (checks or collectives):
        return graph, []
    scatters = _scatters_in_place(graph, updates, checks)
    unvisited, waiting = set(checks), set(scatters.values())
    bounds_checks: list[BoundsCheck] = []
    reports: list[Node] = []

    def is_own_valid() -> Node:
        worst = [report.max() if report.size > 1 else report.reshape(()) for report in reports]
        none = constant(ALL_VALID, int64, nodes[0].device)
        return functools.reduce(Node.maximum, worst or [none]).equals(none)

    @functools.cache
    def faults_of_all_ranks() -> Node:
        """Or the other ranks would take a step that this one does not, with gradients from its bad batch."""
        own = (~is_own_valid()).astype(float32).reshape((1,))
        return COLLECTIVE.all(own, collective=collectives[0].attrs["collective"].poll())[0]

    @functools.cache
    def is_valid() -> Node:
        if not collectives:
            return is_own_valid()
        faults = faults_of_all_ranks()
        reports.append(WHERE(faults > 0, constant(0, int64, faults.device), ALL_VALID))
        bounds_checks.append(OTHER_RANKS)
        return faults.reshape(()).equals(0)

    def visit(node: Node, inputs: list[Node]) -> Mapped:
        if node in unvisited:
            unvisited.remove(node)
            if node.op is LOOP:
                (report, *results), inner = _checked_loop(node, inputs)
                reports.append(report)
                bounds_checks.extend(inner)
                return tuple(results)
            index, size, wrap = inputs[0].reshape((node.size,)), node.attrs["size"], node.attrs["wrap"]
            bad = (index >= size) | (index < (-size if wrap else 0))
            reports.append(WHERE(bad, index.maximum(ALL_VALID + 1), ALL_VALID).max(keepdims=True))
            bounds_checks.append(BoundsCheck(size, wrap, node.source))
        elif node in waiting:
            base, index, values = inputs
            rows = WHERE(is_valid(), index, base.shape[node.attrs["axis"]])
            return node.op(base, rows, values, **node.attrs, may_skip=True)
        elif node.op is COLLECTIVE and updates and not unvisited:
            faults_of_all_ranks()  # It starts ahead of the gradients, so that no rank waits for it.
        return copy_node(node, inputs)

    rebuilt = rebuild(graph, visit, _checks_first(nodes, checks, waiting))
    outputs = list(rebuilt.outputs)
    for new, old in updates.items():
        if new not in scatters:
            with on_behalf_of(outputs[new]):
                outputs[new] = WHERE(is_valid(), outputs[new], graph.inputs[old])
    return ClosedGraph(graph.inputs, [*outputs, concat(reports, 0)]), bounds_checks


def _checks_first(nodes: list[Node], checks: Sequence[Node], waiting: set[Node]) -> list[Node]:
    """The nodes in an order in which no check comes after one that waits for the verdict."""
    if not (waiting and checks):
        return nodes
    first = next(place for place, node in enumerate(nodes) if node in waiting)
    needed = set(ancestors(checks))
    return nodes[:first] + sorted(nodes[first:], key=lambda node: node not in needed)
