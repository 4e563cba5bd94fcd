"""Reductions take one canonical form, and are split when long."""

import functools
import math
from collections.abc import Callable

from parigrad.graph.closed import Mapped, copy_node
from parigrad.graph.op import OPS, Node
from parigrad.ir.combine import accumulator
from parigrad.ir.specs import Space
from parigrad.library.impl import needs_order
from parigrad.library.lowered import (
    LONGEST_LONE_ROW,
    REDUCE,
    VIEW,
    as_view,
    fits_rows,
    may_sum_by_row_tiles,
    reshaped,
    sliced,
    viewed,
)
from parigrad.library.lowering import Lowering, chunk_length, lowering_rule
from parigrad.ops.elementwise import COPY
from parigrad.ops.indexing import TAKE
from parigrad.ops.reductions import COMBINERS, MAX, MIN, PROD, SUM, identity
from parigrad.ops.views import CONCAT

_LONGEST_COLUMN = 512
_MANY_COLUMNS = 2048  # With this many, one stage has enough programs even if the columns are long.
_LONGEST_OF_MANY_COLUMNS = 4096
_MAX_INSPECTED = 24
# In exact mode: the longest row and column that stay whole, and the chunks of longer ones. They decide results' bits.
_ORDERED_ROWS, _ORDERED_COLUMNS = (4096, 1024), (128, 64)


def _fits_one_stage(space: Space) -> bool:
    outer, length, inner = space
    if inner == 1:
        return fits_rows(outer, length)
    return length <= (min(inner, _LONGEST_OF_MANY_COLUMNS) if inner >= _MANY_COLUMNS else _LONGEST_COLUMN)


def permuted(x: Node, axes: tuple[int, ...]) -> Node:
    base, layout = as_view(x)
    return viewed(base, layout.permuted(axes))


def memory_order(x: Node) -> tuple[int, ...]:
    """The axes from the outermost in memory to the innermost, if the arrays that `x` is mapped from agree on that."""
    unchanged = tuple(range(x.ndim))
    found, pending = set(), [x]
    for _ in range(_MAX_INSPECTED):
        node = pending.pop()
        if node.op.kind == "elementwise":
            pending += node.inputs
        elif node.op is not VIEW:
            return unchanged
        elif not (layout := node.attrs["layout"]).repeats:
            moving = [axis for axis in unchanged if x.shape[axis] > 1]
            ranked = iter(sorted(moving, key=lambda axis: -abs(layout.strides[axis])))
            found.add(tuple(next(ranked) if axis in moving else axis for axis in unchanged))
        if not pending:
            return found.pop() if len(found) == 1 else unchanged
    return unchanged


@lowering_rule(SUM, PROD, MAX, MIN)
def _reduce(lowering: Lowering, node: Node, x: Node) -> Mapped:
    if x.size == 0:
        return lowering.inline([x], lambda empty: empty.filled(identity(node.op.name, node.dtype), node.shape))
    order = tuple(range(x.ndim)) if needs_order(node) else memory_order(x)
    axes = [place for place, axis in enumerate(order) if axis in node.attrs["axes"] and x.shape[axis] > 1]
    if not axes:
        return x
    x = permuted(x, order)
    if any(x.shape[axis] > 1 and axis not in axes for axis in range(axes[0], axes[-1])):
        # Bring the reduced axes together at the last of them, which leaves the innermost axis in place.
        before = [axis for axis in range(axes[-1]) if axis not in axes]
        x = permuted(x, (*before, *axes, *range(axes[-1] + 1, x.ndim)))
        axes = [len(before), axes[-1]]
    outer, inner = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
    x, how, space = x.astype(accumulator(x.dtype)), node.op.name, Space(outer, x.size // (outer * inner), inner)
    if needs_order(node):
        total = in_order(x, how, space)
    elif may_sum_by_row_tiles(how, space):
        # How to cut it up depends on its neighbours, so the pass `column_sums` does that later.
        total = REDUCE(x, how=how, space=space)
    else:
        total = in_stages(x, how, space)
    total = reshaped(total.astype(node.dtype), tuple(node.shape[axis] for axis in order))
    return permuted(total, tuple(order.index(axis) for axis in range(node.ndim)))


def _duplicate(x: Node) -> Node:
    """The same value from a copy of the maps that make it, if they are few. With two readers, they would be stored."""
    maps, pending = set(), [x]
    while pending:
        node = pending.pop()
        moves = node.op in (TAKE, CONCAT) or (node.op is VIEW and not node.attrs["layout"].repeats)
        if node not in maps and (moves or (node.op.kind == "elementwise" and node.op is not COPY)):
            maps.add(node)
            pending += node.inputs[1:] if node.op is TAKE else node.inputs
        if len(maps) > _MAX_INSPECTED:
            return x

    @functools.cache
    def copied(node: Node) -> Node:
        return copy_node(node, [copied(operand) for operand in node.inputs]) if node in maps else node

    return copied(x)


def in_stages(x: Node, how: str, space: Space) -> Node:
    """Reduces in chunks, then reduces the chunks' results. Each stage shrinks the length a hundredfold or more."""
    outer, length, inner = space
    if length == 1:
        return reshaped(x, (outer, inner))
    if _fits_one_stage(space):
        return REDUCE(x, how=how, space=space)
    chunk = chunk_length(length, LONGEST_LONE_ROW if inner == 1 else _LONGEST_COLUMN)
    return _in_chunks(x, how, space, chunk, in_stages)


def in_order(x: Node, how: str, space: Space) -> Node:
    """As `in_stages`, for exact mode. The order depends on the length, and on whether it is of a row or a column."""
    longest, chunk = _ORDERED_ROWS if space.inner == 1 else _ORDERED_COLUMNS
    if space.length == 1:
        return reshaped(x, (space.outer, space.inner))
    if space.length <= longest:
        return REDUCE(x, how=how, space=space, ordered=True)
    return _in_chunks(x, how, space, chunk, in_order, ordered=True)


def _in_chunks(
    x: Node, how: str, space: Space, chunk: int, reduce: Callable[[Node, str, Space], Node], **attrs: bool
) -> Node:
    outer, length, inner = space
    chunks, left = divmod(length, chunk)
    x = reshaped(x, space)
    partial = REDUCE(sliced(x, 1, 0, chunks * chunk), how=how, space=Space(outer * chunks, chunk, inner), **attrs)
    total = reduce(partial, how, Space(outer, chunks, inner))
    if not left:
        return total
    rest = sliced(_duplicate(x), 1, chunks * chunk, left)
    return OPS[COMBINERS[how]](total, reduce(rest, how, Space(outer, left, inner)))
