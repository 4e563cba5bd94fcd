"""Reverse derivatives for uncompiled code, cached by the structure of the tape and recorded as one node.

The rules run once, on stand-ins that are made from the cache's key alone, so no value can leak from one step into the
next.
"""

import itertools
import operator
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager

from parigrad.autodiff.reverse import RULES, pull_back
from parigrad.autodiff.tapes import Entries
from parigrad.core.cache import LruCache
from parigrad.core.heap import collector_paused
from parigrad.core.modes import modes
from parigrad.graph.closed import copy_node, substitute
from parigrad.graph.inlined import inlined_call
from parigrad.graph.node import ancestors
from parigrad.graph.op import Node
from parigrad.ops.sources import RESULT, placeholder

_NODE_BYTES = 1024
_MOVE_DATA = "transfer", "collective"
_type_of = operator.attrgetter("shape", "dtype", "device")
_is_unchecked = operator.attrgetter("is_unchecked")


def _must_stay_visible(node: Node) -> bool:
    """Evaluation looks for these among the live nodes."""
    return node.op.checks_indices or node.op.name in _MOVE_DATA


class _Derivative:
    """A backward pass on stand-ins. Only its arithmetic is inlined.

    What picks a result of a forward op is recorded before it, since that op may have been evaluated. The views that end
    a gradient are recorded after it, or they would have to be stored.
    """

    def __init__(self, stand_ins: list[Node], gradients: list[Node | None]) -> None:
        given, bases, views = set(stand_ins), dict[Node, None](), set()
        for node in filter(None, gradients):
            while node not in given and node.op.kind == "view" and len(node.inputs) == 1:
                views.add(node)
                node = node.inputs[0]
            bases[node] = None
        made = [node for node in ancestors(bases) if node not in given]
        self._stand_ins, self._gradients = stand_ins, gradients
        self._before = [x for x in made if (x.op is RESULT and x.inputs[0] in given) or (x in bases and not x.inputs)]
        self._after = [node for node in ancestors(views) if node in views]
        given.update(self._before)
        self._body = [node for node in made if node not in given]
        self._inputs = list(dict.fromkeys(x for node in self._body for x in node.inputs if x in given))
        self._outputs = [node for node in bases if node not in given]
        self._types = tuple(node.type for node in self._outputs)
        self.size = len(stand_ins) + len(made)
        self.can_inline = (
            bool(self._inputs)
            and len({node.device for node in stand_ins}) == 1
            and not any(map(_must_stay_visible, made))
        )

    def _inlined(self, *inputs: Node) -> list[Node]:
        copies = substitute(self._body, dict(zip(self._inputs, inputs, strict=True)))
        return [copies[node] for node in self._outputs]

    def recorded_on(self, values: list[Node]) -> list[Node | None]:
        live = substitute(self._before, dict(zip(self._stand_ins, values, strict=True)))
        results = inlined_call(self._inlined, (), tuple(map(live.__getitem__, self._inputs)), self._types)
        live.update(zip(self._outputs, results, strict=True))
        live = substitute(self._after, live)
        return [node and live[node] for node in self._gradients]


_derivatives: LruCache[Hashable, _Derivative] = LruCache(64 << 20)


def _derived(
    values: list[Node], entries: Entries, watched: Sequence[Node], outputs: Sequence[Node], seeds: Sequence[Node]
) -> _Derivative:
    taped = dict(entries)
    copies = {node: placeholder(node.type, node.device) for node in values if node not in taped}
    for node, inputs in entries:
        copies[node] = copy_node(node, [copies[x] for x in inputs])
    gradients = pull_back(
        [(copies[node], copies[node].inputs) for node in taped],
        [copies[node] for node in watched],
        [(copies[output], copies[seed]) for output, seed in zip(outputs, seeds, strict=True)],
    )
    return _Derivative([copies[node] for node in values], gradients)


@collector_paused
def cached_pull_back(
    entries: Entries,
    watched: Sequence[Node],
    outputs: Sequence[Node],
    seeds: Sequence[Node],
    lock: AbstractContextManager[object],
) -> list[Node | None]:
    """As `pull_back`, where no transform is open. Threads take turns by `lock` to change the cache."""
    nodes, operands = zip(*entries, strict=True) if entries else ((), ())
    values = list(dict.fromkeys(itertools.chain(watched, outputs, seeds, nodes, *operands)))
    # A rule of the user's may not be pure, and a collective's runs at once. And a bad index must spoil only the
    # gradients that depend on it.
    ops = {node.op for node in nodes}
    has_pure_rules = all(op.is_built_in and op not in RULES and op.name not in _MOVE_DATA for op in ops)
    if nodes and has_pure_rules and not any(map(_is_unchecked, values)):
        number_of = dict(zip(values, itertools.count())).__getitem__
        steps = [(x.op, x.source, x.exact, *x.attrs.items(), *map(number_of, inputs)) for x, inputs in entries]
        roles = [tuple(map(number_of, role)) for role in (watched, outputs, seeds, nodes)]
        key = modes.signature(), tuple(map(_type_of, values)), *roles, *steps
        if (derivative := _derivatives.get(key)) is None:
            derivative = _derived(values, entries, watched, outputs, seeds)
            with lock:
                _derivatives.put(key, derivative, derivative.size * _NODE_BYTES)
        if derivative.can_inline:
            return derivative.recorded_on(values)
    return pull_back(entries, watched, zip(outputs, seeds, strict=True))
