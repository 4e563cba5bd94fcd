"""Cross-entropy of logits and class numbers."""

from collections.abc import Sequence

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, int32, int64
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, define_lowered_op
from parigrad.graph.samples import integers, sample, values
from parigrad.graph.schema import check_dtype, check_type, misfit
from parigrad.ops.batch_rules import folding_examples
from parigrad.ops.elementwise import CHAIN, EXP, LOG, STOP_GRADIENT, WHERE
from parigrad.ops.indexing import take_along_axis
from parigrad.ops.layers import define_layer, row_statistic
from parigrad.ops.softmax import row_shift
from parigrad.ops.sources import positions


def _cross_entropy(logits: Node, target: Node) -> tuple[Node, Node, Node]:
    wide = logits.wide()
    shift = row_shift(wide)
    logsumexp = LOG(EXP(wide - shift).sum(-1, keepdims=True))
    # The shift and the log stay apart: their sum would round away the loss when logits are large.
    return logsumexp - (take_along_axis(wide, target, 1) - shift), shift, logsumexp


def _is_target(logits: Node, target: Node) -> Node:
    return positions(logits.shape, 1, logits.device, int32).equals(target.astype(int32))


def _cross_entropy_backward(logits: Node, target: Node, shift: Node, logsumexp: Node, soft: Node, hard: Node) -> Node:
    chosen = _is_target(logits, target)
    spread = CHAIN(soft, EXP(logits.wide() - shift - logsumexp))
    return WHERE(chosen, spread - hard, spread).astype(logits.dtype)


def _cross_entropy_both_ways(logits: Node, target: Node, soft: Node, hard: Node) -> tuple[Node, ...]:
    _, shift, logsumexp = _cross_entropy(logits, target)
    gradient = _cross_entropy_backward(logits, target, shift, logsumexp, soft, hard)
    # A sum finds the target's logit, since a gather would keep the gradient from taking the logits' place.
    picked = WHERE(_is_target(logits, target), logits.wide() - shift, 0).sum(-1, keepdims=True)
    return logsumexp - picked, shift, logsumexp, gradient


def _cross_entropy_vjp(
    grads: Sequence[Node | None], outs: Sequence[Node], logits: Node, target: Node
) -> tuple[Node, None]:
    hard = outs[0].filled(0) if grads[0] is None else grads[0]
    soft = hard if grads[2] is None else hard + grads[2]
    return CROSS_ENTROPY_BACKWARD(logits, target, STOP_GRADIENT(outs[1]), outs[2], soft, hard), None


def _cross_entropy_reference(logits: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, ...]:
    shift = logits.max(-1, keepdims=True)
    logsumexp = np.log(np.exp(shifted := logits - shift).sum(-1, keepdims=True))
    return logsumexp - np.take_along_axis(shifted, target, 1), shift, logsumexp


def _row_type(logits: Node, target: Node, *columns: Node) -> tuple[Shape, DType]:
    """That of the loss, and of each of the `columns`."""
    check_dtype("cross_entropy", logits.dtype, FLOATS)
    if logits.ndim != 2:
        raise misfit("cross_entropy", (logits, target), "logits [N, C] and target [N, 1]")
    column = row_statistic(logits)
    check_type("cross_entropy", "target", target, column[0], int64)
    for each in columns:
        check_type("cross_entropy", "each statistic and cotangent", each, *column)
    return column


def _backward_type(logits: Node, *others: Node) -> tuple[Shape, DType]:
    _row_type(logits, *others)
    return logits.shape, logits.dtype


# `soft` is the cotangent that spreads over the classes, and `hard` the one that goes to the target.
CROSS_ENTROPY_BACKWARD = define_layer(
    "cross_entropy_backward",
    _cross_entropy_backward,
    _backward_type,
    operands="logits target shift logsumexp soft hard",
    batch=folding_examples("cross_entropy_backward"),
    allows_fast_math=True,
)
# Logits [N, C] and valid targets [N, 1] give each row's loss, then two statistics for the derivative, all [N, 1].
# Derivatives take the first of these, the shift, for a constant.
CROSS_ENTROPY = define_layer(
    "cross_entropy",
    _cross_entropy,
    lambda logits, target: [_row_type(logits, target)] * 3,
    operands="logits target",
    trusted_indices=lambda logits, target: {"target": logits.shape[1]},
    allows_fast_math=True,
    reference=_cross_entropy_reference,
    vjp=_cross_entropy_vjp,
    batch=folding_examples("cross_entropy"),
    samples=[
        sample(values(rows, classes, low=-bound, high=bound), integers((rows, 1), 0, classes))
        for rows, classes, bound in ((5, 37, 2), (3, 256, 90), (0, 4, 2))
    ],
)
# The results of both, which only the compiler asks for.
CROSS_ENTROPY_BOTH_WAYS = define_lowered_op(
    "cross_entropy_both_ways",
    "composite",
    lambda logits, *others: [*[_row_type(logits, *others)] * 3, logits.type],
    operands="logits target soft hard",
    allows_fast_math=True,
    decomposition=_cross_entropy_both_ways,
)
