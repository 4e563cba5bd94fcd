"""RWKV-7, at any size. Parameters have the names and shapes of the official checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from parigrad import nn
from parigrad.arrays import random
from parigrad.arrays.array import Array
from parigrad.arrays.creation import asarray, full, zeros
from parigrad.arrays.elementwise import maximum, rsqrt
from parigrad.arrays.manipulation import concat
from parigrad.core import portable
from parigrad.core.dtypes import float32, widened
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import round_up
from parigrad.models.kv_cache import KVCache, State, last_steps, norm_weight, without_padding
from parigrad.nn import functional as F

_STRONGEST_DECAY = 0.6065306597126334  # exp(-0.5). It is a logarithm, of the decay in one step.


@dataclass(frozen=True)
class RWKV7Config:
    """The defaults are a small model of bytes. The official 0.1B model is `RWKV7Config(12, 768, 12, 4096, 65536)`.

    `context` is the length trained on; the model takes any. A rank of 0 becomes one that suits the width.
    """

    layers: int = 4
    width: int = 128
    heads: int = 4
    context: int = 128
    vocabulary: int = 256
    decay_rank: int = 0
    rate_rank: int = 0
    value_rank: int = 0
    gate_rank: int = 0

    def __post_init__(self) -> None:
        unit = round_up(math.isqrt(max(self.width, 1)), 8)
        for name, units in {"decay_rank": 2, "rate_rank": 2, "value_rank": 1, "gate_rank": 4}.items():
            object.__setattr__(self, name, getattr(self, name) or units * unit)
        if min(vars(self).values()) < 1 or self.width % self.heads:
            raise ArgumentError(
                f"{self} is impossible. Use positive sizes, and a width that is a multiple of the heads."
            )


class BlockState(NamedTuple):
    """All that one block remembers of the tokens so far."""

    att_input: Array  # [batch, width]
    wkv: Array  # [batch, heads, width / heads, width / heads]
    ffn_input: Array  # [batch, width]


def _by_channel(values: np.ndarray) -> Array:
    return asarray(values.reshape(1, 1, -1), float32)


def _shift_shares(width: int, power: float) -> Array:
    """From the first channel, which sees only the previous token, to the last, which sees almost only this one."""
    return _by_channel(1 - portable.powers(np.arange(width) / width, power))


def _low_rank(width: int, rank: int) -> tuple[Array, Array]:
    """Two factors whose product starts at zero, and can still learn."""
    return zeros((width, rank)), random.normal((rank, width), std=0.1 / math.sqrt(width))


def _linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer, bound = nn.Linear(inputs, outputs, bias=False), gain / math.sqrt(inputs)
    nn.init.uniform_(layer.weight, -bound, bound)
    return layer


def _last(before: Array, x: Array, count: Array | None) -> Array:
    return x[:, -1] if count is None else last_steps(before[:, None], x, count)[:, 0]


class TimeMix(nn.Module):
    head_norm_eps = 64e-5

    def __init__(self, config: RWKV7Config, depth: float) -> None:
        width, head_width = config.width, config.width // config.heads
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (
            _shift_shares(width, power * (1 - depth)) for power in (0.2, 0.9, 0.7, 0.7, 0.9, 0.2)
        )
        # Each head starts with memories from hundreds of steps down to a few, and deeper blocks with more long ones.
        self.w0 = _by_channel(
            np.tile(6 * portable.powers(np.linspace(0, 1, head_width), 1 + depth) - 5.5, config.heads)
        )
        self.w1, self.w2 = _low_rank(width, config.decay_rank)
        self.a0 = zeros((1, 1, width))
        self.a1, self.a2 = _low_rank(width, config.rate_rank)
        self.v0 = full((1, 1, width), 1.0)  # The first block has these three too, and never uses them.
        self.v1, self.v2 = _low_rank(width, config.value_rank)
        self.g1, self.g2 = _low_rank(width, config.gate_rank)
        self.k_k, self.k_a = full((1, 1, width), 0.85), full((1, 1, width), 1.0)
        self.r_k = zeros((config.heads, head_width))
        self.receptance, self.key, self.value, self.output = (_linear(width, width, x) for x in (0.5, 0.05, 0.5, 0))
        self.ln_x = nn.LayerNorm(width)  # Only its weight and bias are used, since each head is normalised alone.

    def forward(
        self, x: Array, state: BlockState, first_v: Array | None, count: Array | None
    ) -> tuple[Array, Array, Array]:
        """Gives the output, the next `wkv` state, and the first block's values."""
        change = concat([state.att_input[:, None], x[:, :-1]], axis=1) - x
        shares = self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g
        x_r, x_w, x_k, x_v, x_a, x_g = (x + change * share for share in shares)

        r, k, v = self.receptance(x_r), self.key(x_k), self.value(x_v)
        w = F.sigmoid(self.w0 + F.tanh(x_w @ self.w1) @ self.w2) * -_STRONGEST_DECAY
        rate = F.sigmoid(self.a0 + x_a @ self.a1 @ self.a2)  # How much of what a key recalls is replaced.
        gate = F.sigmoid(x_g @ self.g1) @ self.g2
        if first_v is None:
            first_v = v
        else:
            v = v + (first_v - v) * F.sigmoid(self.v0 + x_v @ self.v1 @ self.v2)
        erased, k = k * self.k_k, k * (1 + (rate - 1) * self.k_a)

        # From here on, [batch, length, heads, width / heads].
        r, w, k, v, rate, erased = (y.reshape(*x.shape[:2], *self.r_k.shape) for y in (r, w, k, v, rate, erased))
        wide = erased.astype(widened(erased.dtype))
        erased = (wide * rsqrt(maximum((wide * wide).sum(-1, keepdims=True), 1e-24))).astype(erased.dtype)
        w, k, erased = (without_padding(y, count) for y in (w, k, erased))  # Zeros leave the state as it is.
        y, wkv = F.wkv7(r, w, k, v, -erased, erased * rate, state.wkv)
        weight, bias = self.ln_x.weight, self.ln_x.bias
        assert weight is not None and bias is not None
        y = F.layer_norm(y, eps=self.head_norm_eps) * weight.reshape(self.r_k.shape) + bias.reshape(self.r_k.shape)
        y = y + (r * k * self.r_k).sum(-1, keepdims=True) * v
        return self.output(y.reshape(x.shape) * gate), wkv, first_v


class ChannelMix(nn.Module):
    def __init__(self, config: RWKV7Config, depth: float) -> None:
        self.x_k = _shift_shares(config.width, portable.power(1 - depth, 4))
        self.key = _linear(config.width, 4 * config.width, 0.5)
        self.value = _linear(4 * config.width, config.width, 0)

    def forward(self, x: Array, state: BlockState) -> Array:
        if all(type(layer) is nn.Linear and isinstance(layer.weight, Array) for layer in (self.key, self.value)):
            return F.channel_mix(x, state.ffn_input, self.x_k.reshape(-1), self.key.weight.T, self.value.weight.T)
        # Packed or adapted layers have no plain matrix to hand over.
        change = concat([state.ffn_input[:, None], x[:, :-1]], axis=1) - x
        hidden = F.relu(self.key(x + change * self.x_k))
        return self.value(hidden * hidden)


class RWKV7Block(nn.Module):
    """It starts as the identity, since both of its output layers start at zero."""

    def __init__(self, config: RWKV7Config, number: int) -> None:
        self.ln0 = None if number else nn.LayerNorm(config.width)
        self.ln1, self.ln2 = nn.LayerNorm(config.width), nn.LayerNorm(config.width)
        self.att = TimeMix(config, number / config.layers)
        self.ffn = ChannelMix(config, number / config.layers)

    def forward(
        self, x: Array, state: BlockState, first_v: Array | None, count: Array | None = None
    ) -> tuple[Array, BlockState, Array]:
        x = x if self.ln0 is None else self.ln0(x)
        att_input = self.ln1(x)
        mixed, wkv, values = self.att(att_input, state, first_v, count)
        x = x + mixed
        ffn_input = self.ln2(x)
        after = BlockState(_last(state.att_input, att_input, count), wkv, _last(state.ffn_input, ffn_input, count))
        return x + self.ffn(ffn_input, state), after, values


class RWKV7(nn.Module):
    context = None  # It reads any number of tokens.

    def __init__(self, config: RWKV7Config) -> None:
        self.config, self.vocabulary = config, config.vocabulary
        self.emb = nn.Embedding(config.vocabulary, config.width)
        nn.init.uniform_(self.emb.weight, -1e-4, 1e-4)  # A norm follows, so the first updates can turn it anywhere.
        self.blocks = nn.ModuleList(RWKV7Block(config, number) for number in range(config.layers))
        self.ln_out = nn.LayerNorm(config.width)
        self.head = _linear(config.width, config.vocabulary, 1)

    def forward(self, tokens: Array, memory: KVCache | None = None) -> Array:
        """Tokens [batch, length] give logits [batch, length, vocabulary]."""
        if memory is None:
            return self.advance(tokens)[0]
        logits, states = self._advance(tokens, [BlockState(*state) for state in memory.states], memory.lengths)
        for before, after in zip(memory.states, states, strict=True):
            for array, value in zip(before, after, strict=True):
                array[...] = value
        return logits

    def new_states(self, batch: int, capacity: int) -> list[State]:
        return list(self.initial_state(batch))

    def initial_state(self, batch: int) -> list[BlockState]:
        weight, width, heads = norm_weight(self.ln_out), self.config.width, self.config.heads
        row = zeros((batch, width), weight.dtype, device=weight.device)
        wkv = zeros((batch, heads, width // heads, width // heads), widened(weight.dtype), device=weight.device)
        return [BlockState(row[...], wkv[...], row[...]) for _ in self.blocks]

    def advance(self, tokens: Array, state: Sequence[BlockState] | None = None) -> tuple[Array, list[BlockState]]:
        """Continues from `state`, and returns the logits of `tokens` and the state after them."""
        if tokens.ndim != 2 or not tokens.shape[1]:
            raise ShapeError(f"RWKV7 takes tokens as [batch, 1 or more], not {tokens.shape}.")
        state = self.initial_state(tokens.shape[0]) if state is None else state
        if [before.att_input.shape for before in state] != [(tokens.shape[0], self.config.width)] * len(self.blocks):
            raise ShapeError(
                f"RWKV7: the state does not fit {len(self.blocks)} blocks and a batch of {tokens.shape[0]}. "
                "Pass what this model's advance gave for as many rows, or None to start afresh."
            )
        return self._advance(tokens, state, None)

    def _advance(
        self, tokens: Array, state: Sequence[BlockState], count: Array | None
    ) -> tuple[Array, list[BlockState]]:
        x, first_v, states = self.emb(tokens).astype(norm_weight(self.ln_out).dtype), None, []
        for block, before in zip(self.blocks, state, strict=True):
            x, after, first_v = block(x, before, first_v, count)
            states.append(after)
        return self.head(self.ln_out(x)), states
