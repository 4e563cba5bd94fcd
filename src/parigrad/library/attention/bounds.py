"""References for attention, its derivative and decoding, with the roundings that their templates may make."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.bounds.bounded import (
    Bounded,
    ErrorModel,
    joined,
    rounded,
    undecided_unless_finite,
    underflow,
    unit,
)
from parigrad.bounds.elementwise import apply
from parigrad.bounds.references import reference_of
from parigrad.bounds.sums import product, reduced, tensor_core_depth
from parigrad.core.dtypes import HALF_FLOATS, bool_, float32
from parigrad.graph.op import named_operands
from parigrad.ir.specs import Call
from parigrad.library.attention.decomposition import number_names, survivor_scale, survivors
from parigrad.library.attention.op import visible_keys

_MIN_WEIGHT = 1e-37  # The templates' exponentials give zero below it.
_SHORTEST_TILE = 16  # After each tile of keys, the weights so far are rescaled.
_MAX_SCORES = 1 << 16  # At once, so that they stay in a cache.


def _transposed(x: Bounded) -> Bounded:
    return x.moved(lambda values: values.swapaxes(-1, -2))


class _HeadGroup:
    """Some key heads of one example as [groups, 1, keys, width], and their queries as [groups, sharing, ...]."""

    def __init__(self, call: Call, model: ErrorModel, operands: Sequence[Bounded], example: int, groups: slice) -> None:
        self.call, self.model, self._at = call, model, (example, groups)
        self.dtype, self._groups = call.operands[0].dtype, call.operands[1].shape[2]
        self.on_tensor_cores = model.gpu is not None and model.gpu.has_tensor_cores and self.dtype in HALF_FLOATS
        given = named_operands(call, operands)
        names = number_names(dict(call.attrs))
        values = map(call.attr, names) if given.numbers is None else given.numbers.value[example]
        self.numbers = dict(zip(names, map(float, values), strict=True))
        self.mask, self.keep = (None if x is None else self.heads_first(x) for x in (given.mask, given.keep))
        deciding = given.query_seeds, given.key_seeds, given.dropout_mask
        of_queries, of_keys, stored = (None if x is None else self.heads_first(x).value for x in deciding)
        self._survivors = survivors(of_queries, of_keys, stored, call.attr("dropout"))
        self._survivor_scale = survivor_scale(call.attr("dropout"), self.numbers.get("dropout_scale"))
        self.keys = call.operands[1].shape[1]
        self.length = self.keys if given.kv_length is None else int(given.kv_length.value[example].clip(0, self.keys))
        self.q, k, v = map(self.by_head, (given.q, given.k, given.v))
        is_read = (np.arange(self.keys) < self.length)[:, None]
        self.k, self.v = (x.moved(lambda values: np.where(is_read, values, 0)) for x in (k, v))

    def heads_first(self, x: Bounded) -> Bounded:
        example, groups = self._at
        return x.moved(lambda values: values[example].reshape(self._groups, -1, *values.shape[2:])[groups])

    def by_head(self, x: Bounded) -> Bounded:
        return self.heads_first(x.moved(lambda values: values.swapaxes(1, 2)))

    def op(self, name: str, *operands: Bounded | float) -> Bounded:
        return apply(name, [x if isinstance(x, Bounded) else self._number(x) for x in operands], float32, self.model)

    def _number(self, value: float) -> Bounded:
        """It is rounded, alone or as a part of another constant."""
        return rounded(Bounded(np.array([value])), float32, self.model)

    def product(self, a: Bounded, b: Bounded) -> Bounded:
        depth = a.value.shape[-1]
        return product(a, b, float32, self.model, tensor_core_depth(depth) if self.on_tensor_cores else depth)

    def in_low_precision(self, x: Bounded) -> Bounded:
        """Tensor cores take both operands in the low-precision dtype."""
        if not (self.on_tensor_cores and self.model.has_bounds):
            return x
        size = np.abs(x.value) + x.slack
        return x.loosened(size * unit(self.dtype) + (size > 0) * underflow(self.dtype, self.model))

    def scores(self) -> tuple[Bounded, np.ndarray, Bounded | None]:
        """The scores, which of them count, and the soft cap's tanh."""
        call, bent = self.call, None
        scores = self.op("multiply", self.product(self.q, _transposed(self.k)), self.numbers["scale"])
        if (cap := self.numbers.get("softcap")) is not None:
            bent = self.op("tanh", self.op("divide", scores, cap))
            scores = self.op("multiply", bent, cap)
        places = np.arange(self.q.value.shape[2]) // call.attr("packed_heads", 1)
        is_seen = visible_keys(places, self.keys, self.length, call.attr("causal"), call.attr("window"))
        if call.attr("as_written"):
            return *self._with_fill(scores, is_seen), bent
        if self.mask is not None and self.mask.value.dtype is bool_:
            is_seen = is_seen & self.mask.value
        elif self.mask is not None:
            is_open = self.mask.value != -np.inf
            is_seen = is_seen & (is_open | ~np.isfinite(scores.value))
            scores = self.op("add", scores, self.mask.moved(lambda values: np.where(is_open, values, 0)))
        return scores, is_seen, bent

    def _with_fill(self, scores: Bounded, is_earlier: np.ndarray) -> tuple[Bounded, np.ndarray]:
        """Hidden keys take part too, with a score of `fill` or with that added."""
        fill, adds_fill = self.numbers.get("fill", -np.inf), self.call.attr("adds_fill")
        self.is_kept, added = np.array(True) if adds_fill else is_earlier, []
        for mask in (x.value for x in (self.mask, self.keep) if x is not None):
            if mask.dtype is bool_:
                self.is_kept = self.is_kept & mask
            else:
                added.append(mask)
        if adds_fill:
            added.append(np.where(is_earlier, 0, fill))

        def filled(x: Bounded) -> Bounded:
            return self._chosen(self.is_kept, x, fill)

        def with_terms(x: Bounded) -> Bounded:
            for term in added:
                finite = self.op(
                    "add", self._chosen(x.value != -np.inf, x, 0), Bounded(np.where(term == -np.inf, 0, term))
                )
                x = Bounded(x.value + term, finite.radius)
            return x

        scores = with_terms(filled(scores)) if self.call.attr("adds_mask_last") else filled(with_terms(scores))
        is_seen = scores.value != -np.inf
        return self._chosen(is_seen, scores, 0), is_seen

    def _chosen(self, condition: np.ndarray, x: Bounded, other: float) -> Bounded:
        radius = np.where(condition, x.slack, 0) if self.model.has_bounds else None
        return Bounded(np.where(condition, x.value, other), radius)

    def surviving(self, x: Bounded) -> Bounded:
        """With zeros where dropout takes a weight."""
        return x if self._survivors is None else self._chosen(self._survivors, x, 0)

    def rescaled(self, x: Bounded) -> Bounded:
        return x if self._survivors is None else self.op("multiply", x, self._survivor_scale)

    def weights(self, scores: Bounded, is_seen: np.ndarray, shift: np.ndarray) -> Bounded:
        """exp(scores - shift). The error of a shift that all of a row share would cancel, so it has none."""
        exponent = np.where(is_seen, scores.value - shift, -np.inf)
        weights = np.exp(exponent)
        if not self.model.has_bounds:
            return Bounded(weights)
        units = 3 * (np.abs(scores.value) + np.abs(shift)) + (8 + 6 * self.keys / _SHORTEST_TILE)
        highest = np.exp(exponent + (scores.slack + units * unit(float32)))
        return Bounded(weights, np.where(is_seen, highest - weights + _MIN_WEIGHT, 0))


def _forward(group: _HeadGroup, empty_log: float) -> list[Bounded]:
    scores, is_seen, _ = group.scores()
    peak = np.where(is_seen, scores.value, -np.inf).max(-1, keepdims=True)
    is_empty = (peak == -np.inf) & (not group.call.attr("as_written") or empty_log == -np.inf)
    peak = np.where(is_empty, 0, peak)
    weights = group.weights(scores, is_seen, peak)
    total = reduced("sum", weights, -1, float32, group.model)
    total = Bounded(np.where(is_empty, 1, total.value), total.radius)
    out = group.product(group.in_low_precision(group.surviving(weights)), group.v)
    out = group.op("multiply", out, group.rescaled(group.op("divide", 1.0, total)))
    logs = group.op("log", total)
    if not group.call.attr("keeps_row_max"):
        statistics = [group.op("add", group.op("multiply", Bounded(peak), 1.0), logs)]
    elif group.model.has_bounds:  # Both may be off by as much as any score that could be the maximum.
        highest = np.where(is_seen, scores.value + scores.slack, -np.inf).max(-1, keepdims=True)
        error = np.where(is_empty, 0, highest - peak)
        statistics = [logs.loosened(error), Bounded(peak, error)]
    else:
        statistics = [logs, Bounded(peak)]
    return [out, *(Bounded(np.where(is_empty, empty_log, x.value), x.radius) for x in statistics)]


def _slopes(group: _HeadGroup, given: Any) -> tuple[Bounded, Bounded, Bounded | None]:
    """The weights, the gradient of the masked scores, and the soft cap's tanh."""
    (scores, is_seen, bent), row_max = group.scores(), given.row_max
    if row_max is not None:
        scores = group.op("subtract", scores, group.heads_first(row_max.moved(lambda values: values[..., None])))
        scores = Bounded(np.minimum(scores.value, 0), scores.radius)
    grad = group.by_head(given.grad)
    logs, delta = (group.heads_first(x.moved(lambda values: values[..., None])) for x in (given.logsumexp, given.delta))
    weights = group.weights(scores, is_seen, logs.value)
    for_weights = group.rescaled(group.surviving(group.product(grad, _transposed(group.v))))
    return weights, group.op("multiply", weights, group.op("subtract", for_weights, delta)), bent


def _unless_filled(group: _HeadGroup, slopes: Bounded) -> Bounded:
    has_fill = group.call.attr("fill") is not None
    return slopes.moved(lambda values: np.where(group.is_kept, values, 0)) if has_fill else slopes


def _backward(group: _HeadGroup, given: Any) -> list[Bounded]:
    weights, slopes, bent = _slopes(group, given)
    slopes, grad = _unless_filled(group, slopes), group.by_head(given.grad)
    if bent is not None:
        slopes = group.op("multiply", slopes, group.op("subtract", 1.0, group.op("multiply", bent, bent)))
    slopes, scale = group.in_low_precision(slopes), group.numbers["scale"]

    def over_queries(left: Bounded, right: Bounded) -> Bounded:
        left, right = (x.moved(lambda v: v.reshape(len(v), 1, -1, v.shape[-1])) for x in (left, right))
        return group.product(_transposed(left), right)

    return [
        group.op("multiply", group.product(slopes, group.k), scale),
        group.op("multiply", over_queries(slopes, group.q), scale),
        group.rescaled(over_queries(group.in_low_precision(group.surviving(weights)), grad)),
    ]


def _by_groups(
    call: Call, model: ErrorModel, operands: Sequence[Bounded], f: Callable[[_HeadGroup], list[Bounded]]
) -> list[Bounded]:
    """Each result as [batch, heads, length, width]."""
    (batch, queries, heads, _), (_, keys, groups, _) = (x.shape for x in call.operands[:2])
    at_once = max(1, _MAX_SCORES * groups // (heads * queries * keys))
    parts = [
        f(_HeadGroup(call, model, operands, example, slice(first, first + at_once)))
        for example in range(batch)
        for first in range(0, groups, at_once)
    ]
    whole = [joined(part, np.concatenate) for part in zip(*parts, strict=True)]
    results = [x.moved(lambda values: values.reshape(batch, -1, *values.shape[2:])) for x in whole]
    if summed := call.attr("summed"):
        shape = call.results[0].shape
        terms = results[0].moved(lambda x: np.moveaxis(x, summed, range(-len(summed), 0)).reshape(*shape, -1))
        results = [reduced("sum", terms, -1, float32, model).moved(lambda values: values.reshape(shape))]
    if call.attr("joined"):
        results = [joined(results, lambda parts: np.concatenate(parts, 1))]
    return [
        rounded(undecided_unless_finite(x, model), array_type.dtype, model, 0)
        for x, array_type in zip(results, call.results, strict=True)
    ]


def _by_position(x: Bounded) -> Bounded:
    return x.moved(lambda values: values.swapaxes(1, 2))


@reference_of("attention", replaces_op_reference=True)
def _attention(call: Call, model: ErrorModel, *operands: Bounded) -> list[Bounded]:
    out, *statistics = _by_groups(call, model, operands, lambda group: _forward(group, 0))
    return [_by_position(out), *statistics]


@reference_of("attention_backward", replaces_op_reference=True)
def _attention_backward(call: Call, model: ErrorModel, *operands: Bounded) -> list[Bounded]:
    given = named_operands(call, operands)
    return [*map(_by_position, _by_groups(call, model, operands, lambda group: _backward(group, given)))]


@reference_of("attention_mask_backward", replaces_op_reference=True)
def _mask_backward(call: Call, model: ErrorModel, *operands: Bounded) -> list[Bounded]:
    def of_group(group: _HeadGroup) -> list[Bounded]:
        slopes = _slopes(group, named_operands(call, operands))[1]
        return [slopes if call.attr("adds_mask_last") else _unless_filled(group, slopes)]

    return _by_groups(call, model, operands, of_group)


def _evenly_shared(call: Call, out: np.ndarray, logs: np.ndarray, *maxima: np.ndarray) -> list[np.ndarray]:
    """A decoding kernel's flat outputs, in the form that the reference gives."""
    if call.attr("kv_splits") == 1:
        return [out, logs, *maxima]
    batch, groups, rows, parts = shape = call.results[1].shape
    logs = logs.astype(float).reshape(shape)
    row_max = [x.reshape(shape).max(-1, keepdims=True) for x in maxima]
    if maxima:
        logs = maxima[0].astype(float).reshape(shape) - np.where(row_max[0] == -np.inf, 0, row_max[0]) + logs
    total = np.logaddexp.reduce(logs, -1, keepdims=True)
    shares = np.exp(logs - np.where(total == -np.inf, 0, total)).transpose(0, 3, 1, 2)[..., None]
    merged = (out.astype(float).reshape(batch, parts, groups, rows, -1) * shares).sum(1)
    return [merged.repeat(parts, 0).ravel(), *(x.repeat(parts, 3).ravel() for x in (total - np.log(parts), *row_max))]


@reference_of("attention_decoding", part_of="attention", comparable=_evenly_shared)
def _decoding(call: Call, model: ErrorModel, *operands: Bounded) -> list[Bounded]:
    """How the keys are shared out is the template's affair, so every part gets an equal share of the whole."""
    parts = call.attr("kv_splits")
    out, logs, *row_max = _by_groups(call, model, operands, lambda group: _forward(group, 0 if parts == 1 else -np.inf))
    logs = Bounded(logs.value - np.log(parts), logs.radius)
    return [
        out.moved(lambda x: x.repeat(parts, 0)),
        *(each.moved(lambda x: x.repeat(parts, 3)) for each in (logs, *row_max)),
    ]
