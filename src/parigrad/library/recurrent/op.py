"""One direction of one layer of an RNN, a GRU or an LSTM, from inputs that are already projected."""

from collections.abc import Sequence
from typing import Any

from parigrad.core.dtypes import widened
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, define_op
from parigrad.library.loop.op import loop_or_step
from parigrad.library.matmul.op import MATMUL
from parigrad.ops.elementwise import SIGMOID, TANH, WHERE
from parigrad.ops.views import SPLIT

GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}


def _gates(x: Node, count: int) -> tuple[Node, ...]:
    return SPLIT.all(x, axis=1, sizes=(x.shape[1] // count,) * count)


def gated(cell: str, sums: Node, x: Node, h: Node, *c: Node) -> tuple[Node, ...]:
    """The elementwise part of a step, all wide: the next `h`, and `c`. `sums` includes `x`, except in a GRU."""
    if cell == "lstm":
        write, forget, candidate, show = _gates(sums, 4)
        memory = SIGMOID(forget) * c[0] + SIGMOID(write) * TANH(candidate)
        return SIGMOID(show) * TANH(memory), memory
    if cell == "gru":
        (reset, update, candidate), inputs = _gates(sums, 3), _gates(x, 3)
        new = TANH(inputs[2] + SIGMOID(inputs[0] + reset) * candidate)
        return (new + SIGMOID(inputs[1] + update) * (h - new),)
    return (TANH(sums) if cell == "tanh" else WHERE(sums <= 0, 0, sums),)


def wide_product(a: Node, b: Node, *bias: Node, tf32: bool) -> Node:
    """In the dtype of `b`, without the last rounding."""
    attrs = {"tf32": tf32, "wide": b.wide() is not b}
    return MATMUL(a.astype(b.dtype), b, *bias, **{name: True for name, is_set in attrs.items() if is_set})


def _type(xs: Node, weight: Node, bias: Node, h: Node, *rest: Node, keeps: bool, **_: Any) -> list[tuple[Shape, Any]]:
    length, memory = xs.shape[0], [c.type for c in rest[:1]]
    kept = [(xs.shape, widened(xs.dtype)), *(((length, *shape), dtype) for shape, dtype in memory)]
    return [h.type, *memory, ((length, *h.shape), h.dtype), *kept * keeps]


def _decomposition(
    xs: Node, weight: Node, bias: Node, h: Node, *rest: Node, cell: str, reverse: bool, keeps: bool, tf32: bool
) -> tuple[Node, ...]:
    states = [h, *rest[:1]]
    # As carries that never change, the matrices are transposed once, and not in the product of each step.
    matrices = [matrix.transposed() for matrix in (weight, *rest[1:])]

    def step(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        (h, *c), fixed, x = carries[: len(states)], carries[len(states) :], slices[0].wide()
        sums = wide_product(h, fixed[0], bias, tf32=tf32)
        sums = sums if cell == "gru" else sums + x
        out, *memory = gated(cell, sums, x, h.wide(), *c)
        out = (wide_product(out, fixed[1], tf32=tf32) if fixed[1:] else out).astype(h.dtype)
        return [out, *memory, *fixed], [out, *[sums, *memory] * keeps]

    results = loop_or_step(step, [*states, *matrices], [xs], reverse)
    return *results[: len(states)], *results[len(states) + len(matrices) :]


# Takes xs [T,B,G*H], a weight [G*H,R], a bias [G*H], h [B,R], and for an LSTM a wide c [B,H] and maybe a projection
# [R,H]. Gives the last h and c, and every h. With `keeps` it also gives what its derivative, in autodiff/recurrent.py,
# would have to compute again: each step's `sums` and c.
RECURRENT = define_op("recurrent", "composite", _type, decomposition=_decomposition)
