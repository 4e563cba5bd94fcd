"""Lets a row kernel sum columns too, such as the gradients of a norm's weights and of the biases beside it.

Each program sums its own row tile, and a small kernel adds the row tiles' sums. On cuda a map or a matmul's epilogue
does the same, a block tile at a time. Other column sums take the usual stages.
"""

from collections import Counter

from parigrad.core.shapes import ceil_div, round_up
from parigrad.graph.closed import ClosedGraph, copy_node, rebuild
from parigrad.graph.op import Node
from parigrad.ir.gpu.block_tiles import SIDE
from parigrad.ir.specs import Space
from parigrad.library.lowered import PARTIAL_COLUMN_SUM, REDUCE, VIEW, is_free, is_ordered, may_sum_by_row_tiles
from parigrad.library.reduce.lowering import in_stages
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


def _row_tile(space: Space, target: Target) -> int:
    rows, length, _ = space
    if target.gpu is None:
        return min(_TALLEST_ROW_TILE, max(_MIN_CPU_ROW_TILE, ceil_div(rows, _CPU_ROW_TILES)))
    at_once = 8 if length < 1024 else 4  # Short rows share a block.
    return min(_TALLEST_ROW_TILE, round_up(ceil_div(rows, _GPU_ROW_TILES), at_once))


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


def _is_tall(column_sum: Node) -> bool:
    _, rows, length = column_sum.attrs["space"]
    return rows >= _MIN_TALL and length >= SIDE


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
    walks = {(families[node.inputs[0]], node.attrs["space"]) for node in reductions}
    row_tiled = {node for node in sums if (families[node.inputs[0]], _by_rows(node)) in walks}
    # Where every matmul takes an epilogue, the map is better off there.
    in_block_tiles = {
        x for x in sums - row_tiled if not target.matmul_epilogues and (_sums_a_stored_map(x, readers) or _is_tall(x))
    }
    if any(map(is_ordered, reductions)):  # Their kernels have no row tiles.
        row_tiled = in_block_tiles = set()
    remade = _rescalings(nodes, [node.inputs[0] for node in row_tiled])

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node in row_tiled or node in in_block_tiles:
            row_tile = _row_tile(_by_rows(node), target) if node in row_tiled else SIDE
            row_tiles = PARTIAL_COLUMN_SUM(inputs[0], space=_by_rows(node), row_tile=row_tile)
            return in_stages(row_tiles, "sum", Space(1, row_tiles.shape[0], node.size))
        if node in sums:
            return in_stages(inputs[0], "sum", node.attrs["space"])
        if node in remade:
            inputs[1] = copy_node(inputs[1], inputs[1].inputs)
        return copy_node(node, inputs)

    return rebuild(graph, visit)
