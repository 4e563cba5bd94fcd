"""Choosing the next token."""

import math
import numbers

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_float
from parigrad.arrays.random import categorical, split
from parigrad.arrays.reductions import argmax
from parigrad.core.dtypes import FLOATS
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import as_integer, ceil_div
from parigrad.graph.op import Node
from parigrad.graph.schema import check_dtype
from parigrad.library.cumulative.op import cumulative
from parigrad.library.sort.op import top_positions
from parigrad.ops import views
from parigrad.ops.elementwise import EXP, LOG, STOP_GRADIENT, WHERE
from parigrad.ops.indexing import TAKE, take_along_axis
from parigrad.ops.sources import iota

_LONG_ROW, _CHUNK = 4096, 256


def _tempered(logits: Node, best: Node, temperature: float) -> Node:
    """The best becomes 0 before the division, which therefore cannot overflow upwards, however cold it is."""
    scores = WHERE(logits.equals(-math.inf), logits, (logits - best) / temperature)  # It may round to an infinity.
    return WHERE(logits.equals(best), 0, scores)


def _nucleus(scores: Node, top_p: float) -> Node:
    """Of scores in falling order, keeps the fewest whose probabilities reach `top_p`."""
    weights = EXP(scores)
    before = cumulative(weights, "sum", -1, exclusive=True)
    return WHERE(before.equals(0) | (before < weights.sum(-1, keepdims=True) * top_p), scores, -math.inf)


def _drawn(scores: Node, key: Array | None) -> Node:
    """A place in each row, whose best score is 0.

    Noise costs far more than an exponential, so a long row draws a chunk by its total weight, and then a place in it.
    """
    *batch, length = scores.shape
    if length <= _LONG_ROW:
        return categorical(Array(scores), key=key)._value
    rows, count = math.prod(batch), ceil_div(length, _CHUNK)
    first, second = (None, None) if key is None else split(key)
    chunks = views.pad(scores, len(batch), 0, -length % _CHUNK, -math.inf).reshape((rows * count, _CHUNK))
    chunk = categorical(Array(LOG(EXP(chunks).sum(-1)).reshape((rows, count))), key=first)._value
    members = TAKE(chunks, iota(rows, scores.device) * count + chunk, axis=0)
    return (chunk * _CHUNK + categorical(Array(members), key=second)._value).reshape(tuple(batch))


def sample(
    logits: Array, *, temperature: float = 1, top_k: int = 0, top_p: float = 1, key: Array | None = None
) -> Array:
    """An int64 token for each row of `logits` [..., vocabulary], drawn from `softmax(logits / temperature)`.

    Only the `top_k` best are eligible (0 for all), and of those the fewest whose total probability reaches `top_p`.
    Ties go to the lower token. The best is always eligible, and a temperature of 0 picks it without drawing.
    """
    scores, top_k = STOP_GRADIENT(as_float(logits)).wide(), as_integer(top_k, "sample: top_k")
    check_dtype("sample", scores.dtype, FLOATS)
    if not scores.ndim or not scores.shape[-1]:
        raise ShapeError(f"sample: logits of shape {scores.shape} have no tokens. They must be [..., vocabulary].")
    if not (isinstance(temperature, numbers.Real) and 0 <= temperature < math.inf):
        raise ArgumentError(f"sample: temperature must be a finite number, 0 or more, not {temperature!r:.60}.")
    if not (isinstance(top_p, numbers.Real) and 0 <= top_p <= 1):
        raise ArgumentError(f"sample: top_p must be a number from 0 to 1, not {top_p!r:.60}. Use 1 for no limit.")
    if top_k < 0:
        raise ArgumentError(f"sample: top_k cannot be {top_k}. Use a count of tokens, or 0 for no limit.")
    if temperature == 0:
        return argmax(Array(scores), -1)
    last, vocabulary = scores.ndim - 1, scores.shape[-1]
    count = min(top_k or vocabulary, vocabulary)
    if count == vocabulary and top_p == 1:
        return Array(_drawn(_tempered(scores, scores.max(-1, keepdims=True), float(temperature)), key))
    tokens = top_positions(scores, count)
    scores = take_along_axis(scores, tokens, last)
    scores = _tempered(scores, scores.slice(-1, 0, 1), float(temperature))
    rank = _drawn(scores if top_p == 1 else _nucleus(scores, float(top_p)), key)
    return Array(take_along_axis(tokens, rank.reshape((*rank.shape, 1)), last).reshape(rank.shape))
