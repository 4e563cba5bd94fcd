"""The derivative of a recurrent layer: one product a step, and one for each weight after the last step."""

import functools
from collections.abc import Sequence
from typing import Any

from parigrad.autodiff import reverse
from parigrad.graph.op import Node, named_operands, results_of
from parigrad.library.loop.op import loop_or_step
from parigrad.library.recurrent.op import RECURRENT, gated, wide_product
from parigrad.ops.views import concat


def _rows(x: Node) -> Node:
    return x.reshape((x.shape[0] * x.shape[1], x.shape[2]))


def _plus(total: Node, term: Node | None) -> Node:
    return total if term is None else total + term.wide()


def _delayed(stack: Node, start: Node, is_reversed: bool) -> Node:
    """The state before each step, from that after each."""
    parts = [start.reshape((1, *start.shape)), stack.slice(0, int(is_reversed), stack.shape[0] - 1)]
    return concat(parts[::-1] if is_reversed else parts, 0)


def _pull_back(
    node: Node, inputs: Sequence[Node], cotangents: Sequence[Node | None], wanted: Sequence[bool]
) -> Sequence[Node]:
    operand, attrs = named_operands(node, inputs), node.attrs
    xs, weight, projection = operand.xs, operand.weight, operand.projection
    cell, is_reversed, product = attrs["cell"], attrs["reverse"], functools.partial(wide_product, tf32=attrs["tf32"])
    states = [operand.h] if operand.c is None else [operand.h, operand.c]
    results = results_of(node) if attrs["keeps"] else RECURRENT.all(*inputs, **attrs | {"keeps": True})
    hs, sums, *cs = results[len(states) :]
    befores = [_delayed(stack, start, is_reversed) for stack, start in zip((hs, *cs), states, strict=True)]
    # What was kept has cotangents only in a second derivative.
    given = {n: stack for n, stack in enumerate(cotangents[len(states) :]) if stack is not None}
    known = [sums, xs, *befores]

    def step(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        operands, of_stacks = (
            [*map(Node.wide, slices[: len(known)])],
            dict(zip(given, slices[len(known) :], strict=True)),
        )
        of_h = _plus(carries[0], of_stacks.get(0))
        seeds = [product(of_h, projection) if projection else of_h]
        seeds += [_plus(of_c, of_stacks.get(2)) for of_c in carries[1:]]
        pulled = reverse.pull_through(functools.partial(gated, cell), operands, seeds, [True] * len(operands))
        of_sums, of_x, of_before, *of_c = pulled
        assert of_sums is not None
        of_sums = _plus(of_sums, of_stacks.get(1)).astype(xs.dtype)
        ends = [
            _plus(product(of_sums, weight), of_before),
            *(x for x in of_c if x is not None),
        ]
        stacked = [of_sums] if of_x is None else [of_sums, of_x]
        return ends, [x.astype(xs.dtype) for x in stacked + ([of_h, gated(cell, *operands)[0]] if projection else [])]

    lasts = [(grad or state.filled(0)).wide() for grad, state in zip(cotangents, states, strict=False)]
    made = loop_or_step(step, lasts, [*known, *given.values()], not is_reversed)
    of_states, (of_sums, *stacks) = made[: len(states)], made[len(states) :]
    of_projection = [product(_rows(stacks[0]).transposed(), _rows(stacks[1]))] if projection else []
    of_xs, of_weight = stacks[0] if cell == "gru" else of_sums, product(_rows(of_sums).transposed(), _rows(befores[0]))
    pulled = [of_xs, of_weight, _rows(of_sums).wide().sum(0), *of_states, *of_projection]
    return [cotangent.astype(x.dtype) for cotangent, x in zip(pulled, inputs, strict=True)]


reverse.RULES[RECURRENT] = _pull_back
