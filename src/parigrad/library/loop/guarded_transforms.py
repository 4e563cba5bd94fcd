"""The derivatives and the batching rule of a guarded loop. In each, a step that does not run has no effect."""

from collections.abc import Sequence

from parigrad.autodiff import batching, forward, reverse
from parigrad.autodiff.tapes import is_differentiable
from parigrad.core.dtypes import bool_, int32, int64
from parigrad.core.errors import TraceError
from parigrad.core.modes import modes
from parigrad.core.sources import source_text
from parigrad.graph.op import Node
from parigrad.library.loop.guarded import guarded_loop
from parigrad.library.loop.op import ENDLESS, LOOP, Body, loop
from parigrad.library.loop.sparse import Sparse, moved, or_zeros, reached, spread
from parigrad.ops.custom import CUSTOM_VJP
from parigrad.ops.elementwise import STOP_GRADIENT, WHERE
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import iota


def pull_back(node: Node, inputs: Sequence[Node], cotangents: Sparse, wanted: Sequence[bool]) -> Sparse:
    body: Body = node.attrs["body"]
    asked = [x if flag else None for x, flag in zip(reached(body, inputs, cotangents, wanted), wanted, strict=True)]
    if not any(asked):
        return asked
    if (length := node.attrs["length"]) == ENDLESS:
        place = source_text(node.source)
        raise TraceError(
            f"the while_loop at {place} has no reverse derivative, which would store a carry for each of an "
            "unknown number of steps. Give it max_steps, or use jvp or jacfwd."
        )
    if length > 1:
        return reverse.pull_through(lambda *x: _as_scan(body, x, length), inputs, cotangents, wanted)
    guard = inputs[body.carries - 1]

    def step(_: Sequence[Node]) -> list[Node]:
        return [*or_zeros(reverse.pull_through(body, inputs, cotangents, wanted), asked), guard.filled(0)]

    if_skipped = or_zeros([*cotangents, *[None] * (len(inputs) - body.carries)], asked)
    return spread(guarded_loop(step, [*if_skipped, guard], 1), asked)


def _as_scan(body: Body, inputs: Sequence[Node], length: int) -> list[Node]:
    """A loop of all the steps, each of which is skipped once the guard is 0."""
    starts, _, constants = body.split(inputs)
    return loop(lambda x, _: (guarded_loop(lambda x: body(*x, *constants), x, 1), []), starts, [], length, False)


def push_forward(node: Node, inputs: Sequence[Node], tangents: Sparse) -> Sparse:
    body: Body = node.attrs["body"]
    (starts, _, constants), (of_starts, _, of_constants) = body.split(inputs), body.split(tangents)
    carried = moved(body, tangents)

    def step(carries: Sequence[Node]) -> list[Node]:
        operands = [*carries[-body.carries :], *constants]
        pushed = forward.push_through(body, operands, [*spread(carries, carried), *of_constants])
        return [*or_zeros(pushed, carried), *body(*operands)]

    return spread(guarded_loop(step, [*or_zeros(of_starts, carried), *starts], node.attrs["length"]), carried)


def _guard_differs(body: Body, is_batched: Sequence[bool], length: int) -> bool:
    """Whether some examples may take more steps than others."""
    varying, count = {x for x, flag in zip(body.inputs, is_batched, strict=True) if flag}, 0
    while length > 1 and count < (count := len(varying)):
        varying.update(node for node in body.nodes if not varying.isdisjoint(node.inputs))
        varying.update(x for x, end in zip(body.inputs[: body.carries], body.outputs, strict=True) if end in varying)
    return body.inputs[body.carries - 1] in varying


def _has_custom_rule(body: Body) -> bool:
    return any(x.op is CUSTOM_VJP or (x.op is LOOP and _has_custom_rule(x.attrs["body"])) for x in body.nodes)


def _chosen(is_active: Node, x: Node, other: Node) -> Node:
    return WHERE(is_active.reshape((is_active.size, *[1] * (x.ndim - 1))), x, other)


def batch(node: Node, inputs: Sequence[Node], is_batched: Sequence[bool]) -> Sequence[Node]:
    """It goes on while any example does.

    An example that has ended keeps its carries, and computes on the values of one that has not. So it meets no bad
    index and no endless loop of its own, and its NaN reaches no gradient.
    """
    body: Body = node.attrs["body"]
    count, length = batching.batch_size(inputs, is_batched), node.attrs["length"]
    (starts, _, constants), (of_starts, _, of_constants) = body.split(inputs), body.split(is_batched)
    first = batching.all_batched(starts, of_starts, count)
    if not count:
        return first
    differs = _guard_differs(body, is_batched, length)
    if differs and modes.derivatives and _has_custom_rule(body):
        # A user's rule need not give zero for a cotangent of zero. What it gives for an example that has ended can be
        # dropped only before the examples' gradients are summed, so each gets the shared floats as its own.
        own = [flag or is_differentiable(x) for x, flag in zip(constants, of_constants, strict=True)]
        constants = [
            batching.repeated(x, count) if now and not before else x
            for x, before, now in zip(constants, of_constants, own, strict=True)
        ]
        of_constants = own
    flags = [*[True] * body.carries, *of_constants]

    def with_guard(carries: Sequence[Node]) -> list[Node]:
        return [*carries, carries[-1].astype(bool_).astype(int32).max()]

    def step(carries: Sequence[Node]) -> list[Node]:
        operands = [*carries[:-1], *constants]
        if not differs:
            return with_guard(batching.batch_through(body, operands, flags))
        is_active = carries[-2].astype(bool_)
        donor = WHERE(is_active, iota(count, node.device, int64), 0).max(keepdims=True)
        safe = [
            _chosen(is_active, x, TAKE(STOP_GRADIENT(x), donor, axis=0)) if flag and x.size else x
            for x, flag in zip(operands, flags, strict=True)
        ]
        ends = batching.batch_through(body, safe, flags)
        return with_guard([_chosen(is_active, end, start) for end, start in zip(ends, carries, strict=False)])

    return guarded_loop(step, with_guard(first), length)[:-1]
