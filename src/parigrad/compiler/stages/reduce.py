"""Reductions take one canonical form, and are split when long."""

import math

from parigrad.compiler.lowered import LONGEST_LONE_ROW, REDUCE, as_view, fits_rows, reshaped, sliced, viewed
from parigrad.compiler.stages.base import Lowering, chunk_length, stage
from parigrad.core.dtypes import int32, is_float, widened
from parigrad.kernels.specs import Space
from parigrad.ops.reductions import COMBINERS, MAX, MIN, PROD, SUM, identity
from parigrad.ops.registry import OPS, Node

_LONGEST_COLUMN = 512
_MANY_COLUMNS = 2048  # With this many, one stage has enough tasks even if the columns are long.
_LONGEST_OF_MANY_COLUMNS = 4096


def _fits_one_stage(space: Space) -> bool:
    outer, length, inner = space
    if inner == 1:
        return fits_rows(outer, length)
    return length <= (min(inner, _LONGEST_OF_MANY_COLUMNS) if inner >= _MANY_COLUMNS else _LONGEST_COLUMN)


@stage(SUM, PROD, MAX, MIN)
def _reduce(lowering: Lowering, node: Node, x: Node) -> Node:
    if x.size == 0:
        return lowering.inline([x], lambda empty: empty.filled(identity(node.op.name, node.dtype), node.shape))
    axes = [axis for axis in node.attrs["axes"] if x.shape[axis] > 1]
    if not axes:
        return x
    if any(x.shape[axis] > 1 and axis not in axes for axis in range(axes[0], axes[-1])):
        # Bring the reduced axes together at the last of them, which leaves the innermost axis in place.
        before = [axis for axis in range(axes[-1]) if axis not in axes]
        base, layout = as_view(x)
        x = viewed(base, layout.permuted((*before, *axes, *range(axes[-1] + 1, x.ndim))))
        axes = [len(before), axes[-1]]
    outer, inner = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
    wide = widened(x.dtype) if is_float(x.dtype) or x.dtype.itemsize >= 4 else int32
    total = _staged(x.astype(wide), node.op.name, Space(outer, x.size // (outer * inner), inner))
    return reshaped(total.astype(node.dtype), node.shape)


def _staged(x: Node, how: str, space: Space) -> Node:
    """Reduces in chunks, then reduces the chunks' results. Each stage shrinks the length a hundredfold or more."""
    outer, length, inner = space
    if length == 1:
        return reshaped(x, (outer, inner))
    if _fits_one_stage(space):
        return REDUCE(x, how=how, space=space)
    chunk = chunk_length(length, LONGEST_LONE_ROW if inner == 1 else _LONGEST_COLUMN)
    chunks, left = divmod(length, chunk)
    x = reshaped(x, space)
    partial = REDUCE(sliced(x, 1, 0, chunks * chunk), how=how, space=Space(outer * chunks, chunk, inner))
    total = _staged(partial, how, Space(outer, chunks, inner))
    if not left:
        return total
    rest = sliced(x, 1, chunks * chunk, left)
    return OPS[COMBINERS[how]](total, _staged(rest, how, Space(outer, left, inner)))
