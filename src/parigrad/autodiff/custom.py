"""How `custom_vjp`, `checkpoint` and its barrier are differentiated and batched."""

from collections.abc import Sequence

from parigrad.autodiff import batching, forward, reverse
from parigrad.autodiff.batching import all_batched, batch_size, batch_through
from parigrad.autodiff.forward import Tangents
from parigrad.core.errors import TraceError
from parigrad.graph.op import Node, results_of
from parigrad.ops.custom import BARRIER, CHECKPOINT, CUSTOM_VJP, CustomRule


def _pull_custom(node: Node, inputs: Sequence[Node], cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    count, held, closed = node.attrs["count"], node.attrs["held"], node.attrs["closed"]
    if any(wanted[len(inputs) - closed :]):
        file, line = node.source
        raise TraceError(
            f"custom_vjp: the function called at {file}:{line} uses a value that is being differentiated, but is not "
            "among its arguments, so its rule gives no gradient for it. Pass that array as an argument, or through "
            "pg.stop_gradient."
        )
    filled = [given or out.filled(0) for given, out in zip(cotangents, results_of(node), strict=True)]
    return [*[None] * held, *node.attrs["rule"].apply(inputs[count:held], filled), *[None] * closed]


def _batch_custom(node: Node, inputs: Sequence[Node], is_batched: Sequence[bool]) -> Sequence[Node]:
    count, held, rule = node.attrs["count"], node.attrs["held"], node.attrs["rule"]
    flags = [*is_batched[count:held], *[True] * count]

    def pull(residuals: Sequence[Node], cotangents: Sequence[Node]) -> Tangents:
        return batch_through(lambda *x: rule.apply(x[:-count], x[-count:]), [*residuals, *cotangents], flags)

    # A shared argument is repeated, so that its cotangent is summed over the examples.
    operands = all_batched(inputs, is_batched, batch_size(inputs, is_batched))
    operands[count:held] = inputs[count:held]
    return CUSTOM_VJP.all(*operands, **node.attrs | {"rule": CustomRule(pull)})


def _first(x: Node, axes: int) -> Node:
    """`x` at index 0 along its leading axes."""
    for axis in range(axes):
        x = x.slice(axis, 0, 1)
    return x.reshape(x.shape[axes:])


def _pull_checkpoint(node: Node, inputs: Sequence[Node], cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    held = node.attrs["held"]
    # The compiler moves kernels as early as their inputs allow, so the recomputation is made to read a cotangent.
    samples = [_first(x, x.ndim) for x in cotangents if x is not None and x.size]
    arrived = [sample.equals(sample) for sample in samples[:1]]
    values = [
        BARRIER(x, *arrived) if waits else BARRIER(x)
        for x, waits in zip(inputs[held:], node.attrs["waits"], strict=True)
    ]
    return [*[None] * held, *reverse.pull_through(node.attrs["rule"].apply, values, cotangents, wanted[held:])]


def _push_checkpoint(node: Node, inputs: Sequence[Node], tangents: Tangents) -> Tangents:
    held = node.attrs["held"]
    return forward.push_through(node.attrs["rule"].apply, inputs[held:], tangents[held:])


def _batch_checkpoint(node: Node, inputs: Sequence[Node], is_batched: Sequence[bool]) -> Sequence[Node]:
    held, rule = node.attrs["held"], node.attrs["rule"]
    results = all_batched(inputs[:held], is_batched, batch_size(inputs, is_batched))
    batched_rule = CustomRule(lambda *values: batch_through(rule.apply, values, is_batched[held:]))
    return CHECKPOINT.all(*results, *inputs[held:], **node.attrs | {"rule": batched_rule})


def _batch_barrier(node: Node, inputs: Sequence[Node], is_batched: Sequence[bool]) -> Sequence[Node]:
    count = batch_size(inputs, is_batched)
    after = [_first(x, x.ndim) for x in inputs[1:] if x.size]
    return all_batched([BARRIER(inputs[0], *after)], is_batched, count)


reverse.RULES.update({CUSTOM_VJP: _pull_custom, CHECKPOINT: _pull_checkpoint})
forward.RULES.update({CUSTOM_VJP: forward.transposed, CHECKPOINT: _push_checkpoint})
batching.RULES.update({CUSTOM_VJP: _batch_custom, CHECKPOINT: _batch_checkpoint, BARRIER: _batch_barrier})
