"""Sums of products over any axes: `einsum` and its special cases."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from parigrad.arrays.array import Array
from parigrad.arrays.elementwise import multiply
from parigrad.arrays.matrix_products import product
from parigrad.arrays.operands import SCALARS, product_operands, promoted
from parigrad.arrays.subscripts import Labels, Order, contraction_order, resolve, split_arguments
from parigrad.core.dtypes import bool_, float32
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import as_axes, as_axis, as_integer, broadcast_shapes
from parigrad.core.sizes import is_sized
from parigrad.core.sizes.named import right_for_any_answer
from parigrad.graph.op import Node
from parigrad.ops.complex import conj

__all__ = ["dot", "einsum", "inner", "kron", "outer", "tensordot", "vecdot"]


class _Factor(NamedTuple):
    node: Node
    labels: Labels

    @staticmethod
    def of(node: Node, labels: Labels) -> "_Factor":
        """Without axes of one element, which broadcast, and with the diagonal of those that share a label."""
        labels = tuple(label for label, extent in zip(labels, node.shape, strict=True) if extent != 1)
        node = node.reshape(tuple(extent for extent in node.shape if extent != 1))
        while repeated := [axis for axis, label in enumerate(labels) if labels.count(label) > 1]:
            pair = repeated[0], labels.index(labels[repeated[0]], repeated[0] + 1)
            rest, extent = [axis for axis in range(node.ndim) if axis not in pair], node.shape[pair[0]]
            node = node.permute(*rest, *pair)
            node = node.reshape((*node.shape[:-2], extent * extent)).slice(-1, 0, extent, extent + 1)
            labels = tuple(labels[axis] for axis in (*rest, pair[0]))
        return _Factor(node, labels)

    def keeping(self, needed: set[int]) -> "_Factor":
        summed = [axis for axis, label in enumerate(self.labels) if label not in needed]
        total = self.node.wide().sum(summed) if summed else self.node  # A partial sum is not rounded.
        return _Factor(total, tuple(label for label in self.labels if label in needed))

    def arranged(self, *groups: Sequence[int]) -> Node:
        """With one axis for each group of labels."""
        extents = dict(zip(self.labels, self.node.shape, strict=True))
        order = [self.labels.index(label) for group in groups for label in group if label in extents]
        shape = tuple(math.prod(extents.get(label, 1) for label in group) for group in groups)
        return self.node.permute(*order).reshape(shape)


def _multiplied(a: _Factor, b: _Factor, needed: set[int]) -> _Factor:
    if a.node.dtype is not b.node.dtype:
        a, b = (x._replace(node=x.node.wide()) for x in (a, b))
    extents = dict(zip(a.labels + b.labels, a.node.shape + b.node.shape, strict=True))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label not in needed]
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))
    labels = (*batch, *rows, *columns)
    if summed and (rows or columns):
        leading = [[label] for label in batch]
        node = product(a.arranged(*leading, rows, summed), b.arranged(*leading, summed, columns))
        return _Factor(node.reshape(tuple(extents[label] for label in labels)), labels)
    axes = [[label] for label in extents]
    terms = _Factor(a.arranged(*axes).wide() * b.arranged(*axes).wide(), tuple(extents)).keeping(needed)
    return terms._replace(node=terms.node.astype(a.node.dtype))


def _contracted(nodes: Sequence[Node], terms: list[list[Any]], output: list[Any] | None) -> Array:
    if nodes[0].dtype is bool_:  # A sum of ones and zeros is zero only if all are.
        return Array(_contracted([node.astype(float32) for node in nodes], terms, output)._value.differs(0))
    inputs, result, extents = resolve(terms, output, [node.shape for node in nodes])
    factors = [_Factor.of(node, labels) for node, labels in zip(nodes, inputs, strict=True)]
    problem = tuple(factor.labels for factor in factors), result, tuple(extents.items())
    if is_sized(*extents.values()):  # A cached order would come without the guards under which it is the best.
        with right_for_any_answer():
            order = contraction_order.__wrapped__(*problem)
    else:
        order = contraction_order(*problem)

    def labels_in(order: Order) -> set[int]:
        return set(factors[order].labels) if isinstance(order, int) else labels_in(order[0]) | labels_in(order[1])

    def contract(order: Order, needed: set[int]) -> _Factor:
        if isinstance(order, int):
            return factors[order].keeping(needed)
        left, right = order
        return _multiplied(contract(left, needed | labels_in(right)), contract(right, needed | labels_in(left)), needed)

    total = contract(order, set(result))
    factors.clear()  # The recursive functions form a cycle, and evaluation would store every operand that it held.
    return Array(total.arranged(*[[label] for label in result]).astype(nodes[0].dtype))


def einsum(*operands: Any, optimize: Any = True) -> Array:
    """NumPy's `einsum`, in either form. It always chooses the order of contraction, whatever `optimize` is.

    With two low-precision floats the result is rounded once. With more, each pair may round, as in `a @ b @ c`.
    """
    values, terms, output = split_arguments(operands)
    return _contracted((product_operands if len(values) > 1 else promoted)(*values), terms, output)


def _paired(name: str, a: Node, b: Node, a_axes: Sequence[int], b_axes: Sequence[int]) -> Array:
    if [a.shape[axis] for axis in a_axes] != [b.shape[axis] for axis in b_axes]:
        raise ShapeError(
            f"{name}: cannot pair axes {tuple(a_axes)} of {a.shape} with axes {tuple(b_axes)} of {b.shape}. "
            "Give as many on each side, of equal extents."
        )
    partners = dict(zip(b_axes, a_axes, strict=True))
    return _contracted([a, b], [[*range(a.ndim)], [partners.get(axis, a.ndim + axis) for axis in range(b.ndim)]], None)


def tensordot(x1: Array, x2: Array, /, axes: int | Sequence[int | Sequence[int]] = 2) -> Array:
    """Sums over the last `axes` axes of `x1` and the first of `x2`, or over two lists of axes."""
    a, b = product_operands(x1, x2)
    if isinstance(axes, Sequence):
        if len(axes) != 2:
            raise ArgumentError(f"tensordot: axes is {axes}. Give a count, or one list of axes for each operand.")
        return _paired("tensordot", a, b, as_axes(axes[0], a.ndim), as_axes(axes[1], b.ndim))
    if not 0 <= (count := as_integer(axes, "axes")) <= min(a.ndim, b.ndim):
        raise ShapeError(f"tensordot: cannot sum {a.shape} and {b.shape} over {count} axes. Use axes that both have.")
    return _paired("tensordot", a, b, range(a.ndim - count, a.ndim), range(count))


def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """The sum along `axis` of the conjugate of `x1` times `x2`. The other axes broadcast."""
    a, b = promoted(x1, x2)
    axes = as_axis(axis, a.ndim), as_axis(axis, b.ndim)
    a, b = (x.permute(*range(at), *range(at + 1, x.ndim), at) for x, at in zip((a, b), axes, strict=True))
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"vecdot: the vectors have {a.shape[-1]} and {b.shape[-1]} elements. Make them equally long.")
    broadcast_shapes("vecdot", a.shape, b.shape)
    return _contracted([conj(a), b], [[..., 0], [..., 0]], None)


def _has_number(*operands: Any) -> bool:
    """A Python scalar is multiplied as such, since promoting it first could round it to a low-precision float."""
    return any(x.__class__ in SCALARS for x in operands)


def dot(a: Array, b: Array, /) -> Array:
    """Sums over the last axis of `a` and the last but one of `b`, or its only one. A scalar just multiplies."""
    if _has_number(a, b):
        return multiply(a, b)
    x, y = product_operands(a, b)
    return _paired("dot", x, y, *(([x.ndim - 1], [max(y.ndim - 2, 0)]) if x.ndim and y.ndim else ([], [])))


def inner(a: Array, b: Array, /) -> Array:
    """Sums over the last axis of both. A scalar just multiplies."""
    if _has_number(a, b):
        return multiply(a, b)
    x, y = product_operands(a, b)
    return _paired("inner", x, y, *(([x.ndim - 1], [y.ndim - 1]) if x.ndim and y.ndim else ([], [])))


def outer(a: Array, b: Array, /) -> Array:
    """Each element of `a` times each of `b`, as a matrix."""
    if _has_number(a, b):
        return multiply(a, b).reshape((1, -1) if _has_number(a) else (-1, 1))
    return _contracted([x.reshape((x.size,)) for x in promoted(a, b)], [[0], [1]], None)


def kron(a: Array, b: Array, /) -> Array:
    """The Kronecker product: a block for each element of `a`, which is that element times `b`."""
    if _has_number(a, b):
        return multiply(a, b)
    nodes = promoted(a, b)
    rank = max(x.ndim for x in nodes)
    x, y = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in nodes)
    blocks = _contracted([x, y], [[*range(first, 2 * rank, 2)] for first in (0, 1)], None)._value
    return Array(blocks.reshape(tuple(m * n for m, n in zip(x.shape, y.shape, strict=True))))
