"""GPT-2 as the hub has it: the network of `models.gpt`, with linear weights stored as [in, out]."""

from parigrad import nn
from parigrad.arrays.array import Array
from parigrad.core.shapes import Shape
from parigrad.models.architectures.base import Pretrained, Slot, UnloadedEmbedding, UnloadedLinear, activation
from parigrad.models.architectures.settings import Settings
from parigrad.models.gpt import GPTBackbone, GPTConfig
from parigrad.models.kv_cache import KVCache, State, check_tokens


class GPT2(Pretrained):
    base_name = "transformer"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.ignore("n_ctx", "n_special", "predict_special_tokens")
        settings.ignore("reorder_and_upcast_attn")  # Scores are float32 in any case.
        self.vocabulary, self.context = settings.size("vocab_size", 50257), settings.size("n_positions", 1024)
        width, eps = settings.size("n_embd", 768), settings.number("layer_norm_epsilon", 1e-5)
        layers, heads = settings.layers("n_layer", 12), settings.divisor("n_head", width, 12)
        config = GPTConfig(layers, width, heads, self.context, self.vocabulary)
        self.transformer = GPTBackbone(config, settings.size("n_inner", 4 * width), UnloadedLinear, UnloadedEmbedding)
        self.transformer.ln_f.eps = eps
        scale = (width // heads) ** -0.5 if settings.flag("scale_attn_weights", True) else 1.0
        scales_by_depth = settings.flag("scale_attn_by_inverse_layer_idx", False)
        for depth, block in enumerate(self.transformer.h, 1):
            block.ln_1.eps = block.ln_2.eps = eps
            block.attn.scale = scale / depth if scales_by_depth else scale
            block.mlp.activation = activation(settings, "activation_function", "gelu_new")
        self.lm_head = None if settings.flag("tie_word_embeddings", True) else UnloadedLinear(width, self.vocabulary)

    def forward(self, tokens: Array, kv_cache: KVCache | None = None) -> Array:
        check_tokens(self, tokens, self.context)
        return self._logits(self.transformer(tokens, kv_cache), self.transformer.wte)

    def new_states(self, batch: int, capacity: int) -> list[State]:
        return self.transformer.new_states(batch, capacity)

    def _slot(self, owner: nn.Module, attribute: str, shape: Shape) -> Slot:
        is_transposed = isinstance(owner, nn.Linear) and attribute == "weight" and owner is not self.lm_head
        return Slot(owner, attribute, shape[::-1] if is_transposed else shape, is_transposed)
