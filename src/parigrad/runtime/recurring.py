"""Recognizes small work that a loop reads at every step, by straight-line code, at a quarter of the cost of a walk.

A matcher only ever gives what the walk would: the same nodes, skeleton and sizes. In any doubt it gives `None`.
"""

import dataclasses
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias

from parigrad.core.modes import Source
from parigrad.graph.op import Node
from parigrad.graph.structure import Skeleton, Structure
from parigrad.ops.sources import CONSTANT
from parigrad.runtime.extract import KEEP_THE_BYTES, Subgraph
from parigrad.runtime.loaded_executable import watchers
from parigrad.runtime.offsets import MAX_PARTS

_MAX_NODES, _MAX_LINES, _FIRST_PATIENCE = 48, 256, 32

_Matcher: TypeAlias = Callable[[Node], tuple[Subgraph, Structure] | None]


@dataclasses.dataclass(slots=True)
class _Streak:
    """Of walks in a row that found one skeleton. It must be twice as long for each new matcher."""

    skeleton: Skeleton
    length: int = 0
    patience: int = _FIRST_PATIENCE


matchers: dict[Source, _Matcher] = {}  # By the line that made the root.
_streaks: dict[Source, _Streak] = {}


def _references_to_a_variable() -> int:
    node = object()
    return sys.getrefcount(node)


_UNSHARED = _references_to_a_variable()


def note_walk(work: Subgraph, structure: Structure) -> None:
    """For work with one root, which is its first output. The caller holds the lock."""
    if len(work.pending) > _MAX_NODES or watchers:
        return
    if (streak := _streaks.get(source := work.outputs[0].source)) is None:
        if len(_streaks) == _MAX_LINES:
            _streaks.clear()
            matchers.clear()
        streak = _streaks[source] = _Streak(structure[0])
    streak.length, streak.skeleton = streak.length + 1 if streak.skeleton == structure[0] else 1, structure[0]
    if streak.length == streak.patience:
        streak.length, streak.patience = 0, 2 * streak.patience
        if _is_plain(work):
            matchers[source] = _matcher(work, structure)


def _is_plain(work: Subgraph) -> bool:
    """Whether the walk has no choice to make that depends on more than the skeleton."""
    may_need_no_kernel = any(x.inputs[0].buffer is not None for x in work.pending if x.op.name in KEEP_THE_BYTES)
    return not may_need_no_kernel and sum(node.op.name == "slice" for node in work.pending) <= MAX_PARTS


def _matcher(work: Subgraph, structure: Structure) -> _Matcher:
    inputs, pending, outputs, same, _ = work
    names = {node: f"n{number}" for number, node in enumerate([*inputs, *same, *pending])}
    scope = dict[str, Any](__name__=__name__, references=sys.getrefcount, new=tuple.__new__, Subgraph=Subgraph)
    lines: list[str] = []

    def known(value: object) -> str:
        scope[name := f"k{len(scope)}"] = value
        return name

    def require(*conditions: str) -> None:
        lines.append(f"if not ({' and '.join(conditions)}): return None")

    def listed(nodes: Any) -> str:
        return "".join([f"{names[node]}, " for node in nodes])

    seen, ranks = {outputs[0]}, {}
    require(f"not {known(watchers)}")
    for node in reversed(pending):
        name = names[node]
        require(f"{name}.op is {known(node.op)}", f"{name}.buffer is None", f"{name}.exact == {node.exact}")
        require(f"len({name}.inputs) == {len(node.inputs)}")
        if not _has_shape(node):
            require(f"{name}.attrs == {known(node.attrs)}")
        if node.op.checks_indices:
            require(f"{name}.source == {known(node.source)}")
        for place, operand in enumerate(node.inputs):
            if operand in seen:
                require(f"{name}.inputs[{place}] is {names[operand]}")
            else:
                lines.append(f"{names[operand]} = {name}.inputs[{place}]")
                seen.add(operand)
            ranks[operand] = len(node.shape)  # In the end, that of its first user.
    require(f"len({{{listed(names)}}}) == {len(names)}")
    if len(pending) > 1:
        require(" < ".join([f"{names[node]}.serial" for node in pending]))

    uses = Counter([operand for node in pending for operand in node.inputs])
    for node in pending[:-1]:
        require(f"references({names[node]}) {'>' if node in outputs else '=='} {_UNSHARED + uses[node]}")

    for node in (*inputs, *same):
        name = names[node]
        is_number = f"{name}.op is {known(CONSTANT)} and {name}.buffer is None"
        require(is_number if node.buffer is None else f"{name}.buffer is not None")
    for node, first in same.items():
        require(f"{names[node]}.attrs == {names[first]}.attrs", f"{names[node]}.dtype is {known(node.dtype)}")
    if len(numbers := [node for node in inputs if node.buffer is None]) > 1:
        keys = [f"({known((x.dtype, ranks[x]))}, {names[x]}.attrs['bits'])" for x in numbers]
        require(f"len({{{', '.join(keys)}}}) == {len(keys)}")

    skeleton, sizes = structure
    texts, end = list(map(str, sizes)), 0
    for node in (*inputs, *pending):
        if node not in inputs and not _has_shape(node):  # Its attributes are known to be the same.
            end += sum(len(x.split(node.attrs[key])[0]) for key, x in node.op.size_attrs.items() if key in node.attrs)
        if is_leaf := node in inputs or not node.inputs:
            require(f"{names[node]}.dtype is {known(node.dtype)}")
        if is_leaf or _has_shape(node):
            start, end = end, end + len(node.shape)
            texts[start:end] = [f"s{place}" for place in range(start, end)]
            lines.append(f"[{', '.join(texts[start:end])}] = {names[node]}.shape")  # Another rank is a ValueError.
    assert end == len(sizes)

    pairs = ", ".join([f"{names[node]}: {names[first]}" for node, first in same.items()])
    found = f"new(Subgraph, ([{listed(inputs)}], [{listed(pending)}], [{listed(outputs)}], {{{pairs}}}, {{}}))"
    lines.append(f"return {found}, ({known(skeleton)}, ({''.join([f'{text}, ' for text in texts])}))")
    body = "\n  ".join(lines)
    text = f"def match({names[outputs[0]]}):\n try:\n  {body}\n except ValueError:\n  return None"
    exec(compile(text, __file__, "exec"), scope)  # Under this file's name, a trace does not take it for the user's.
    return scope.pop("match")


def _has_shape(node: Node) -> bool:
    return node.op.kind == "view" and "shape" in node.attrs
