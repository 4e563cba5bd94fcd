"""Splits an ATen graph into segments that we compile, and the ops between them that PyTorch runs.

Our arrays have no strides and no aliases. So where a view may share memory with anything, a segment returns its
base, and PyTorch takes the view. Views and arithmetic on sizes cost nothing, and are repeated where they are needed.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

Place = tuple[int, torch.device]  # A segment's turn, and its device.
SegmentCompiler = Callable[[fx.GraphModule, torch.device], Callable[..., Any]]

_SCALARS = int, float, torch.SymInt, torch.SymFloat, torch.SymBool
_REARRANGING = "_unsafe_view", "alias", "detach", "permute", "squeeze", "t", "transpose", "unsqueeze", "view"


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    """The fake tensors that stand for its results."""
    value = node.meta.get("val")
    return [x for x in (value if isinstance(value, tuple | list) else [value]) if isinstance(x, torch.Tensor)]


def is_scalar(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), _SCALARS)


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def is_write(node: fx.Node) -> bool:
    """A graph is functional, but may end by copying new values over its inputs."""
    return node.target is torch.ops.aten.copy_.default


def partition(
    module: fx.GraphModule, ours: set[fx.Node], writes: set[fx.Node], compile_segment: SegmentCompiler
) -> fx.GraphModule:
    """The same computation, with the nodes in `ours` replaced by as few calls of compiled segments as can be.

    A segment also does the `writes`, if nothing runs after it that could read the old values.
    """
    repeated = {node for node in ours if is_view(node) or is_scalar(node)} - _sole_views(module.graph, ours)
    places, turns = _schedule(module.graph, ours | writes, repeated)
    if len(set(places.values())) > 1 or any(turn and node.op != "output" for node, turn in turns.items()):
        places, turns = _schedule(module.graph, ours, repeated)
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}

    def outside(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, outside)
        return copies[node]

    bodies: dict[Place, list[fx.Node]] = defaultdict(list)
    for node, place in places.items():
        bodies[place].append(node)
    segments = {place: _Segment(body, repeated) for place, body in bodies.items()}
    wanted = _with_bases([x for node in turns for x in node.all_input_nodes], repeated)
    wanted |= _with_bases([x for segment in segments.values() for x in segment.inputs], repeated)

    steps: list[tuple[int, Any]] = [(2 * turn, node) for node, turn in turns.items()]
    for _, step in sorted(steps + [(2 * place[0] + 1, place) for place in segments], key=operator.itemgetter(0)):
        if isinstance(step, fx.Node):
            outside(step)
        elif results := [node for node in bodies[step] if node in wanted or is_write(node)]:
            compiled = compile_segment(segments[step].returning(results), step[1])
            call = graph.call_function(compiled, tuple(map(outside, segments[step].inputs)))
            for number, node in enumerate(results):
                copies[node] = graph.call_function(operator.getitem, (call, number))
    return fx.GraphModule(module, graph)


def _sole_views(graph: fx.Graph, ours: set[fx.Node]) -> set[fx.Node]:
    """Results that are the only way to their base, and show all of it. A segment can give those as they are."""
    ways: dict[fx.Node, list[fx.Node | None]] = defaultdict(list)
    for node in ours:
        for user in (user for user in node.users if user not in ours):
            base, is_whole = node, user.op == "output"
            while base in ours and is_view(base):
                is_whole &= getattr(base.target, "_opname", None) in _REARRANGING
                base = base.all_input_nodes[0]
            ways[base].append(node if is_whole and base in ours else None)
    return {node for node, *others in ways.values() if node is not None and is_view(node) and not others}


def _schedule(
    graph: fx.Graph, ours: Collection[fx.Node], repeated: set[fx.Node]
) -> tuple[dict[fx.Node, Place], dict[fx.Node, int]]:
    """Gives each node the earliest turn. In each turn PyTorch's ops come first, in their own order, and then ours."""
    places: dict[fx.Node, Place] = {}
    turns: dict[fx.Node, int] = {}
    after: dict[fx.Node, set[tuple[int, torch.device | None]]] = {}  # What must have run. PyTorch has no device here.
    latest = 0
    for node in graph.nodes:
        needs = {need for operand in node.all_input_nodes for need in after[operand]}
        if node in repeated:
            after[node] = needs
        elif node in ours:
            device = tensors_of(node.all_input_nodes[0] if node.target is operator.getitem else node)[0].device
            places[node] = max([turn + (other not in (None, device)) for turn, other in needs], default=0), device
            after[node] = {places[node]}
        elif node.op in ("placeholder", "get_attr"):
            turns[node], after[node] = 0, set()
        elif is_write(node):
            turns[node] = latest = max([latest, *(turn + 1 for turn, _ in places.values())])
            after[node] = {(latest, None)}
        else:
            turns[node] = latest = max([latest, *(turn + (other is not None) for turn, other in needs)])
            after[node] = {(latest, None)}
    turns[graph.output_node()] = max([latest, *(turn + 1 for turn, _ in places.values())])
    return places, turns


def _with_bases(nodes: list[fx.Node], repeated: set[fx.Node]) -> set[fx.Node]:
    found = set(nodes)
    while nodes:
        if (node := nodes.pop()) in repeated:
            nodes += [x for x in node.all_input_nodes if x not in found]
            found.update(node.all_input_nodes)
    return found


class _Segment:
    def __init__(self, body: list[fx.Node], repeated: set[fx.Node]) -> None:
        self._graph, self._repeated = fx.Graph(), repeated
        self._copies: dict[fx.Node, fx.Node] = {}
        self.inputs: list[fx.Node] = []
        for node in body:
            self._copies[node] = self._graph.node_copy(node, self._operand)

    def _operand(self, node: fx.Node) -> fx.Node:
        if node not in self._copies:
            if node in self._repeated:
                self._copies[node] = self._graph.node_copy(node, self._operand)
            else:
                self.inputs.append(node)
                self._copies[node] = self._graph.placeholder(f"input_{len(self.inputs)}")
                self._copies[node].meta.update(node.meta)
        return self._copies[node]

    def returning(self, results: list[fx.Node]) -> fx.GraphModule:
        first = next(node for node in self._graph.nodes if node.op != "placeholder")
        for node in [node for node in self._graph.nodes if node.op == "placeholder"]:
            first.prepend(node)
        self._graph.output(tuple(self._copies[node] for node in results))
        return fx.GraphModule(torch.nn.Module(), self._graph)
