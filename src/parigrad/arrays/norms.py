"""Norms of vectors and matrices."""

import functools
import math
import operator
from typing import Any

from parigrad.arrays import elementwise, reductions
from parigrad.arrays.array import Array
from parigrad.arrays.autocast import sensitive_float
from parigrad.arrays.creation import ones_like
from parigrad.arrays.data_types import finfo
from parigrad.arrays.factorizations import as_matrices, svdvals
from parigrad.arrays.manipulation import expand_dims, moveaxis
from parigrad.arrays.operands import as_float
from parigrad.core.dtypes import is_complex, part_dtype
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import Axes, as_axes
from parigrad.ops.powers import length_root


def _largest(sizes: Array, axis: Axes, keepdims: bool = False) -> Array:
    """Of values that are not negative, so that the largest of none is 0."""
    return (reductions.max if sizes.size else reductions.sum)(sizes, axis, keepdims=keepdims)


def _length(parts: list[Array], axis: Axes, keepdims: bool) -> Array:
    """Values whose squares would leave the range are scaled by a power of two first, which rounds nothing."""
    sizes = functools.reduce(elementwise.maximum, map(abs, parts))
    peak = _largest(elementwise.stop_gradient(sizes), axis, keepdims=True)
    reach = math.frexp(finfo(peak.dtype).max)[1]
    limit, step = 2.0 ** (reach * 5 // 16), 2.0 ** (reach * 21 // 32)
    scale = elementwise.where(peak > limit, 1 / step, elementwise.where(peak < 1 / limit, step, ones_like(peak)))
    total = functools.reduce(operator.add, [elementwise.square(x * scale) for x in parts]).sum(axis, keepdims=keepdims)
    return Array(length_root(total._value)) / scale.reshape(total.shape)


def _power_norm(sizes: Array, ord: float, axis: Axes, keepdims: bool) -> Array:
    """Powers are taken of ratios to the size that weighs most, so that none overflows."""
    fixed = elementwise.stop_gradient(sizes)
    peak = fixed.min(axis, keepdims=True) if ord < 0 and sizes.size else _largest(fixed, axis, keepdims=True)
    unit = elementwise.where((peak > 0) & (peak < math.inf), peak, 1)
    total = ((sizes / unit) ** ord).sum(axis, keepdims=keepdims)
    return (Array(length_root(total._value, ord)) if ord > 0 else total ** (1 / ord)) * unit.reshape(total.shape)


def vector_norm(x: Array, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    if isinstance(ord, str) or ord is None:
        raise ArgumentError(f"vector_norm: the order {ord!r} is not for vectors. Use a number or an infinity.")
    node = sensitive_float(x)
    sizes = elementwise.abs(wide := Array(node.wide()))
    if ord == 2:
        result = _length([wide.real, wide.imag] if is_complex(wide.dtype) else [wide], axis, keepdims)
    elif ord == 1:
        result = sizes.sum(axis, keepdims=keepdims)
    elif ord == math.inf:
        result = _largest(sizes, axis, keepdims)
    elif ord == -math.inf:
        result = sizes.min(axis, keepdims=keepdims)
    elif ord == 0:
        result = (sizes != 0).sum(axis, keepdims=keepdims)
    else:
        result = _power_norm(sizes, ord, axis, keepdims)
    return result.astype(part_dtype(node.dtype))


def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: float | str = "fro") -> Array:
    """The orders 2, -2 and "nuc" need singular values, so they run on the host. The rest stay on the device."""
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
