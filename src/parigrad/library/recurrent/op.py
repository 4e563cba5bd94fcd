"""One direction of one layer of an RNN, a GRU or an LSTM, from inputs that are already projected."""

from collections.abc import Sequence
from typing import Any

from parigrad.core.dtypes import FLOATS, DType, widened
from parigrad.core.errors import ArgumentError
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, define_op
from parigrad.graph.schema import BOOL, check_dtype, check_same_dtype, check_shape, check_type, misfit, one_of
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


def _type(
    xs: Node,
    weight: Node,
    bias: Node,
    h: Node,
    c: Node | None,
    projection: Node | None,
    cell: str,
    keeps: bool,
    **_: Any,
) -> list[tuple[Shape, DType]]:
    check_dtype("recurrent", xs.dtype, FLOATS)
    check_same_dtype("recurrent", *filter(None, (xs, weight, bias, h, projection)))
    if (c is None) == (cell == "lstm") or (projection is not None and c is None):
        raise ArgumentError("recurrent: an LSTM, and no other cell, takes c, and may take a projection.")
    if xs.ndim != 3 or h.ndim != 2 or xs.shape[2] % GATES[cell]:
        raise misfit("recurrent", (xs, h), f"xs [T, B, {GATES[cell]} * H] and h [B, R]")
    (length, batch, sums), wide = xs.shape, widened(xs.dtype)
    hidden = sums // GATES[cell]
    width = hidden if projection is None else h.shape[1]
    for name, x, shape in ("weight", weight, (sums, width)), ("bias", bias, (sums,)), ("h", h, (batch, width)):
        check_shape("recurrent", name, x, shape)
    if c is not None:
        check_type("recurrent", "c", c, (batch, hidden), wide)
    if projection is not None:
        check_shape("recurrent", "projection", projection, (width, hidden))
    memory = [] if c is None else [c.type]
    kept = [(xs.shape, wide), *(((length, *shape), dtype) for shape, dtype in memory)]
    return [h.type, *memory, ((length, *h.shape), h.dtype), *kept * keeps]


def _decomposition(
    xs: Node,
    weight: Node,
    bias: Node,
    h: Node,
    c: Node | None,
    projection: Node | None,
    cell: str,
    reverse: bool,
    keeps: bool,
    tf32: bool,
) -> tuple[Node, ...]:
    states = [h] if c is None else [h, c]
    # As carries that never change, the matrices are transposed once, and not in the product of each step.
    matrices = [matrix.transposed() for matrix in (weight, projection) if matrix is not None]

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
# [R,H]. Gives the last h and c, and every h. With `keeps` it also gives what its derivative, in derivative.py,
# would have to compute again: each step's `sums` and c.
RECURRENT = define_op(
    "recurrent",
    "composite",
    _type,
    operands="xs weight bias h c? projection?",
    attrs={"cell": one_of(*GATES), "reverse": BOOL, "keeps": BOOL, "tf32": BOOL},
    decomposition=_decomposition,
)
