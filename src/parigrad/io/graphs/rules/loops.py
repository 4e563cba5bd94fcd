"""Rules for the loop, whose body is stored as ordinary nodes that start from `step_input` nodes."""

from parigrad.core.dtypes import is_complex
from parigrad.graph.node import ancestors
from parigrad.graph.op import Node
from parigrad.io.graphs.rules.base import Site, check_shape, check_type, require, rule
from parigrad.library.loop.op import LOOP, Body
from parigrad.ops.sources import CONSTANT, IOTA, PLACEHOLDER

_MAX_OPERANDS = 1 << 16
_MAX_STEPS = 1 << 31


def is_step_input(node: Node) -> bool:
    return node.op is PLACEHOLDER and "in_step" in node.attrs


@rule("step_input", 0)
def _step_input(op: str, site: Site) -> Node:
    return Node(PLACEHOLDER, (), {"in_step": True}, *site.type, site.device)


@rule("loop", 3, _MAX_OPERANDS, has_results=True, carries=int, slices=int, constants=int, length=int, reverse=bool)
def _loop(
    op: str, site: Site, *nodes: Node, carries: int, slices: int, constants: int, length: int, reverse: bool
) -> Node:
    count = carries + slices + constants
    require(
        min(carries, slices, constants) >= 0 and count and len(nodes) >= 2 * count + max(carries, 1),
        "its counts do not fit its operands.",
    )
    require(0 < length <= _MAX_STEPS, f"it cannot take {length} steps.")
    require(not any(is_complex(node.dtype) for node in nodes), "it takes complex numbers as pairs.")
    operands, inputs, outputs = nodes[:count], nodes[count : 2 * count], nodes[2 * count :]
    own = set(filter(is_step_input, inputs))
    require(len(own) == count, "each operand needs a step_input of its own.")
    sources = [node for node in ancestors(outputs) if not node.inputs and node.op not in (CONSTANT, IOTA)]
    require(own.issuperset(sources), "its body reads an array that is not one of its step inputs.")
    for number, (operand, inner) in enumerate(zip(operands, inputs, strict=True)):
        is_sliced = carries <= number < carries + slices
        check_type(f"operand {number}", operand, (length,) * is_sliced + inner.shape, inner.dtype)
    for number, output in enumerate(outputs):
        if number < carries:
            check_type(f"carry {number}", output, *inputs[number].type)
        else:
            check_shape((length, *output.shape))
    return LOOP(*operands, body=Body(inputs, outputs, carries, slices), length=length, reverse=reverse)
