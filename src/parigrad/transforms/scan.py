"""`scan`: a function that is traced once, as the body of a loop on the device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.operands import device_among
from parigrad.arrays.scopes import active
from parigrad.autodiff.batching import LoopSteps
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError, TraceError
from parigrad.core.shapes import as_integer
from parigrad.core.trees import flatten
from parigrad.graph.op import Node
from parigrad.library.loop.op import followed_loop
from parigrad.ops.indexing import TAKE
from parigrad.ops.random import RANDOM_WORDS
from parigrad.ops.sources import iota
from parigrad.tracing.context import entered, mapping_over
from parigrad.transforms.carries import ArrayTree, next_carries, retyping
from parigrad.transforms.vmap import VmapScope


class _ScanScope(VmapScope):
    refusal = (
        "scan: a value that differs between steps cannot be written to the {}, which comes from outside the function. "
        "Put it in the carry."
    )

    def __init__(self, steps: LoopSteps, number: Node) -> None:
        super().__init__(steps)
        self.number = number
        self.seen: set[int] = set()

    def read(self, array: Array) -> Node:
        self.seen.add(id(array))
        return super().read(array)

    def check_write(self, target: Any, old: Any, value: Any) -> None:
        """Each step would have to read what the last one wrote, and the function runs only once."""
        super().check_write(target, old, value)
        if id(target) not in self.made and old is not value:
            arrays = [id(leaf) for leaf in flatten(old)[0] if isinstance(leaf, Array)]
            if any(array in self.seen and array not in self.made for array in arrays):
                raise TraceError(
                    f"scan: the function updates the {type(target).__name__}, which comes from outside it, so the "
                    "update would happen once and not at each step. Put it in the carry."
                )

    def own_key(self, key: Node) -> Node:
        count = max(self.examples.count, 1)
        return TAKE(RANDOM_WORDS(key, count=2 * count).reshape((count, 2)), self.number, axis=0)


def _length(xs: Sequence[Node], length: int | None) -> int:
    if any(x.ndim == 0 for x in xs):
        raise ShapeError("scan: an array in `xs` has no axis to step along. Close over it, or put it in the carry.")
    lengths = [x.shape[0] for x in xs] + ([] if length is None else [as_integer(length, "scan: length")])
    if not lengths or lengths[0] < 0:
        raise ArgumentError("scan needs arrays in `xs`, or a `length` of 0 or more.")
    if len(set(lengths)) > 1:
        raise ShapeError(f"scan: the first axes have lengths {', '.join(map(str, lengths))}. Make them equal.")
    return lengths[0]


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each `x` along the first axis of `xs`, and gives the last carry and all `y`.

    Each of them can be a pytree of arrays. `f` is traced once, and its steps are one loop on the device. `unroll` is
    JAX's hint to its compiler, and changes nothing here.
    """
    if not callable(f):
        raise DTypeError(f"scan needs a function, not a {type(f).__name__}.")
    if not isinstance(unroll, bool) and as_integer(unroll, "scan: unroll") < 0:
        raise ArgumentError(f"scan: unroll must be a bool or 0 or more, not {unroll}.")
    device = device_among(*flatten((init, xs))[0])
    first, sliced = ArrayTree("scan", init, "`init`", device), ArrayTree("scan", xs, "`xs`", device)
    count = _length(sliced.nodes, length)
    outputs: list[ArrayTree] = []

    def step(steps: LoopSteps, starts: Sequence[Node], slices: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        scope = _ScanScope(steps, slices[-1])
        with entered(scope, active.tracer), mapping_over(scope):
            result = f(first.filled(starts), sliced.filled(slices))
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise DTypeError("scan: the function must return a pair (carry, y). Give None for a y you do not need.")
            ends = next_carries(first, result[0])
            outputs[:] = [ArrayTree("scan", result[1], "a step's result", device)]
        return ends, outputs[0].nodes

    def record() -> list[Node]:
        steps, slices = LoopSteps(count), [*sliced.nodes, iota(count, device)]
        return followed_loop(steps, functools.partial(step, steps), first.nodes, slices, bool(reverse))

    results = retyping(record)
    return first.filled(results[: len(first.nodes)]), outputs[0].filled(results[len(first.nodes) :])
