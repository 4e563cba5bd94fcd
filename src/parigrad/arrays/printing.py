"""`debug_print`, which shows values that do not exist yet while a transform records a function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import active
from parigrad.autodiff.batching import innermost_examples
from parigrad.core.errors import TraceError
from parigrad.core.node import ancestors
from parigrad.core.trees import flatten, unflatten
from parigrad.ops.registry import Node
from parigrad.ops.sources import PLACEHOLDER
from parigrad.runtime.evaluate import read
from parigrad.runtime.queues import lock


def debug_print(*values: Any, **named: Any) -> None:
    """Prints now, under `compile` at each call, and under `vmap` for each example.

    A first string with braces is a format for the rest.
    """
    leaves, structure = flatten((values or ("",), named))
    nodes = [leaf._value for leaf in leaves if isinstance(leaf, Array)]
    outline = [Array if isinstance(leaf, Array) else leaf for leaf in leaves]

    def show(arrays: Sequence[np.ndarray]) -> None:
        remaining = iter(arrays)
        (first, *rest), keywords = unflatten(structure, [next(remaining) if x is Array else x for x in outline])
        if isinstance(first, str) and "{" in first and (rest or keywords):
            print(first.format(*rest, **keywords))
        else:
            print(first, *rest, *(f"{name}={value}" for name, value in keywords.items()))

    _when_known(nodes, show)


def _when_known(nodes: Sequence[Node], show: Callable[[Sequence[np.ndarray]], None]) -> None:
    def show_each(stacks: Sequence[np.ndarray]) -> None:
        for number in range(len(stacks[0])):
            show([stack[number, ...] for stack in stacks])

    if (examples := innermost_examples(nodes)) is not None:
        examples.when_stacked(nodes, lambda stacks: _when_known(stacks, show_each))
    elif active.tracer is None:
        _check_known(nodes)
        show([read(node) for node in nodes])
    else:
        active.tracer.after_each_call(lambda arrays: show([x.numpy() for x in arrays]), [Array(x) for x in nodes])


def _check_known(nodes: Sequence[Node]) -> None:
    with lock:
        has_no_value = any(node.op is PLACEHOLDER for node in ancestors(nodes))
    if has_no_value:
        raise TraceError(
            "debug_print: the array has no value, since it depends on a Graph's placeholder or was left behind by a "
            "compiled or mapped function. A Graph cannot print: add the array to set_outputs, and print what run "
            "returns. For a function, print the array inside it, or return it."
        )
