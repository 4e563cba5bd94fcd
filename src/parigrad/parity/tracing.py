"""From a call to the plan that `compile` would run and the values of its inputs, leaving no mark on any state."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import active
from parigrad.backends import available, backend_for
from parigrad.backends.allocator import Buffer
from parigrad.compiler.lower import lower
from parigrad.core.devices import Device
from parigrad.core.dtypes import is_inexact
from parigrad.core.errors import ArgumentError, TraceError
from parigrad.core.trees import flatten, unflatten
from parigrad.graph.op import Node
from parigrad.nn.module import Module
from parigrad.parity.checking import check_plan
from parigrad.parity.report import Report
from parigrad.runtime.evaluate import evaluate, read, upload
from parigrad.runtime.lock import lock
from parigrad.runtime.queues import queue_of
from parigrad.tracing.host_steps import undone
from parigrad.tracing.to_graph import trace_to_graph
from parigrad.tracing.traced_graph import GraphInputs
from parigrad.tracing.tracked import Tracked
from parigrad.transforms.compile import Compiled
from parigrad.transforms.derivatives import vjp


def _inputs(
    inputs: GraphInputs, arrays: list[Array], owners: Sequence[Tracked], device: Device
) -> list[Buffer | np.ndarray]:
    def contents(node: Node) -> Buffer | np.ndarray:
        if node.device is not device:
            return read(node)
        queue_of(backend_for(node.device)).check(node.buffer)
        return node.buffer

    with undone(owners):
        nodes = inputs.nodes(arrays)
    evaluate(nodes)
    return list(map(contents, nodes))


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, Array) and is_inexact(leaf.dtype)


def _cotangent(result: Array, generator: np.random.Generator) -> Array:
    """Ones would hide the gradient of anything whose sum is fixed, such as a softmax."""
    if not result.ndim:
        return Array(result._value.scalar(1))
    return Array(upload(generator.standard_normal(result.shape, np.float32).astype(result.dtype), result.device))


def _with_gradients(f: Callable[..., Any], modules: Sequence[Module]) -> Callable[..., Any]:
    @functools.wraps(f, updated=())
    def with_gradients(*args: Any) -> Any:
        leaves, tree = flatten(args, keeps_types=True)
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
    asked = None if device is None else available(device)
    if grad:
        f = _with_gradients(f, [owner for owner in trace_to_graph(f, *args).owners if isinstance(owner, Module)])
    traced = trace_to_graph(f, *args)
    traced.check_one_device("check")
    backend = backend_for(asked or traced.device)
    if isinstance(f, Compiled) and backend.device is traced.device and f.general_call(args):
        with lock:  # Another thread's call would give the replay other sizes.
            replay, arrays = f.general_call(args)  # type: ignore[misc]
            plan, values = replay.loaded.plan, _inputs(replay.inputs, arrays, traced.owners, backend.device)
    else:
        plan = lower(traced.closed(), backend.target, traced.updates)  # A cached one may bear other lines.
        values = _inputs(traced.inputs, traced.arrays, traced.owners, backend.device)
    return check_plan(plan, backend, values, raises=True)
