"""Llama and its kin. Qwen2 adds biases to queries, keys and values, and Qwen3 normalises each query and key head."""

from typing import NamedTuple

from parigrad import nn
from parigrad.arrays.array import Array
from parigrad.models.architectures.base import Pretrained, UnloadedEmbedding, UnloadedLinear, activation
from parigrad.models.architectures.rotary import Rotary
from parigrad.models.architectures.settings import Settings
from parigrad.models.kv_cache import (
    KVCache,
    State,
    attend,
    by_layer,
    check_tokens,
    key_value_states,
    norm_weight,
    positions,
)
from parigrad.nn import functional as F


class Sizes(NamedTuple):
    kind: str
    width: int
    heads: int
    key_heads: int
    head_width: int
    eps: float


def _sizes(settings: Settings) -> Sizes:
    kind, width = settings.get("model_type"), settings.size("hidden_size", 4096)
    heads = settings.size("num_attention_heads", 32)
    head_width = settings.size("head_dim", 128 if kind == "qwen3" else width // heads)
    if head_width % 2:
        settings.refuse("head_dim" if settings.get("head_dim") else "hidden_size", "A head's width must be even.")
    key_heads = settings.divisor("num_key_value_heads", heads, heads)
    return Sizes(kind, width, heads, key_heads, head_width, settings.number("rms_norm_eps", 1e-6))


def _windows(settings: Settings, kind: str) -> list[int | None]:
    """For each layer, how many keys a query sees, if not all."""
    layers, window, first = settings.layers("num_hidden_layers", 32), None, 0
    if kind == "llama":
        # A model converted from Qwen or Mistral may keep a window that is switched off, or that hides nothing.
        size, context = settings.config.get("sliding_window"), settings.size("max_position_embeddings", 2048)
        if settings.config.get("use_sliding_window") is False or (type(size) is int and size >= context):
            settings.ignore("sliding_window", "max_window_layers")
    else:
        settings.ignore("sliding_window")
        first = settings.size("max_window_layers", 28, least=0)
        if settings.flag("use_sliding_window", False) and settings.config.get("sliding_window", 4096) is not None:
            window = settings.size("sliding_window", 4096)
    known = ["full_attention", *["sliding_attention"] * bool(window)]
    types = settings.get("layer_types", [known[-1 if number >= first else 0] for number in range(layers)])
    if not isinstance(types, list) or [name in known for name in types] != [True] * layers:
        settings.refuse("layer_types", f"Each of the {layers} layers must have {' or '.join(known)}.")
    return [window if name == "sliding_attention" else None for name in types]


class LlamaAttention(nn.Module):
    def __init__(self, settings: Settings, sizes: Sizes, window: int | None) -> None:
        kind, width, heads, key_heads, self.head_width, eps = sizes
        biased = bool(
            settings.choice("attention_bias", True) if kind == "qwen2" else settings.flag("attention_bias", False)
        )
        self.window = window
        self.q_proj = UnloadedLinear(width, heads * self.head_width, biased)
        self.k_proj = UnloadedLinear(width, key_heads * self.head_width, biased)
        self.v_proj = UnloadedLinear(width, key_heads * self.head_width, biased)
        self.o_proj = UnloadedLinear(heads * self.head_width, width, biased and kind != "qwen2")
        self.q_norm = nn.RMSNorm(self.head_width, eps) if kind == "qwen3" else None
        self.k_norm = nn.RMSNorm(self.head_width, eps) if kind == "qwen3" else None

    def forward(self, x: Array, turns: tuple[Array, Array], kv_cache: KVCache | None) -> Array:
        q, k, v = (f(x).reshape(*x.shape[:2], -1, self.head_width) for f in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        mixed = attend(F.rope(q, *turns), F.rope(k, *turns), v, kv_cache, window=self.window)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1))


class LlamaMLP(nn.Module):
    def __init__(self, settings: Settings, width: int) -> None:
        hidden, biased = settings.size("intermediate_size"), settings.flag("mlp_bias", False)
        self.gate_proj, self.up_proj = UnloadedLinear(width, hidden, biased), UnloadedLinear(width, hidden, biased)
        self.down_proj = UnloadedLinear(hidden, width, biased)
        self.activation = activation(settings, "hidden_act", "silu")

    def forward(self, x: Array) -> Array:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class LlamaBlock(nn.Module):
    def __init__(self, settings: Settings, sizes: Sizes, window: int | None) -> None:
        self.input_layernorm, self.self_attn = (
            nn.RMSNorm(sizes.width, sizes.eps),
            LlamaAttention(settings, sizes, window),
        )
        self.post_attention_layernorm, self.mlp = nn.RMSNorm(sizes.width, sizes.eps), LlamaMLP(settings, sizes.width)

    def forward(self, x: Array, turns: tuple[Array, Array], kv_cache: KVCache | None) -> Array:
        x = x + self.self_attn(self.input_layernorm(x), turns, kv_cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class LlamaModel(nn.Module):
    def __init__(self, settings: Settings, sizes: Sizes, vocabulary: int, context: int) -> None:
        self.rotary = Rotary(settings, sizes.head_width, context)
        self.embed_tokens = UnloadedEmbedding(vocabulary, sizes.width)
        self.layers = nn.ModuleList(LlamaBlock(settings, sizes, window) for window in _windows(settings, sizes.kind))
        self.norm = nn.RMSNorm(sizes.width, sizes.eps)

    def forward(self, tokens: Array, kv_cache: KVCache | None) -> Array:
        x = self.embed_tokens(tokens).astype(norm_weight(self.norm).dtype)
        turns = self.rotary.tables(positions(x, kv_cache))
        for block, own in zip(self.layers, by_layer(kv_cache, len(self.layers)), strict=True):
            x = block(x, turns, own)
        return self.norm(x)


class Llama(Pretrained):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.sizes = sizes = _sizes(settings)
        self.vocabulary = settings.size("vocab_size")
        self.context = settings.size("max_position_embeddings", 2048 if sizes.kind == "llama" else 32768)
        self.model = LlamaModel(settings, sizes, self.vocabulary, self.context)
        self.lm_head = (
            None if settings.flag("tie_word_embeddings", False) else UnloadedLinear(sizes.width, self.vocabulary)
        )

    def forward(self, tokens: Array, kv_cache: KVCache | None = None) -> Array:
        check_tokens(self, tokens, self.context)
        return self._logits(self.model(tokens, kv_cache), self.model.embed_tokens)

    def new_states(self, batch: int, capacity: int) -> list[State]:
        shape = batch, capacity, self.sizes.key_heads, self.sizes.head_width
        return key_value_states(len(self.model.layers), shape, norm_weight(self.model.norm))
