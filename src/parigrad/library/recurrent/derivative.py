"""The derivative of a recurrent layer: one product a step, and one for each weight after the last step."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from parigrad.autodiff import reverse
from parigrad.core.sizes.named import right_for_any_answer
from parigrad.graph.op import Node, named_operands, results_of
from parigrad.library.loop.op import loop_or_step
from parigrad.library.loop.sparse import present
from parigrad.library.recurrent.op import GATES, RECURRENT, gated, wide_product
from parigrad.ops.views import concat

_LONG_INNER, _FEW_RESULTS = 1024, 1 << 16


def _rows(x: Node) -> Node:
    return x.reshape((x.shape[0] * x.shape[1], x.shape[2]))


def _plus(total: Node, term: Node | None) -> Node:
    return total if term is None else total + term.wide()


def _delayed(stack: Node, start: Node, is_reversed: bool) -> Node:
    """The state before each step, from that after each."""
    parts = [start.reshape((1, *start.shape)), stack.slice(0, int(is_reversed), stack.shape[0] - 1)]
    return concat(parts[::-1] if is_reversed else parts, 0)


def _gate_by_gate(node: Node, h: Node, weight: Node) -> int:
    """Into how many products to cut a step's. With few results, a GPU would be short of programs (split-K)."""
    is_long = h.device.kind == "cuda" and not node.exact and weight.shape[0] >= _LONG_INNER
    with right_for_any_answer():
        return GATES[node.attrs["cell"]] if is_long and h.size <= _FEW_RESULTS else 1


def _total(products: Node, rest: Sequence[Node]) -> Node:
    parts = [products.slice(0, n, 1).reshape(products.shape[1:]) for n in range(products.shape[0])]
    return functools.reduce(operator.add, [*parts, *rest])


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
    # The cotangent of h is carried as its terms, which the next step adds. So no kernel follows a step's product.
    parts, terms = _gate_by_gate(node, operand.h, weight), 1 + (cell == "gru")
    batch, inner = xs.shape[1], weight.shape[0] // parts

    def step(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        operands, of_stacks = (
            [*map(Node.wide, slices[: len(known)])],
            dict(zip(given, slices[len(known) :], strict=True)),
        )
        of_h = _plus(_total(carries[0], carries[1:terms]), of_stacks.get(0))
        seeds = [product(of_h, projection) if projection else of_h]
        seeds += [_plus(of_c, of_stacks.get(2)) for of_c in carries[terms:]]
        pulled = reverse.pull_through(functools.partial(gated, cell), operands, seeds, [True] * len(operands))
        of_sums, of_x, of_before, *of_c = pulled
        assert of_sums is not None
        of_sums = _plus(of_sums, of_stacks.get(1)).astype(xs.dtype)
        factors = (
            of_sums.reshape((batch, parts, inner)).permute(1, 0, 2),
            weight.reshape((parts, inner, weight.shape[1])),
        )
        products = product(*factors) if parts > 1 else product(of_sums, weight).reshape(carries[0].shape)
        ends = [products, *present([of_before, *of_c])]
        stacked = [of_sums] if of_x is None else [of_sums, of_x]
        return ends, [x.astype(xs.dtype) for x in stacked + ([of_h, gated(cell, *operands)[0]] if projection else [])]

    of_h, *of_c = [(grad or state.filled(0)).wide() for grad, state in zip(cotangents, states, strict=False)]
    # A negative zero leaves any sum as it is.
    first = concat([of_h.reshape((1, *of_h.shape)), of_h.filled(-0.0, (parts - 1, *of_h.shape))], 0)
    lasts = [first, *[of_h.filled(-0.0)] * (terms - 1), *of_c]
    made = loop_or_step(step, lasts, [*known, *given.values()], not is_reversed)
    of_states, (of_sums, *stacks) = [_total(made[0], made[1:terms]), *made[terms : len(lasts)]], made[len(lasts) :]
    of_projection = [product(_rows(stacks[0]).transposed(), _rows(stacks[1]))] if projection else []
    of_xs, of_weight = stacks[0] if cell == "gru" else of_sums, product(_rows(of_sums).transposed(), _rows(befores[0]))
    pulled = [of_xs, of_weight, _rows(of_sums).wide().sum(0), *of_states, *of_projection]
    return [cotangent.astype(x.dtype) for cotangent, x in zip(pulled, inputs, strict=True)]


reverse.RULES[RECURRENT] = _pull_back
