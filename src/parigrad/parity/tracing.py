"""From a call to the plan that `compile` would run and the values of its inputs, leaving no mark on any state."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from parigrad.arrays import random
from parigrad.arrays.array import Array
from parigrad.arrays.scopes import Tracked, active, attributes_of
from parigrad.backends import available, backend_for
from parigrad.backends.base import Buffer
from parigrad.compiler.plan import Plan, make_plan
from parigrad.core.devices import Device
from parigrad.core.dtypes import is_inexact
from parigrad.core.errors import ArgumentError, DeviceError, TraceError
from parigrad.core.trees import flatten, unflatten
from parigrad.nn.module import Module
from parigrad.ops.registry import Node
from parigrad.optim import Optimizer
from parigrad.optim.groups import Group
from parigrad.parity.checking import check_plan
from parigrad.parity.report import Report
from parigrad.runtime.evaluate import evaluate, read, upload
from parigrad.runtime.extract import closed_graph
from parigrad.runtime.queues import queue_of
from parigrad.transforms.derivatives import vjp
from parigrad.transforms.replay import Replay, as_leaves
from parigrad.transforms.trace import Trace


@contextlib.contextmanager
def _undone(owners: Sequence[Tracked]) -> Iterator[None]:
    """A call's steps on the host draw from the random stream, and move optimizers' counts and settings."""
    tables = []
    for optimizer in (attributes_of(owner) for owner in owners if isinstance(owner, Optimizer)):
        tables += [vars(optimizer["_progress"]), optimizer["_progress"].updates, optimizer["_defaults"]]
        tables += [group.own if isinstance(group, Group) else group for group in optimizer["_param_groups"]]
    saved = [(table, dict(table)) for table in (vars(random._stream), *tables)]
    try:
        yield
    finally:
        for table, entries in saved:
            table.update(entries)
            for name in table.keys() - entries.keys():
                del table[name]


class _Rehearsal(Replay):
    """A replay that is never run. Its plan is its own, since a cached one may bear another function's lines."""

    def __init__(self, f: Callable[..., Any], leaves: Sequence[Any], tree: Hashable, device: Device | None) -> None:
        self._asked = device
        super().__init__(f, leaves, tree)
        if self.spans_devices:
            raise DeviceError("check runs the plan for one device, and this function uses several. Check each part.")

    def _plan(self, trace: Trace) -> None:
        self._owners = [owner for owner, _ in trace.seen.values()]
        self._arrays = [cell.array for cell in trace.cells.values()]
        super()._plan(trace)

    def _find_plan(self, inputs: list[Node], pending: list[Node], outputs: list[Node], updates: dict[int, int]) -> Plan:
        self.device = self._asked or self.device
        return make_plan(closed_graph(inputs, pending, outputs, {}), updates, backend_for(self.device).target)

    def inputs(self) -> list[Buffer | np.ndarray]:
        nodes = [self._arrays[number]._node for number in self._cells]
        evaluate(nodes)
        with _undone(self._owners):
            produced = [(produce(), node) for produce, node in self._host]
        given = [np.asarray(values, node.dtype) for values, node in produced if node is not None]
        return [*map(self._contents, nodes), *given, *map(self._contents, self._constants)]

    def _contents(self, node: Node) -> Buffer | np.ndarray:
        if node.device is not self.device:
            return read(node)
        queue_of(backend_for(node.device)).check(node.buffer)
        return node.buffer


def _modules_used(f: Callable[..., Any], leaves: Sequence[Any], tree: Hashable) -> list[Module]:
    trace = Trace()
    args, _ = unflatten(tree, [trace.argument(n, x) if isinstance(x, Array) else x for n, x in enumerate(leaves)])
    trace.run(lambda: f(*args))
    return [owner for owner, _ in trace.seen.values() if isinstance(owner, Module)]


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, Array) and is_inexact(leaf.dtype)


def _cotangent(result: Array, generator: np.random.Generator) -> Array:
    """Ones would hide the gradient of anything whose sum is fixed, such as a softmax."""
    if not result.ndim:
        return Array(result._value.scalar(1))
    return Array(upload(generator.standard_normal(result.shape, np.float32).astype(result.dtype), result.device))


def _with_gradients(f: Callable[..., Any], modules: Sequence[Module]) -> Callable[..., Any]:
    def with_gradients(*args: Any) -> Any:
        leaves, tree = flatten(args)
        chosen = [number for number, leaf in enumerate(leaves) if _is_floating(leaf)]

        def of_floats(floats: Sequence[Array], *_: Module) -> tuple[list[Array], Any]:
            watched = dict(zip(chosen, floats, strict=True))
            result = f(*unflatten(tree, [watched.get(number, leaf) for number, leaf in enumerate(leaves)]))
            return [leaf for leaf in flatten(result)[0] if _is_floating(leaf)], result

        outputs, pullback, result = vjp(of_floats, [leaves[number] for number in chosen], *modules, has_aux=True)
        generator = np.random.default_rng(0)
        gradients = pullback([_cotangent(output, generator) for output in outputs])
        if not outputs or not flatten(gradients)[0]:
            raise ArgumentError("check: grad=True needs a floating result, and a floating argument or a module.")
        return result, gradients

    return with_gradients


def check_call(f: Callable[..., Any], args: tuple[Any, ...], device: str | None, grad: bool) -> Report:
    if active.scope is not None:
        raise TraceError("check cannot run inside compile or grad. Give it the whole function from outside.")
    asked, (leaves, tree) = None if device is None else available(device), as_leaves(args, {})
    if grad:
        f = _with_gradients(f, _modules_used(f, leaves, tree))
    rehearsal = _Rehearsal(f, leaves, tree, asked)
    return check_plan(rehearsal.plan, backend_for(rehearsal.device), rehearsal.inputs(), raises=True)
