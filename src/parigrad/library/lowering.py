"""What legalization offers to the lowering rule of an op."""

from collections.abc import Callable, Sequence
from typing import Protocol

from parigrad.core.dtypes import is_float
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, Op
from parigrad.library.target import Target


class Lowering(Protocol):
    target: Target

    def inline(self, inputs: Sequence[Node], define: Callable[..., Mapped]) -> Mapped:
        """Lowers what `define` makes, in ordinary ops, of inputs that are lowered already."""

    def call(self, node: Node, inputs: Sequence[Node]) -> Node:
        """The node as a call of its template, with each operand in memory and in a layout that the target reads."""


# `rule(lowering, node, *inputs)` gives the lowered node. Its inputs are lowered, and a lone result is not empty.
LOWERING_RULES: dict[Op, Callable[..., Mapped]] = {}


def lowering_rule(*ops: Op) -> Callable[[Callable[..., Mapped]], None]:
    return lambda lower: LOWERING_RULES.update(dict.fromkeys(ops, lower))


def needs_order(node: Node) -> bool:
    """Whether the op must become the same arithmetic on every target and in every layout. Integers never round."""
    return node.exact and is_float((node.results or [node.type])[0].dtype)


def ordered(op: Op, like: Node, *inputs: Node, **attrs: object) -> Node:
    """An op with the type of `like`, whose template keeps to the order that all devices have."""
    return Node(op, inputs, attrs | {"ordered": True}, like.shape, like.dtype, like.device)


def chunk_length(length: int, most: int) -> int:
    """A divisor of `length` near `most` if there is one, so that no remainder needs a kernel of its own."""
    return next((chunk for chunk in range(most, most // 4, -1) if length % chunk == 0), most)
