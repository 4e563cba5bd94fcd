"""Shares equal nodes, drops dead ones, and applies the rewrites."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from parigrad.core.dtypes import widened
from parigrad.core.sizes import is_sized
from parigrad.graph.closed import ClosedGraph, copy_node, rebuild
from parigrad.graph.op import Node, Op
from parigrad.library.attention.op import ATTENTION, ATTENTION_BACKWARD, MASK_BACKWARD
from parigrad.library.collective.op import COLLECTIVE
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import CHAIN, COPY, NEGATIVE, STOP_GRADIENT
from parigrad.ops.reductions import SUM
from parigrad.ops.sources import CONSTANT, constant_value
from parigrad.ops.views import BROADCAST, PERMUTE, SLICE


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


@rewrite(SUM, exact=False)
def sum_mask_gradient_in_its_kernel(node: Node, x: Node) -> Node | None:
    """The gradient of a bias that the batch or the heads share is then never as large as all the scores."""
    if x.op is not MASK_BACKWARD or "summed" in x.attrs:
        return None
    if not (summed := tuple(axis for axis in node.attrs["axes"] if axis < 2)):
        return None
    return MASK_BACKWARD(*x.inputs, **x.attrs, summed=summed).sum(node.attrs["axes"][len(summed) :], keepdims=True)


def _whole_slices(nodes: list[Node], outputs: Sequence[Node]) -> set[Node]:
    """Those that cover their axes at the present run-time sizes, which a guard then tells from all other sizes.

    A fixed plan has no such slice, and may therefore fuse and order its sums in another way. Attention's order is the
    same for any strides, so that a cache can fill up without a new plan.
    """
    gaps = {x: x.inputs[0].shape[x.attrs["axis"]] - x.attrs["length"] for x in nodes if x.op is SLICE}
    if not (gaps := {x: gap for x, gap in gaps.items() if is_sized(gap) and x.attrs["step"] == 1}):
        return set()
    read = set(outputs)
    for node in reversed(nodes):
        if node in read if node.op.kind == "view" else node.op not in (ATTENTION, ATTENTION_BACKWARD):
            read.update(node.inputs)
    return {x for x, gap in gaps.items() if x in read and not gap}


def simplify(graph: ClosedGraph) -> ClosedGraph:
    known: dict[Hashable, Node] = {}
    nodes = graph.nodes()
    whole = _whole_slices(nodes, graph.outputs)

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node in whole:
            return inputs[0]
        found = REWRITES.get(node.op)
        if found and (found.exact or not node.exact) and (replacement := found.apply(node, *inputs)):
            return replacement
        if node.op is COLLECTIVE:
            return copy_node(node, inputs)
        key = (node.op, node.shape, node.dtype, node.exact, *node.attrs.items(), *inputs)
        if key not in known:
            known[key] = copy_node(node, inputs)
        return known[key]

    return rebuild(graph, visit, nodes)
