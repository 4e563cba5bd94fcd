"""Lets a row kernel sum columns too, such as the gradients of a norm's weights and of the biases beside it.

Each task sums its own band of rows, and a small kernel adds the bands' sums. Other column sums take the usual stages.
"""

from parigrad.compiler.graph import Graph, copy_node, rebuild
from parigrad.compiler.lowered import BAND_SUM, REDUCE, VIEW, is_ordered, may_sum_in_bands
from parigrad.compiler.stages.reduce import in_stages
from parigrad.compiler.target import Target
from parigrad.core.shapes import ceil_div, round_up
from parigrad.kernels.specs import Space
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import CHAIN, DIVIDE, MULTIPLY
from parigrad.ops.registry import Node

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


def stage_column_sums(graph: Graph, target: Target) -> Graph:
    """Cuts up the sums that legalization left whole: in bands if the same elements are reduced along their rows."""
    nodes = graph.nodes()
    reductions = [node for node in nodes if node.op is REDUCE]
    sums = {node for node in reductions if may_sum_in_bands(node.attrs["how"], node.attrs["space"])}
    sums = {node for node in sums if not is_ordered(node)}
    if not sums:
        return graph
    families = _families(nodes)
    walks = {(families[node.inputs[0]], node.attrs["space"]) for node in reductions}
    banded = {node for node in sums if (families[node.inputs[0]], _by_rows(node)) in walks}
    if any(map(is_ordered, reductions)):  # Their kernels have no bands.
        banded = set()
    remade = _rescalings(nodes, [node.inputs[0] for node in banded])

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node in banded:
            bands = BAND_SUM(inputs[0], space=_by_rows(node), band=_band(_by_rows(node), target))
            return in_stages(bands, "sum", Space(1, bands.shape[0], node.size))
        if node in sums:
            return in_stages(inputs[0], "sum", node.attrs["space"])
        if node in remade:
            inputs[1] = copy_node(inputs[1], inputs[1].inputs)
        return copy_node(node, inputs)

    return rebuild(graph, visit)
