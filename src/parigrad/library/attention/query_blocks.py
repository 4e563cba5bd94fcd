"""Where attention has no kernel, its decomposition takes a block of queries at a time, to keep memory linear."""

from collections.abc import Callable, Sequence
from typing import Any

from parigrad.core.sizes import maximum, minimum
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, named_operands
from parigrad.library.attention.op import ATTENTION
from parigrad.library.impl import needs_order
from parigrad.library.loop.op import loop
from parigrad.library.lowered import as_view, sliced
from parigrad.library.lowering import Lowering
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import iota
from parigrad.ops.views import concat

# They decide the bits of exact mode's gradients of keys and values.
_MAX_SCORES = 1 << 24
_MIN_QUERIES, _MAX_ORDERED_QUERIES = 32, 256
# Elsewhere blocks are taller, since each adds to the gradients of all keys and values. On an H200, those of 1,024
# queries take at most 7% longer than stored scores, and those of 512 a fifth. They shrink only where they grow large.
_FAST_QUERIES, _LARGE_SCORES, _MIN_IF_LARGE = 1024, 1 << 26, 256
SHORT_KEYS = 512  # On so few, all the scores take a bounded multiple of the queries' memory.

# The axis along which the queries lie, in each operand that has one, and in each result. A result with none is a sum
# over them.
_QUERY_AXES = {"q": 1, "grad": 1, "mask": 2, "keep": 2, "dropout_mask": 2}
_QUERY_AXES |= {"logsumexp": 2, "delta": 2, "row_max": 2, "query_seeds": 2}
_FORWARD_AXES, _BACKWARD_AXES = (1, 2, 2), (1, None, None)


def unrepeated(x: Node) -> Node:
    """A loop stores its operands, and a broadcast mask would then be as large as all the scores."""
    for axis, stride in enumerate(as_view(x)[1].strides):
        x = x if stride else sliced(x, axis, 0, 1)
    return x


def _unstacked(blocks: Node, axis: int) -> Node:
    count, *shape = blocks.shape
    shape[axis] *= count
    return blocks.permute(*range(1, axis + 1), 0, *range(axis + 1, blocks.ndim)).reshape(tuple(shape))


def _looped(node: Node, decomposition: Callable[..., Any], height: int, inputs: Sequence[Node]) -> tuple[Node, ...]:
    """The sums start from the last block, which takes any remainder."""
    made_axes = _FORWARD_AXES[: len(node.results)] if node.op is ATTENTION else _BACKWARD_AXES
    given = {name: x for name, x in vars(named_operands(node, inputs)).items() if x is not None}
    axes = [_QUERY_AXES.get(name) for name in given]
    inputs = [x.wide() if name in ("k", "v") else x for name, x in given.items()]
    queries = inputs[0].shape[1]
    count = (queries - 1) // height

    def block(pick: Callable[[Node, int], Node], **later: Node) -> tuple[list[Node], list[Node]]:
        operands = [x if axis is None else pick(x, axis) for x, axis in zip(inputs, axes, strict=True)]
        made = list(zip(decomposition(*operands, **node.attrs, **later), made_axes, strict=True))
        return [x for x, axis in made if axis is None], [x for x, axis in made if axis is not None]

    def step(totals: Sequence[Node], slices: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        (rows,) = slices
        shares, parts = block(lambda x, axis: TAKE(x, rows, axis=axis), later=queries - height - rows.slice(0, 0, 1))
        return [total + share for total, share in zip(totals, shares, strict=True)], parts

    shares, ends = block(lambda x, axis: x.slice(axis, count * height, queries - count * height))
    results = loop(step, shares, [iota(count * height, node.device).reshape((count, height))], count, False)
    stacks = zip(results[len(shares) :], ends, (axis for axis in made_axes if axis is not None), strict=True)
    joined = [concat([_unstacked(stack, axis), end], axis) for stack, end, axis in stacks]
    wide = [*joined, *results[: len(shares)]]
    return tuple(x.astype(wanted.dtype) for x, wanted in zip(wide, node.results, strict=True))


def _fitting_queries(node: Node, batch: int, heads: int, keys: int) -> int | None:
    scores = batch * heads * keys
    if not needs_order(node):
        fewest = minimum(_FAST_QUERIES, maximum(_MIN_IF_LARGE, _LARGE_SCORES // scores))
        return maximum(fewest, _MAX_SCORES // scores) if keys > SHORT_KEYS else None
    if node.op is ATTENTION:  # Blocks change no bits of it.
        return maximum(_MIN_QUERIES, _MAX_SCORES // scores)
    # Gradients are summed block by block, so other sequences must have no say in the blocks.
    return minimum(_MAX_ORDERED_QUERIES, maximum(_MIN_QUERIES, _MAX_SCORES // (heads * keys)))


def _power_of_two_below(count: int) -> int:
    """The greatest that is `count` or less. Comparisons leave a run-time size a range."""
    power = 1
    while 2 * power <= count:
        power *= 2
    return power


def in_query_blocks(lowering: Lowering, node: Node, *inputs: Node) -> Mapped | None:
    """`None` if one block holds them all."""
    (batch, queries, heads, _), keys, decomposition = inputs[0].shape, inputs[1].shape[1], node.op.decomposition
    assert decomposition is not None
    fitting = _fitting_queries(node, batch, heads, keys)
    if fitting is None or queries <= fitting:
        return None

    def define(*operands: Node) -> tuple[Node, ...]:
        whole = [x.broadcast_to(like.shape) for x, like in zip(operands, inputs, strict=True)]
        return _looped(node, decomposition, _power_of_two_below(fitting), whole)

    return lowering.inline([*map(unrepeated, inputs)], define)
