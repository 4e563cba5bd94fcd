"""The product of matrices that index arrays pick."""

from typing import Any

from parigrad.core.dtypes import NUMBERS, DType, int32, int64, widened
from parigrad.core.modes import modes
from parigrad.core.shapes import Shape, ceil_div
from parigrad.core.sizes.named import right_for_any_answer
from parigrad.graph.op import Node, Op, define_op, shared
from parigrad.graph.samples import integers, sample, values
from parigrad.graph.schema import FLAG, check_dtype, check_products, check_same_dtype, check_type, misfit
from parigrad.library.cumulative.op import cumulative
from parigrad.library.matmul.op import MATMUL, check_inner_sizes
from parigrad.ops.complex_forms import four_products
from parigrad.ops.elementwise import FLOOR_DIVIDE, WHERE
from parigrad.ops.indexing import SCATTER, SCATTER_ADD, TAKE
from parigrad.ops.sources import iota, positions

FEW_USES = 4  # Of each right matrix. With fewer, sorting out its left ones costs more than reading it again.
_READING_COST = 32  # Of a right matrix, in rows multiplied by it.
_MIN_GPU_ROWS = 64  # Of a GPU's tile, which costs the same however few are used.


def _type(a: Node, b: Node, left: Node, right: Node, wide: bool = False) -> tuple[Shape, DType]:
    check_dtype("gather_mm", a.dtype, NUMBERS)
    check_same_dtype("gather_mm", a, b)
    if not a.ndim == b.ndim == 3:
        raise misfit("gather_mm", (a, b), "[A, M, K] and [B, K, N]")
    check_inner_sizes(a.shape, b.shape)
    for name, picks in ("left", left), ("right", right):
        check_type("gather_mm", name, picks, (left.size,), int64)
    return (left.size, a.shape[1], b.shape[2]), widened(a.dtype) if wide else a.dtype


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
    operands="a b left right",
    attrs={"wide": FLAG},
    check=lambda a, b, left, right, **_: check_products("gather_mm", left.size, *a.shape[1:], b.shape[2]),
    trusted_indices=lambda a, b, left, right, **_: {"left": a.shape[0], "right": b.shape[0]},
    reference=lambda a, b, left, right, **_: a[left] @ b[right],
    vjp=_vjp,
    decomposition=lambda a, b, left, right, **attrs: MATMUL(TAKE(a, left, axis=0), TAKE(b, right, axis=0), **attrs),
    batch=_batch,
    complex_form=four_products,
    dtypes=NUMBERS,
    samples=[_sample(5, 6, 7, 9), _sample(3, 1, 40, 35), _sample(0, 2, 3, 4)],
    accuracy="accumulated",
)


def _tile_size(a: Node, b: Node, count: int) -> int:
    """How many left matrices that share a right one to stack, at the least cost of padding and rereading, or 1."""
    (matrices, inner, columns), rows = b.shape, a.shape[1]
    if (
        count < FEW_USES * matrices
        or not 0 < rows < _READING_COST
        or not 0 < matrices * _READING_COST <= inner * columns
    ):
        return 1
    # The power of two nearest to a square root, or in a tie that of four. A run-time count keeps it over a wide range.
    best, square = 1 if a.device.kind == "cpu" and not modes.exact else _MIN_GPU_ROWS, _READING_COST * count * rows
    while square + (best.bit_length() % 2 == 0) > 2 * best * best * matrices:
        best *= 2
    return ceil_div(best, rows)


def _in_tiles(a: Node, b: Node, left: Node, right: Node, size: int) -> Node:
    """Stacks the left matrices of each right one into tiles of `size`, of which the last is padded with zeros."""
    count, matrices, (_, rows, inner) = left.size, b.shape[0], a.shape
    tiles = (count + matrices * (size - 1)) // size
    uses = right.reshape((1, count)).equals(iota(matrices, a.device).reshape((matrices, 1))).astype(int32)
    so_far = cumulative(uses, "sum", 1)
    padded = FLOOR_DIVIDE(so_far.slice(1, count - 1, 1).astype(int64) + (size - 1), size).reshape((matrices,)) * size
    rank = TAKE(so_far.reshape((so_far.size,)), right * count + iota(count, a.device), axis=0).astype(int64) - 1
    slots = TAKE(cumulative(padded, "sum", 0, exclusive=True), right, axis=0) + rank
    sources = SCATTER(left.filled(-1, (tiles * size,)), slots, left, axis=0)
    stacked = WHERE((sources >= 0).reshape((tiles * size, 1, 1)), TAKE(a, sources.maximum(0), axis=0), 0)
    picks = SCATTER(right.filled(0, (tiles,)), FLOOR_DIVIDE(slots, size), right, axis=0)
    products = GATHER_MM(stacked.reshape((tiles, size * rows, inner)), b, iota(tiles, a.device), picks)
    return TAKE(products.reshape((tiles * size, rows, b.shape[2])), slots, axis=0)


def gathered_product(a: Node, b: Node, left: Node, right: Node) -> Node:
    """As `GATHER_MM`, with thin left matrices stacked where that saves reading a right one again and again."""
    with right_for_any_answer():
        size = _tile_size(a, b, left.size)
    return _in_tiles(a, b, left, right, size) if size > 1 else GATHER_MM(a, b, left, right)
