"""Reads the subscripts of `einsum`, and chooses the order in which its operands are contracted."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import Shape, as_integer

# A name for each axis. Those under an ellipsis count back from -1, so that they line up as in broadcasting.
Labels: TypeAlias = tuple[int, ...]
# An operand's number, or the two orders whose results are multiplied.
Order: TypeAlias = "int | tuple[Order, Order]"

_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_MAX_SEARCHED = 8  # The search for the best order takes 3**operands steps.


def _term(text: str) -> list[Any]:
    term: list[Any] = []
    for number, part in enumerate(text.split("...")):
        if stray := [letter for letter in part if letter not in _LETTERS]:
            raise ArgumentError(f"einsum: {stray[0]!r} in {text!r} is no subscript. Use letters and '...'.")
        term += [...] * (number > 0) + [_LETTERS.index(letter) for letter in part]
    return term


def _sublist(items: Any) -> list[Any]:
    if not isinstance(items, list | tuple | range):
        raise ArgumentError("einsum: start with a string of subscripts, or follow each operand with a list of axes.")
    term = [item if item is ... else as_integer(item, "a subscript of einsum") for item in items]
    if any(item is not ... and item < 0 for item in term):
        raise ArgumentError(f"einsum: {items} has a negative subscript. Use integers from 0 up.")
    return term


def split_arguments(arguments: Sequence[Any]) -> tuple[Sequence[Any], list[list[Any]], list[Any] | None]:
    """The operands, their subscripts and the output's, from either of NumPy's two forms."""
    if len(arguments) < 2:
        raise ArgumentError("einsum: give subscripts and at least one operand, as in einsum('ij->i', x).")
    if not isinstance(arguments[0], str):
        end = len(arguments) // 2 * 2
        output = _sublist(arguments[end]) if arguments[end:] else None
        return arguments[:end:2], [*map(_sublist, arguments[1:end:2])], output
    inputs, arrow, last = arguments[0].replace(" ", "").partition("->")
    terms = [*map(_term, inputs.split(","))]
    if len(terms) != len(arguments) - 1:
        raise ArgumentError(
            f"einsum: {arguments[0]!r} names {len(terms)} operands, not {len(arguments) - 1}. Give one term for each."
        )
    return arguments[1:], terms, _term(last) if arrow else None


def _name(label: int) -> str:
    return "'...'" if label < 0 else repr(_LETTERS[label]) if label < len(_LETTERS) else str(label)


def _expanded(term: list[Any], unnamed: int) -> Labels:
    if term.count(...) > 1:
        raise ArgumentError("einsum: a term has more than one '...'. Name the other axes with letters.")
    return tuple(label for item in term for label in (range(-unnamed, 0) if item is ... else [item]))


def _operand_labels(number: int, term: list[Any], shape: Shape) -> Labels:
    labels = _expanded(term, len(shape) - len(term) + 1)
    if len(labels) != len(shape):
        raise ShapeError(
            f"einsum: operand {number} has shape {shape}, but {len(labels)} subscripts. Give one an axis, or use '...'."
        )
    if len(set(zip(labels, shape, strict=True))) > len(set(labels)):
        raise ShapeError(
            f"einsum: operand {number} of shape {shape} repeats a subscript. Make those axes equally long."
        )
    return labels


def resolve(
    terms: list[list[Any]], output: list[Any] | None, shapes: Sequence[Shape]
) -> tuple[list[Labels], Labels, dict[int, int]]:
    """The labels of each operand and of the result, and each label's extent."""
    inputs = [_operand_labels(number, term, shapes[number]) for number, term in enumerate(terms)]
    every = [label for labels in inputs for label in labels]
    extents: dict[int, int] = {}
    for label, extent in zip(every, itertools.chain(*shapes), strict=True):
        if extents.get(label, 1) == 1:
            extents[label] = extent
        elif extent not in (1, extents[label]):
            raise ShapeError(
                f"einsum: subscript {_name(label)} has extents {extents[label]} and {extent}. Make them equal, or 1."
            )
    unnamed = sum(label < 0 for label in extents)
    if output is None:
        output = [..., *sorted(label for label in extents if label >= 0 and every.count(label) == 1)]
    if unnamed and ... not in output:
        raise ArgumentError("einsum: the operands have axes under '...', and the output has none. Add '...' to it.")
    result = _expanded(output, unnamed)
    for label in result:
        if label not in extents or result.count(label) > 1:
            raise ArgumentError(f"einsum: the output has {_name(label)}. Use each once, and only those of operands.")
    return inputs, result, extents


@functools.lru_cache(maxsize=512)
def contraction_order(inputs: tuple[Labels, ...], output: Labels, extents: tuple[tuple[int, int], ...]) -> Order:
    """The order with the fewest multiplications; among many operands, the steps that shrink most come first."""
    extent_of = dict(extents)
    groups: dict[frozenset[int], Order] = {frozenset([number]): number for number in range(len(inputs))}

    @functools.cache
    def live(group: frozenset[int]) -> frozenset[int]:
        """The labels that are left once these operands have been contracted."""
        outside = set(output).union(*(labels for number, labels in enumerate(inputs) if number not in group))
        return frozenset(label for number in group for label in inputs[number] if label in outside)

    def size(labels: frozenset[int]) -> int:
        return math.prod(extent_of[label] for label in labels)

    @functools.cache
    def growth(pair: tuple[frozenset[int], frozenset[int]]) -> tuple[bool, int, int]:
        a, b = pair
        return live(a).isdisjoint(live(b)), size(live(a | b)) - size(live(a)) - size(live(b)), size(live(a) | live(b))

    @functools.cache
    def best(parts: tuple[frozenset[int], ...]) -> tuple[int, Order]:
        if len(parts) == 1:
            return 0, groups[parts[0]]
        choices = []
        for count in range(1, len(parts)):
            for right in itertools.combinations(parts[1:], count):
                left = tuple(part for part in parts if part not in right)
                (left_cost, left_order), (right_cost, right_order) = best(left), best(right)
                step = size(live(frozenset().union(*left)) | live(frozenset().union(*right)))
                choices.append((left_cost + right_cost + step, (left_order, right_order)))
        return min(choices, key=lambda choice: choice[0])

    while len(groups) > _MAX_SEARCHED:
        a, b = min(itertools.combinations(groups, 2), key=growth)
        groups[a | b] = groups.pop(a), groups.pop(b)
    return best(tuple(groups))[1]
