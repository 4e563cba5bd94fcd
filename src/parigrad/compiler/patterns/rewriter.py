"""Tries each family of patterns at its anchors, and puts what it builds in place.

A root is redefined in place, with its meaning unchanged. So on a tape nothing after it is recorded twice, and a later
pattern sees the fused op of an earlier one.
"""

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from parigrad.autodiff.tapes import leading_to
from parigrad.compiler.passes.loops import prune_loops
from parigrad.compiler.passes.simplify import simplify
from parigrad.compiler.patterns.anchors import Entries, anchors_among
from parigrad.compiler.patterns.attention import match_attention
from parigrad.compiler.patterns.gelu import match_gelu
from parigrad.compiler.patterns.guards import NumberGuard
from parigrad.compiler.patterns.matcher import Match, Matcher
from parigrad.compiler.patterns.norm import match_norm
from parigrad.compiler.patterns.rope import match_rope
from parigrad.compiler.patterns.scalars import from_bits
from parigrad.compiler.patterns.softmax import match_softmax
from parigrad.core.dtypes import DType
from parigrad.core.modes import using_mode
from parigrad.core.symbols import Formulas
from parigrad.graph.closed import ClosedGraph, copy_node, substitute
from parigrad.graph.node import next_serial, on_behalf_of
from parigrad.graph.op import Node
from parigrad.library.loop.op import Body
from parigrad.ops.softmax import SOFTMAX


def _match_in_loop(matcher: Matcher, loop: Node) -> Match | None:
    body: Body = loop.attrs["body"]
    invariants = dict(zip(body.split(body.inputs)[2], body.split(loop.inputs)[2], strict=True))
    before = ClosedGraph(body.inputs, body.outputs)
    after = rewritten(before, {**matcher.stands_for, **invariants})
    if after is before:
        return None
    fresh = copy_node(loop, loop.inputs)
    fresh.attrs = loop.attrs | {"body": Body(*after, body.carries, body.slices)}
    return Match(loop, fresh)


# By the op of the anchor.
FAMILIES: dict[str, Callable[[Matcher, Node], Match | None]] = {
    "sqrt": match_norm,
    "exp": match_softmax,
    "erf": match_gelu,
    "tanh": match_gelu,
    "softmax": match_attention,
    "concat": match_rope,
    "loop": _match_in_loop,
}


def _redefine(matcher: Matcher, match: Match, start: int) -> list[Node]:
    """Gives the root, after the nodes that were made for it since `start`."""
    root, replacement = match
    made: set[Node] = set()
    pending, latest = list(replacement.inputs), root.serial - 1
    while pending:
        if (node := pending.pop()).serial < start:
            latest = max(latest, node.serial)
        elif node not in made:
            made.add(node)
            pending += node.inputs
    ordered = sorted(made, key=lambda node: node.serial)
    for place, node in enumerate(ordered, 1):  # Inputs come first in the order of making.
        node.serial = latest + (root.serial - latest) * place / (len(ordered) + 1)
    old = root.inputs
    root.op, root.inputs, root.attrs = replacement.op, replacement.inputs, replacement.attrs
    for node in (*ordered, root):
        matcher.add_uses(node)
    matcher.drop_uses(root, old)
    return [*ordered, root]


def _rewrite(matcher: Matcher, anchors: Sequence[Node]) -> list[Node]:
    """Gives the nodes that are new or redefined."""
    changed: list[Node] = []
    pending = deque(anchors)
    with using_mode("replace_constant", None):
        while pending:
            anchor, start, matcher.conditions = pending.popleft(), next_serial(), []
            if anchor.op.name not in FAMILIES or not (matcher.users[anchor] or anchor in matcher.outputs):
                continue
            with on_behalf_of(anchor):
                match = FAMILIES[anchor.op.name](matcher, anchor)
            # Another tape has noted the root's inputs, and would take them for those of the op that it becomes.
            if match is not None and len(match.root.tapes) <= 1 and all(holds() for holds in matcher.conditions):
                made = _redefine(matcher, match, start)
                changed += made
                pending += [node for node in made if node.op is SOFTMAX]
    return changed


def rewritten(graph: ClosedGraph, stands_for: Mapping[Node, Node]) -> ClosedGraph:
    """A rewritten copy, or the graph itself if nothing matches."""
    copies = substitute(graph.nodes(), {node: node for node in graph.inputs})
    nodes, outputs = [*copies.values()], [copies[node] for node in graph.outputs]
    changed = _rewrite(Matcher(nodes, outputs, stands_for), anchors_among(nodes))
    return ClosedGraph(graph.inputs, outputs) if changed else graph


def _with_input_attrs(graph: ClosedGraph, attrs: Mapping[int, dict[str, Any]]) -> ClosedGraph:
    inputs = list(graph.inputs)
    for place, own in attrs.items():
        inputs[place] = copy_node(inputs[place], ())
        inputs[place].attrs = own
    copies = substitute(graph.nodes(), dict(zip(graph.inputs, inputs, strict=True)))
    return ClosedGraph(inputs, [copies[node] for node in graph.outputs])


def _number_at(bits: Mapping[int, bytes], place: int, dtype: DType) -> np.ndarray:
    return from_bits(bits[place], dtype)


def with_guarded_numbers(
    graph: ClosedGraph, bits: Mapping[int, bytes | None]
) -> tuple[ClosedGraph, NumberGuard | None]:
    """Tries the patterns with symbols for the numbers, on the graph that the compiler will give them."""
    formulas, seen = Formulas(), dict[int, bytes | None]()
    given = formulas.symbol(bits, frozenset())

    def symbol_at(place: int) -> Any:
        seen[place] = bits[place]
        return bits[place] and formulas.step(_number_at, given, place, graph.inputs[place].dtype)

    trial = _with_input_attrs(graph, {place: {"symbol": functools.partial(symbol_at, place)} for place in bits})
    with using_mode("replace_constant", None):
        rewritten(simplify(prune_loops(trial)), {})
    if not seen:
        return graph, None
    return _with_input_attrs(graph, {n: {"bits": x} for n, x in seen.items() if x}), NumberGuard(seen, formulas)


def rewritten_tape(entries: Entries, outputs: Sequence[Node], anchors: Sequence[Node]) -> Entries:
    matcher = Matcher((), outputs, {})
    # A node that has run has let go of its inputs, but its derivative still reads them.
    for node, inputs in leading_to(entries, outputs):
        for operand in inputs:
            matcher.users[operand].append(node)
    changed = _rewrite(matcher, [node for node in anchors if len(node.tapes) <= 1])
    merged = dict(entries)
    for node in changed:  # A number among the entries would be part of the key of a cached backward pass.
        if node in merged or any(x.tapes or x in merged for x in node.inputs):
            merged[node] = node.inputs
    return sorted(merged.items(), key=lambda entry: entry[0].serial) if changed else entries
