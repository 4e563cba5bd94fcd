"""How the device picks each token: a penalty on repeats, limits on the eligible tokens, and the draw."""

import math
import numbers
from typing import Any, NamedTuple

from parigrad.arrays.array import Array
from parigrad.arrays.elementwise import abs, exp, minimum, where
from parigrad.arrays.indexing import take_along_axis
from parigrad.arrays.sorting import topk
from parigrad.core.dtypes import widened
from parigrad.core.errors import ArgumentError
from parigrad.core.shapes import as_integer
from parigrad.nn import functional as F
from parigrad.nn.functional._sampling import _nucleus, _tempered


class Sampling(NamedTuple):
    """The limits apply in this order, each to the tokens that those before it have left."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    typical_p: float = 1
    epsilon_cutoff: float = 0
    eta_cutoff: float = 0
    repetition_penalty: float = 1


def checked(name: str, value: Any) -> float:
    """A value for that field of `Sampling`."""
    if name == "top_k":
        if (value := as_integer(value, "top_k")) < 0:
            raise ArgumentError(f"top_k cannot be {value}. Use a count of tokens, or 0 for no limit.")
        return value
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if name == "temperature":
        is_valid, cure = 0 <= number < math.inf, "a finite number, or 0 for the best token"
    elif name == "repetition_penalty":
        is_valid, cure = 0 < number < math.inf, "a finite number above 0, where 1 is no penalty"
    else:
        is_valid, cure = 0 <= number <= 1, f"a number from 0 to 1, where {Sampling._field_defaults[name]} is no limit"
    if not is_valid:
        raise ArgumentError(f"{name} cannot be {value!r:.60}. Use {cure}.")
    return number


def choose(logits: Array, sampling: Sampling, seen: Array, key: Array | None) -> Array:
    """A token for each row. `seen` marks the tokens that the row's text already has."""
    temperature, top_k, top_p, *other_limits, penalty = sampling
    if penalty != 1:
        logits = logits.astype(widened(logits.dtype))
        logits = where(seen, where(logits < 0, logits * penalty, logits / penalty), logits)
    if not temperature or tuple(other_limits) == Sampling()[3:-1]:
        return F.sample(logits, temperature=temperature, top_k=int(top_k), top_p=top_p, key=key)
    scores, tokens = eligible(logits, sampling)
    place = F.sample(scores, key=key)
    return place if tokens is None else take_along_axis(tokens, place[:, None])[:, 0]


def eligible(logits: Array, sampling: Sampling) -> tuple[Array, Array | None]:
    """Tempered scores, which are -inf outside the limits; and their tokens, if they had to be sorted."""
    scores, tokens, vocabulary = logits.astype(widened(logits.dtype)), None, logits.shape[-1]
    if sampling.top_k or sampling.top_p < 1:
        scores, tokens = topk(scores, min(sampling.top_k or vocabulary, vocabulary))
    tempered = _tempered(scores._value, _best(scores)._value, sampling.temperature)
    scores = Array(_nucleus(tempered, sampling.top_p) if sampling.top_p < 1 else tempered)
    if sampling.min_p:
        scores = where(scores < math.log(sampling.min_p), -math.inf, scores)
    if sampling.typical_p < 1:
        scores = _typical(scores, sampling.typical_p)
    if sampling.epsilon_cutoff:
        scores = _at_least(scores, math.log(sampling.epsilon_cutoff))
    if sampling.eta_cutoff:
        floor = math.log(sampling.eta_cutoff)
        scores = _at_least(scores, minimum(floor / 2 - _entropy(F.log_softmax(scores, -1)), floor))
    return scores, tokens


def _best(scores: Array) -> Array:
    return scores.max(-1, keepdims=True)


def _entropy(log_probabilities: Array) -> Array:
    terms = where(log_probabilities == -math.inf, 0, exp(log_probabilities) * log_probabilities)
    return -terms.sum(-1, keepdims=True)


def _at_least(scores: Array, log_probability: Array | float) -> Array:
    return where((F.log_softmax(scores, -1) < log_probability) & (scores < _best(scores)), -math.inf, scores)


def _typical(scores: Array, share: float) -> Array:
    """Keeps the fewest tokens whose probabilities reach `share`, from those whose surprise is nearest the entropy."""
    log_probabilities = F.log_softmax(scores, -1)
    closeness = -abs(log_probabilities + _entropy(log_probabilities))
    ranked, order = topk(closeness, scores.shape[-1])
    kept = Array(_nucleus(take_along_axis(log_probabilities, order)._value, share)) > -math.inf
    return where(closeness < where(kept, ranked, math.inf).min(-1, keepdims=True), -math.inf, scores)
