"""Scatters take the form [outer, extent, inner]. A GPU first sorts the updates by destination if they are many."""

import math

from parigrad.core.dtypes import float64, int32, int64, uint32, uint64
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import is_sized, oblivious
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, define_lowered_op
from parigrad.graph.schema import BOOL, POSITIVE, check_same_dtype, misfit
from parigrad.ir.gpu.hardware import WARP
from parigrad.library.impl import needs_order
from parigrad.library.lowered import reshaped, sliced
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.matmul.common import all_within
from parigrad.library.scatter.gpu import GROUP
from parigrad.library.sort.common import DIGIT_BITS
from parigrad.library.sort.lowering import radix_sorted
from parigrad.library.sort.op import SEARCHSORTED
from parigrad.ops.elementwise import WHERE
from parigrad.ops.indexing import SCATTER, SCATTER_ADD, TAKE
from parigrad.ops.sources import iota

# Walking costs thousands of reads of each index. Beside wide updates that is little, up to a point.
_MAX_WALKED, _MAX_WALKED_WIDE = 1 << 12, 1 << 15
_FEW_ROWS, _MANY_UPDATES = 8, 1024
_LEVELS = 3  # Of updates and sums of their groups.
_SPAN = 256  # Destinations whose threads share one search through all of the keys.


def _runs_type(base: Node, keys: Node, bounds: Node, *levels: Node, adds: bool, span: int) -> ArrayType:
    check_same_dtype("scatter_runs", base, *levels)
    fits = base.ndim == 3 and all(level.ndim == 3 and level.shape[::2] == base.shape[::2] for level in levels)
    if not fits or keys.shape != levels[0].shape[1:2] or bounds.shape != (ceil_div(base.shape[1], span) + 1,):
        layouts = "[outer, extent, inner], [count], [spans + 1], and then [outer, count or fewer, inner]"
        raise misfit("scatter_runs", (base, keys, bounds, *levels), layouts)
    return base.type


# `keys` are the sorted destinations, and `bounds` says where every `span`-th destination starts among them. The first
# of the `levels` has the updates in that order. If it `adds`, each further one holds the sums of groups of the last.
SCATTER_RUNS = define_lowered_op(
    "scatter_runs", "opaque", _runs_type, operands="base keys bounds levels*", attrs={"adds": BOOL, "span": POSITIVE}
)


def _walks(count: int, inner: int, max_steps: int | None) -> bool:
    if count > min(_MAX_WALKED_WIDE, max_steps or _MAX_WALKED_WIDE):
        return False
    return count <= _MAX_WALKED or inner >= WARP


def _is_crowded(extent: int, count: int) -> bool:
    """As for the gradient of BERT's two token types, where one warp would make all of a row's updates in turn."""
    return all_within((extent, 1, _FEW_ROWS), (count, _MANY_UPDATES, None))


def _summed_by_row(x: Node, index: Node, updates: Node) -> Node:
    (outer, extent, inner), count = x.shape, index.size
    is_own = index.reshape((count, 1)).equals(iota(extent, x.device, index.dtype).reshape((extent, 1, 1)))
    return x + WHERE(is_own, updates.reshape((outer, 1, count, inner)), 0).sum(2)


@lowering_rule(SCATTER, SCATTER_ADD)
def _scatter(lowering: Lowering, node: Node, x: Node, index: Node, updates: Node) -> Node:
    if index.size == 0:
        return x
    axis, target = node.attrs["axis"], lowering.target
    if node.op is SCATTER_ADD and x.dtype is float64 and not target.has_float64:
        return lowering.on_host(node, (x, index, updates))
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if node.op is SCATTER_ADD:
        x, updates = x.wide(), updates.wide()
    x, updates = reshaped(x, (outer, x.shape[axis], inner)), reshaped(updates, (outer, index.size, inner))
    index = reshaped(index, (index.size,))
    if target.gpu and node.op is SCATTER_ADD and not needs_order(node) and _is_crowded(x.shape[1], index.size):
        summed = lowering.inline((x, index, updates), _summed_by_row)
        assert isinstance(summed, Node)
        x = summed
    elif target.gpu and not _walks(index.size, inner, target.max_serial_steps):
        adds = node.op is SCATTER_ADD
        last = x.shape[1] - 1 + node.attrs.get("may_skip", False)
        x = _scatter_sorted(lowering, x, index, updates, last, adds, sums_groups=adds and not needs_order(node))
    else:
        # The kernel that checks the indices then writes, and every program reads, half as much.
        operands = [x, index.astype(int32 if x.shape[1] < 2**31 else int64), updates]
        x = lowering.call(node.op(*operands, **node.attrs | {"axis": 1}), operands)
    return reshaped(x.astype(node.dtype), node.shape)


def _scatter_sorted(
    lowering: Lowering, x: Node, index: Node, updates: Node, last: int, adds: bool, sums_groups: bool
) -> Node:
    """`last` is the greatest index there can be."""
    outer, extent, inner = x.shape
    keys = reshaped(index.astype(uint32 if extent < 2**31 else uint64), (1, index.size))
    if is_sized(last):  # One plan for each number of passes.
        bits = next(bits for bits in range(DIGIT_BITS, 65, DIGIT_BITS) if last < 1 << bits)
    else:
        bits = max(1, last.bit_length())
    if updates.size == index.size:  # They travel with their keys, which spares a gather from all over memory.
        cargo = reshaped(updates, keys.shape)
        cargo, keys = radix_sorted(lowering, keys, bits, cargo, results=(updates.dtype, keys.dtype))
        levels = [reshaped(cargo, updates.shape)]
    else:
        order, keys = radix_sorted(lowering, keys, bits, results=(int64, keys.dtype))
        levels = [TAKE(updates, reshaped(order, index.shape), axis=1)]
    while sums_groups and len(levels) < _LEVELS and (count := levels[-1].shape[1]) >= 2 * GROUP:
        groups = oblivious(count // GROUP)
        grouped = reshaped(sliced(levels[-1], 1, 0, groups * GROUP), (outer, groups, GROUP, inner))
        sums = lowering.inline([grouped], lambda members: members.sum(2))
        assert isinstance(sums, Node)
        levels.append(sums)
    span = 1 if outer * inner >= WARP else _SPAN
    keys = reshaped(keys, index.shape)
    bounds = lowering.inline(
        [keys],
        lambda table: SEARCHSORTED(table, iota(ceil_div(extent, span) + 1, x.device, table.dtype) * span, right=False),
    )
    assert isinstance(bounds, Node)
    operands = [x, keys, bounds, *levels]
    return lowering.call(SCATTER_RUNS(*operands, adds=adds, span=span), operands)
