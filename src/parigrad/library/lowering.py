"""What legalization offers to the lowering rule of an op."""

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol, TypeAlias

from parigrad import library
from parigrad.graph.closed import ClosedGraph, Mapped
from parigrad.graph.op import Node, Op
from parigrad.library.impl import impls_of
from parigrad.library.target import Target


class Lowering(Protocol):
    target: Target
    channels_last: bool  # Whether this graph's activations are best stored with their channels innermost.

    def inline(self, inputs: Sequence[Node], define: Callable[..., Mapped]) -> Mapped:
        """Lowers what `define` makes, in ordinary ops, of inputs that are lowered already."""

    def call(self, node: Node, inputs: Sequence[Node]) -> Node:
        """The node as a call of its implementation, with each operand in memory and in a layout that this reads."""

    def stored(self, x: Node, define: Callable[..., Node], *options: Hashable) -> Node:
        """`define(x, *options)` as one whole array, which is made only once however many calls ask for it."""

    def on_host(self, node: Node, inputs: Sequence[Node]) -> Node:
        """The node as a step that runs its reference in NumPy."""

    def simplified(self, graph: ClosedGraph) -> ClosedGraph:
        """The graph with equal nodes shared, and the rewrites applied."""


# `rule(lowering, node, *inputs)` gives the lowered node. Its inputs are lowered, and a lone result is not empty. With
# `None`, it leaves the node to what every op gets: an implementation, or else its decomposition, or else the host.
LoweringRule: TypeAlias = Callable[..., Mapped | None]
_RULES: dict[Op, LoweringRule] = {}


def lowering_rule(*ops: Op) -> Callable[[LoweringRule], None]:
    return lambda lower: _RULES.update(dict.fromkeys(ops, lower))


def lowering_rule_of(op: Op) -> LoweringRule | None:
    library.load("lowering")
    return _RULES.get(op)


def has_kernels(op: Op) -> bool:
    """Whether some device runs the op in a way of its own, and not as its decomposition or on the host."""
    return lowering_rule_of(op) is not None or bool(impls_of(op.name, "cpu") or impls_of(op.name, "gpu"))


def ordered(op: Op, like: Node, *inputs: Node, **attrs: object) -> Node:
    """An op with the type of `like`, whose template keeps to the order that all devices have."""
    return Node(op, inputs, attrs | {"ordered": True}, like.shape, like.dtype, like.device)
