"""RWKV-7's recurrence on [batch, length, heads, width], and its derivative."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, widened
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, define_op
from parigrad.graph.samples import Sample, sample, values
from parigrad.graph.schema import check_dtype, check_same_dtype, check_type, check_widens_to
from parigrad.library.loop.op import loop
from parigrad.ops.batch_rules import folding_examples
from parigrad.ops.elementwise import EXP


def _time_first(x: Node) -> Node:
    """Swaps the batch and the length, and so undoes itself."""
    return x.permute(1, 0, 2, 3)


def _row(x: Node) -> Node:
    return x.wide().reshape((*x.shape[:2], 1, x.shape[2]))


def _column(x: Node) -> Node:
    return x.wide().reshape((*x.shape, 1))


def _advanced(state: Node, w: Node, k: Node, v: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """The next state, and the column `state @ a`."""
    recalled = (state * _row(a)).sum(-1, keepdims=True)
    return state * EXP(_row(w)) + recalled * _row(b) + _column(v) * _row(k), recalled


def _wkv7(*inputs: Node) -> tuple[Node, Node]:
    def step(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        state, _ = _advanced(carries[0], *slices[1:])
        return [state], [(state * _row(slices[0])).sum(-1).astype(slices[0].dtype)]

    *sequences, first = inputs
    last, y = loop(step, [first.wide()], [*map(_time_first, sequences)], inputs[0].shape[1], False)
    return _time_first(y), last


def _wkv7_backward(*inputs: Node) -> tuple[Node, ...]:
    def forwards(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        return [_advanced(carries[0], *slices)[0]], carries

    def backwards(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        before, for_y, r, w, k, v, a, b = slices
        after, recalled = _advanced(before, w, k, v, a, b)
        for_after = carries[0] + _column(for_y) * _row(r)
        decayed, for_recalled = for_after * EXP(_row(w)), (for_after * _row(b)).sum(-1, keepdims=True)
        grads = [
            (after * _column(for_y)).sum(-2),
            (decayed * before).sum(-2),
            (for_after * _column(v)).sum(-2),
            (for_after * _row(k)).sum(-1),
            (before * for_recalled).sum(-2),
            (for_after * recalled).sum(-2),
        ]
        return [decayed + for_recalled * _row(a)], [grad.astype(r.dtype) for grad in grads]

    *sequences, first, for_y, for_last = inputs
    sequences, length = [*map(_time_first, sequences)], for_y.shape[1]
    _, states = loop(forwards, [first.wide()], sequences[1:], length, False)
    for_first, *grads = loop(backwards, [for_last], [states, _time_first(for_y), *sequences], length, True)
    return *map(_time_first, grads), for_first.astype(first.dtype)


def _vjp(grads: Sequence[Node | None], outs: Sequence[Node], *inputs: Node) -> tuple[Node, ...]:
    given = [out.filled(0) if grad is None else grad for grad, out in zip(grads, outs, strict=True)]
    return WKV7_BACKWARD.all(*inputs, *given)


def _reference(*inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    *sequences, state = inputs
    y = np.empty_like(sequences[0])
    for step in range(y.shape[1]):
        r, w, k, v, a, b = (x[:, step, :, None] for x in sequences)
        state = state * np.exp(w) + state @ a.swapaxes(2, 3) * b + v.swapaxes(2, 3) * k
        y[:, step] = (state * r).sum(-1)
    return y, state


def _sample(batch: int, length: int, heads: int, width: int) -> Sample:
    shape, bound = (batch, length, heads, width), width**-0.5
    plain, small = values(*shape), values(*shape, low=-bound, high=bound)
    return sample(plain, values(*shape, low=-2, high=0), plain, plain, small, small, values(batch, heads, width, width))


def check_sequences(*sequences: Node) -> None:
    like = sequences[0]
    check_dtype("wkv7", like.dtype, FLOATS)
    check_same_dtype("wkv7", *sequences)
    if like.ndim != 4 or any(node.shape != like.shape for node in sequences):
        raise ShapeError(
            "wkv7: r, w, k, v, a and b must share one shape [batch, length, heads, width], not "
            f"{', '.join(str(node.shape) for node in sequences)}. Reshape the channels into heads."
        )


def _types(*inputs: Node) -> list[tuple[Shape, DType]]:
    *sequences, state = inputs
    check_sequences(*sequences)
    (batch, _, heads, width), dtype = sequences[0].type
    if state.shape != (shape := (batch, heads, width, width)):
        raise ShapeError(f"wkv7: the state must be [batch, heads, width, width], here {shape}, not {state.shape}.")
    check_widens_to("wkv7", widened(dtype), state)
    return [sequences[0].type, (shape, widened(dtype))]


def _backward_types(*inputs: Node) -> list[ArrayType]:
    *operands, for_y, for_last = inputs
    for name, grad, wanted in zip(("for_y", "for_last"), (for_y, for_last), _types(*operands), strict=True):
        check_type("wkv7_backward", name, grad, *wanted)
    return [x.type for x in operands]


# From the inputs of `wkv7` and the cotangents of its results, gives the cotangents of its inputs.
WKV7_BACKWARD = define_op(
    "wkv7_backward",
    "composite",
    _backward_types,
    operands="r w k v a b state for_y for_last",
    decomposition=_wkv7_backward,
    batch=folding_examples("wkv7_backward"),
)
# r, w, k, v, a and b [B,T,H,D], of one dtype, and a state [B,H,D,D] give y and the last state, which is wide.
WKV7 = define_op(
    "wkv7",
    "composite",
    _types,
    operands="r w k v a b state",
    reference=_reference,
    vjp=_vjp,
    decomposition=_wkv7,
    batch=folding_examples("wkv7"),
    dtypes=FLOATS,
    samples=[_sample(2, 2, 2, 5), _sample(1, 37, 2, 8)],
    accuracy="accumulated",
)
