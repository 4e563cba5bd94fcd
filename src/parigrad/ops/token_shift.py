"""RWKV's mix of each step with the one before it."""

import numpy as np

from parigrad.core.dtypes import FLOATS, DType
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, define_op
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import check_dtype, check_same_dtype, misfit
from parigrad.ops.elementwise import CHAIN
from parigrad.ops.views import concat, pad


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


def _type(x: Node, first: Node, mix: Node) -> tuple[Shape, DType]:
    check_dtype("token_shift", x.dtype, FLOATS)
    check_same_dtype("token_shift", x, first, mix)
    if x.ndim != 3 or not x.shape[1] or first.shape != x.shape[::2] or mix.shape != x.shape[2:]:
        raise misfit("token_shift", (x, first, mix), "x [B,T,C] with T at least 1, first [B,C] and mix [C]")
    return x.shape, x.dtype


# Moves x [B,T,C] a share `mix` [C] of the way to the step before, which for the first step is `first` [B,C].
TOKEN_SHIFT = define_op(
    "token_shift",
    "composite",
    _type,
    operands="x first mix",
    reference=lambda x, first, mix: x + (np.concatenate([first[:, None], x[:, :-1]], 1) - x) * mix,
    vjp=_token_shift_vjp,
    decomposition=lambda x, first, mix: (x.wide() + _change(x, first) * mix.wide()).astype(x.dtype),
    dtypes=FLOATS,
    samples=[sample(values(2, 3, 5), values(2, 5), values(5))],
    accuracy="accumulated",
)
