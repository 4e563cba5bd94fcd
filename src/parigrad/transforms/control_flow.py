"""`cond` and `while_loop`: branches and loops that depend on arrays' values, and are traced once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, device_among
from parigrad.arrays.random import folded
from parigrad.arrays.scopes import active
from parigrad.autodiff.batching import LoopSteps
from parigrad.core.devices import Device
from parigrad.core.dtypes import bool_, int32, int64
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError, TraceError
from parigrad.core.shapes import as_integer
from parigrad.core.trees import flatten, unflatten
from parigrad.graph.op import Node, constant
from parigrad.library.loop.guarded import branches, guarded_loop, zero_unless
from parigrad.library.loop.op import ENDLESS, MAX_LENGTH
from parigrad.tracing.context import entered, mapping_over
from parigrad.transforms.carries import ArrayTree, next_carries, retyping
from parigrad.transforms.recording import NUMERIC
from parigrad.transforms.vmap import VmapScope


class _GuardedScope(VmapScope):
    """For a function that is traced once, however often it is to run. `number` counts a loop's rounds."""

    def __init__(self, name: str, number: Node | None = None) -> None:
        super().__init__(LoopSteps(1))
        self.name, self.number = name, number

    def _refuse(self, what: str) -> None:
        raise TraceError(
            f"{self.name}: the function changes {what}, which comes from outside it, so the change would happen once "
            "whatever the condition is. Return the new value, and assign it afterwards."
        )

    def check_write(self, target: Any, old: Any, value: Any) -> None:
        if id(target) not in self.made and old is not value:
            self._refuse(f"the {type(target).__name__}")

    def check_host_effect(self) -> None:
        self._refuse("the state of an optimizer or of the random stream")

    def own_key(self, key: Node) -> Node:
        return key if self.number is None else folded(key, self.number)

    def run(self, f: Callable[[], Any]) -> Any:
        with entered(self, active.tracer), mapping_over(self):
            return f()


def _check_functions(name: str, **functions: Any) -> None:
    for role, f in functions.items():
        if not callable(f):
            raise DTypeError(f"{name}: `{role}` must be a function, not a {type(f).__name__}.")


def _guard(name: str, what: str, value: Any, device: Device) -> Node:
    if not isinstance(value, NUMERIC):
        raise DTypeError(f"{name}: {what} is a {type(value).__name__}. Give one bool, such as `x.sum() > 0`.")
    node = as_node(value, device)
    if node.size != 1:
        raise ShapeError(
            f"{name}: {what} has shape {node.shape}. Give one bool: reduce it with pg.any or pg.all, or choose for "
            "each element with pg.where or pg.vmap."
        )
    if node.dtype.kind not in "biu":
        raise DTypeError(f"{name}: {what} is {node.dtype}. Give a bool, such as `x != 0`.")
    return node.reshape(()).astype(bool_).astype(int32)


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """Gives `if_true(*operands)` or `if_false(*operands)`, as a predicate that need not be known yet decides.

    Both are traced, and must return pytrees of the same shapes and dtypes. Only the chosen one runs on the device.
    """
    _check_functions("cond", if_true=if_true, if_false=if_false)
    leaves, structure = flatten(operands)
    device = device_among(predicate, *leaves)
    arrays = {n: as_node(x, device) for n, x in enumerate(leaves) if isinstance(x, Array | np.ndarray)}
    outputs: list[ArrayTree] = []

    def record(stand_ins: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        def call(f: Callable[..., Any]) -> Any:
            given = dict(zip(arrays, map(Array, stand_ins), strict=True))
            return f(*unflatten(structure, [given.get(n, x) for n, x in enumerate(leaves)]))

        first, second = (_GuardedScope("cond").run(functools.partial(call, f)) for f in (if_true, if_false))
        home = device_among(predicate, *leaves, *flatten((first, second))[0])
        outputs.append(tree := ArrayTree("cond", first, "a branch's result", home))
        others = tree.nodes_of(second, "cond: both branches must return arrays in the same tuples, lists and dicts.")
        tree.take_dtypes(others)
        for one, other in zip(tree.nodes, others, strict=True):
            if one.type != other.type:
                raise (ShapeError if one.shape != other.shape else DTypeError)(
                    f"cond: `if_true` returns {one.type} where `if_false` returns {other.type}. Give both the same "
                    "shape and dtype."
                )
        return tree.nodes, others

    results = branches(_guard("cond", "the predicate", predicate, device), record, list(arrays.values()))
    return outputs[0].filled(results)


def while_loop(
    condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, *, max_steps: int | None = None
) -> Any:
    """Runs `carry = body(carry)` from `init` while `condition(carry)` holds, and gives the last carry.

    The carry is a pytree of arrays that keep their shapes and dtypes. With `max_steps` the loop ends after that many
    steps at the latest, and has a reverse derivative.
    """
    _check_functions("while_loop", condition=condition, body=body)
    length = ENDLESS if max_steps is None else as_integer(max_steps, "while_loop: max_steps")
    if max_steps is not None and not 0 <= length <= MAX_LENGTH:
        raise ArgumentError(f"while_loop: max_steps must be from 0 to 2**31, or None for no limit, not {max_steps}.")
    device = device_among(*flatten(init)[0])
    first = ArrayTree("while_loop", init, "`init`", device)

    def holds(carries: Sequence[Node], number: Node | None) -> Node:
        value = _GuardedScope("while_loop", number).run(lambda: condition(first.filled(carries)))
        return _guard("while_loop", "the condition's result", value, device)

    def step(starts: Sequence[Node]) -> list[Node]:
        *carries, number, _ = starts  # The compiler drops the count unless a limit or a random draw reads it.
        ends = next_carries(first, _GuardedScope("while_loop", number).run(lambda: body(first.filled(carries))))
        guard = functools.partial(holds, ends, number)
        return [*ends, number + 1, guard() if max_steps is None else zero_unless(number + 1 < length, guard)]

    def record() -> list[Node]:
        guard = holds(first.nodes, None) if length else constant(0, int32, device)
        return guarded_loop(step, [*first.nodes, constant(0, int64, device), guard], max(length, 1))

    return first.filled(retyping(record)[:-2])
