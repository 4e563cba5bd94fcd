"""A call of a function on nodes, recorded as one node. It is inlined only when a plan is made.

Uncompiled work is recorded, walked and hashed at every step, but planned once. So arithmetic that is the same at each
step, such as an optimizer's or a backward pass, costs far less this way, and the compiler still sees the plain ops.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from parigrad.core.dtypes import bool_
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, Op, results_of
from parigrad.graph.schema import SHAPE, Attr, Operands

_HASHABLE = Attr("anything hashable", lambda x: isinstance(x, Hashable), is_stored=False)


def _expanded(*inputs: Node, function: Callable[..., Sequence[Node]], options: Any, **sizes: Any) -> tuple[Node, ...]:
    return tuple(function(*options, *inputs, **sizes))


# No pass and no file meets it, so it is in neither table of ops.
INLINED = Op(
    "inlined",
    "composite",
    lambda *inputs, **attrs: [node.type for node in _expanded(*inputs, **attrs)],
    operands=Operands("inputs*"),
    attrs={"function": _HASHABLE, "options": _HASHABLE, "sizes": SHAPE.optional()},
    decomposition=_expanded,
    is_stored=False,
)


def inlined_call(
    function: Callable[..., Sequence[Node]],
    options: tuple[Hashable, ...],
    inputs: tuple[Node, ...],
    types: tuple[ArrayType, ...],
    **sizes: tuple[int, ...],
) -> tuple[Node, ...]:
    """Stands for `function(*options, *inputs)`, whose results have these types. No transform may be open.

    The function must be pure and must not raise, since it runs later, or not at all if its plan is known. It
    may get inputs with run-time sizes. If it needs further sizes, it takes them by the keyword `sizes`.
    """
    node = Node(INLINED, inputs, {"function": function, "options": options, **sizes}, (), bool_, inputs[0].device)
    node.results = types
    return results_of(node)
