"""Rules for PyTorch's attention kernels and their backward passes, which AOTAutograd records in place of the call."""

import math
from typing import Any

from parigrad.arrays import Array
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.table import overloads, refuse, rule
from parigrad.graph.op import Node
from parigrad.library.attention.decomposition import SWAP_LENGTH_AND_HEADS
from parigrad.library.attention.op import ATTENTION, needs_row_max
from parigrad.nn.functional._attention import causal_from_first
from parigrad.ops.views import sum_to

# Their results after the second are random state and such, which the rules here neither give nor read.
KERNELS_WITH_STATE = overloads(
    "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"
)
_EFFICIENT_ROWS = 32  # That kernel pads its logsumexp to a multiple of this.


def _swapped(x: Array) -> Node:
    return x._value.permute(*SWAP_LENGTH_AND_HEADS)


class _KernelCall:
    """Our op's operands, from arrays of [batch, heads, length, width]."""

    def __init__(
        self, q: Array, k: Array, v: Array, bias: Any, dropout: float, causal: bool, scale: Any, from_last: bool = False
    ) -> None:
        if dropout:
            raise refuse("dropout inside a fused attention kernel")
        self.bias, scores = bias, (*q.shape[:3], k.shape[2])
        mask = None if bias is None else bias._value.wide()
        if causal and not from_last and q.shape[2] != k.shape[2]:
            mask, causal = causal_from_first(mask, q.shape[2], k.shape[2], q._value), False
        self.operands = [*map(_swapped, (q, k, v)), *([] if mask is None else [mask.broadcast_to(scores)])]
        self.attrs = {"scale": 1 / math.sqrt(q.shape[3]) if scale is None else float(scale), "causal": causal}
        if needs_row_max(mask, self.attrs):
            self.attrs["keeps_row_max"] = True

    def forward(self) -> tuple[Array, Array]:
        out, logsumexp, *row_max = ATTENTION.all(*self.operands, **self.attrs)
        return Array(out.permute(*SWAP_LENGTH_AND_HEADS)), Array(logsumexp + row_max[0] if row_max else logsumexp)

    def backward(self, grad: Array, out: Array, logsumexp: Array) -> list[Any]:
        """The gradients of q, k, v and the bias."""
        saved: Any = _swapped(out), logsumexp._value
        if self.bias is not None:  # A bias of -1e9 has rounded the saved logsumexp away.
            saved = ATTENTION.all(*self.operands, **self.attrs)
        assert ATTENTION.vjp is not None
        grads: Any = ATTENTION.vjp([_swapped(grad), None], saved, *self.operands, **self.attrs)
        for_bias = None if self.bias is None else Array(sum_to(grads[3], self.bias.shape))
        return [*(Array(x.permute(*SWAP_LENGTH_AND_HEADS)) for x in grads[:3]), for_bias]


@rule("_scaled_dot_product_flash_attention_for_cpu")
def on_cpu(
    q: Array, k: Array, v: Array, dropout: float = 0, causal: bool = False, *, attn_mask: Any = None, scale: Any = None
) -> tuple[Array, Array]:
    return _KernelCall(q, k, v, attn_mask, dropout, causal, scale).forward()


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def on_cpu_backward(grad: Array, *operands: Any, attn_mask: Any = None, scale: Any = None) -> list[Array]:
    q, k, v, out, logsumexp, dropout, causal = operands
    return _KernelCall(q, k, v, attn_mask, dropout, causal, scale).backward(grad, out, logsumexp)[:3]


@rule("_scaled_dot_product_flash_attention.default")
def flash(
    q: Array, k: Array, v: Array, dropout: float = 0, causal: bool = False, debug: bool = False, *, scale: Any = None
) -> list[Any]:
    """Alone among these kernels, it aligns the last query with the last key."""
    if debug:
        raise refuse("attention's debug mask")
    return [*_KernelCall(q, k, v, None, dropout, causal, scale, from_last=True).forward(), *[None] * 7]


@rule("_scaled_dot_product_flash_attention_backward")
def flash_backward(grad: Array, *operands: Any, scale: Any = None) -> list[Array]:
    q, k, v, out, logsumexp, _, _, _, _, dropout, causal, _, _ = operands
    return _KernelCall(q, k, v, None, dropout, causal, scale, from_last=True).backward(grad, out, logsumexp)[:3]


@rule("_scaled_dot_product_efficient_attention")
def efficient(
    q: Array, k: Array, v: Array, bias: Any, saves: bool, dropout: float = 0, causal: bool = False, *, scale: Any = None
) -> list[Any]:
    out, logsumexp = _KernelCall(q, k, v, bias, dropout, causal, scale).forward()
    padded = pg.pad(logsumexp, ((0, 0), (0, 0), (0, -q.shape[2] % _EFFICIENT_ROWS))) if saves else logsumexp[..., :0]
    return [out, padded, None, None]


@rule("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(grad: Array, *operands: Any, scale: Any = None) -> list[Any]:
    q, k, v, bias, out, logsumexp, _, _, dropout, _, *causal = operands
    return _KernelCall(q, k, v, bias, dropout, any(causal), scale).backward(grad, out, logsumexp[..., : q.shape[2]])


@rule("_scaled_dot_product_cudnn_attention")
def cudnn(
    q: Array,
    k: Array,
    v: Array,
    bias: Any,
    saves: bool,
    dropout: float = 0,
    causal: bool = False,
    debug: bool = False,
    *,
    scale: Any = None,
) -> list[Any]:
    if debug:
        raise refuse("attention's debug mask")
    out, logsumexp = _KernelCall(q, k, v, bias, dropout, causal, scale).forward()
    return [out, logsumexp[..., None], *[None] * 7]


@rule("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(grad: Array, *operands: Any, scale: Any = None) -> list[Array]:
    q, k, v, out, logsumexp, _, _, bias, _, _, _, _, dropout, causal = operands
    return _KernelCall(q, k, v, bias, dropout, causal, scale).backward(grad, out, logsumexp.reshape(q.shape[:3]))[:3]
