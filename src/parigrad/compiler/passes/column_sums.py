"""Lets a row kernel sum columns too, such as the gradients of a norm's weights and of the biases beside it.

Each program sums its own row tile, and a small kernel adds the row tiles' sums. On cuda a map or a matmul's epilogue
does the same, a block tile at a time. Other column sums take the usual stages.
"""

from collections import Counter

from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import if_at_least, is_same, is_sized, maximum, minimum
from parigrad.graph.closed import ClosedGraph, copy_node, rebuild
from parigrad.graph.op import Node
from parigrad.ir.gpu.block_tiles import SIDE
from parigrad.ir.specs import AnySpace, Space
from parigrad.library.impl import choose_impl
from parigrad.library.lowered import (
    PARTIAL_COLUMN_SUM,
    REDUCE,
    VIEW,
    if_worth_tiling,
    is_free,
    is_ordered,
    may_sum_by_row_tiles,
)
from parigrad.library.matmul.op import MATMUL
from parigrad.library.reduce.lowering import in_fewest_stages, in_stages
from parigrad.library.target import Target
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import CHAIN, DIVIDE, MULTIPLY
from parigrad.ops.views import CONCAT

_MIN_TALL = 8 * SIDE  # From so many rows on, block tiles are the quickest way even for a lone sum.
_GPU_ROW_TILES = 256  # About two blocks for each multiprocessor of a large GPU.
_CPU_ROW_TILES = 64
_MIN_CPU_ROW_TILE = 32  # The row tiles' sums then add a sixteenth of one array to the traffic.
_TALLEST_ROW_TILE = 256


def _by_rows(column_sum: Node) -> Space:
    _, rows, length = column_sum.attrs["space"]
    return Space(rows, length, 1)


def _is_walked(rows: Space, spaces: list[AnySpace]) -> bool:
    """Whether it is among these spaces of the same elements. Unlike `==`, a difference of sizes guards both ways."""
    lengths = [space.length for space in spaces if isinstance(space, Space) and space.inner == 1]
    return any(is_same(rows.length, n) for n in lengths) or any(not rows.length - n for n in lengths)


def _row_tile(column_sum: Node, target: Target) -> int:
    """Where tiles do not pay, as only run-time sizes allow, it keeps the order of a sum in one stage.

    That is one tile on a processor. On a GPU it is tiles of one row, which leave all to the next stage.
    """
    _, rows, length = space = column_sum.attrs["space"]
    if target.gpu is None:
        tile = maximum(_MIN_CPU_ROW_TILE, ceil_div(rows, _CPU_ROW_TILES))
    else:
        tile = round_up(ceil_div(rows, _GPU_ROW_TILES), 8 if length < 1024 else 4)  # Short rows share a block.
    return if_worth_tiling(space, minimum(_TALLEST_ROW_TILE, tile), rows if target.gpu is None else 1)


def _families(nodes: list[Node]) -> dict[Node, Node]:
    """For each node, one that stands for all that are tied to it element for element."""
    parents = {node: node for node in nodes}

    def root(node: Node) -> Node:
        while parents[node] is not node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for node in nodes:
        if node.op.kind == "elementwise" or (node.op is VIEW and node.attrs["layout"].is_whole(node.inputs[0].size)):
            for operand in node.inputs:
                parents[root(node)] = root(operand)
    return {node: root(node) for node in nodes}


def _rescalings(nodes: list[Node], summed: list[Node]) -> set[Node]:
    """The summed products whose second factor only rescales an array that is read late anyway.

    The gradient of a written-out norm's weight is such a sum. Making the factor again saves storing and reading it.
    """
    positions = {node: position for position, node in enumerate(nodes)}
    last_read = {operand: positions[node] for node in nodes for operand in node.inputs}
    found = set()
    for product in summed:
        while product.op is CAST or product.op is VIEW:
            product = product.inputs[0]
        if product.op is not CHAIN or product.inputs[1].op not in (MULTIPLY, DIVIDE):
            continue
        grad, factor = product.inputs
        arrays = [x for x in factor.inputs if x.op is not VIEW or not x.attrs["layout"].repeats]
        if len(arrays) == 1 and last_read[arrays[0]] > max(positions[grad], positions[factor]):
            found.add(product)
    return found


def _sums_a_stored_map(column_sum: Node, readers: Counter[Node]) -> bool:
    """Whether its elements come from a map that stores them for others, as a layer's gradient is for its bias."""
    x = column_sum.inputs[0]
    while is_free(x) and x.inputs and (x.op is CAST or x.attrs["layout"].is_whole(x.inputs[0].size)):
        x = x.inputs[0]
    return (x.op.kind == "elementwise" or x.op is CONCAT) and readers[x] > 1


def _block_tile(column_sum: Node, readers: Counter[Node]) -> int:
    """The rows in a block tile, or 1 as in `_row_tile`."""
    _, rows, length = space = column_sum.attrs["space"]
    if _sums_a_stored_map(column_sum, readers):
        return if_worth_tiling(space, SIDE, 1)
    return if_at_least(rows, _MIN_TALL, SIDE, 1) if length >= SIDE // 2 else 1


def _sums_in_epilogue(node: Node, target: Target) -> bool:
    impl = choose_impl(node, target, with_epilogue=True) if node.op is MATMUL else None
    return impl is not None and impl.epilogue_row_tile is not None


def split_column_sums(graph: ClosedGraph, target: Target) -> ClosedGraph:
    """Cuts up the sums that legalization left whole: in row tiles if another kernel walks the same elements."""
    nodes = graph.nodes()
    reductions = [node for node in nodes if node.op is REDUCE]
    sums = {node for node in reductions if may_sum_by_row_tiles(node.attrs["how"], node.attrs["space"])}
    sums = {node for node in sums if not is_ordered(node)}
    if not sums:
        return graph
    families, readers = _families(nodes), Counter(operand for node in nodes for operand in node.inputs)
    readers.update(graph.outputs)
    walks: dict[Node, list[AnySpace]] = {}
    for node in reductions:
        walks.setdefault(families[node.inputs[0]], []).append(node.attrs["space"])
    if any(map(is_ordered, reductions)):  # Their kernels have no row tiles.
        walks, has_block_tiles = {}, False
    else:  # Where every matmul takes an epilogue, a map is better off there than in block tiles.
        has_block_tiles = not target.matmul_epilogues
    row_tiled = [node for node in sums if _is_walked(_by_rows(node), walks.get(families[node.inputs[0]], []))]
    tiles = {node: _row_tile(node, target) for node in row_tiled}
    if has_block_tiles:
        epilogues = {families[node] for node in nodes if _sums_in_epilogue(node, target)}
        for node in sums.difference(row_tiled):
            tile = _block_tile(node, readers)
            if is_sized(tile) and families[node.inputs[0]] in epilogues:  # It decides which kernel the matmul has.
                tile = SIDE if tile > 1 else 1
            if not is_same(tile, 1):
                tiles[node] = tile
    remade = _rescalings(nodes, [node.inputs[0] for node in row_tiled])

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node in tiles:
            row_tiles = PARTIAL_COLUMN_SUM(inputs[0], space=_by_rows(node), row_tile=tiles[node])
            # A lone sum that is not tall may have more tiles of one row than one stage takes.
            reduce = in_fewest_stages if node in row_tiled or _sums_a_stored_map(node, readers) else in_stages
            return reduce(row_tiles, "sum", Space(1, row_tiles.shape[0], node.size))
        if node in sums:
            return in_stages(inputs[0], "sum", node.attrs["space"])
        if node in remade:
            inputs[1] = copy_node(inputs[1], inputs[1].inputs)
        return copy_node(node, inputs)

    return rebuild(graph, visit)
