"""What legalization offers to the staging of an op."""

from collections.abc import Callable, Sequence
from typing import Protocol

from parigrad.compiler.graph import Mapped
from parigrad.compiler.target import Target
from parigrad.core.dtypes import is_float
from parigrad.core.modes import is_exact
from parigrad.ops.registry import Node, Op


class Lowering(Protocol):
    target: Target

    def inline(self, inputs: Sequence[Node], define: Callable[..., Mapped]) -> Mapped:
        """Lowers what `define` makes, in ordinary ops, of inputs that are lowered already."""

    def call(self, node: Node, inputs: Sequence[Node]) -> Node:
        """The node as a call of its template, with each operand in memory and in a layout that the target reads."""


# `stage(lowering, node, *inputs)` gives the lowered node. Its inputs are lowered, and a lone result is not empty.
STAGES: dict[Op, Callable[..., Mapped]] = {}


def stage(*ops: Op) -> Callable[[Callable[..., Mapped]], None]:
    return lambda lower: STAGES.update(dict.fromkeys(ops, lower))


def needs_order(node: Node) -> bool:
    """Whether the op must become the same arithmetic on every target and in every layout. Integers never round."""
    return is_exact(node.source) and is_float((node.results or [node.type])[0].dtype)


def ordered(op: Op, like: Node, *inputs: Node, **attrs: object) -> Node:
    """An op with the type of `like`, whose template keeps to the order that all devices have."""
    return Node(op, inputs, attrs | {"ordered": True}, like.shape, like.dtype, like.device)


def chunk_length(length: int, most: int) -> int:
    """A divisor of `length` near `most` if there is one, so that no remainder needs a kernel of its own."""
    return next((chunk for chunk in range(most, most // 4, -1) if length % chunk == 0), most)
