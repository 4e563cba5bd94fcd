"""The derivatives and the batching rule of a loop, each of which is another loop."""

from collections.abc import Iterable, Sequence
from typing import Any

from parigrad.autodiff import batching, forward, reverse
from parigrad.autodiff.tapes import is_differentiable
from parigrad.graph.op import Node, results_of
from parigrad.library.loop.op import LOOP, Body, followed_loop, loop

Sparse = Sequence[Node | None]


def _present(items: Iterable[Node | None]) -> list[Node]:
    return [item for item in items if item is not None]


def _spread(items: Iterable[Node], like: Sparse) -> list[Node | None]:
    """Undoes `_present`. It takes only as many items as it needs."""
    remaining = iter(items)
    return [None if place is None else next(remaining) for place in like]


def _or_zeros(items: Sparse, like: Sparse) -> list[Node]:
    return [item or place.filled(0) for item, place in zip(items, like, strict=True) if place is not None]


def _differentiable(nodes: Sequence[Node]) -> Sparse:
    return [node if is_differentiable(node) else None for node in nodes]


def _history(node: Node, inputs: Sequence[Node]) -> Sequence[Node]:
    """The carries that each step began with: from the loop's own results if it kept them, else from a second run."""
    body: Body = node.attrs["body"]
    starts, stacked = body.inputs[: body.carries], body.outputs[body.carries :]
    if all(start in stacked for start in starts):
        return [results_of(node)[body.carries + stacked.index(start)] for start in starts]
    keeping = Body(body.inputs, body.outputs[: body.carries] + starts, body.carries, body.slices)
    return LOOP.all(*inputs, **node.attrs | {"body": keeping})[body.carries :]


def _pull_back(node: Node, inputs: Sequence[Node], cotangents: Sparse, wanted: Sequence[bool]) -> Sparse:
    """Walks the steps the other way. Each is computed anew from its carries, so only those are stored."""
    body: Body = node.attrs["body"]
    starts, xs, constants = body.split(inputs)
    _, wanted_xs, wanted_constants = body.split([x if flag else None for x, flag in zip(inputs, wanted, strict=True)])
    carried, of_ys = _differentiable(starts), cotangents[body.carries :]
    asked, count = [x is not None for x in (*carried, *wanted_xs, *wanted_constants)], len(_present(carried))

    def step(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        operands = [*slices[: body.carries + body.slices], *constants]
        seeds = [*_spread(carries, carried), *_spread(slices[body.carries + body.slices :], of_ys)]
        of_carries, of_xs, of_constants = body.split(reverse.pull_through(body, operands, seeds, asked))
        parts = _or_zeros(of_constants, wanted_constants)
        totals = [total + part.wide() for total, part in zip(carries[count:], parts, strict=True)]
        shapes = [x and one for x, one in zip(wanted_xs, body.split(operands)[1], strict=True)]
        return [*_or_zeros(of_carries, carried), *totals], _or_zeros(of_xs, shapes)

    first = [*_or_zeros(cotangents[: body.carries], carried), *(x.wide().filled(0) for x in _present(wanted_constants))]
    sliced = [*_history(node, inputs), *xs, *_present(of_ys)]
    results = iter(
        followed_loop(batching.LoopSteps(node.attrs["length"]), step, first, sliced, not node.attrs["reverse"])
    )
    of_starts, totals, of_xs = (_spread(results, like) for like in (carried, wanted_constants, wanted_xs))
    return [*of_starts, *of_xs, *(total and total.astype(x.dtype) for total, x in zip(totals, constants, strict=True))]


def _push_forward(node: Node, inputs: Sequence[Node], tangents: Sparse) -> Sparse:
    body: Body = node.attrs["body"]
    (starts, xs, constants), (of_starts, of_xs, of_constants) = body.split(inputs), body.split(tangents)
    carried, stacked = _differentiable(starts), _differentiable(body.outputs[body.carries :])

    def step(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        operands = [*carries[: body.carries], *slices[: body.slices], *constants]
        given = [*_spread(carries[body.carries :], carried), *_spread(slices[body.slices :], of_xs), *of_constants]
        outputs, pushed = body(*operands), forward.push_through(body, operands, given)
        ends, ys = outputs[: body.carries], _differentiable(outputs[body.carries :])
        return [*ends, *_or_zeros(pushed[: body.carries], carried)], _or_zeros(pushed[body.carries :], ys)

    first, sliced = [*starts, *_or_zeros(of_starts, carried)], [*xs, *_present(of_xs)]
    results = followed_loop(batching.LoopSteps(node.attrs["length"]), step, first, sliced, node.attrs["reverse"])
    return _spread(results[body.carries :], [*carried, *stacked])


def _swapped(x: Node) -> Node:
    return x.permute(1, 0, *range(2, x.ndim))


def _batch(node: Node, inputs: Sequence[Node], is_batched: Sequence[bool]) -> Sequence[Node]:
    body: Body = node.attrs["body"]
    count = inputs[list(is_batched).index(True)].shape[0]
    (starts, xs, constants), (of_starts, of_xs, of_constants) = body.split(inputs), body.split(is_batched)

    def step(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        flags = [*[True] * body.carries, *of_xs, *of_constants]
        outputs = batching.batch_through(body, [*carries, *slices, *constants], flags)
        return outputs[: body.carries], outputs[body.carries :]

    first = [x if flag else batching.repeated(x, count) for x, flag in zip(starts, of_starts, strict=True)]
    sliced = [_swapped(x) if flag else x for x, flag in zip(xs, of_xs, strict=True)]
    results = loop(step, first, sliced, node.attrs["length"], node.attrs["reverse"])
    return [*results[: body.carries], *map(_swapped, results[body.carries :])]


reverse.RULES[LOOP], forward.RULES[LOOP], batching.RULES[LOOP] = _pull_back, _push_forward, _batch
