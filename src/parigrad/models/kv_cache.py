"""The KV cache, which holds a recurrent model's states too, and how layers read and write it."""

from collections.abc import Sequence
from typing import NamedTuple

from parigrad import nn
from parigrad.arrays.array import Array
from parigrad.arrays.creation import arange, zeros
from parigrad.arrays.elementwise import where
from parigrad.arrays.manipulation import concat
from parigrad.core.dtypes import int32, int64
from parigrad.core.errors import ShapeError
from parigrad.nn import functional as F
from parigrad.ops.indexing import SCATTER, TAKE

State = tuple[Array, ...]  # One layer's arrays, which it updates in place.


class KVCache(NamedTuple):
    """Each row has a position of its own, and may end in padding, which leaves no trace in later results."""

    states: Sequence[State]
    start: Array  # int32 [batch]: the tokens read so far.
    lengths: Array | None = None  # int32 [batch]: how many of the new tokens are not padding. None means all.

    @property
    def state(self) -> State:
        """Of a cache that `by_layer` gave."""
        return self.states[0]


def by_layer(kv_cache: KVCache | None, layers: int) -> Sequence[KVCache | None]:
    return [None] * layers if kv_cache is None else [kv_cache._replace(states=[state]) for state in kv_cache.states]


def norm_weight(norm: nn.LayerNorm | nn.RMSNorm) -> Array:
    """An array with the dtype and device that the model computes in. A norm's weight is never quantized."""
    assert norm.weight is not None
    return norm.weight


def check_tokens(model: object, tokens: Array, context: int | None) -> None:
    if tokens.ndim != 2 or not 1 <= tokens.shape[1] <= (context or tokens.shape[1]):
        lengths = "1 or more" if context is None else f"1 to {context}"
        raise ShapeError(f"{type(model).__name__} takes tokens as [batch, {lengths}], not {tokens.shape}.")


def positions(tokens: Array, kv_cache: KVCache | None) -> Array:
    """[batch or 1, length]."""
    steps = arange(tokens.shape[1], dtype=int32, device=tokens.device)[None]
    return steps if kv_cache is None else kv_cache.start[:, None] + steps


def key_value_states(layers: int, shape: tuple[int, int, int, int], like: Array) -> list[State]:
    """`shape` is [batch, capacity, heads, width]."""
    return [tuple(zeros(shape, like.dtype, device=like.device) for _ in "kv") for _ in range(layers)]


def _flat_slots(x: Array, start: Array, length: int) -> Array:
    """Where `length` steps from `start` lie in `x` [batch, steps, ...], once its first two axes are joined."""
    rows, steps = (arange(count, dtype=int32, device=x.device) for count in (x.shape[0], length))
    return ((rows * x.shape[1] + start)[:, None] + steps).reshape(-1)


def attend(
    q: Array, k: Array, v: Array, kv_cache: KVCache | None, scale: float | None = None, window: int | None = None
) -> Array:
    """Causal attention on [batch, length, heads, width]. The cache must have room for the padding too."""
    if kv_cache is None:
        return F.attention(q, k, v, causal=True, scale=scale, window=window)
    keys, values = kv_cache.state
    slots = _flat_slots(keys, kv_cache.start, k.shape[1])
    for cache, new in ((keys, k), (values, v)):
        rows = new.astype(cache.dtype).reshape(slots.size, -1)
        written = SCATTER(cache.reshape(-1, rows.shape[1])._value, slots._value, rows._value, axis=0)
        cache[...] = Array(written).reshape(cache.shape)
    return F.attention(q, keys, values, causal=True, scale=scale, window=window, kv_length=kv_cache.start + k.shape[1])


def last_steps(before: Array, x: Array, count: Array | None) -> Array:
    """As many steps as `before` [batch, steps, width] has, from the end of it and the first `count` steps of `x`."""
    joined = concat([before, x], axis=1)
    if count is None:
        return joined[:, x.shape[1] :]
    slots = _flat_slots(joined, count, before.shape[1])
    return Array(TAKE(joined.reshape(-1, x.shape[2])._value, slots._value.astype(int64), axis=0)).reshape(before.shape)


def without_padding(x: Array, count: Array | None) -> Array:
    """`x` [batch, length, ...], with zeros from step `count` on."""
    if count is None:
        return x
    is_real = arange(x.shape[1], dtype=int32, device=x.device) < count[:, None]
    return where(is_real.reshape(*is_real.shape, *[1] * (x.ndim - 2)), x, 0)
