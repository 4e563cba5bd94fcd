"""Lets a row kernel sum columns too, such as the gradients of a norm's weights and of the biases beside it.

Each task sums its own band of rows, and a small kernel adds the bands' sums. On cuda a map or a matmul's epilogue does
the same, a square at a time. Other column sums take the usual stages.
"""

from collections import Counter

from parigrad.compiler.graph import Graph, copy_node, rebuild
from parigrad.compiler.lowered import BAND_SUM, REDUCE, VIEW, is_free, is_ordered, may_sum_in_bands
from parigrad.compiler.stages.reduce import in_stages
from parigrad.compiler.target import Target
from parigrad.core.shapes import ceil_div, round_up
from parigrad.kernels.gpu.squares import SIDE
from parigrad.kernels.specs import Space
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import CHAIN, DIVIDE, MULTIPLY
from parigrad.ops.registry import Node
from parigrad.ops.views import CONCAT

_LEAST_TALL = 8 * SIDE  # From so many rows on, squares are the quickest way even for a lone sum.
_GPU_BANDS = 256  # About two blocks for each multiprocessor of a large GPU.
_CPU_BANDS = 64
_LEAST_CPU_BAND = 32  # The bands' sums then add a sixteenth of one array to the traffic.
_TALLEST_BAND = 256


def _by_rows(column_sum: Node) -> Space:
    _, rows, length = column_sum.attrs["space"]
    return Space(rows, length, 1)


def _band(space: Space, target: Target) -> int:
    rows, length, _ = space
    if target.gpu is None:
        return min(_TALLEST_BAND, max(_LEAST_CPU_BAND, ceil_div(rows, _CPU_BANDS)))
    at_once = 8 if length < 1024 else 4  # Short rows share a block.
    return min(_TALLEST_BAND, round_up(ceil_div(rows, _GPU_BANDS), at_once))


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
    return rows >= _LEAST_TALL and length >= SIDE


def stage_column_sums(graph: Graph, target: Target) -> Graph:
    """Cuts up the sums that legalization left whole: in bands if another kernel walks the same elements."""
    nodes = graph.nodes()
    reductions = [node for node in nodes if node.op is REDUCE]
    sums = {node for node in reductions if may_sum_in_bands(node.attrs["how"], node.attrs["space"])}
    sums = {node for node in sums if not is_ordered(node)}
    if not sums:
        return graph
    families, readers = _families(nodes), Counter(operand for node in nodes for operand in node.inputs)
    readers.update(graph.outputs)
    walks = {(families[node.inputs[0]], node.attrs["space"]) for node in reductions}
    banded = {node for node in sums if (families[node.inputs[0]], _by_rows(node)) in walks}
    # Where every matmul takes an epilogue, the map is better off there.
    in_squares = {
        x for x in sums - banded if not target.matmul_epilogues and (_sums_a_stored_map(x, readers) or _is_tall(x))
    }
    if any(map(is_ordered, reductions)):  # Their kernels have no bands.
        banded = in_squares = set()
    remade = _rescalings(nodes, [node.inputs[0] for node in banded])

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node in banded or node in in_squares:
            band = _band(_by_rows(node), target) if node in banded else SIDE
            bands = BAND_SUM(inputs[0], space=_by_rows(node), band=band)
            return in_stages(bands, "sum", Space(1, bands.shape[0], node.size))
        if node in sums:
            return in_stages(inputs[0], "sum", node.attrs["space"])
        if node in remade:
            inputs[1] = copy_node(inputs[1], inputs[1].inputs)
        return copy_node(node, inputs)

    return rebuild(graph, visit)
