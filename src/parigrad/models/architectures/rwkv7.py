"""RWKV-7 as the hub has it in safetensors: the network of `models.rwkv7`, under flash-linear-attention's names."""

from parigrad.arrays.array import Array
from parigrad.models.architectures.base import Pretrained, Slot
from parigrad.models.architectures.settings import Settings
from parigrad.models.kv_cache import KVCache, State
from parigrad.models.rwkv7 import RWKV7, RWKV7Block, RWKV7Config

_RANKS = {"decay": 64, "a": 64, "v": 16, "gate": 128}
_EPS = 1e-5


def _block_slots(block: RWKV7Block, is_first: bool) -> dict[str, Slot]:
    att, ffn, width = block.att, block.ffn, block.att.r_k.size
    norms = {"pre_norm": block.ln0, "attn_norm": block.ln1, "ffn_norm": block.ln2, "attn.g_norm": att.ln_x}
    linears = {"attn.r_proj": att.receptance, "attn.k_proj": att.key, "attn.v_proj": att.value}
    linears |= {"attn.o_proj": att.output, "ffn.key": ffn.key, "ffn.value": ffn.value}
    slots = {f"{name}.weight": Slot(layer, "weight", layer.weight.shape) for name, layer in linears.items()}
    for name, norm in norms.items():
        if norm is not None:
            slots |= {f"{name}.{part}": Slot(norm, part, (width,)) for part in ("weight", "bias")}
    slots |= {f"attn.x_{letter}": Slot(att, f"x_{letter}", (1, 1, width)) for letter in "rwkvag"}
    slots |= {f"attn.{name}": Slot(att, name, (width,)) for name in ("k_k", "k_a")}
    slots |= {"attn.r_k": Slot(att, "r_k", att.r_k.shape), "ffn.x_k": Slot(ffn, "x_k", (width,))}
    for letter in "wag" if is_first else "wagv":
        for place, factor in ((0, f"{letter}1"), (2, f"{letter}2")):
            shape = getattr(att, factor).shape[::-1]
            slots[f"attn.{letter}_lora.lora.{place}.weight"] = Slot(att, factor, shape, is_transposed=True)
        if letter != "g":
            slots[f"attn.{letter}_lora.lora.2.bias"] = Slot(att, f"{letter}0", (width,))
    return slots


class PretrainedRWKV7(Pretrained):
    context = None

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.vocabulary, width = settings.size("vocab_size", 32000), settings.size("hidden_size", 2048)
        layers = settings.layers("num_hidden_layers", 24)
        if settings.config.get("head_dim", 64) is None:
            heads = settings.divisor("num_heads", width, None)
        else:
            heads = width // settings.divisor("head_dim", width, 64)
        fixed = {"hidden_act": "sqrelu", "hidden_ratio": 4, "intermediate_size": 4 * width, "norm_eps": _EPS}
        fixed |= {"norm_first": True, "norm_bias": True, "tie_word_embeddings": False, "value_dim": [width] * layers}
        for name, value in fixed.items():
            settings.choice(name, value)
        # A head_dim overrules num_heads. The rest choose other programs' kernels and losses.
        settings.ignore("num_heads", "max_position_embeddings", "attn_mode", "use_l2warp")
        settings.ignore("fuse_norm", "fuse_cross_entropy", "fuse_linear_cross_entropy")
        ranks = [settings.size(f"{name}_low_rank_dim", default) for name, default in _RANKS.items()]
        self.network = RWKV7(RWKV7Config(layers, width, heads, 1, self.vocabulary, *ranks))
        for block in self.network.blocks:
            block.att.head_norm_eps = width // heads * _EPS
        for unused in ("v0", "v1", "v2"):  # The first block's values are the ones that the others mix in.
            setattr(self.network.blocks[0].att, unused, None)

    def forward(self, tokens: Array, kv_cache: KVCache | None = None) -> Array:
        return self.network(tokens, kv_cache)

    def new_states(self, batch: int, capacity: int) -> list[State]:
        return self.network.new_states(batch, capacity)

    def slots(self) -> dict[str, Slot]:
        network = self.network
        slots = {"model.embeddings.weight": Slot(network.emb, "weight", network.emb.weight.shape)}
        for number, block in enumerate(network.blocks):
            slots |= {f"model.layers.{number}.{name}": slot for name, slot in _block_slots(block, not number).items()}
        for part in ("weight", "bias"):
            slots[f"model.norm.{part}"] = Slot(network.ln_out, part, (network.config.width,))
        return slots | {"lm_head.weight": Slot(network.head, "weight", network.head.weight.shape)}

    def slot_name(self, stored: str) -> str | None:
        return stored
