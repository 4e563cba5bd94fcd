"""State-space recurrences: Mamba's selective scan with its derivative, and Mamba-2's scan as matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, widened
from parigrad.core.shapes import Shape, ceil_div
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, define_op
from parigrad.graph.samples import Sample, sample, values
from parigrad.graph.schema import check_type, check_widens_to, misfit
from parigrad.library.cumulative.op import cumulative
from parigrad.library.loop.op import loop_or_step
from parigrad.library.matmul.op import MATMUL
from parigrad.ops.batch_rules import folding_examples
from parigrad.ops.elementwise import ABS, EXP, STOP_GRADIENT, WHERE
from parigrad.ops.sources import positions
from parigrad.ops.views import pad

LAYOUTS = "x and delta [B,T,C], a [C,N] for each batch entry, b and c [B,T,N], and state [B,C,N]"
_CHUNK = 64  # Steps that Mamba-2 takes as one product. Work within a chunk grows with it, and stored states shrink.


def _swapped(x: Node) -> Node:
    return x.permute(1, 0, *range(2, x.ndim))


def _column(x: Node) -> Node:
    return x.wide().reshape((*x.shape, 1))


def _row(x: Node) -> Node:
    return x.wide().reshape((*x.shape[:-1], 1, x.shape[-1]))


def _advanced(state: Node, a: Node, x: Node, delta: Node, b: Node) -> Node:
    return EXP(_column(delta) * a.wide()) * state + _column(delta) * _column(x) * _row(b)


def _scan(x: Node, delta: Node, a: Node, b: Node, c: Node, state: Node) -> tuple[Node, Node]:
    def step(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        after = _advanced(carries[0], a, *slices[:3])
        return [after], [(after * _row(slices[3])).sum(-1).astype(x.dtype)]

    last, y = loop_or_step(step, [state.wide()], [*map(_swapped, (x, delta, b, c))], reverse=False)
    return _swapped(y), last


def _scan_backward(
    x: Node, delta: Node, a: Node, b: Node, c: Node, state: Node, of_y: Node, of_last: Node
) -> tuple[Node, ...]:
    def replay(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        return [_advanced(carries[0], a, *slices)], carries

    def step(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        before, x, delta, b, c, of_y = slices
        of_after = carries[0] + _column(of_y) * _row(c)
        of_before = of_after * EXP(_column(delta) * a.wide())
        of_exponent, of_input = of_before * before, (of_after * _row(b)).sum(-1)
        return [of_before, carries[1] + of_exponent * _column(delta)], [
            of_input * delta.wide(),
            of_input * x.wide() + (of_exponent * a.wide()).sum(-1),
            (of_after * (_column(delta) * _column(x))).sum(-2),
            (_advanced(before, a, x, delta, b) * _column(of_y)).sum(-2),
        ]

    steps = [*map(_swapped, (x, delta, b, c, of_y))]
    _, history = loop_or_step(replay, [state.wide()], steps[:3], reverse=False)
    of_state, of_a, *stacks = loop_or_step(step, [of_last, of_last.filled(0)], [history, *steps], reverse=True)
    of_x, of_delta, of_b, of_c = map(_swapped, stacks)
    pairs = zip((of_x, of_delta, of_a, of_b, of_c, of_state), (x, delta, a, b, c, state), strict=True)
    return tuple(cotangent.astype(operand.dtype) for cotangent, operand in pairs)


def _scan_vjp(grads: Sequence[Node | None], outs: Sequence[Node], *inputs: Node) -> tuple[Node, ...]:
    return SELECTIVE_SCAN_BACKWARD.all(*inputs, *(grad or out.filled(0) for grad, out in zip(grads, outs, strict=True)))


def _scan_reference(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    x, delta, a, b, c, state = arrays
    y = np.zeros_like(x)
    for t in range(x.shape[1]):
        state = np.exp(delta[:, t, :, None] * a) * state + (delta * x)[:, t, :, None] * b[:, t, None]
        y[:, t] = (state * c[:, t, None]).sum(-1)
    return y, state


def _sample(batch: int, length: int, channels: int, states: int) -> Sample:
    x, delta = values(batch, length, channels), values(batch, length, channels, low=0, high=0.5)
    a, mixing = values(batch, channels, states, low=-2, high=-0.1), values(batch, length, states)
    return sample(x, delta, a, mixing, mixing, values(batch, channels, states))


def _types(x: Node, delta: Node, a: Node, b: Node, c: Node, state: Node) -> list[tuple[Shape, DType]]:
    operands = x, delta, a, b, c, state
    check_widens_to("selective_scan", widened(x.dtype), *operands)
    fits = x.ndim == a.ndim == 3 and delta.shape == x.shape and state.shape == a.shape and a.shape[:2] == x.shape[::2]
    if not (fits and b.shape == c.shape == (*x.shape[:2], a.shape[2])):
        raise misfit("selective_scan", operands, LAYOUTS)
    return [x.type, (state.shape, widened(x.dtype))]


def _backward_types(*inputs: Node) -> list[ArrayType]:
    *operands, of_y, of_last = inputs
    for name, grad, wanted in zip(("of_y", "of_last"), (of_y, of_last), _types(*operands), strict=True):
        check_type("selective_scan_backward", name, grad, *wanted)
    return [x.type for x in operands]


# From the scan's operands and the cotangents of its results to the cotangents of its operands.
SELECTIVE_SCAN_BACKWARD = define_op(
    "selective_scan_backward",
    "composite",
    _backward_types,
    operands="x delta a b c state of_y of_last",
    decomposition=_scan_backward,
    batch=folding_examples("selective_scan_backward"),
)
# x and delta [B,T,C], a [B,C,N], b and c [B,T,N] and a state [B,C,N] give y [B,T,C] and the last state, which is wide.
# The operands may differ in dtype, but widen to the same one.
SELECTIVE_SCAN = define_op(
    "selective_scan",
    "composite",
    _types,
    operands="x delta a b c state",
    reference=_scan_reference,
    vjp=_scan_vjp,
    decomposition=_scan,
    batch=folding_examples("selective_scan"),
    dtypes=FLOATS,
    samples=[_sample(2, 3, 5, 3)],
    accuracy="accumulated",
)


def _decayed(scores: Node, exponents: Node) -> Node:
    """At [..., i, j], the score times what is left at step i of a state from step j, or 0 if j is later.

    Each decay is the exponential of its own sum. A difference of two running sums would cancel after one large step.
    """
    length = exponents.shape[-1]
    later, earlier = (positions((length, length), axis, exponents.device) for axis in (0, 1))
    decays = EXP(cumulative(WHERE(earlier < later, _column(exponents), 0), "sum", -2))
    return WHERE(earlier <= later, decays * scores, 0)


def _causal_product(weights: Node, inputs: Node, **attrs: Any) -> Node:
    """Of lower triangular weights. An infinity or a NaN gives NaN from its row on, and times 0 spoils no row above."""
    length, is_finite = inputs.shape[-2], ABS(STOP_GRADIENT(inputs)) < math.inf
    rows = positions((length, 1), 0, inputs.device).astype(inputs.dtype)
    left = WHERE(is_finite, 0, length - rows).max(-2, keepdims=True)
    spoiled = WHERE(length - rows <= left, math.nan, inputs.scalar(0))
    return MATMUL(weights, WHERE(is_finite, inputs, 0), **attrs) + spoiled


def _carry_on(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
    return [carries[0] * slices[0] + slices[1]], carries


def mamba2_scan(x: Node, dt: Node, a: Node, b: Node, c: Node, state: Node, **attrs: Any) -> tuple[Node, Node]:
    """Of wide x [B,T,H,P], dt [B,T,H], a [H], b and c [B,T,G,N] and a state [B,H,P,N]. `attrs` are the matmuls'.

    Within a chunk each output is a weighted sum of the inputs, and only the states between chunks are made.
    """
    (batch, length, heads, width), (groups, states) = x.shape, b.shape[2:]
    sharing, exponents, inputs = heads // groups, dt * a, x * _column(dt)
    if length == 1:
        grouped = (batch, groups, sharing, width)
        kept = EXP(exponents).reshape((batch, groups, sharing, 1, 1)) * state.reshape((*grouped, states))
        b, c = (node.reshape((batch, groups, 1, 1, states)) for node in (b, c))
        last = kept + inputs.reshape((*grouped, 1)) * b
        return (last * c).sum(-1).reshape(x.shape), last.reshape(state.shape)
    chunks = 1 if length <= _CHUNK else ceil_div(length, _CHUNK)  # A plain 1 leaves a run-time length whole.
    chunk = ceil_div(length, chunks)
    lead, joined = (batch, chunks, groups), sharing * width

    def by_chunk(node: Node, *inner: int) -> Node:
        """[B,T,...] as [B,chunks,G,chunk,...]. The steps that fill the last chunk leave the state as it is."""
        whole = pad(node, 1, 0, chunks * chunk - length).reshape((batch, chunks, chunk, groups, *inner))
        return whole.permute(0, 1, 3, 2, *range(4, whole.ndim))

    exponents, inputs = by_chunk(exponents, sharing), by_chunk(inputs, sharing, width)
    b, c = by_chunk(b, states), by_chunk(c, states)
    scores = MATMUL(c, b.transposed(), **attrs).reshape((*lead, 1, chunk, chunk))
    weights = _decayed(scores, exponents.transposed())
    within = _causal_product(weights, inputs.permute(0, 1, 2, 4, 3, 5), **attrs).permute(0, 1, 2, 4, 3, 5)

    from_start = EXP(cumulative(exponents, "sum", -2))
    to_end = EXP(cumulative(exponents, "sum", -2, reverse=True, exclusive=True))
    added = MATMUL((inputs * _column(to_end)).reshape((*lead, chunk, joined)).transposed(), b, **attrs)
    across = from_start.slice(-2, chunk - 1, 1).reshape((batch, chunks, heads, 1, 1))
    steps = [_swapped(across), _swapped(added.reshape((batch, chunks, heads, width, states)))]
    last, starts = loop_or_step(_carry_on, [state], steps, reverse=False)
    carried = MATMUL(c, _swapped(starts).reshape((*lead, joined, states)).transposed(), **attrs)

    y = within + carried.reshape(within.shape) * _column(from_start)
    return y.permute(0, 1, 3, 2, 4, 5).reshape((batch, chunks * chunk, heads, width)).slice(1, 0, length), last
