"""Building models from configs. tests/peers compares what they compute with `transformers`."""

import numpy as np
import pytest
from tiny_models import CONFIGS, seeded_weights, tiny_model, with_weights

import parigrad as pg
from parigrad.models.architectures import build

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("llama", {"model_type": "bert"}, "'bert' is unknown"),
        ("llama", {"model_type": ["llama"]}, "is unknown"),
        ("llama", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"use_rope": False}, "use_rope"),
        ("llama", {"output_multiplier": 0.5}, "output_multiplier"),
        ("llama", {"attention_multiplier": 1}, "attention_multiplier"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"clip_qkv": 8.0}, "clip_qkv"),
        ("llama", {"rope_version": 2}, "rope_version"),
        ("llama", {"useQkNorm": True}, "useQkNorm"),
        ("llama", {"num_local_experts": 8}, "num_local_experts"),
        ("llama", {"rope_traditional": True}, "rope_traditional"),
        ("llama", {"use_sliding_window": True}, "use_sliding_window"),
        ("llama", {"auto_map": {"AutoModel": "x.X"}, "magic": 3}, "magic"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2, "magic": 3}}, "rope_scaling.magic"),
        ("llama", {"hidden_act": "mish"}, "hidden_act"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor is missing"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 0.7}}, "rope_parameters.mscale"),
        ("llama", {"rope_scaling": {"rope_type": "divisors", "divisors": [1, 2]}}, "must be 4 numbers"),
        ("llama", {"rope_scaling": 2}, "rope_scaling"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"hidden_size": "32"}, "hidden_size"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("llama", {"tie_word_embeddings": "yes"}, "tie_word_embeddings"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_head": 5}, "n_head"),
        ("mamba", {"ssm_cfg": {"layer": "Mamba2"}}, "ssm_cfg"),
        ("rwkv7", {"attn": {"layers": [1]}}, "attn"),
        ("rwkv7", {"norm_first": False}, "norm_first"),
    ],
    ids=str,
)
def test_an_option_that_we_lack_or_a_bad_value_is_refused_by_name(kind, options, named):
    with pytest.raises(pg.Error, match=named):
        build(CONFIGS[kind] | options)


@pytest.mark.parametrize("kind", CONFIGS)
def test_options_that_leave_the_maths_alone_are_accepted(kind):
    notes = {"_name_or_path": "x", "torch_dtype": "bfloat16", "transformers.js_config": {"a": 1}, "rope_scaling": None}
    notes |= {"attention_dropout": 0.1, "pad_token_id": 0, "rope_interleaved": False, "unsloth_version": "1"}
    notes |= {"model_name": "mine", "max_sequence_length": 2048, "seq_length": 512, "use_flash_attention_2": True}
    notes |= {"trained_by": "me", "learning_rate": 3e-4, "run": {"epochs": 3}, "tags": ["a"], "min_p": 0.1}
    notes |= {"global_rank": 0, "time_stamp": 1.7e9, "pad_vocab_size_multiple": 8, "context_size": 64}
    assert build(CONFIGS[kind] | notes).slots().keys() == build(CONFIGS[kind]).slots().keys()


@pytest.mark.parametrize(
    "options",
    [
        {"sliding_window": 400},
        {"n_positions": 2, "block_size": 2, "context_size": 2, "max_window_layers": 1, "pad_vocab_size_multiple": 7},
        {"sliding_window": 2, "use_sliding_window": False, "max_window_layers": 0},
        {"auto_map": {"AutoModel": "x.X"}, "model_name": "mine", "max_sequence_length": 2, "bias": False},
    ],
    ids=str,
)
def test_an_option_that_does_nothing_at_its_value_leaves_the_logits_alone(options):
    tokens = pg.asarray([[3, 1, 4, 1, 5]])
    np.testing.assert_array_equal(tiny_model("llama", **options)(tokens), tiny_model("llama")(tokens))


def test_building_a_large_model_computes_nothing():
    before = pg.stats("cpu").kernels_launched
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    model = build(CONFIGS["llama"] | sizes | {"num_attention_heads": 64, "num_key_value_heads": 8})
    assert sum(np.prod(slot.shape) for slot in model.slots().values()) == 70_553_706_496  # Llama 3 70B.
    assert pg.stats("cpu").kernels_launched == before


@pytest.mark.parametrize("kind", ["gpt2", "rwkv7"])
def test_a_checkpoint_comes_back_as_it_went_in(kind):
    model = build(CONFIGS[kind] | ({"n_layer": 1} if kind == "gpt2" else {"num_hidden_layers": 1}))
    weights = seeded_weights({name: slot.shape for name, slot in model.slots().items()})
    saved = with_weights(model, weights, "cpu").checkpoint()
    pg.eval(saved)
    assert saved.keys() == weights.keys()
    for name, values in weights.items():
        np.testing.assert_array_equal(saved[name], values, strict=True)


def test_a_weight_of_the_wrong_shape_is_refused():
    model = build(CONFIGS["gpt2"])
    with pytest.raises(pg.ShapeError, match=r"needs \(32, 96\)"):
        model.set_weight(model.slots()["transformer.h.0.attn.c_attn.weight"], pg.zeros((96, 32)))


def test_divisors_scale_each_frequency():
    scaling = {"rope_scaling": {"rope_type": "divisors", "divisors": [1, 1, 2.5, 8]}}
    frequencies = build(CONFIGS["llama"] | scaling).model.rotary.frequencies
    np.testing.assert_allclose(frequencies, [1, 0.1, 0.004, 0.000125], rtol=1e-6)
