"""GELU: `x * (1 + gate) / 2`, where the gate is `erf(x / sqrt(2))` or its approximation by `tanh`.

Both the gate's argument and the result are compared as polynomials, so their terms may be grouped in any way.
"""

import math
from collections.abc import Iterator

from parigrad.compiler.patterns.matcher import (
    Match,
    Matcher,
    holds,
    in_written_precision,
    is_close,
    operands,
    uncast,
    unwidened,
)
from parigrad.core.dtypes import DType
from parigrad.core.symbols import applied
from parigrad.graph.op import Node
from parigrad.ops.activations import GELU
from parigrad.ops.elementwise import ADD, DIVIDE, MULTIPLY, POWER, TANH

Polynomial = dict[tuple[int, int], float]  # The coefficients, by the powers of x and of the gate.

_SLOPE = math.sqrt(2 / math.pi)
_UNDER_TANH: Polynomial = {(1, 0): _SLOPE, (3, 0): _SLOPE * 0.044715}
_UNDER_ERF: Polynomial = {(1, 0): math.sqrt(0.5)}
_RESULT: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_DEEPEST = 7


def _unless_extreme(number: float) -> float:
    """NaN is close to no coefficient. So a number takes a guard only in what has the form of a GELU."""
    return number if 2**-6 < number < 2**6 else math.nan


def _polynomial(matcher: Matcher, node: Node, x: Node, gate: Node, depth: int = _DEEPEST) -> Polynomial:
    """Empty if it is none. Nor may terms cancel, or constants be extreme, since either could overflow on the way."""
    if holds(node, x):
        return {(1, 0): 1.0}
    if (node := uncast(node)) is gate:
        return {(0, 1): 1.0}
    if (number := matcher.number(node)) is not None:
        return {(0, 0): applied(_unless_extreme, number)}
    if not depth or node.op not in (ADD, MULTIPLY, DIVIDE, POWER) or not (pair := operands(node, node.op)):
        return {}
    if not (a := _polynomial(matcher, pair[0], x, gate, depth - 1)):
        return {}
    if not (b := _polynomial(matcher, pair[1], x, gate, depth - 1)):
        return {}
    if node.op is ADD:
        return a | b if a.keys().isdisjoint(b) else {}
    if node.op is MULTIPLY:
        product = {(i + k, j + m): c * d for (i, j), c in a.items() for (k, m), d in b.items()}
        return product if len(product) == len(a) * len(b) else {}
    if list(b) != [(0, 0)]:
        return {}
    if node.op is DIVIDE:
        return {powers: c / b[0, 0] for powers, c in a.items()}
    return {(2 if b[0, 0] == 2 else 3, 0): 1.0} if a == {(1, 0): 1.0} and b[0, 0] in (2, 3) else {}


def _is_like(written: Polynomial, wanted: Polynomial, dtype: DType) -> bool:
    return written.keys() == wanted.keys() and all(is_close(written[key], wanted[key], dtype) for key in wanted)


def _possible_inputs(matcher: Matcher, node: Node) -> Iterator[Node]:
    for _ in range(_DEEPEST):
        made = uncast(node)
        if made.op not in (ADD, MULTIPLY, DIVIDE, POWER) or not made.inputs:
            return
        node = made.inputs[matcher.real(made.inputs[0]) is not None]
        yield unwidened(node)


def match_gelu(matcher: Matcher, gate: Node) -> Match | None:
    if not operands(gate, gate.op):
        return None
    (argument,), tanh = gate.inputs, gate.op is TANH
    for x in _possible_inputs(matcher, argument):
        if _is_like(_polynomial(matcher, argument, x, gate), _UNDER_TANH if tanh else _UNDER_ERF, gate.dtype):
            for root in matcher.roots_after(gate):
                if _is_like(_polynomial(matcher, root, x, gate), _RESULT, gate.dtype):
                    fused = GELU(in_written_precision(x, gate, root), tanh=tanh, as_written=True)
                    return Match(root, fused.astype(root.dtype))
    return None
