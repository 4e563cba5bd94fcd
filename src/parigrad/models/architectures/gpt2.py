"""GPT-2. Its checkpoints store linear weights as [in, out], and the model holds them as [out, in]."""

from parigrad import nn
from parigrad.arrays.array import Array
from parigrad.arrays.elementwise import minimum
from parigrad.arrays.manipulation import split
from parigrad.core.shapes import Shape
from parigrad.models.architectures.base import Pretrained, Slot, UnloadedEmbedding, UnloadedLinear, activation
from parigrad.models.architectures.settings import Settings
from parigrad.models.kv_cache import KVCache, State, attend, by_layer, check_tokens, key_value_states, like, positions


class GPT2Attention(nn.Module):
    def __init__(self, settings: Settings, width: int, number: int) -> None:
        self.heads = settings.divisor("n_head", width, 12)
        self.scale = (width // self.heads) ** -0.5 if settings.flag("scale_attn_weights", True) else 1.0
        if settings.flag("scale_attn_by_inverse_layer_idx", False):
            self.scale /= number + 1
        self.c_attn, self.c_proj = UnloadedLinear(width, 3 * width, bias=True), UnloadedLinear(width, width, bias=True)

    def forward(self, x: Array, kv_cache: KVCache | None) -> Array:
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1) for part in split(self.c_attn(x), 3, axis=-1))
        return self.c_proj(attend(q, k, v, kv_cache, self.scale).reshape(x.shape))


class GPT2MLP(nn.Module):
    def __init__(self, settings: Settings, width: int) -> None:
        hidden = settings.size("n_inner", 4 * width)
        self.c_fc, self.c_proj = UnloadedLinear(width, hidden, bias=True), UnloadedLinear(hidden, width, bias=True)
        self.activation = activation(settings, "activation_function", "gelu_new")

    def forward(self, x: Array) -> Array:
        return self.c_proj(self.activation(self.c_fc(x)))


class GPT2Block(nn.Module):
    def __init__(self, settings: Settings, width: int, eps: float, number: int) -> None:
        self.ln_1, self.attn = nn.LayerNorm(width, eps), GPT2Attention(settings, width, number)
        self.ln_2, self.mlp = nn.LayerNorm(width, eps), GPT2MLP(settings, width)

    def forward(self, x: Array, kv_cache: KVCache | None) -> Array:
        x = x + self.attn(self.ln_1(x), kv_cache)
        return x + self.mlp(self.ln_2(x))


class GPT2Model(nn.Module):
    def __init__(self, settings: Settings, vocabulary: int, context: int, width: int) -> None:
        eps = settings.number("layer_norm_epsilon", 1e-5)
        self.wte, self.wpe = UnloadedEmbedding(vocabulary, width), UnloadedEmbedding(context, width)
        self.h = nn.ModuleList(
            GPT2Block(settings, width, eps, number) for number in range(settings.layers("n_layer", 12))
        )
        self.ln_f = nn.LayerNorm(width, eps)

    def forward(self, tokens: Array, kv_cache: KVCache | None) -> Array:
        places = minimum(positions(tokens, kv_cache), self.wpe.num_embeddings - 1)  # Padding may lie past the context.
        x = self.wte(tokens).astype(like(self.ln_f).dtype) + self.wpe(places).astype(like(self.ln_f).dtype)
        for block, own in zip(self.h, by_layer(kv_cache, len(self.h)), strict=True):
            x = block(x, own)
        return self.ln_f(x)


class GPT2(Pretrained):
    base_name = "transformer"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.ignore("n_ctx", "n_special", "predict_special_tokens")
        settings.ignore("reorder_and_upcast_attn")  # Scores are float32 in any case.
        self.vocabulary, self.context = settings.size("vocab_size", 50257), settings.size("n_positions", 1024)
        self.width = settings.size("n_embd", 768)
        self.transformer = GPT2Model(settings, self.vocabulary, self.context, self.width)
        self.lm_head = (
            None if settings.flag("tie_word_embeddings", True) else UnloadedLinear(self.width, self.vocabulary)
        )

    def forward(self, tokens: Array, kv_cache: KVCache | None = None) -> Array:
        check_tokens(self, tokens, self.context)
        return self._logits(self.transformer(tokens, kv_cache), self.transformer.wte)

    def new_states(self, batch: int, capacity: int) -> list[State]:
        body, heads = self.transformer, self.transformer.h[0].attn.heads
        return key_value_states(len(body.h), (batch, capacity, heads, self.width // heads), like(body.ln_f))

    def _slot(self, owner: nn.Module, attribute: str, shape: Shape) -> Slot:
        is_transposed = isinstance(owner, nn.Linear) and attribute == "weight" and owner is not self.lm_head
        return Slot(owner, attribute, shape[::-1] if is_transposed else shape, is_transposed)
