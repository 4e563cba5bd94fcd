"""Reductions take one canonical form, and are split when long."""

import math
from collections.abc import Callable

from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import divides, if_at_least, is_at_least, is_sized, minimum, oblivious
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node
from parigrad.ir.combine import accumulator
from parigrad.ir.specs import RaggedSpace, Space
from parigrad.library.impl import needs_order
from parigrad.library.lowered import (
    LONGEST_COLUMN,
    LONGEST_LONE_ROW,
    REDUCE,
    VIEW,
    as_view,
    fits_rows,
    may_sum_by_row_tiles,
    permuted,
    reshaped,
    sliced,
    viewed,
)
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.ops.reductions import MAX, MIN, PROD, SUM, identity

_MANY_COLUMNS = 2048  # With this many, one stage has enough programs even if the columns are long.
_LONGEST_OF_MANY_COLUMNS = 4096
_MAX_INSPECTED = 24
# In exact mode: the longest row and column that stay whole, and the chunks of longer ones. They decide results' bits.
_ORDERED_ROWS, _ORDERED_COLUMNS = (4096, 1024), (128, 64)


def _fits_one_stage(space: Space) -> bool:
    outer, length, inner = space
    if inner == 1:
        return fits_rows(outer, length)
    return length <= if_at_least(inner, _MANY_COLUMNS, minimum(inner, _LONGEST_OF_MANY_COLUMNS), LONGEST_COLUMN)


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
    # Exact mode tells rows from columns by the axes alone, or the order would change with a batch of one.
    is_row = x.ndim - 1 in node.attrs["axes"]
    if needs_order(node):
        order = tuple(sorted(range(x.ndim), key=lambda axis: is_row and axis in node.attrs["axes"]))
    else:
        order = memory_order(x)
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
        total = in_order(x, how, space, is_row)
    elif may_sum_by_row_tiles(how, space):
        # How to cut it up depends on its neighbours, so the pass `column_sums` does that later.
        total = REDUCE(x, how=how, space=space)
    else:
        total = in_stages(x, how, space)
    total = reshaped(total.astype(node.dtype), tuple(node.shape[axis] for axis in order))
    return permuted(total, tuple(order.index(axis) for axis in range(node.ndim)))


def in_stages(x: Node, how: str, space: Space) -> Node:
    """Reduces in chunks, then reduces the chunks' results. Each stage shrinks the length a hundredfold or more."""
    if not _may_be_any_length(space):
        return in_fewest_stages(x, how, space)
    return _in_chunks(x, how, space, _column_chunk(space.length), in_fewest_stages)


def in_fewest_stages(x: Node, how: str, space: Space) -> Node:
    """As `in_stages`, with a guard on a run-time length. It suits a count of chunks, which is seldom large."""
    outer, length, inner = space
    if length == 1:
        return reshaped(x, (outer, inner))
    if _fits_one_stage(space):
        return REDUCE(x, how=how, space=space)
    return _in_chunks(x, how, space, LONGEST_LONE_ROW if inner == 1 else _column_chunk(length), in_fewest_stages)


def _may_be_any_length(space: Space) -> bool:
    """Whether it is a sum like a bias's gradient or a mean of tokens, over a run-time number of rows.

    One plan with two stages serves those, since a second stage over one chunk changes no bits and costs little.
    """
    _, length, inner = space
    is_long = is_sized(length) and not is_at_least(LONGEST_COLUMN, length)
    return is_long and length > 1 and 1 < inner < _MANY_COLUMNS


def _column_chunk(length: int) -> int:
    return ceil_div(length, ceil_div(length, LONGEST_COLUMN))


def as_columns(x: Node, space: Space) -> tuple[Node, Space]:
    """The templates would take a lone column for a row, and order it so. It is therefore repeated."""
    if space.inner > 1:
        return x, space
    base, layout = as_view(reshaped(x, space))
    return viewed(base, layout.broadcast(pair := space._replace(inner=2))), pair


def in_order(x: Node, how: str, space: Space, is_row: bool) -> Node:
    """As `in_stages`, for exact mode. The order depends on the length and on `is_row` alone."""
    outer, length, inner = space
    if inner == 1 and not is_row:
        pair, space = as_columns(x, space)
        return sliced(in_order(pair, how, space, False), 1, 0, 1)
    longest, chunk = _ORDERED_ROWS if is_row else _ORDERED_COLUMNS

    def in_fewest(x: Node, how: str, space: Space) -> Node:
        if space.length == 1:
            return reshaped(x, (outer, inner))
        if space.length <= longest:
            return REDUCE(x, how=how, space=space, ordered=True)
        return _in_chunks(x, how, space, chunk, in_fewest, ordered=True)

    if is_sized(length) and not is_row and length > 1 and outer == 1:
        return _in_chunks(x, how, space, if_at_least(longest, length, length, chunk), in_fewest, ordered=True)
    return in_fewest(x, how, space)


def _in_chunks(
    x: Node, how: str, space: Space, chunk: int, reduce: Callable[[Node, str, Space], Node], **attrs: bool
) -> Node:
    outer, length, inner = space
    chunks = oblivious(ceil_div(length, chunk))
    cut = RaggedSpace(outer * chunks, chunk, inner, length)
    is_even = not is_sized(chunks) and divides(chunk, length)
    partial = REDUCE(x, how=how, space=Space(*cut[:3]) if is_even else cut, **attrs)
    return reduce(partial, how, Space(outer, chunks, inner))
