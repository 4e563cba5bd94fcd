"""Batching: from the ops recorded for one example to ops on all examples, which lie along a new first axis."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from parigrad.autodiff.tapes import Entries, as_tuple, leading_to
from parigrad.core.errors import TraceError
from parigrad.core.thread_settings import using_setting
from parigrad.graph.closed import copy_node
from parigrad.graph.node import Tape, on_behalf_of
from parigrad.graph.op import Node, Op, results_of, shared
from parigrad.ops.elementwise import COPY
from parigrad.ops.sources import PLACEHOLDER, RESULT, TRANSFER, transfer

# For ops whose rule needs batching itself. `rule(node, inputs, is_batched)` gets the inputs that are batched, of which
# there is at least one, with the batch axis, and the others without. Each result that it gives has the axis.
RULES: dict[Op, Callable[[Node, Sequence[Node], Sequence[bool]], Sequence[Node]]] = {
    TRANSFER: lambda node, inputs, _: [transfer(inputs[0], node.device)],
}

_UNREADABLE = (
    "Under {} an array stands for every {}, so it has no one value, no shape can depend on it, and it does not "
    "outlive the call. Return it from the function, branch with pg.where, or print it with pg.debug_print."
)
_openings = itertools.count()


def repeated(x: Node, count: int) -> Node:
    """The same value for each example. `shared` undoes it."""
    return x.broadcast_to((count, *x.shape))


def batch_size(inputs: Sequence[Node], is_batched: Sequence[bool]) -> int:
    return inputs[list(is_batched).index(True)].shape[0]


def all_batched(inputs: Sequence[Node], is_batched: Sequence[bool], count: int) -> list[Node]:
    """Repeats those that the examples share."""
    return [x if flag else repeated(x, count) for x, flag in zip(inputs, is_batched, strict=False)]


def batch(
    entries: Entries, watched: Sequence[Node], values: Sequence[Node | None], outputs: Sequence[Node]
) -> list[Node | None]:
    """Each output for all examples, given the same of each watched node. `None` stands for one that is not batched."""
    given = {node: value for node, value in zip(watched, values, strict=True) if value is not None}
    count = next((value.shape[0] for value in given.values()), 0)
    batched: dict[Node, Any] = dict(given)
    for node, inputs in leading_to(entries, outputs):
        if not any(operand in batched for operand in inputs):
            continue
        if node.op is RESULT:
            batched[node] = batched[inputs[0]][node.attrs["index"]]
            continue
        with on_behalf_of(node):
            results = _batch_op(node, [batched.get(x) or repeated(x, count) for x in inputs], count)
        batched[node] = results if node.results else results[0]
    return [batched.get(node) for node in outputs]


def _batch_op(node: Node, inputs: Sequence[Node], count: int) -> Sequence[Node]:
    op, common = node.op, [shared(x) for x in inputs]
    least = [one or every for one, every in zip(common, inputs, strict=True)]
    if not any(is_batched := [one is None for one in common]):
        return [repeated(result, count) for result in results_of(copy_node(node, least))]
    if op in RULES:
        return RULES[op](node, least, is_batched)
    if op.batch is not None:
        made = op.batch(*inputs, **node.attrs)
        return results_of(made) if isinstance(made, Node) else made
    if op.kind == "elementwise":
        return op.all(*inputs, **node.attrs)
    if (decomposition := op.decomposition) is None:
        raise TraceError(f"vmap cannot batch {op.name}. Apply it outside the mapped function.")
    return batch_through(lambda *x: as_tuple(decomposition(*x, **node.attrs)), least, is_batched)


def batch_through(f: Callable[..., Sequence[Any]], inputs: Sequence[Node], is_batched: Sequence[bool]) -> list[Any]:
    """Applies a function from nodes to nodes to each example. A result that is `None` stays so."""
    with Examples(batch_size(inputs, is_batched)) as examples:
        outputs = f(*[examples.one_of(x) if flag else x for x, flag in zip(inputs, is_batched, strict=True)])
        results = iter(examples.stack([x for x in outputs if x is not None]))
    return [None if x is None else next(results) for x in outputs]


class Waiting(Protocol):
    """Nodes that are wanted for all examples, though they are not outputs."""

    nodes: list[Node]

    def deliver(self, stacks: Sequence[Node]) -> None: ...


class Examples(Tape):
    """Records what is done to stand-ins for one example, and then does it to all."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        self.opening = next(_openings)
        self._values: dict[Node, Node] = {}
        self.waiting: Waiting | None = None

    def __enter__(self) -> "Examples":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._values, self.waiting = {}, None

    def one_of(self, value: Node) -> Node:
        attrs = {"unreadable": _UNREADABLE.format("vmap", "example")}
        stand_in = Node(PLACEHOLDER, (), attrs, value.shape[1:], value.dtype, value.device)
        stand_in.tapes = (self,)
        # Equal examples are still separate ones to a custom derivative, which need not be linear.
        self._values[stand_in] = value if shared(value) is None else COPY(value)
        return stand_in

    def stack(self, outputs: Sequence[Node]) -> list[Node]:
        """Ends the recording, and gives each output for all examples."""
        nodes = [*outputs, *self.awaited()]
        batched = batch(self.close(), list(self._values), list(self._values.values()), nodes)
        results = [every or repeated(one, self.count) for one, every in zip(nodes, batched, strict=True)]
        self.deliver(results[len(outputs) :])
        return results[: len(outputs)]

    def awaited(self) -> list[Node]:
        return [] if self.waiting is None else self.waiting.nodes

    def deliver(self, stacks: Sequence[Node]) -> None:
        if self.waiting is not None:
            self.waiting.deliver(stacks)


class LoopSteps(Examples):
    """Follows what varies between the steps of a loop."""

    @contextmanager
    def following(self, stand_ins: Sequence[Node], name: str = "scan") -> Iterator[None]:
        """The block records one step, on these placeholders."""
        for node in stand_ins:
            node.tapes, node.attrs = (self,), {"unreadable": _UNREADABLE.format(name, "step")}
        try:
            with using_setting(_stepping, "loop", self):
                yield
        finally:
            self.close()


class _Stepping(threading.local):
    loop: LoopSteps | None = None


_stepping = _Stepping()


def innermost_examples(nodes: Sequence[Node]) -> Examples | None:
    """The last to have opened, among this thread's loops and the batches over which the nodes vary."""
    tapes = [_stepping.loop, *(tape for node in nodes for tape in node.tapes)]
    still_open = [tape for tape in tapes if isinstance(tape, Examples) and tape.is_open]
    return max(still_open, key=lambda tape: tape.opening, default=None)
