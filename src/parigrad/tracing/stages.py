"""Cuts a graph whose sizes depend on values: into stages to replay, or into pieces that other calls can share."""

import bisect
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from parigrad.core.dtypes import int64
from parigrad.core.sizes import Values, at
from parigrad.graph.node import serial_of
from parigrad.graph.op import Node
from parigrad.library.loop.op import Body
from parigrad.ops.sources import PLACEHOLDER, RESULT
from parigrad.ops.views import concat
from parigrad.runtime.extract import Subgraph

_CANNOT_FAIL = "source", "elementwise", "view", "reduce"


class Stages(NamedTuple):
    """The first output of each of the `early` ones has its counts. Their other outputs are inputs of later ones."""

    early: list[Subgraph]
    last: Subgraph


def split(work: Subgraph, reads: Sequence[Node], from_host: Container[Node], values: Values) -> Stages:
    """`values` are those of the variables, which end with one for each element of the `reads`."""
    known = len(values) - sum(node.size for node in reads)
    pickers: dict[Node, list[Node]] = {}
    for node in work.pending:
        if node.op is RESULT:
            pickers.setdefault(node.inputs[0], []).append(node)
    done, rest = set(work.inputs), list(reads)
    parts: list[Subgraph] = []
    while rest:
        together = [rest.pop(0)]
        ready = done.union(_behind(together, done).pending)
        while rest and _can_run_ahead(_behind(rest[:1], ready), from_host, values[:known]):
            together.append(rest.pop(0))
        counts = concat([node.astype(int64).reshape((node.size,)) for node in together], 0)
        part = _behind([counts], done)
        pending = {*part.pending, *(picker for node in part.pending for picker in pickers.get(node, ()))}
        parts.append(part._replace(pending=sorted(pending, key=serial_of)))
        done.update(filter(_is_worth_storing, pending))
        known += counts.size
    last = _behind(work.outputs, done)
    needed = {node for part in (*parts, last) for node in part.inputs}
    early = [
        x._replace(outputs=list(dict.fromkeys([*x.outputs, *filter(needed.__contains__, x.pending)]))) for x in parts
    ]
    return Stages(early, last)


def _is_worth_storing(node: Node) -> bool:
    """A view or a constant costs less to redo."""
    return node.op is RESULT or node.op.kind not in ("source", "view")


def pieces(nodes: Sequence[Node], outputs: Sequence[Node], marks: Sequence[int]) -> list[list[Node]]:
    """Cuts the nodes into runs that each follow few counts, and gives what later work needs of all but the last.

    `marks` are the serial numbers at the reads.
    """
    places = _piece_numbers(nodes, marks)
    last = max(places.values(), default=0)
    last_uses = dict.fromkeys(outputs, last)
    needed: list[list[Node]] = [[] for _ in range(last)]
    for node in reversed(nodes):
        last_use, is_stored = last_uses[node], _is_worth_storing(node)
        if is_stored and last_use > places[node]:
            needed[places[node]].append(node)
        for operand in node.inputs:
            last_uses[operand] = max(last_uses.get(operand, 0), places[node] if is_stored else last_use)
    return [roots for roots in needed if roots]


def _piece_numbers(nodes: Sequence[Node], marks: Sequence[int]) -> dict[Node, int]:
    """Work after all reads, such as a backward pass, is cut where it turns to the values that followed another."""
    places: dict[Node, int] = {}
    piece, current, is_after = 0, 0, False
    for node in nodes:
        if (follows := bisect.bisect(marks, node.serial)) == len(marks):
            earlier = [bisect.bisect(marks, x.serial) for x in node.inputs if x.op is not PLACEHOLDER]
            follows = max((n for n in earlier if 0 < n < len(marks)), default=current if is_after else follows)
            is_after = True
        piece, current = piece + (follows != current), follows
        places[node] = places.get(node.inputs[0], piece) if node.op is RESULT else piece
    return places


def _behind(outputs: Sequence[Node], done: Container[Node]) -> Subgraph:
    seen = dict.fromkeys(outputs)
    for node in (found := list(seen)):
        if node not in done:
            unseen = dict.fromkeys(x for x in node.inputs if x not in seen)
            seen |= unseen
            found += unseen
    return Subgraph(
        [x for x in found if x in done], sorted((x for x in found if x not in done), key=serial_of), outputs
    )


def _can_run_ahead(work: Subgraph, from_host: Container[Node], known: Values) -> bool:
    """Before the counts that the trace had read are known again. If those differ, this work is not meant to run."""
    try:
        at([(node.shape, node.attrs) for node in work.pending], known)
    except IndexError:  # It has a size that is not known yet.
        return False
    return all(x.op.kind in _CANNOT_FAIL for x in work.pending) and not any(x in from_host for x in work.inputs)


def has_collective(nodes: Iterable[Node]) -> bool:
    return any(
        "collective" in node.attrs or (isinstance(body := node.attrs.get("body"), Body) and has_collective(body.nodes))
        for node in nodes
    )
