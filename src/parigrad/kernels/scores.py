"""What every attention template shares: its arguments, and the map from a product to a masked score."""

import math

from parigrad.core.dtypes import bool_
from parigrad.kernels.ir import Builder, Value
from parigrad.kernels.narrow import read
from parigrad.kernels.specs import Call
from parigrad.kernels.tensors import declare_tensors


class Scores:
    def __init__(self, builder: Builder, call: Call) -> None:
        self.builder = builder
        operands, self.results = declare_tensors(builder, call)
        self.q, self.k, self.v = operands[:3]
        fixed = 3 if call.op == "attention" else 6
        self.saved = operands[3:fixed]  # The output's gradient, the log of each denominator, and each query's pull.
        self.mask = operands[fixed] if len(operands) > fixed else None
        self.batch, self.queries, self.heads, self.width = self.q.shape
        _, self.keys, self.groups, self.value_width = self.v.shape
        self.sharing = self.heads // self.groups
        self.scale: float = call.attr("scale")
        self.causal: bool = call.attr("causal")
        self.lead = self.keys - self.queries  # Under `causal`, query t sees the keys up to t + lead.

    def keys_seen_before(self, query_end: Value) -> Value:
        """How many keys the queries below `query_end` can see."""
        return (query_end + self.lead).minimum(self.keys) if self.causal else self.builder.lift(self.keys)

    def with_mask(self, score: Value, batch: Value, head: Value, query: Value, key: Value) -> Value:
        """Applies the mask argument. `query` and `key` may be vectors, and may lie past the end."""
        if self.mask is None:
            return score
        place = self.mask.place(batch, head, query.minimum(self.queries - 1), key.minimum(self.keys - 1))
        entry = read(self.mask.memory, place)
        return entry.select(score, -math.inf) if entry.dtype is bool_ else score + entry

    def within_bounds(self, score: Value, query: Value, key: Value) -> Value:
        """Hides keys in the future, and padding."""
        visible = (query < self.queries) & (key <= query + self.lead if self.causal else key < self.keys)
        return visible.select(score, -math.inf)
