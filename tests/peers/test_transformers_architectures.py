"""Each architecture against its peer, from the same seeded weights: the logits, and greedy tokens from the cache."""

import numpy as np
import pytest
import torch
import transformers
from tiny_models import CONFIGS, seeded_weights, skip_slow_driver, tiny_model, with_weights

import parigrad as pg
from benchmarks.results import OURS
from benchmarks.rows import decode
from parigrad.models.architectures import build
from parigrad.models.decoder import Decoder, Sampling, capacity_for

NEW_TOKENS = 64
# One prompt takes several chunks, and the other leaves most of them as padding.
PROMPTS = [np.random.default_rng(length).integers(0, 256, length).tolist() for length in (141, 3)]
FIRST_CONTEXT = {"original_max_position_embeddings": 100}
WINDOW_IN_ONE_LAYER = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
OPTIONS = {
    "gpt2, untied and rescaled": CONFIGS["gpt2"]
    | {"tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False}
    | {"n_inner": 48, "activation_function": "gelu", "layer_norm_epsilon": 0.01},
    "llama, biased with linear scaling": CONFIGS["llama"]
    | {"attention_bias": True, "mlp_bias": True, "hidden_act": "relu", "rms_norm_eps": 0.01}
    | {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama 3": CONFIGS["llama"]
    | {"rope_theta": 50.0}
    | {
        "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | FIRST_CONTEXT
    },
    "qwen3 with yarn": CONFIGS["qwen3"] | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | FIRST_CONTEXT},
    "mamba, untied and biased": CONFIGS["mamba"]
    | {"tie_word_embeddings": False, "use_bias": True, "use_conv_bias": False, "conv_kernel": 3}
    | {"expand": 3, "state_size": 4, "time_step_rank": 5},
}


def their_model(config, rounded_to=torch.float32):
    """The model on the cpu, and its weights by its own names."""
    options = transformers.AutoConfig.for_model(**{k: dict(v) if isinstance(v, dict) else v for k, v in config.items()})
    model = transformers.AutoModelForCausalLM.from_config(options).eval().requires_grad_(False)
    parameters = dict(model.named_parameters())
    for name, values in seeded_weights({name: x.shape for name, x in parameters.items()}).items():
        parameters[name].copy_(torch.tensor(values).to(rounded_to))
    return model, {name: x.numpy() for name, x in parameters.items()}


def their_logits(model):
    return lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def greedy_texts(model):
    decoder = Decoder(model, len(PROMPTS), capacity_for(model, len(PROMPTS[0]) + NEW_TOKENS))
    decoder.prefill(PROMPTS)
    return np.array(list(decoder.tokens(Sampling(), NEW_TOKENS))).T.tolist()


def assert_logits_match(model, theirs, tokens, tolerance=1e-4):
    expected = theirs(tokens)
    actual = np.asarray(model(pg.asarray([tokens])))[0].astype(np.float32)
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def assert_generates_alike(model, theirs):
    """If each token is the peer's best after those before it, the peer's greedy text is the same."""
    texts = greedy_texts(model)
    for prompt, text in zip(PROMPTS, texts, strict=True):
        assert text == theirs(prompt + text)[len(prompt) - 1 : -1].argmax(-1).tolist()
    assert len({token for text in texts for token in text}) > 8
    assert_logits_match(model, theirs, PROMPTS[0] + texts[0])


@pytest.fixture(autouse=True)
def one_thread():
    """PyTorch's pool spends more time on waking than on models this small."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2", "qwen3", "mamba"])
def test_logits_and_greedy_tokens_match(kind, natively):
    skip_slow_driver(natively)
    theirs, weights = their_model(CONFIGS[kind] | (WINDOW_IN_ONE_LAYER if kind == "qwen2" else {}))
    model = build(theirs.config.to_diff_dict())  # As it would be saved, with every option that they write.
    assert set(model.slots()) == set(weights)
    assert_generates_alike(with_weights(model, weights, natively), their_logits(theirs))


@pytest.mark.parametrize("name", OPTIONS)
def test_options_change_the_maths_alike(name):
    theirs, weights = their_model(OPTIONS[name])
    with pg.default_device("cpu"):
        for config in (OPTIONS[name], theirs.config.to_diff_dict()):  # Older and newer spellings.
            assert_logits_match(with_weights(build(config), weights, "cpu"), their_logits(theirs), PROMPTS[0])


def test_bfloat16_picks_the_best_tokens_up_to_rounding(natively):
    skip_slow_driver(natively)
    config = CONFIGS["llama"] | {"hidden_size": 256, "num_key_value_heads": 1}  # Heads that tensor cores take.
    theirs, weights = their_model(config, torch.bfloat16)
    model, tolerance = with_weights(build(config), weights, natively, pg.bfloat16), 0.05  # Of 8 bits, 2 layers lose 3.
    for prompt, text in zip(PROMPTS, greedy_texts(model), strict=True):
        logits = their_logits(theirs)(prompt + text)[len(prompt) - 1 : -1]
        assert (logits.max(-1) - logits[range(NEW_TOKENS), text]).max() <= tolerance * np.abs(logits).max()
    assert_logits_match(model, their_logits(theirs), PROMPTS[0], tolerance)


def official_rwkv_weights(stored):
    """Undoes the renaming by which flash-linear-attention converts the official checkpoints."""
    names = {"model.embeddings": "emb", "model.norm": "ln_out", "lm_head": "head", "model.layers": "blocks"}
    names |= {"pre_norm": "ln0", "attn_norm": "ln1", "ffn_norm": "ln2", "attn.": "att.", "g_norm": "ln_x"}
    names |= {"r_proj": "receptance", "k_proj": "key", "v_proj": "value", "o_proj": "output"}
    names |= {"_lora.lora.0.weight": "1", "_lora.lora.2.weight": "2", "_lora.lora.2.bias": "0"}
    weights = {}
    for name, values in stored.items():
        values = values.T if "lora" in name else values
        for theirs, official in names.items():
            name = name.replace(theirs, official)
        weights[name] = torch.tensor(np.ascontiguousarray(values))
    return weights


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
def test_rwkv7_matches_the_rwkv_package(natively, tmp_path, monkeypatch):
    skip_slow_driver(natively)
    monkeypatch.setenv("RWKV_V7_ON", "1")
    monkeypatch.setenv("RWKV_JIT_ON", "0")
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32  # Importing it turns both on.
    package = pytest.importorskip("rwkv.model")
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before
    model = tiny_model("rwkv7", natively, hidden_size=128, head_dim=64)  # The package's norm assumes such heads.
    stored = seeded_weights({name: slot.shape for name, slot in model.slots().items()})
    torch.save(official_rwkv_weights(stored), tmp_path / "model.pth")
    theirs = package.RWKV(str(tmp_path / "model"), "cpu fp32")
    assert_generates_alike(model, lambda tokens: theirs.forward(tokens, None, full_output=True)[0].numpy())


def test_the_benchmark_row_checks_its_tokens_and_gives_a_share():
    (result,) = decode.run("cpu", CONFIGS["llama"], peers=True, rounds=1, turn_seconds=0.001)
    assert (result.problems, set(result.figures)) == ([], {OURS, decode.FLOOR})
