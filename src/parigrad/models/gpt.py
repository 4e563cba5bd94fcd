"""GPT-2's architecture, at any size. Parameters have GPT-2's names, with linear weights as [out, in]."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from parigrad import nn
from parigrad.arrays.array import Array
from parigrad.arrays.elementwise import minimum
from parigrad.arrays.manipulation import split
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.sizes import expect_at_least
from parigrad.models.kv_cache import KVCache, State, attend, by_layer, key_value_states, norm_weight, positions
from parigrad.nn import functional as F


@dataclass(frozen=True)
class GPTConfig:
    """The defaults are a small model of bytes. GPT-2 is `GPTConfig(12, 768, 12, 1024, 50257)`."""

    layers: int = 4
    width: int = 128
    heads: int = 4
    context: int = 128
    vocabulary: int = 256

    def __post_init__(self) -> None:
        if min(vars(self).values()) < 1 or self.width % self.heads:
            raise ArgumentError(
                f"{self} is impossible. Use positive sizes, and a width that is a multiple of the heads."
            )


class GPTAttention(nn.Module):
    scale: float | None = None  # Of the scores. By default it is the usual one.

    def __init__(self, config: GPTConfig, linear: type[nn.Linear]) -> None:
        self.heads = config.heads
        self.c_attn = linear(config.width, 3 * config.width, bias=True)
        self.c_proj = linear(config.width, config.width, bias=True)

    def forward(self, x: Array, kv_cache: KVCache | None = None) -> Array:
        batch, length, width = x.shape
        q, k, v = (part.reshape(batch, length, self.heads, -1) for part in split(self.c_attn(x), 3, axis=-1))
        return self.c_proj(attend(q, k, v, kv_cache, self.scale).reshape(batch, length, width))


class GPTMLP(nn.Module):
    activation: Callable[[Array], Array] | None = None  # By default it is GELU's approximation by tanh.

    def __init__(self, width: int, hidden: int, linear: type[nn.Linear]) -> None:
        self.c_fc = linear(width, hidden, bias=True)
        self.c_proj = linear(hidden, width, bias=True)

    def forward(self, x: Array) -> Array:
        x = self.c_fc(x)
        return self.c_proj(F.gelu(x, approximate="tanh") if self.activation is None else self.activation(x))


class GPTBlock(nn.Module):
    def __init__(self, config: GPTConfig, hidden: int, linear: type[nn.Linear]) -> None:
        self.ln_1 = nn.LayerNorm(config.width)
        self.attn = GPTAttention(config, linear)
        self.ln_2 = nn.LayerNorm(config.width)
        self.mlp = GPTMLP(config.width, hidden, linear)

    def forward(self, x: Array, kv_cache: KVCache | None = None) -> Array:
        x = x + self.attn(self.ln_1(x), kv_cache)
        return x + self.mlp(self.ln_2(x))


class GPTBackbone(nn.Module):
    """All but the output layer. A pretrained GPT-2 builds it of layers that wait for their weights."""

    def __init__(self, config: GPTConfig, hidden: int, linear: type[nn.Linear], embedding: type[nn.Embedding]) -> None:
        self.config, self.vocabulary, self.context = config, config.vocabulary, config.context
        self.wte = embedding(config.vocabulary, config.width)
        self.wpe = embedding(config.context, config.width)
        self.h = nn.ModuleList(GPTBlock(config, hidden, linear) for _ in range(config.layers))
        self.ln_f = nn.LayerNorm(config.width)

    def forward(self, tokens: Array, kv_cache: KVCache | None = None, /) -> Array:
        if kv_cache is None and isinstance(self.wte.weight, Array) and isinstance(self.wpe.weight, Array):
            x = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]
        else:  # Padding may lie past the context, and quantized rows come out as float32.
            position_ids = minimum(positions(tokens, kv_cache), self.context - 1)
            x = (self.wte(tokens) + self.wpe(position_ids)).astype(norm_weight(self.ln_f).dtype)
        for block, layer_cache in zip(self.h, by_layer(kv_cache, len(self.h)), strict=True):
            x = block(x, layer_cache)
        return self.ln_f(x)

    def new_states(self, batch: int, capacity: int) -> list[State]:
        shape = batch, capacity, self.config.heads, self.config.width // self.config.heads
        return key_value_states(len(self.h), shape, norm_weight(self.ln_f))


class GPT(GPTBackbone):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__(config, 4 * config.width, nn.Linear, nn.Embedding)
        for name, parameter in self.parameters().items():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.ndim == 2:
                # Each block adds twice to the residual stream, whose variance should not grow with depth.
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * config.layers) if "c_proj" in name else 0.02)

    def forward(self, tokens: Array, memory: KVCache | None = None) -> Array:
        """Tokens [batch, length] give logits [batch, length, vocabulary]."""
        expect_at_least(self.config.context, tokens.shape[-1] if tokens.ndim else 0)
        if tokens.ndim != 2 or tokens.shape[1] > self.config.context:
            raise ShapeError(f"GPT takes tokens as [batch, at most {self.config.context}], not {tokens.shape}.")
        return F.linear(super().forward(tokens, memory), self.wte.weight)  # The output layer shares these weights.


def next_token_loss(model: nn.Module, tokens: Array, targets: Array) -> Array:
    logits = model(tokens)
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.reshape(-1))
