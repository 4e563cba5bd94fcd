"""`debug_print`, which shows values that do not exist yet while a transform records a function."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import active, at_each_call
from parigrad.autodiff.batching import Examples, LoopSteps, innermost_examples
from parigrad.core.errors import ArgumentError, TraceError
from parigrad.core.trees import flatten, unflatten
from parigrad.graph.node import ancestors
from parigrad.graph.op import Node
from parigrad.ops.sources import PLACEHOLDER
from parigrad.runtime.evaluate import read
from parigrad.runtime.lock import lock

Show = Callable[[Sequence[np.ndarray]], None]


def debug_print(*values: Any, **named: Any) -> None:
    """Prints values that cannot be read directly, as inside `compile`, `scan` and `vmap`.

    It prints at each call, at each step or for each example, and elsewhere at once. If the first argument is a string
    with braces, it is a format for the others.
    """
    leaves, structure = flatten((values or ("",), named))
    nodes = [leaf._value for leaf in leaves if isinstance(leaf, Array)]
    outline = [None if isinstance(leaf, Array) else at_each_call(leaf) for leaf in leaves]

    def show(arrays: Sequence[np.ndarray]) -> None:
        remaining = iter(arrays)
        (first, *rest), keywords = unflatten(structure, [next(remaining) if x is None else x() for x in outline])
        if isinstance(first, str) and "{" in first and (rest or keywords):
            print(_formatted(first, rest, keywords))
        else:
            print(first, *rest, *(f"{name}={value}" for name, value in keywords.items()))

    _when_known(nodes, show)


def _formatted(form: str, values: Sequence[Any], named: dict[str, Any]) -> str:
    try:
        return form.format(*values, **named)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ArgumentError(
            f"debug_print: {form!r} does not fit its values ({error}). Give a value for each field, and use a number "
            "format such as {:.2f} only for an array without axes."
        ) from None


class _Prints:
    """The prints that wait for a batch or a loop to end."""

    def __init__(self, examples: Examples) -> None:
        self.count, self.is_loop = at_each_call(examples.count), isinstance(examples, LoopSteps)
        self.nodes: list[Node] = []
        self.shows: list[tuple[Show, slice]] = []

    def add(self, nodes: Sequence[Node], show: Show) -> None:
        self.shows.append((show, slice(len(self.nodes), len(self.nodes) + len(nodes))))
        self.nodes += nodes

    def deliver(self, stacks: Sequence[Node]) -> None:
        self.nodes = []  # A compiled function keeps this object.
        _when_known(stacks, self._show)

    def _show(self, stacks: Sequence[np.ndarray]) -> None:
        """A loop's prints come step by step, and a batch's print by print."""
        for shows in [self.shows] if self.is_loop else [[one] for one in self.shows]:
            for number, (show, own) in itertools.product(range(self.count()), shows):
                show([stack[number, ...] for stack in stacks[own]])


def _when_known(nodes: Sequence[Node], show: Show) -> None:
    if (examples := innermost_examples(nodes)) is not None:
        if not isinstance(examples.waiting, _Prints):
            examples.waiting = _Prints(examples)
        examples.waiting.add(nodes, show)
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
