"""The derivatives and the batching rule of a loop, each of which is another loop."""

from collections.abc import Callable, Sequence
from typing import Any

from parigrad.autodiff import batching, forward, reverse
from parigrad.graph.op import Node, results_of
from parigrad.library.loop import guarded_transforms
from parigrad.library.loop.op import LOOP, Body, followed_loop, loop
from parigrad.library.loop.sparse import Sparse, moved, or_zeros, present, reached, spread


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
    _, xs, constants = body.split(inputs)
    carried, wanted_xs, wanted_constants = body.split(reached(body, inputs, cotangents, wanted))
    of_ys = cotangents[body.carries :]
    asked, count = [x is not None for x in (*carried, *wanted_xs, *wanted_constants)], len(present(carried))

    def step(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        operands = [*slices[: body.carries + body.slices], *constants]
        seeds = [*spread(carries, carried), *spread(slices[body.carries + body.slices :], of_ys)]
        of_carries, of_xs, of_constants = body.split(reverse.pull_through(body, operands, seeds, asked))
        parts = or_zeros(of_constants, wanted_constants)
        totals = [total + part.wide() for total, part in zip(carries[count:], parts, strict=True)]
        shapes = [x and one for x, one in zip(wanted_xs, body.split(operands)[1], strict=True)]
        return [*or_zeros(of_carries, carried), *totals], or_zeros(of_xs, shapes)

    first = [*or_zeros(cotangents[: body.carries], carried), *(x.wide().filled(0) for x in present(wanted_constants))]
    sliced = [*_history(node, inputs), *xs, *present(of_ys)]
    results = iter(
        followed_loop(batching.LoopSteps(node.attrs["length"]), step, first, sliced, not node.attrs["reverse"])
    )
    of_starts, totals, of_xs = (spread(results, like) for like in (carried, wanted_constants, wanted_xs))
    return [*of_starts, *of_xs, *(total and total.astype(x.dtype) for total, x in zip(totals, constants, strict=True))]


def _push_forward(node: Node, inputs: Sequence[Node], tangents: Sparse) -> Sparse:
    body: Body = node.attrs["body"]
    (starts, xs, constants), (of_starts, of_xs, of_constants) = body.split(inputs), body.split(tangents)
    needed = moved(body, tangents)
    carried, stacked = needed[: body.carries], needed[body.carries :]

    def step(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        operands = [*carries[: body.carries], *slices[: body.slices], *constants]
        given = [*spread(carries[body.carries :], carried), *spread(slices[body.slices :], of_xs), *of_constants]
        outputs, pushed = body(*operands), forward.push_through(body, operands, given)
        ends = outputs[: body.carries]
        return [*ends, *or_zeros(pushed[: body.carries], carried)], or_zeros(pushed[body.carries :], stacked)

    first, sliced = [*starts, *or_zeros(of_starts, carried)], [*xs, *present(of_xs)]
    results = followed_loop(batching.LoopSteps(node.attrs["length"]), step, first, sliced, node.attrs["reverse"])
    return spread(results[body.carries :], [*carried, *stacked])


def _swapped(x: Node) -> Node:
    return x.permute(1, 0, *range(2, x.ndim))


def _batch(node: Node, inputs: Sequence[Node], is_batched: Sequence[bool]) -> Sequence[Node]:
    body: Body = node.attrs["body"]
    count = batching.batch_size(inputs, is_batched)
    (starts, xs, constants), (of_starts, of_xs, of_constants) = body.split(inputs), body.split(is_batched)

    def step(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        flags = [*[True] * body.carries, *of_xs, *of_constants]
        outputs = batching.batch_through(body, [*carries, *slices, *constants], flags)
        return outputs[: body.carries], outputs[body.carries :]

    first = batching.all_batched(starts, of_starts, count)
    sliced = [_swapped(x) if flag else x for x, flag in zip(xs, of_xs, strict=True)]
    results = loop(step, first, sliced, node.attrs["length"], node.attrs["reverse"])
    return [*results[: body.carries], *map(_swapped, results[body.carries :])]


def _either(plain: Callable[..., Any], guarded: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *given: (guarded if node.attrs.get("guarded") else plain)(node, *given)


reverse.RULES[LOOP] = _either(_pull_back, guarded_transforms.pull_back)
forward.RULES[LOOP] = _either(_push_forward, guarded_transforms.push_forward)
batching.RULES[LOOP] = _either(_batch, guarded_transforms.batch)
