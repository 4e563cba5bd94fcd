"""`checkpoint`: activations that the backward pass recomputes instead of storing."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from parigrad.arrays.array import Array
from parigrad.compiler.patterns import rewrite_patterns
from parigrad.core.errors import DTypeError
from parigrad.core.modes import modes
from parigrad.core.trees import flatten, unflatten
from parigrad.graph.closed import ClosedGraph, substitute
from parigrad.graph.node import next_serial
from parigrad.graph.op import Node
from parigrad.library.matmul.op import MATMUL
from parigrad.ops.custom import CHECKPOINT, CustomRule
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import CONSTANT, IOTA, RESULT, SIZE, TRANSFER, number_bits, placeholder


def _work_since(start: int, outputs: Sequence[Node]) -> tuple[list[Node], dict[Node, tuple[Node, ...]]]:
    """The values to keep, and the steps from them to the outputs, with their inputs.

    What was made before `start` is kept, and so is whatever has been read since, or came from another device.
    """
    kept: set[Node] = set()
    steps: dict[Node, tuple[Node, ...]] = {}
    pending = list(outputs)
    while pending:
        if (node := pending.pop()) in steps or node in kept:
            continue
        inputs = node.inputs  # Another thread's evaluation may take them away at any time.
        maker = inputs[0] if inputs and node.op is RESULT else node
        is_new = inputs and maker.inputs and maker.serial > start and node.op is not TRANSFER
        if is_new or node.op in (CONSTANT, SIZE, IOTA):
            steps[node] = inputs
            pending += inputs
        else:
            kept.add(node)
    by_age = operator.attrgetter("serial")
    return sorted(kept, key=by_age), {node: steps[node] for node in sorted(steps, key=by_age)}


def _should_wait(kept: Sequence[Node], steps: dict[Node, tuple[Node, ...]]) -> tuple[bool, ...]:
    """Waiting would copy a matrix or a table, and a matmul is never moved early, so these need not."""
    waiting: set[Node] = set()
    for node, inputs in reversed(steps.items()):
        if node.op is TAKE:
            waiting.add(inputs[1])
        elif node in waiting if node.op.kind == "view" else node.op is not MATMUL:
            waiting.update(inputs)
    return tuple(node in waiting for node in kept)


def _marked(start: int, outputs: Sequence[Node]) -> tuple[Node, ...]:
    kept, steps = _work_since(start, outputs)
    # The rule outlives this call in the cache of plans, so it is a copy that refers to no buffer.
    stand_ins = [placeholder(node.type, node.device) for node in kept]
    copies = substitute(steps, dict(zip(kept, stand_ins, strict=True)), steps)
    numbers = {x: node for x, node in zip(stand_ins, kept, strict=True) if number_bits(node)}
    graph = rewrite_patterns(ClosedGraph(stand_ins, [copies[node] for node in outputs]), numbers)
    body, results = graph.nodes(), graph.outputs

    def recompute(*values: Node) -> list[Node]:
        again = substitute(body, dict(zip(stand_ins, values, strict=True)))
        return [again[node] for node in results]

    count = len(outputs)
    return CHECKPOINT.all(
        *outputs, *kept, count=count, held=count, rule=CustomRule(recompute), waits=_should_wait(kept, steps)
    )


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """Activation checkpointing: the backward pass recomputes the activations of `f` instead of storing them.

    The Python function still runs once, so its random draws are the same, and its writes and prints are not repeated.
    """
    if not callable(f):
        raise DTypeError(f"checkpoint needs a function or a module, not a {type(f).__name__}.")

    @functools.wraps(f, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not modes.derivatives:
            return f(*args, **kwargs)
        start = next_serial()
        leaves, structure = flatten(f(*args, **kwargs))
        nodes = {place: leaf._value for place, leaf in enumerate(leaves) if isinstance(leaf, Array)}
        for device in dict.fromkeys(node.device for node in nodes.values()):
            places = [place for place, node in nodes.items() if node.device is device]
            for place, node in zip(places, _marked(start, [nodes[place] for place in places]), strict=True):
                leaves[place] = Array(node)
        return unflatten(structure, leaves)

    return checkpointed
