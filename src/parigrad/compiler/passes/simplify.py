"""Shares equal nodes, drops dead ones, and applies the rewrites."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from parigrad.core.dtypes import widened
from parigrad.graph.closed import ClosedGraph, copy_node, rebuild
from parigrad.graph.op import Node, Op
from parigrad.library.collective.op import COLLECTIVE
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import CHAIN, COPY, NEGATIVE, STOP_GRADIENT
from parigrad.ops.sources import CONSTANT, constant_value
from parigrad.ops.views import BROADCAST, PERMUTE


class Rewrite(NamedTuple):
    apply: Callable[..., Node | None]  # From the node and its inputs to a replacement, or `None`.
    exact: bool  # Whether it keeps every result's bits.


REWRITES: dict[Op, Rewrite] = {}


def rewrite(*ops: Op, exact: bool) -> Callable[[Callable[..., Node | None]], None]:
    return lambda apply: REWRITES.update(dict.fromkeys(ops, Rewrite(apply, exact)))


@rewrite(COPY, STOP_GRADIENT, exact=True)
def drop_identity(node: Node, x: Node) -> Node:
    return x


@rewrite(NEGATIVE, exact=True)
def cancel_double_negation(node: Node, x: Node) -> Node | None:
    return x.inputs[0] if x.op is NEGATIVE else None


@rewrite(CAST, exact=True)
def cancel_round_trip(node: Node, x: Node) -> Node | None:
    widening = x.op is CAST and x.inputs[0].dtype is node.dtype and x.dtype is widened(node.dtype)
    return x.inputs[0] if widening else None


@rewrite(PERMUTE, exact=True)
def merge_permutations(node: Node, x: Node) -> Node | None:
    return x.inputs[0].permute(*(x.attrs["axes"][axis] for axis in node.attrs["axes"])) if x.op is PERMUTE else None


@rewrite(CHAIN, exact=True)
def multiply_by_known_cotangent(node: Node, a: Node, b: Node) -> Node | None:
    base = a.inputs[0] if a.op is BROADCAST else a
    return a * b if base.op is CONSTANT and constant_value(base) != 0 else None


def simplify(graph: ClosedGraph) -> ClosedGraph:
    known: dict[Hashable, Node] = {}

    def visit(node: Node, inputs: list[Node]) -> Node:
        found = REWRITES.get(node.op)
        if found and (found.exact or not node.exact) and (replacement := found.apply(node, *inputs)):
            return replacement
        if node.op is COLLECTIVE:
            return copy_node(node, inputs)
        key = (node.op, node.shape, node.dtype, node.exact, *node.attrs.items(), *inputs)
        if key not in known:
            known[key] = copy_node(node, inputs)
        return known[key]

    return rebuild(graph, visit)
