"""Norms of vectors and matrices."""

import math
from typing import Any

from parigrad.arrays import elementwise, reductions
from parigrad.arrays.array import Array
from parigrad.arrays.factors import as_matrices, svdvals
from parigrad.arrays.manipulation import expand_dims, moveaxis
from parigrad.arrays.operands import as_float
from parigrad.core.dtypes import is_complex, part_dtype
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import Axes, as_axes
from parigrad.ops.complex import imag, real


def _largest(sizes: Array, axis: Axes, keepdims: bool = False) -> Array:
    """Of values that are not negative, so that the largest of none is 0."""
    return (reductions.max if sizes.size else reductions.sum)(sizes, axis, keepdims=keepdims)


def vector_norm(x: Array, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    if isinstance(ord, str) or ord is None:
        raise ArgumentError(f"vector_norm: the order {ord!r} is not for vectors. Use a number or an infinity.")
    node = as_float(x)
    sizes = elementwise.abs(Array(wide := node.wide()))
    if ord == 2:
        squares = real(wide) * real(wide) + imag(wide) * imag(wide) if is_complex(wide.dtype) else wide * wide
        result = elementwise.sqrt(Array(squares.sum(axis, keepdims)))
    elif ord == math.inf:
        result = _largest(sizes, axis, keepdims)
    elif ord == -math.inf:
        result = sizes.min(axis, keepdims=keepdims)
    elif ord == 0:
        result = (sizes != 0).sum(axis, keepdims=keepdims)
    else:
        result = (sizes**ord).sum(axis, keepdims=keepdims) ** (1 / ord)
    return result.astype(part_dtype(node.dtype))


def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: float | str = "fro") -> Array:
    """The orders 2, -2 and "nuc" need singular values. The rest stay on the device."""
    node = as_matrices("matrix_norm", x)
    wide = Array(node.wide())
    if ord == "fro":
        result = vector_norm(wide, axis=(-2, -1))
    elif ord == "nuc":
        result = svdvals(wide).sum(-1)
    elif ord in (1, -1, 2, -2, math.inf, -math.inf):
        order = float(ord)
        sizes = svdvals(wide) if abs(order) == 2 else abs(wide).sum(-2 if abs(order) == 1 else -1)
        result = _largest(sizes, -1) if order > 0 else sizes.min(-1)
    else:
        raise ArgumentError(
            f"matrix_norm: the order {ord!r} is unknown. Use 'fro', 'nuc', or plus or minus 1, 2 or inf."
        )
    result = result.astype(part_dtype(node.dtype))
    return expand_dims(result, (-2, -1)) if keepdims else result


def norm(x: Array, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """NumPy's: a vector norm along one axis or with no `ord`, and a matrix norm over two."""
    x = Array(as_float(x))
    axes = as_axes(axis, x.ndim)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ShapeError(f"norm: an order needs one axis or two, not {len(axes)}. Give `axis`, or use vector_norm.")
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return expand_dims(result, axes) if keepdims else result
