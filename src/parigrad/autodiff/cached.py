"""Reverse derivatives for uncompiled code, cached by the structure of the tape and recorded as one node.

The rules run on stand-ins that are made from the cache's key alone, so no value can leak from one step into the next.
Tapes that differ only in their sizes record the same function, so their plans can be generalized.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from parigrad.autodiff.reverse import RULES, pull_back
from parigrad.autodiff.tapes import Entries
from parigrad.core.cache import LruCache
from parigrad.core.errors import ShapeError
from parigrad.core.heap import collector_paused
from parigrad.core.modes import modes, using_mode
from parigrad.core.sizes import is_sized
from parigrad.graph.closed import copy_node, substitute
from parigrad.graph.inlined import inlined_call
from parigrad.graph.node import ArrayType, ancestors
from parigrad.graph.op import Node
from parigrad.graph.structure import Resizer, structure_of
from parigrad.ops.sources import RESULT, placeholder

_NODE_BYTES = 1024
_MAX_SIZES = 64  # For each skeleton. Others are derived anew, which costs about as much as recording them did.
_MOVE_DATA = "transfer", "collective"
_MODES = "device", "autocast", "matmul_precision", "exact", "derivatives", "replace_constant"
_device_of, _is_unchecked, _modes_of = (operator.attrgetter(*x) for x in (["device"], ["is_unchecked"], _MODES))


def _must_stay_visible(node: Node) -> bool:
    """Evaluation looks for these among the live nodes."""
    return node.op.checks_indices or node.op.name in _MOVE_DATA


class _Recipe(NamedTuple):
    """How to record a backward pass. Nodes are numbered: the tape's values, `before`, the call's results, `after`.

    What picks a result of a forward op is recorded before the call, since that op may have been evaluated. The views
    that end a gradient are recorded after it, or they would have to be stored. Each comes with its operands' numbers.
    """

    before: list[tuple[Node, tuple[int, ...]]]
    inputs: tuple[int, ...]
    types: tuple[ArrayType, ...]
    after: list[tuple[Node, tuple[int, ...]]]
    gradients: tuple[int | None, ...]

    def outline(self) -> Hashable:
        """All but its sizes."""
        before = [(x.op, x.dtype, *x.attrs.items(), operands) for x, operands in self.before]
        after = [(x.op, x.attrs.get("axes"), x.attrs.get("axis"), operands) for x, operands in self.after]
        return self.inputs, len(self.types), self.gradients, *before, *after


class _Derivative:
    """A backward pass on stand-ins. Only its arithmetic is inlined."""

    def __init__(self, stand_ins: list[Node], gradients: list[Node | None]) -> None:
        given, bases, views = set(stand_ins), dict[Node, None](), set()
        for node in filter(None, gradients):
            while node not in given and node.op.kind == "view" and len(node.inputs) == 1:
                views.add(node)
                node = node.inputs[0]
            bases[node] = None
        made = [node for node in ancestors(bases) if node not in given]
        before = [x for x in made if (x.op is RESULT and x.inputs[0] in given) or (x in bases and not x.inputs)]
        after = [node for node in ancestors(views) if node in views]
        given.update(before)
        self._body = [node for node in made if node not in given]
        self._inputs = list(dict.fromkeys(x for node in self._body for x in node.inputs if x in given))
        self._outputs = [node for node in bases if node not in given]
        self.can_inline = bool(self._inputs) and not any(map(_must_stay_visible, made))
        numbers = dict(zip([*stand_ins, *before, *self._outputs, *after], itertools.count()))

        def detached(nodes: list[Node]) -> list[tuple[Node, tuple[int, ...]]]:
            return [(copy_node(node, ()), tuple([numbers[x] for x in node.inputs])) for node in nodes]

        self.recipe = _Recipe(
            detached(before),
            tuple([numbers[node] for node in self._inputs]),
            tuple([node.type for node in self._outputs]),
            detached(after),
            tuple([None if node is None else numbers[node] for node in gradients]),
        )

    def inlined(self, inputs: Sequence[Node]) -> list[Node]:
        copies = substitute(self._body, dict(zip(self._inputs, inputs, strict=True)))
        return [copies[node] for node in self._outputs]


class _Tapes:
    """The tapes that have one skeleton. `roles` has the numbers of the watched values, the outputs and the seeds."""

    def __init__(self, stand_ins: list[Node], leaves: int, roles: Sequence[Sequence[int]]) -> None:
        self._values, self._leaves, self._roles, self._modes = stand_ins, leaves, roles, _modes_of(modes)
        self._latest: tuple[tuple[int, ...], _Derivative] | None = None  # Its plan is often the next to be made.
        self._calls: dict[Hashable, _InlinedPass] = {}
        self.recipes: LruCache[tuple[int, ...], tuple[_Recipe, _InlinedPass | None]] = LruCache(_MAX_SIZES)

    def derivative(self, sizes: tuple[int, ...]) -> _Derivative:
        if (latest := self._latest) is not None and not is_sized(*sizes) and latest[0] == sizes:
            return latest[1]
        with contextlib.ExitStack() as settings:
            for name, value in zip(_MODES, self._modes, strict=True):
                settings.enter_context(using_mode(name, value))
            resizer = Resizer(sizes)
            copies = {x: placeholder(resizer.type_of(x), x.device) for x in self._values[: self._leaves]}
            for node in self._values[self._leaves :]:
                copies[node] = resizer.copy(node, [copies[x] for x in node.inputs])
            return self._derived(list(copies.values()))

    def _derived(self, values: list[Node]) -> _Derivative:
        watched, outputs, seeds = ([values[number] for number in role] for role in self._roles)
        entries = [(node, node.inputs) for node in values[self._leaves :]]
        return _Derivative(values, pull_back(entries, watched, zip(outputs, seeds, strict=True)))

    def recipe_for(self, sizes: tuple[int, ...], stand_ins: list[Node]) -> tuple[_Recipe, _InlinedPass | None]:
        derivative = self._derived(stand_ins)
        self._latest, outline = (sizes, derivative), derivative.recipe.outline()
        call = self._calls.setdefault(outline, _InlinedPass(self, outline)) if derivative.can_inline else None
        return derivative.recipe, call


def _stand_ins(leaves: list[Node], entries: Entries) -> list[Node]:
    copies = {node: placeholder(node.type, node.device) for node in leaves}
    for node, inputs in entries:
        copies[node] = copy_node(node, [copies[x] for x in inputs])
    return list(copies.values())


class _InlinedPass:
    """The function that a recipe calls. A rule may branch on sizes, so one skeleton may have several."""

    def __init__(self, tapes: _Tapes, outline: Hashable) -> None:
        self._tapes, self._outline = tapes, outline

    def __call__(self, *inputs: Node, sizes: tuple[int, ...]) -> list[Node]:
        derivative = self._tapes.derivative(sizes)
        if derivative.recipe.outline() != self._outline:  # Then the plan is made for fixed sizes.
            raise ShapeError("with run-time sizes, the derivative rules record another backward pass.")
        return derivative.inlined(inputs)


def _record(steps: list[tuple[Node, tuple[int, ...]]], values: list[Node]) -> None:
    for node, operands in steps:
        values.append(copy_node(node, [values[number] for number in operands]))


_tapes: LruCache[Hashable, _Tapes] = LruCache(64 << 20)


@collector_paused
def cached_pull_back(
    entries: Entries,
    watched: Sequence[Node],
    outputs: Sequence[Node],
    seeds: Sequence[Node],
    lock: AbstractContextManager[object],
) -> Sequence[Node | None]:
    """As `pull_back`, where no transform is open. Threads take turns by `lock` to change the cache."""
    operands = dict(entries)
    # A rule of the user's may not be pure, and a collective's runs at once.
    ops = {node.op for node in operands}
    if ops and all(op.is_built_in and op not in RULES and op.name not in _MOVE_DATA for op in ops):
        leaves = [node for node in dict.fromkeys([*watched, *outputs, *seeds]) if node not in operands]
        skeleton, sizes = structure_of(leaves, list(operands), (), True, operands=operands)
        values = [*leaves, *operands]
        # A bad index must spoil only the gradients that depend on it.
        if not any(map(_is_unchecked, values)) and len(set(map(_device_of, values))) == 1:
            number_of = dict(zip(values, itertools.count())).__getitem__
            roles = [tuple(map(number_of, role)) for role in (watched, outputs, seeds)]
            key = skeleton, values[0].device, _modes_of(modes), *roles
            if (tapes := _tapes.get(key)) is None:
                tapes = _Tapes(_stand_ins(leaves, entries), len(leaves), roles)
                with lock:
                    _tapes.put(key, tapes, 8 * len(values) * _NODE_BYTES)
            if (known := tapes.recipes.get(sizes)) is None:
                known = tapes.recipe_for(sizes, _stand_ins(leaves, entries))
                with lock:
                    tapes.recipes.put(sizes, known, 1)
            recipe, call = known
            if call is not None:
                _record(recipe.before, values)
                inputs = tuple(map(values.__getitem__, recipe.inputs))
                values += inlined_call(call, (), inputs, recipe.types, sizes=sizes)
                _record(recipe.after, values)
                return [None if number is None else values[number] for number in recipe.gradients]
    return pull_back(entries, watched, zip(outputs, seeds, strict=True))
