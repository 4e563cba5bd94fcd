"""RWKV-7's layers."""

from parigrad.arrays.array import Array
from parigrad.arrays.matrix_products import product
from parigrad.arrays.operands import as_node, product_operands, promoted
from parigrad.core.dtypes import FLOATS, widened
from parigrad.core.errors import ShapeError
from parigrad.graph.op import check_dtype
from parigrad.library.wkv.op import SQUARED_RELU, TOKEN_SHIFT, WKV7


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
    like = nodes[0]
    check_dtype("wkv7", like.dtype, FLOATS)
    if like.ndim != 4 or any(node.shape != like.shape for node in nodes):
        raise ShapeError(
            "wkv7: r, w, k, v, a and b must share one shape [batch, length, heads, width], not "
            f"{', '.join(str(node.shape) for node in nodes)}. Reshape the channels into heads."
        )
    batch, _, heads, width = like.shape
    shape = batch, heads, width, width
    first = like.wide().filled(0, shape) if state is None else as_node(state, like.device)
    check_dtype("wkv7", first.dtype, FLOATS)
    if first.shape != shape:
        raise ShapeError(f"wkv7: the state must be [batch, heads, width, width], here {shape}, not {first.shape}.")
    first = first.astype(widened(like.dtype))
    y, last = WKV7.all(*nodes, first) if like.size else (like, first)
    return Array(y), Array(last)
