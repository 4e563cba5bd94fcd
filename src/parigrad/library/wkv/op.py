"""RWKV-7's ops: the recurrence on [batch, length, heads, width] with its derivative, and the channel mix's parts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.core.dtypes import FLOATS, widened
from parigrad.graph.op import Node, define_op
from parigrad.graph.samples import Sample, sample, values
from parigrad.library.loop.op import loop
from parigrad.ops.batch_rules import folding_examples, unchanged
from parigrad.ops.elementwise import CHAIN, EXP, SQRT, WHERE
from parigrad.ops.views import concat, pad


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


# From the inputs of `wkv7` and the cotangents of its results, gives the cotangents of its inputs.
WKV7_BACKWARD = define_op(
    "wkv7_backward",
    "composite",
    lambda *inputs: [x.type for x in inputs[:-2]],
    decomposition=_wkv7_backward,
    batch=folding_examples("wkv7_backward"),
)
# r, w, k, v, a and b [B,T,H,D], of one dtype, and a state [B,H,D,D] give y and the last state, which is wide.
WKV7 = define_op(
    "wkv7",
    "composite",
    lambda r, *others: [r.type, (others[-1].shape, widened(r.dtype))],
    reference=_reference,
    vjp=_vjp,
    decomposition=_wkv7,
    batch=folding_examples("wkv7"),
    dtypes=FLOATS,
    samples=[_sample(2, 2, 2, 5)],
    accuracy="accumulated",
)


def _change(x: Node, first: Node) -> Node:
    """From each step to the one before it."""
    batch, length, width = x.shape
    return concat([first.reshape((batch, 1, width)), x.slice(1, 0, length - 1)], axis=1).wide() - x.wide()


def _token_shift_vjp(grad: Node, out: Node, x: Node, first: Node, mix: Node) -> tuple[Node, ...]:
    """Each of the three reads `grad` itself, so nothing of its size is stored between them, or by the forward pass."""
    share, later = mix.wide(), pad(grad.slice(1, 1, x.shape[1] - 1), 1, 0, 1).wide()
    for_x = grad.wide() + CHAIN(later - grad.wide(), share)
    for_first = CHAIN(grad.slice(1, 0, 1).wide(), share).reshape(first.shape)
    for_mix = CHAIN(grad.wide(), _change(x, first)).sum((0, 1))
    return tuple(cotangent.astype(x.dtype) for cotangent in (for_x, for_first, for_mix))


# Moves x [B,T,C] a share `mix` [C] of the way to the step before, which for the first step is `first` [B,C].
TOKEN_SHIFT = define_op(
    "token_shift",
    "composite",
    lambda x, first, mix: x.type,
    reference=lambda x, first, mix: x + (np.concatenate([first[:, None], x[:, :-1]], 1) - x) * mix,
    vjp=_token_shift_vjp,
    decomposition=lambda x, first, mix: (x.wide() + _change(x, first) * mix.wide()).astype(x.dtype),
    dtypes=FLOATS,
    samples=[sample(values(2, 3, 5), values(2, 5), values(5))],
    accuracy="accumulated",
)


def _squared_relu(x: Node) -> Node:
    positive = WHERE(x.wide() <= 0, 0, x.wide())
    return (positive * positive).astype(x.dtype)


def _squared_relu_backward(grad: Node, out: Node) -> Node:
    """From the result, which the product that follows keeps anyway, so that the input need not be stored."""
    is_off = out.wide() <= 0
    root = SQRT(WHERE(is_off, 1, out.wide()))  # At zero it has no derivative, and takes a GPU's slow path.
    return WHERE(is_off, 0, CHAIN(grad.wide(), root * 2)).astype(out.dtype)


SQUARED_RELU_BACKWARD = define_op(
    "squared_relu_backward",
    "composite",
    lambda grad, out: out.type,
    decomposition=_squared_relu_backward,
    batch=unchanged("squared_relu_backward"),
)
SQUARED_RELU = define_op(
    "squared_relu",
    "composite",
    lambda x: x.type,
    reference=lambda x: np.maximum(x, 0) ** 2,
    vjp=lambda grad, out, x: (SQUARED_RELU_BACKWARD(grad, out),),
    decomposition=_squared_relu,
    batch=unchanged("squared_relu"),
    dtypes=FLOATS,
    samples=[sample(values(3, 37))],
    accuracy="accumulated",
)
