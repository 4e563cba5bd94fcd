"""Finds anchors: the ops that a written-out layer must contain. Most graphs have none, and need no rewriter."""

from collections.abc import Callable, Sequence

from parigrad.compiler.patterns.extents import are_equal
from parigrad.graph.op import Node

Entries = Sequence[tuple[Node, tuple[Node, ...]]]

_MOVES = frozenset(["cast", "reshape", "permute", "broadcast", "stop_gradient", "copy"])
_ADJUSTS = _MOVES | {"add", "subtract", "multiply", "divide", "maximum", "where"}
_DROPS, _LONGEST_DROPOUT = frozenset(["multiply", "divide", "where"]), 3
_LONGEST_STATISTIC = 20  # Steps from a sum of squares to its root, most of which are casts in low precision.


def _moved(node: Node) -> Node:
    while node.op.name in _MOVES and (inputs := node.inputs):
        node = inputs[0]
    return node


def _is_root_of_a_sum(root: Node, node: Node) -> bool:
    for _ in range(_LONGEST_STATISTIC):
        name, inputs = node.op.name, node.inputs
        if name == "sum":
            return any(_moved(x).op.name in ("multiply", "power") for x in inputs)
        if name not in _ADJUSTS:
            return False
        computed = inputs[-1:] if name == "where" else [x for x in inputs if _moved(x).inputs]
        if not computed or (len(computed) > 1 and name != "subtract"):
            return False
        node = computed[0]
    return False


def _is_shifted(exp: Node, x: Node) -> bool:
    x = _moved(x)
    return x.op.name == "subtract" and any(_moved(peak).op.name == "max" for peak in x.inputs[1:])


def _joins_turned_halves(concat: Node, *parts: Node) -> bool:
    if len(parts) not in (2, 3) or concat.attrs["axis"] != concat.ndim - 1:
        return False
    names = {_moved(part).op.name for part in parts[:2]}
    return ("negative" in names or names <= {"add", "subtract"}) and are_equal(parts[0].shape[-1:], parts[1].shape[-1:])


_IS_ANCHOR: dict[str, Callable[..., object]] = {
    "sqrt": _is_root_of_a_sum,
    "exp": _is_shifted,
    "erf": lambda erf, x: True,
    "tanh": lambda tanh, x: _moved(x).op.name == "multiply",
    "softmax": lambda softmax, x: softmax.ndim > 1,
    "concat": _joins_turned_halves,
    "loop": lambda loop, *_: anchors_among(loop.attrs["body"].nodes),
}


def anchors_among(nodes: Sequence[Node]) -> list[Node]:
    """The nodes around which a pattern may lie. Work in exact mode has none, and nor has work that has run."""
    candidates = [x for x in nodes if x.op.name in _IS_ANCHOR]
    found = [x for x in candidates if not x.exact and (inputs := x.inputs) and _IS_ANCHOR[x.op.name](x, *inputs)]
    if any(x.op.name == "softmax" for x in found):
        multiplied = {_moved(operand) for x in nodes if x.op.name == "matmul" for operand in x.inputs}
        for _ in range(_LONGEST_DROPOUT):
            multiplied |= {_moved(operand) for x in multiplied if x.op.name in _DROPS for operand in x.inputs}
        found = [x for x in found if x.op.name != "softmax" or x in multiplied]
    return found
