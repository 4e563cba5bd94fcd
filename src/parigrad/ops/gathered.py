"""The product of matrices that index arrays pick."""

from typing import Any

from parigrad.core.dtypes import NUMBERS, DType
from parigrad.core.shapes import Shape
from parigrad.ops.indexing import SCATTER_ADD, TAKE
from parigrad.ops.matmul import MATMUL, check_inner_sizes
from parigrad.ops.registry import Node, Op, check_dtype, define_op, shared
from parigrad.ops.samples import integers, sample, values
from parigrad.ops.sources import iota, positions


def _type(a: Node, b: Node, left: Node, right: Node, wide: bool = False) -> tuple[Shape, DType]:
    check_dtype("gather_mm", a.dtype, NUMBERS)
    check_inner_sizes(a.shape, b.shape)
    return (left.size, a.shape[1], b.shape[2]), a.wide().dtype if wide else a.dtype


def _vjp(grad: Node, out: Node, a: Node, b: Node, left: Node, right: Node, **_: Any) -> tuple[Node | None, ...]:
    def summed(operand: Node, picks: Node, *factors: Node) -> Node:
        terms = GATHER_MM(*factors, wide=True)
        return SCATTER_ADD(terms.filled(0, operand.shape), picks, terms, axis=0).astype(operand.dtype)

    grad, each = grad.astype(a.dtype), iota(left.size, left.device)
    for_a = summed(a, left, grad, b.transposed(), each, right)
    return for_a, summed(b, right, a.transposed(), grad, left, each), None, None


def _batch(a: Node, b: Node, left: Node, right: Node, **attrs: Any) -> Node:
    def joined(stacks: Node, picks: Node) -> tuple[Node, Node]:
        if (stack := shared(stacks)) is None:
            picks = picks + positions(picks.shape, 0, picks.device) * stacks.shape[1]
            stack = stacks.reshape((stacks.shape[0] * stacks.shape[1], *stacks.shape[2:]))
        return stack, picks.reshape((picks.size,))

    (lefts, left_picks), (rights, right_picks) = joined(a, left), joined(b, right)
    return GATHER_MM(lefts, rights, left_picks, right_picks, **attrs).reshape((*left.shape, a.shape[2], b.shape[3]))


def _sample(count: int, m: int, k: int, n: int) -> Any:
    return sample(values(3, m, k), values(4, k, n), integers((count,), 0, 3), integers((count,), 0, 4))


# Result j is a[left[j]] @ b[right[j]], for [A, M, K] and [B, K, N]. It trusts its indices: pass them through `checked`.
GATHER_MM: Op = define_op(
    "gather_mm",
    "composite",
    _type,
    reference=lambda a, b, left, right, **_: a[left] @ b[right],
    vjp=_vjp,
    twin=lambda a, b, left, right, **attrs: MATMUL(TAKE(a, left, axis=0), TAKE(b, right, axis=0), **attrs),
    batch=_batch,
    dtypes=NUMBERS,
    samples=[_sample(5, 6, 7, 9), _sample(3, 1, 40, 35), _sample(0, 2, 3, 4)],
    accuracy="accumulated",
)
