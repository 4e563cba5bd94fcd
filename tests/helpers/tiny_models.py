"""Small models of every architecture, with seeded weights."""

import numpy as np
import pytest
from devices import is_webgpu
from op_table import FULL

import parigrad as pg
from parigrad.models.architectures import build

VOCABULARY = 259
_LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 400,
}
CONFIGS = {
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": VOCABULARY,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 2,
        "n_positions": 400,
    },
    "llama": _LLAMA,
    "qwen2": _LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 16},
    "mamba": {"model_type": "mamba", "vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2},
    "rwkv7": {
        "model_type": "rwkv7",
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "head_dim": 16,
    }
    | {f"{name}_low_rank_dim": 8 for name in ("decay", "a", "v", "gate")},
}


def skip_slow_driver(device):
    if is_webgpu(device) and not FULL:
        pytest.skip("a software driver compiles slowly, so this runs with PARIGRAD_TEST_FULL=1")


def seeded_weights(shapes, seed=0):
    """Large enough that every layer changes the result, and that greedy text does not settle on one token."""
    rng = np.random.default_rng(seed)

    def drawn(name, shape):
        values = rng.standard_normal(shape)
        if len(shape) == 2:
            return values * 1.5 / np.sqrt(min(shape) if "emb" in name or "wte" in name else np.sqrt(np.prod(shape)))
        return values * 0.3 + (len(shape) == 1 and name.endswith("weight"))

    return {name: drawn(name, tuple(shape)).astype(np.float32) for name, shape in sorted(shapes.items())}


def with_weights(model, weights, device, dtype=None):
    for name, slot in model.slots().items():
        model.set_weight(slot, pg.asarray(weights[name], dtype, device=device))
    return model


def tiny_model(kind, device="cpu", dtype=None, **options):
    model = build(CONFIGS[kind] | options)
    return with_weights(model, seeded_weights({name: x.shape for name, x in model.slots().items()}), device, dtype)
