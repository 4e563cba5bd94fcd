"""RWKV-7's layers."""

from parigrad.arrays.array import Array
from parigrad.arrays.matrix_products import product
from parigrad.arrays.operands import as_node, product_operands, promoted
from parigrad.core.dtypes import FLOATS, is_float, widened
from parigrad.core.errors import ShapeError
from parigrad.graph.schema import check_dtype
from parigrad.library.wkv.op import WKV7, check_sequences
from parigrad.ops.activations import SQUARED_RELU
from parigrad.ops.token_shift import TOKEN_SHIFT


def channel_mix(x: Array, x_prev: Array, mix: Array, key: Array, value: Array) -> Array:
    """RWKV-7's channel mix: `relu((x + (shifted - x) * mix) @ key) ** 2 @ value`.

    `shifted` is the previous time step of `x`, and `x_prev` at the first step. The arguments' shapes are [B,T,C],
    [B,C], [C], [C,F] and [F,C]. One array of [B,T,F] is saved for the backward pass.
    """
    nodes = now, first, share, up, down = promoted(x, x_prev, mix, key, value, floating=True)
    check_dtype("channel_mix", now.dtype, FLOATS)
    if (
        (now.ndim, up.ndim) != (3, 2)
        or first.shape != now.shape[::2]
        or not share.shape == up.shape[:1] == now.shape[2:]
        or down.shape != up.shape[::-1]
    ):
        raise ShapeError(
            f"channel_mix: shapes {', '.join(str(node.shape) for node in nodes)} do not fit. x, x_prev, mix, key and "
            "value must be [B,T,C], [B,C], [C], [C,F] and [F,C]; transpose weights that are stored as [out, in]."
        )
    shifted = TOKEN_SHIFT(now, first, share) if now.size else now
    mixed, up, down = product_operands(Array(shifted), Array(up), Array(down))
    return Array(product(SQUARED_RELU(product(mixed, up)), down))


def wkv7(r: Array, w: Array, k: Array, v: Array, a: Array, b: Array, state: Array | None = None) -> tuple[Array, Array]:
    """RWKV-7's recurrence on arrays of [batch, length, heads, width]. Gives `y` and the last state.

    For each head and step, `S = S @ diag(exp(w)) + outer(S @ a, b) + outer(v, k)`, and then `y = S @ r`. The state is
    [batch, heads, width, width], zeros unless given. For low-precision floats it is float32, as is all the arithmetic.
    """
    nodes = promoted(r, w, k, v, a, b, floating=True)
    check_sequences(*nodes)  # The first state takes its shape from these.
    like, (batch, _, heads, width) = nodes[0], nodes[0].shape
    first = like.wide().filled(0, (batch, heads, width, width)) if state is None else as_node(state, like.device)
    first = first.astype(widened(like.dtype)) if is_float(first.dtype) else first
    results = WKV7.all(*nodes, first)
    y, last = results if like.size else (like, first)
    return Array(y), Array(last)
