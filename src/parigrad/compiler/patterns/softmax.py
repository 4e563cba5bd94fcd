"""Softmax and log-softmax, from `exp(x - max(x))`.

Without the maximum they stay as written, since they then overflow to NaN where the fused ops do not.
"""

from functools import partial

from parigrad.compiler.patterns.matcher import (
    Match,
    Matcher,
    Rows,
    are_same,
    either_order,
    holds,
    in_written_precision,
    is_free_cast,
    operands,
    unbroadcast,
    uncast,
    unshaped,
    unwidened,
)
from parigrad.graph.op import Node, Op
from parigrad.ops.elementwise import ADD, DIVIDE, EXP, LOG, MULTIPLY, STOP_GRADIENT, SUBTRACT
from parigrad.ops.reductions import MAX, SUM
from parigrad.ops.softmax import LOG_SOFTMAX, SOFTMAX


def _maximum(node: Node, x: Node) -> Node | None:
    """The maximum of `x` that the node holds. It cancels out, so it may have been kept from the derivative."""
    while (node := unshaped(node)).op is STOP_GRADIENT and node.inputs:
        node = node.inputs[0]
    if not operands(node, MAX):
        return None
    reduced = unwidened(node.inputs[0])
    is_stopped = reduced.op is STOP_GRADIENT and reduced.inputs and holds(reduced.inputs[0], x)
    return node if is_stopped or holds(reduced, x) else None


def _is_stopped(node: Node, x: Node) -> bool:
    """Whether a node that holds the maximum of `x` keeps it from the derivative."""
    return (node := unshaped(node)).op is STOP_GRADIENT or not holds(node.inputs[0], x)


def _sum_of(matcher: Matcher, node: Node) -> Node | None:
    for user in matcher.users[node]:
        if total := _sum_of(matcher, user) if is_free_cast(user) else operands(user, SUM) and user:
            return total
    return None


def _op_of(matcher: Matcher, root: Node, x: Node, exp: Node, total: Node, rows: Rows) -> Op | None:
    def is_inverse(node: Node | None) -> bool:
        pair = operands(node, DIVIDE) if node else ()
        return bool(pair) and unshaped(pair[1]) is total and matcher.number(pair[0]) == 1

    def is_log(node: Node | None) -> bool:
        return node is not None and any(unshaped(inner) is total for inner in operands(unshaped(node), LOG))

    def is_shift(node: Node) -> bool:
        """The maximum cancels out of a derivative only if both of its uses are stopped, or neither is."""
        subtracted = unbroadcast(uncast(operands(exp.inputs[0], SUBTRACT)[1]))[0]
        is_maximum = (peak := _maximum(node, x)) is not None and peak.attrs["axes"] == rows.axes
        return is_maximum and _is_stopped(node, x) == _is_stopped(subtracted, x)

    if (pair := operands(root, DIVIDE)) and are_same(uncast(pair[0]), exp) and rows.statistic(pair[1]) is total:
        return SOFTMAX
    if any(are_same(uncast(a), exp) and is_inverse(rows.statistic(b)) for a, b in either_order(root, MULTIPLY)):
        return SOFTMAX
    if (pair := operands(root, SUBTRACT)) and (row := rows.statistic(pair[1])) is not None:
        if is_log(row) and are_same(uncast(pair[0]), uncast(exp.inputs[0])):
            return LOG_SOFTMAX
        if holds(pair[0], x) and any(is_log(log) and is_shift(peak) for log, peak in either_order(row, ADD)):
            return LOG_SOFTMAX
    return None


def match_softmax(matcher: Matcher, exp: Node) -> Match | None:
    if not operands(exp, EXP) or not (pair := operands(exp.inputs[0], SUBTRACT)):
        return None
    x, total = unwidened(pair[0]), _sum_of(matcher, exp)
    if total is None or (peak := _maximum(unbroadcast(uncast(pair[1]))[0], x)) is None:
        return None
    rows = Rows(x.shape, total.attrs["axes"])
    if peak.attrs["axes"] != rows.axes or rows.statistic(pair[1]) is None or not rows.can_be_fused:
        return None
    for root in matcher.roots_after(total):
        if (op := _op_of(matcher, root, x, exp, total, rows)) is not None and matcher.only_feeds(exp, root):
            fused = rows.apply(partial(op, as_written=True), in_written_precision(x, exp, root))
            return Match(root, fused.astype(root.dtype))
    return None
