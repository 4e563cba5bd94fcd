"""What every attention template shares: its arguments, the keys that a query sees, and the map to a masked score."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from parigrad.core.dtypes import bool_
from parigrad.core.sizes import is_at_least, is_same, minimum
from parigrad.graph.op import named_operands
from parigrad.ir.elementary import log
from parigrad.ir.elementary.exponentials import tanh
from parigrad.ir.indices import coordinates, divide
from parigrad.ir.kernel import Builder, IntLike, Value
from parigrad.ir.layout import Layout
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor, declare_tensors
from parigrad.library.attention.decomposition import number_names, survivor_scale
from parigrad.ops.dropout import survives

_LOWEST = float(np.finfo(np.float32).min)
Entries: TypeAlias = Callable[[Tensor], Value]  # Gives what an operand of [B,H,T,S] holds for some of the scores.


def _like(place: IntLike, other: Value) -> IntLike:
    return place if isinstance(place, int) else place.convert(other.dtype)


def _in_float32(function: Callable[[Any, Any], Any], a: Value | float, b: Value | float) -> Value | float:
    if isinstance(a, Value) or isinstance(b, Value):
        return function(a, b)
    with np.errstate(over="ignore"):
        return float(function(np.float32(a), np.float32(b)))


def varies_along(tensor: Tensor, axis: int) -> bool:
    return not (is_same(tensor.strides[axis], 0) or is_same(tensor.shape[axis], 1))


def surviving(weight: Value, survived: Value | None) -> Value:
    return weight if survived is None else survived.select(weight, 0)


class Scores:
    def __init__(self, builder: Builder, call: Call) -> None:
        self.builder = builder
        operands, self.results = declare_tensors(builder, call)
        self._is_decoding = call.op == "attention_decoding"
        if self._is_decoding:  # Its output has heads first.
            out = self.results[0]
            self.results[0] = Tensor(builder, out.layout.permuted((0, 2, 1, 3)), out.memory)
        given = named_operands(call, operands)
        self.q, self.k, self.v, self.mask, self.lengths = given.q, given.k, given.v, given.mask, given.kv_length
        is_boolean = given.mask is not None and given.mask.memory.dtype is bool_
        self.keep: Tensor | None = given.mask if is_boolean else given.keep
        self.bias: Tensor | None = None if is_boolean else given.mask
        self._adds_mask_last = bool(call.attr("adds_mask_last"))
        if call.attr("joined"):  # One result holds the heads of all three gradients.
            (batch, length, _, width), counts = operands[0].shape, [x.shape[2] for x in operands[:3]]
            whole = Layout.contiguous((batch, length, sum(counts), width))
            layouts = [whole.sliced(2, sum(counts[:n]), count, 1) for n, count in enumerate(counts)]
            self.results = [Tensor(builder, layout, self.results[0].memory) for layout in layouts]
        self.has_padded_masks = bool(call.attr("padded_masks"))
        self.keeps_row_max = bool(call.attr("keeps_row_max"))
        self.saved: list[Tensor] = []  # Backwards, the output's gradient and then the statistics of each query.
        if call.op in ("attention_backward", "attention_mask_backward"):
            self.saved = [given.grad, given.logsumexp, given.delta, *[given.row_max] * self.keeps_row_max]
        self.batch, self.queries, self.heads, self.width = self.q.shape
        _, self.keys, self.groups, self.value_width = self.v.shape
        self.sharing = self.heads // self.groups
        self._summed: tuple[int, ...] = call.attr("summed", ())
        self._dropout: float | None = call.attr("dropout")
        self.dropout_mask: Tensor | None = given.dropout_mask
        self.seeds = [self._for_each_score(x, axis) for x, axis in ((given.query_seeds, 3), (given.key_seeds, 2)) if x]
        # Either constants or, after `read_example`, values. Arithmetic on them is in float32 both ways.
        self.scale: Any = call.attr("scale")
        self.softcap: Any = call.attr("softcap")
        self.fill: Any = call.attr("fill", -math.inf)
        self.dropout_scale: Any = survivor_scale(self._dropout, call.attr("dropout_scale"))
        self.has_dropout = self.dropout_scale is not None
        self.has_fill: bool = self.fill > -math.inf
        self.largest_scale, self.highest_fill = float(self.scale), float(self.fill)
        self._numbers, self._number_names = given.numbers, number_names(dict(call.attrs))
        self.causal: bool = call.attr("causal")
        window = call.attr("window", self.keys)
        self.window: int | None = None if is_at_least(window, self.keys) else minimum(window, self.keys)
        self.packed_heads: int = call.attr("packed_heads", 1)  # Consecutive queries that stand at one position.
        self.kv_splits: int = call.attr("kv_splits", 1)  # Programs that share out a query's keys.
        self.as_written, self.adds_fill = bool(call.attr("as_written")), bool(call.attr("adds_fill"))
        self._may_skip = given.may_skip
        self.skips: Value | None = None  # As written, whether the keys after the diagonal do not matter.
        self.length: IntLike = self.keys
        # Under `causal`, position t sees keys up to t + lead.
        self.lead: IntLike = self.keys - self.queries // self.packed_heads

    def _for_each_score(self, tensor: Tensor, new_axis: int) -> Tensor:
        strides = (*tensor.strides[:new_axis], 0, *tensor.strides[new_axis:])
        layout = Layout((self.batch, self.heads, self.queries, self.keys), strides, tensor.layout.offset)
        return Tensor(self.builder, layout, tensor.memory)

    def read_example(self, batch: Value) -> None:
        """Makes `length`, `lead` and the numbers those of this batch entry."""
        if self._numbers is not None:
            for place, name in enumerate(self._number_names):
                setattr(self, name, read(self._numbers.memory, self._numbers.place(batch, place)))
        if self._may_skip is not None:
            self.skips = read(self._may_skip.memory, self._may_skip.place(batch))
        if self.lengths is not None:
            given = read(self.lengths.memory, self.lengths.place(batch))
            self.length = given.maximum(0).minimum(self.keys).convert(self.builder.index_dtype)
            self.lead = self.length - self.queries // self.packed_heads

    def last_key(self, query: Value) -> Value:
        """The last that this query sees under `causal`."""
        return (query if self.packed_heads == 1 else divide(query, self.packed_heads)[0]) + _like(self.lead, query)

    def keys_seen(self, query0: Value, count: int, tile: int) -> tuple[IntLike, Value]:
        """The range that `count` queries from `query0` on can see. It starts at a multiple of `tile`."""
        if self.skips is None and (self.as_written or not self.causal):
            return 0, self.builder.lift(self.length)
        end = self.last_key(query0 + (count + self.packed_heads - 1)).minimum(self.length)
        if self.skips is not None:
            return 0, self.skips.select(end, self.length)
        return 0 if self.window is None else (self.last_key(query0) - (self.window - 1)).maximum(0) & -tile, end

    def share(self, keys: tuple[IntLike, Value], split: Value, tile: int) -> tuple[IntLike, Value]:
        """One split's whole tiles of a range. They follow the length, so that a cache's first keys are spread too."""
        if self.kv_splits == 1:
            return keys
        start, end = keys
        each = divide((end - start).maximum(0) + (self.kv_splits * tile - 1), self.kv_splits * tile)[0] * tile
        first = split * each + start
        return first, (first + each).minimum(end)

    def queries_seeing(self, key0: Value, count: int, tile: int) -> tuple[Value, IntLike]:
        """The range that can see `count` keys from `key0` on. It starts at a multiple of `tile`, and at a query."""
        if self.skips is None and (self.as_written or not self.causal):
            start = self.builder.lift(0)
        else:
            start = (key0 - self.lead).maximum(0) & -tile
            start = start if self.skips is None else self.skips.select(start, 0)
        end: IntLike = self.queries
        if self.window is not None:
            end = (key0 - self.lead + (count + self.window - 1)).minimum(end)
        if self.lengths is not None:
            start, end = start.minimum((self.queries - 1) & -tile), (key0 < self.length).select(end, 0)
        return start, end

    def scale_in(self, unit: float) -> Value | float:
        return self.scale if unit == 1 else _in_float32(operator.mul, self.scale, unit)

    def scaled(self, product: Value, unit: float = 1.0) -> tuple[Value, Value | None]:
        """The score in `unit`s, and the slope of the soft cap there."""
        if self.softcap is None:
            return product * self.scale_in(unit), None
        bent = tanh(product * _in_float32(operator.truediv, self.scale, self.softcap))
        return bent * self.softcap * unit, self.builder.fma(-bent, bent, 1)

    def with_mask(self, score: Value, entries: Entries, query: Value, key: Value, scale: Any = None) -> Value:
        """Applies the mask operands. Any `scale` comes first, in one multiply-add with a float mask."""
        keep, bias = (entries(x) if x else None for x in (self.keep, self.bias))
        if bias is not None and not self._adds_mask_last:
            score = score + bias if scale is None else self.builder.fma(score, scale, bias)
        elif scale is not None:
            score = score * scale
        if keep is not None:
            score = keep.select(score, self.fill)
        if bias is not None and self._adds_mask_last:
            score = ((key <= self.last_key(query)).select(score, self.fill) if self.causal else score) + bias
        return score

    def entries(self, batch: Value, head: Value, query: Value, key: Value) -> Entries:
        """Straight from memory. `query` and `key` may be vectors, and may lie past the end."""

        def entry(x: Tensor) -> Value:
            row = query.minimum(self.queries - 1) if varies_along(x, 2) else 0
            column = key.minimum(self.keys - 1) if varies_along(x, 3) else 0
            return read(x.memory, x.place(batch, head, row, column))

        return entry

    def survives(self, entries: Entries) -> Value | None:
        """Whether dropout keeps these weights, if there is any."""
        if self._dropout is None:
            return None if self.dropout_mask is None else entries(self.dropout_mask)
        return survives(entries(self.seeds[0]), entries(self.seeds[1]), self._dropout)

    def rescaled(self, x: Value) -> Value:
        """By the factor of the weights that survive dropout, which kernels apply to their sums."""
        return x * self.dropout_scale if self.has_dropout else x

    def slope(self, weight: Value, for_weight: Value, delta: Value, survived: Value | None) -> Value:
        """The gradient of a score, from that of its weight after any dropout."""
        if survived is None:
            return weight * (for_weight - delta)
        return weight * self.builder.fma(survived.select(for_weight, 0), self.dropout_scale, -delta)

    def unless_filled(self, slope: Value, entries: Entries, query: Value, key: Value) -> Value:
        """Zero where a finite `fill` took a score's place, since that may have weight but has no slope."""
        if not self.has_fill:
            return slope
        if self.keep is not None:
            slope = entries(self.keep).select(slope, 0)
        return (key <= self.last_key(query)).select(slope, 0) if self.causal and not self.adds_fill else slope

    def for_mask(self, slope: Value, entries: Entries, query: Value, key: Value) -> Value:
        """The gradient of a float mask, from that of the masked score."""
        return slope if self._adds_mask_last else self.unless_filled(slope, entries, query, key)

    @contextmanager
    def sharers_of_mask(self, batch: Value, head: Value) -> Iterator[tuple[Value, Value]]:
        """Each batch entry and head that adds to this place of the mask's gradient."""
        counts = [count if axis in self._summed else 1 for axis, count in enumerate((self.batch, self.heads))]
        with self.builder.loop(0, math.prod(counts)) as member:
            example, own_head = coordinates(member, counts)
            self.read_example(batch + example)
            yield batch + example, head + own_head

    def within_bounds(self, score: Value, query: Value, key: Value, unit: float = 1.0) -> Value:
        """Hides keys in the future, before the window and past the length, and padding. The score is in `unit`s."""
        visible = query < self.queries
        if self._adds_mask_last:  # Then `with_mask` has applied the causal rule.
            return (visible & (key < self.keys)).select(score, -math.inf)
        if self.causal and (self.adds_fill or self.has_fill):
            fill = self.fill
            if self.has_fill and unit != 1:
                fill = _in_float32(operator.mul, fill, unit)
                fill = fill.maximum(_LOWEST) if isinstance(fill, Value) else max(fill, _LOWEST)
            score = (key <= self.last_key(query)).select(score, score + fill if self.adds_fill else fill)
            return (visible & (key < self.keys)).select(score, -math.inf)
        visible &= key <= self.last_key(query) if self.causal else key < _like(self.length, key)
        if self.window is not None:
            visible &= key > self.last_key(query) - self.window
        return visible.select(score, -math.inf)

    def is_on_edge(self, query0: Value, queries: int, key0: Value, keys: int) -> Value:
        """Whether `within_bounds` would hide any score of this tile."""
        last_seen = self.last_key(query0) if self.causal else self.length - 1
        on_edge = (key0 + (keys - 1) > last_seen) | (query0 + queries > self.queries)
        if self.window is not None:
            on_edge |= key0 <= self.last_key(query0 + (queries - 1)) - self.window
        return on_edge

    def is_empty(self, total: Value) -> Value:
        """Whether a query saw no key and gives zeros. As written, its weights are 0 / 0."""
        return total < 0 if self.as_written and self.kv_splits == 1 else total.equals(0)

    def normalized(self, output: Value, inverse: Value) -> Value:
        """A sum over splits is never -0, so one split that needs no merging must not be either."""
        return output * inverse + 0 if self._is_decoding and self.kv_splits == 1 else output * inverse

    def statistics(self, is_empty: Value, peak: Value, total: Value) -> list[Value]:
        """The results after the output, from a query's largest score and its sum of weights."""
        nothing = 0 if self.kv_splits == 1 else -math.inf  # A split that sees no key must weigh nothing.
        if not self.keeps_row_max:
            return [is_empty.select(nothing, peak + log(total))]
        return [is_empty.select(nothing, log(total)), peak.equals(-math.inf).select(nothing, peak)]

    def write_statistics(self, values: list[Value], *place: Value) -> None:
        """At a batch entry, a head, a query and perhaps a split."""
        for tensor, value in zip(self.results[1:], values, strict=True):
            write(tensor.memory, tensor.place(*place), value)

    @staticmethod
    def below_row_max(score: Value, row_max: Value) -> Value:
        """Beside a huge mask, a score that is summed in another order may round up by more than `exp` can take."""
        return (score - row_max).minimum(0)
