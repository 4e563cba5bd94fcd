"""Rules for products, attention, Fourier transforms and factorizations."""

import math
from typing import Any

from parigrad.core.blocks import block_format
from parigrad.core.dtypes import float32, uint8
from parigrad.graph.op import OPS, Node, check_dtype
from parigrad.io.graphs.rules.base import Site, check_products, check_type, require, rule, safe_index
from parigrad.library.matmul.op import MATMUL


@rule("matmul", 2, 3, optional="wide", tf32=bool, wide=bool)
def _matmul(op: str, site: Site, a: Node, b: Node, *bias: Node, tf32: bool, wide: bool = False) -> Node:
    require(a.ndim >= 2 and b.ndim >= 2, f"its operands need two axes or more, unlike {a.type} and {b.type}.")
    check_type("the right operand", b, (*a.shape[:-2], a.shape[-1], b.shape[-1]), a.dtype)
    for node in bias:
        check_type("the bias", node, b.shape[-1:], a.dtype)
    check_products(*a.shape, b.shape[-1])
    require(not tf32 or a.dtype is float32, f"tf32 is for float32, not {a.dtype}.")
    return MATMUL(a, b, *bias, **{name: True for name, is_set in (("tf32", tf32), ("wide", wide)) if is_set})


@rule("gather_mm", 4, optional="wide", wide=bool)
def _gather_mm(op: str, site: Site, a: Node, b: Node, left: Node, right: Node, **attrs: bool) -> Node:
    require(a.ndim == b.ndim == 3 and a.dtype is b.dtype, f"{a.type} and {b.type} are not like stacks of matrices.")
    require(left.ndim == 1 and left.shape == right.shape, "it needs two lists of as many indices.")
    check_products(left.size, *a.shape[1:], b.shape[-1])
    return OPS[op](a, b, safe_index(a, left, 0), safe_index(b, right, 0), **attrs)


@rule("quantized_matmul", 2, optional="back wide tf32 int8", format=str, back=bool, wide=bool, tf32=bool, int8=bool)
def _quantized_matmul(op: str, site: Site, x: Node, data: Node, format: str, **flags: bool) -> Node:
    form = block_format(format)
    require(x.ndim == data.ndim == 2 and data.dtype is uint8, f"{x.type} and {data.type} are not rows and packed rows.")
    require(data.shape[1] % form.nbytes == 0, f"the rows of {data.type} are not whole {form.name} blocks.")
    shape = data.shape[0], form.width(data.shape[1])
    require(x.shape[1] == shape[0 if flags.get("back") else 1], f"{x.type} does not fit a weight of shape {shape}.")
    check_products(x.shape[0], *shape)
    return OPS[op](x, data, format=form.name, **flags)


_ATTENTION_ATTRS: dict[str, Any] = {"scale": float, "causal": bool, "window": int, "softcap": float}


@rule("attention", 3, 5, has_results=True, optional="window softcap", **_ATTENTION_ATTRS)
@rule("attention_backward", 6, 8, has_results=True, optional="window softcap", **_ATTENTION_ATTRS)
def _attention(op: str, site: Site, *operands: Node, **attrs: Any) -> Node:
    if len(operands) % 3 == 1 and operands[-1].ndim == 1:
        attrs["absent"] = ("mask",)
    node = OPS[op](*operands, **attrs)
    check_products(*operands[0].shape[:3], operands[1].shape[1], max(operands[1].shape[3], operands[2].shape[3]))
    return node


@rule("fft", 1, axis=int, inverse=bool, scale=float)
def _fft(op: str, site: Site, x: Node, axis: int, inverse: bool, scale: float) -> Node:
    require(x.shape[-1:] == (2,) and 0 <= axis < x.ndim - 1, f"{x.type} is not pairs with an axis {axis} before them.")
    require(math.isfinite(scale), f"the scale {scale} is not finite.")
    return OPS[op](x, axis=axis, inverse=inverse, scale=scale)


def _factorization(op: str, site: Site, a: Node, *right: Node, **attrs: bool) -> Node:
    check_dtype(op, a.dtype, OPS[op].dtypes)
    require(a.ndim >= 2, f"{a.type} is not a stack of matrices.")
    require(op in ("qr", "svd", "svdvals") or a.shape[-1] == a.shape[-2], f"the matrices of {a.type} are not square.")
    for b in right:
        check_type("the right side", b, (*a.shape[:-1], *b.shape[-1:]), a.dtype)
        require(b.ndim == a.ndim, f"{b.type} is not a stack of matrices.")
    made = OPS[op](a, *right, **attrs)
    require(a.size or not made.size, "its matrices are empty.")
    return made


rule("det slogdet cofactors cholesky eig eigh eigvalsh svdvals", 1)(_factorization)
rule("qr svd", 1, full=bool)(_factorization)
rule("solve", 2)(_factorization)
