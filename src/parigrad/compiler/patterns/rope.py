"""Rotary embedding: each pair of features `(a, b)` becomes `(a * cos - b * sin, a * sin + b * cos)`.

It is written either on the two sets of features, which are then joined, or as `x * cos + rotate_half(x) * sin`.
"""

import itertools
from typing import NamedTuple

from parigrad.compiler.patterns.extents import are_equal
from parigrad.compiler.patterns.matcher import (
    Match,
    Matcher,
    are_same,
    either_order,
    holds,
    operands,
    unbroadcast,
    uncast,
    unshaped,
    unwidened,
)
from parigrad.core.dtypes import DType, widened
from parigrad.core.shapes import Shape, replaced
from parigrad.graph.op import Node
from parigrad.library.attention.decomposition import SWAP_LENGTH_AND_HEADS
from parigrad.library.rope.op import ROPE
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import ADD, MULTIPLY, NEGATIVE, SUBTRACT
from parigrad.ops.sources import RESULT
from parigrad.ops.views import CONCAT, PERMUTE, RESHAPE, SLICE, SPLIT


class _Pairs(NamedTuple):
    x: Node  # With all the features that are turned along its last axis.
    interleaved: bool


class _TurnedTerm(NamedTuple):
    is_negated: bool
    features: Node
    table: Node


def _signed(node: Node) -> tuple[bool, Node]:
    return (True, inner[0]) if (inner := operands(node, NEGATIVE)) else (False, node)


def _cut(node: Node) -> tuple[Node, int, int, int] | None:
    """The array, start, length and step, if the node is a slice along an array's last axis."""
    while (node := unwidened(node)).op is RESHAPE and node.inputs:
        node = node.inputs[0]
    if node.op is SLICE and node.inputs and node.attrs["axis"] == node.ndim - 1:
        return unwidened(node.inputs[0]), node.attrs["start"], node.shape[-1], node.attrs["step"]
    split = node.inputs[0] if node.op is RESULT and node.inputs else node
    if split.op is SPLIT and split.inputs and split.attrs["axis"] == node.ndim - 1:
        return unwidened(split.inputs[0]), sum(split.attrs["sizes"][: node.attrs["index"]]), node.shape[-1], 1
    return None


def _pairs(a: Node, b: Node, shape: Shape) -> _Pairs | None:
    """The array of this shape in which `a` and `b` are the first and the second features of each pair."""
    first, second, count = _cut(a), _cut(b), shape[-1] // 2
    if first is None or second is None or not are_same(first[0], second[0]) or not are_equal(first[2:], second[2:]):
        return None
    (x, start, length, step), distance = first, second[1] - first[1]
    if are_equal((*x.shape, start, distance), (*shape[:-1], count, 2, 0, 1)):
        whole = x.inputs[0] if x.op is RESHAPE and x.inputs and x.inputs[0].shape == shape else x.reshape(shape)
        return _Pairs(unwidened(whole), True)
    if step not in (1, 2) or not are_equal(
        (*x.shape[:-1], length, distance), (*shape[:-1], count, (count, 1)[step - 1])
    ):
        return None
    return _Pairs(x.slice(-1, start, 2 * count), step == 2)


def _terms(node: Node) -> list[list[_TurnedTerm]]:
    """For a sum or a difference of two products, the ways to read each product."""
    pair = operands(node, ADD) or operands(node, SUBTRACT)
    terms = []
    for is_subtracted, part in zip((False, uncast(node).op is SUBTRACT), pair, strict=False):
        is_negated, product = _signed(part)
        readings = []
        for features, table in either_order(product, MULTIPLY):
            (flips, features), (base, shape) = _signed(features), unbroadcast(table)
            turns, base = _signed(base)
            readings.append(
                _TurnedTerm(is_subtracted ^ is_negated ^ flips ^ turns, features, unwidened(base).reshape(shape))
            )
        terms.append(readings)
    return terms


def _readings(node: Node) -> list[tuple[_TurnedTerm, ...]]:
    terms = _terms(node)
    return [pair for found in itertools.product(*terms) for pair in (found, found[::-1])] if terms else []


def _with_the_rest(matcher: Matcher, root: Node, turned: Node) -> tuple[Node, Node]:
    """If only the first features are turned and the others are then joined to them, that join and the whole array."""
    join = root
    if len(parts := root.inputs) != 3:  # Otherwise one concat joins both halves and the rest.
        join = next((node for node in matcher.sole_users(root) if node.op is not RESHAPE), root)
        parts = operands(join, CONCAT)
        if len(parts) != 2 or parts[0].shape != turned.shape or join is root or unshaped(parts[0]) is not root:
            return root, turned
    first, rest, width = _cut(turned), _cut(parts[-1]), turned.shape[-1]
    if first and rest and are_same(first[0], rest[0]) and first[0].dtype is join.dtype:
        wanted = (*join.shape, 0, width, 1, width, join.shape[-1] - width, 1)
        is_whole = are_equal((*first[0].shape, *first[1:], *rest[1:]), wanted)
        return (join, first[0]) if is_whole else (root, turned)
    return root, turned


def _way_back(matcher: Matcher, root: Node, dtype: DType) -> list[Node] | None:
    """The views after the root, and then its cast to this dtype. Without one, the kernel's input would be a copy."""
    if root.dtype is dtype:
        return []
    for count, node in enumerate(chain := matcher.sole_users(root), 1):
        if node.op.kind != "view":
            return chain[:count] if node.op is CAST and node.dtype is dtype else None
    return None


def _is_learned(table: Node) -> bool:
    """Its gradient would lose the rule that a zero cotangent gives zero."""
    return bool(table.tapes) or (table.op.kind == "view" and any(map(_is_learned, table.inputs)))


def _fused(matcher: Matcher, root: Node, pairs: _Pairs, tables: list[Node], backwards: bool) -> Match | None:
    """`tables` are the cosines and sines of the first features, and then those of the second."""
    root, x = _with_the_rest(matcher, root, pairs.x)
    if not are_equal([x.size], [root.size]) or (after := _way_back(matcher, root, x.dtype)) is None:
        return None
    if not 2 <= x.ndim <= 4 or not x.size or any(map(_is_learned, tables)):
        return None
    if are_same(tables[0], tables[2]) and are_same(tables[1], tables[3]):
        tables = tables[:2]
    shape, count = x.shape, pairs.x.shape[-1] // 2
    fixed = [axis for axis in range(x.ndim - 1) if all(table.shape[axis] == 1 for table in tables)]
    tables = [table if widened(table.dtype) is widened(x.dtype) else table.wide() for table in tables]
    is_transposed = x.ndim == 4 and 2 not in fixed
    if is_transposed and 1 not in fixed:
        return None
    if is_transposed and (x.op is PERMUTE or 0 not in fixed):  # Heads come first, as a view of the usual order.
        x, *tables = (node.permute(*SWAP_LENGTH_AND_HEADS) for node in (x, *tables))
    elif is_transposed:
        x, *tables = (
            node.reshape((node.shape[0] * node.shape[1], node.shape[2], 1, node.shape[3])) for node in (x, *tables)
        )
        is_transposed = False
    elif x.ndim < 4:
        heads = () if x.ndim - 2 in fixed else (1,)
        x, *tables = (y.reshape((1, 1, *y.shape[:-1], *heads, y.shape[-1])[-4:]) for y in (x, *tables))
    tables = [table.reshape(replaced(table.shape, 2)).broadcast_to((*x.shape[:2], count)) for table in tables]
    out = ROPE(x, *tables, interleaved=pairs.interleaved, backwards=backwards)
    out = out.permute(*SWAP_LENGTH_AND_HEADS) if is_transposed else out.reshape(shape)
    out = out.reshape(root.shape)
    for view in after[:-1]:
        out = view.op(out, **view.attrs)
    return Match(after[-1] if after else root, out)


def _joined_shape(concat: Node) -> tuple[Shape, bool]:
    """The shape with the features along one axis, and whether the halves were stacked, which interleaves them."""
    if len(concat.inputs) == 3:  # The last part is not turned.
        return (*concat.shape[:-1], 2 * concat.inputs[0].shape[-1]), False
    is_stack = (
        concat.ndim > 2 and concat.inputs[0].shape[-1] == 1 and all(x.op is RESHAPE or _cut(x) for x in concat.inputs)
    )
    return ((*concat.shape[:-2], 2 * concat.shape[-2]) if is_stack else concat.shape), is_stack


def _on_halves(matcher: Matcher, concat: Node) -> Match | None:
    shape, is_stack = _joined_shape(concat)
    half, parts = (*shape[:-1], shape[-1] // 2), [unshaped(part) for part in concat.inputs[:2]]
    if any(part.shape != half for part in parts):
        return None
    for (a_cos, b_sin), (a_sin, b_cos) in itertools.product(*map(_readings, parts)):
        if a_cos.is_negated or b_cos.is_negated or a_sin.is_negated == b_sin.is_negated:
            continue
        pairs, again = _pairs(a_cos.features, b_sin.features, shape), _pairs(a_sin.features, b_cos.features, shape)
        if pairs and again and pairs.interleaved == again.interleaved == is_stack and are_same(pairs.x, again.x):
            return _fused(
                matcher, concat, pairs, [a_cos.table, b_sin.table, b_cos.table, a_sin.table], a_sin.is_negated
            )
    return None


def _on_rotated(matcher: Matcher, concat: Node) -> Match | None:
    shape, is_stack = _joined_shape(concat)
    (minus_b, b), (minus_a, a) = (
        _signed(part.inputs[0] if part.op is RESHAPE and part.inputs else part) for part in concat.inputs
    )
    pairs, count = _pairs(a, b, shape), shape[-1] // 2
    if pairs is None or pairs.interleaved != is_stack or minus_a == minus_b:
        return None

    def half(table: Node, second: bool) -> Node:
        if table.shape[-1] == 1:
            return table
        return table.slice(-1, int(second), count, 2) if is_stack else table.slice(-1, second * count, count)

    for root in matcher.roots_after(concat):
        for own, rotated in _readings(root) if root.shape == shape else ():
            if unshaped(rotated.features) is concat and not own.is_negated and holds(own.features, pairs.x):
                tables = [half(term.table, second) for second in (False, True) for term in (own, rotated)]
                if (match := _fused(matcher, root, pairs, tables, minus_a ^ rotated.is_negated)) is not None:
                    return match
    return None


def match_rope(matcher: Matcher, concat: Node) -> Match | None:
    if not operands(concat, CONCAT):
        return None
    are_private = all(matcher.only_feeds(unshaped(part), concat) for part in concat.inputs[:2])
    match = _on_halves(matcher, concat) if are_private else None
    return match or (_on_rotated(matcher, concat) if len(concat.inputs) == 2 else None)
