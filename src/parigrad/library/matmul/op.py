"""The matrix product."""

from typing import Any

import numpy as np

from parigrad.core.dtypes import NUMBERS, DType, float32, widened
from parigrad.core.errors import DTypeError, ShapeError
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, Op, define_op, shared
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import FLAG, MARK, check_dtype, check_products, check_same_dtype, check_type, misfit
from parigrad.ops.complex_forms import four_products
from parigrad.ops.views import PERMUTE, sum_to


def check_inner_sizes(a: Shape, b: Shape) -> None:
    rows = b[-2] if len(b) > 1 else b[0]
    if a[-1] != rows:
        raise ShapeError(
            f"matmul: cannot multiply {a} by {b}: inner sizes {a[-1]} and {rows} differ. "
            f"Give the right operand {a[-1]} rows; if it is stored as (out, in), pass its transpose."
        )


def _type(a: Node, b: Node, bias: Node | None = None, *, wide: bool = False, tf32: bool = False) -> tuple[Shape, DType]:
    left, right, dtype = a.shape, b.shape, a.dtype
    if dtype not in NUMBERS:
        check_dtype("matmul", dtype, NUMBERS)
    if len(left) < 2 or len(right) < 2 or left[:-2] != right[:-2]:
        raise misfit("matmul", (a, b), "[..., M, K] and [..., K, N], with the same leading axes")
    if left[-1] != right[-2] or b.dtype is not dtype:
        check_inner_sizes(left, right)
        check_same_dtype("matmul", a, b)
    if bias is not None:
        check_type("matmul", "bias", bias, right[-1:], dtype)
    return (*left[:-1], right[-1]), widened(dtype) if wide else dtype


def _check(a: Node, b: Node, bias: Node | None = None, *, wide: bool = False, tf32: bool = False) -> None:
    check_products("matmul", *a.shape, b.shape[-1])
    if tf32 and a.dtype is not float32:
        raise DTypeError(f"matmul: tf32 is for float32, not {a.dtype}.")


def matmul_composed(
    a: Node, b: Node, bias: Node | None = None, *, wide: bool = False, tf32: bool = False, inner_last: bool = False
) -> Node:
    """A product and a sum. With `inner_last` the sum runs along the last axis, which suits a transposed `b`."""
    *batch, rows, inner = a.shape
    if inner_last:
        left, right = (*batch, rows, 1, inner), (*batch, 1, b.shape[-1], inner)
        total = (a.wide().reshape(left) * b.transposed().wide().reshape(right)).sum(-1)
    else:
        total = (a.wide().reshape((*a.shape, 1)) * b.wide().reshape((*batch, 1, *b.shape[-2:]))).sum(-2)
    if bias is not None:
        total = total + bias.wide()
    return total if wide else total.astype(a.dtype)


def _vjp(
    grad: Node, out: Node, a: Node, b: Node, bias: Node | None = None, *, wide: bool = False, **attrs: Any
) -> tuple[Node, ...]:
    def product_like(operand: Node, left: Node, right: Node) -> Node:
        # A transposed operand gets a transposed gradient, so that the array beneath gets a contiguous one.
        if operand.op is PERMUTE and operand.attrs["axes"][-2] == operand.ndim - 1:
            return MATMUL(right.transposed(), left.transposed(), **attrs).transposed()
        return MATMUL(left, right, **attrs)

    grad = grad.astype(a.dtype)
    for_bias = [] if bias is None else [sum_to(grad, bias.shape)]
    for_b = product_like(b, a.transposed(), grad)
    return product_like(a, grad, b.transposed()), for_b, *for_bias


def _batch(a: Node, b: Node, bias: Node | None = None, **attrs: Any) -> Node:
    shape, common = (*a.shape[:-1], b.shape[-1]), bias and shared(bias)
    if bias is not None and common is None:
        offsets = bias.wide().reshape((shape[0], *[1] * (a.ndim - 2), shape[-1]))
        return (_batch(a, b, None, **attrs | {"wide": True}) + offsets).astype(_type(a, b, **attrs)[1])
    if (weights := shared(b)) is not None and weights.ndim == 2:  # One large product is faster than many.
        return MATMUL(a.reshape((shape[0] * shape[1], a.shape[-1])), weights, common, **attrs).reshape(shape)
    return MATMUL(a, b, common, **attrs)


def _complex_form(op: Op, a: Node, b: Node, bias: Node | None = None, **attrs: Any) -> Node:
    product = four_products(op, a, b, **attrs)
    return product if bias is None else product + bias


# [..., M, K] by [..., K, N] with equal leading axes, plus an optional bias [N]. It accumulates in float32 or wider,
# and rounds once; `wide` leaves that rounding out. `tf32` allows a device to use TensorFloat-32.
MATMUL = define_op(
    "matmul",
    "composite",
    _type,
    operands="a b bias?",
    attrs={"wide": FLAG, "tf32": FLAG, "ordered": MARK},
    check=_check,
    reference=lambda a, b, bias=None, **_: np.matmul(a, b) + (a.dtype.type(0) if bias is None else bias),
    vjp=_vjp,
    decomposition=matmul_composed,
    batch=_batch,
    complex_form=_complex_form,
    dtypes=NUMBERS,
    samples=[
        sample(values(17, 33), values(33, 9)),
        sample(values(2, 3, 5, 4), values(2, 3, 4, 6)),
        sample(values(8, 16), values(16, 24), values(24)),
        sample(values(1, 40), values(40, 19)),
        sample(values(19, 40), values(40, 1)),
        sample(values(4, 0), values(0, 5), values(5)),
        sample(values(4, 8), values(8, 0)),
        sample(values(131, 700), values(700, 150), values(150), smooth=False),
    ],
    accuracy="accumulated",
)
