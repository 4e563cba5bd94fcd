"""Models in GGUF files: their weights, options and tokenizers, and what is refused."""

import gguf
import numpy as np
import pytest
import tokenizers
from gguf_files import FORMATS, converted, kind_of, metadata_of, random_blocks, values_of, write
from op_table import FULL
from tiny_models import CONFIGS, tiny_model

import parigrad as pg
from parigrad.models import generate, load

TEXT = "It's 2024: naïve cafés  cost 12345€.\n\n\tWhy? 日本語 🙂"


def arrays_of(model):
    return {name: np.asarray(x) for name, x in model.checkpoint().items()}


def model_file(folder, kind="llama", metadata=None, tensors=None, **options):
    config = CONFIGS[kind] | options
    weights = converted(config, arrays_of(tiny_model(kind, **options))) | (tensors or {})
    weights = {name: x for name, x in weights.items() if x is not None}
    return write(folder / "model.gguf", kind, metadata_of(config) | (metadata or {}), weights)


def logits(model):
    with pg.default_device("cpu"):
        return np.asarray(model(pg.asarray([[5, 258, 0, 77, 5, 130]])))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("llama", "qwen2", "qwen3", "gpt2", "mamba")),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "tie_word_embeddings": True}),
    ],
)
def test_a_file_gives_back_the_model_that_it_was_made_from(kind, options, tmp_path):
    original, (model, _) = tiny_model(kind, **options), load(model_file(tmp_path, kind, **options), "cpu")
    loaded = arrays_of(model)
    assert loaded.keys() == original.slots().keys()
    for name, values in arrays_of(original).items():
        np.testing.assert_allclose(loaded[name], values, rtol=0, atol=1e-6 if "A_log" in name else 0, strict=True)
    if FULL or kind in ("llama", "qwen2"):
        np.testing.assert_allclose(logits(model), logits(original), atol=1e-5)


@pytest.mark.parametrize(
    ("metadata", "tensors", "options"),
    [
        ({"~.rope.freq_base": 5e5}, {}, {"rope_theta": 5e5}),
        ({"~.rope.scaling.type": "linear", "~.rope.scaling.factor": 4.0}, {}, {"rope_type": "linear", "factor": 4}),
        ({}, {"rope_freqs.weight": np.full(4, 2, np.float32)}, {"rope_type": "linear", "factor": 2}),
        (
            {"~.rope.scaling.type": "yarn", "~.rope.scaling.factor": 4.0, "~.rope.scaling.original_context_length": 64},
            {},
            {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64},
        ),
    ],
)
def test_rotary_options_are_followed(metadata, tensors, options, tmp_path):
    ours = load(model_file(tmp_path, "llama", metadata, tensors), "cpu")[0].model.rotary
    wanted = tiny_model("llama", rope_scaling=options).model.rotary
    assert (ours.frequencies.tolist(), ours.gain) == (wanted.frequencies.tolist(), wanted.gain)


@pytest.mark.parametrize(("head_width", "factor"), [(64, 32.0), (128, 8.0)])
def test_llama_3_divisors_become_the_options_that_the_hub_states(head_width, factor, tmp_path):
    wavelengths = 2 * np.pi * np.float32(5e5) ** (np.arange(0, head_width, 2, dtype=np.float32) / head_width)
    smooth = np.clip((8192 / wavelengths - 1) / 3, 0, 1)
    divisors = {"rope_freqs.weight": (1 / ((1 - smooth) / factor + smooth)).astype(np.float32)}
    model, _ = load(model_file(tmp_path, "llama", {"~.rope.freq_base": 5e5}, divisors, head_dim=head_width), "cpu")
    edges = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
    assert model.config["rope_scaling"] == {"rope_type": "llama3", "factor": factor, **edges}

    divisors["rope_freqs.weight"][0] = 1.5
    model, _ = load(model_file(tmp_path, "llama", {"~.rope.freq_base": 5e5}, divisors, head_dim=head_width), "cpu")
    assert model.config["rope_scaling"]["divisors"] == divisors["rope_freqs.weight"].tolist()


def test_packed_weights_stay_packed_and_give_the_logits_of_their_values(tmp_path):
    config = CONFIGS["llama"] | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    floats = converted(config, arrays_of(tiny_model("llama", **config)))
    matrices = [name for name, x in floats.items() if x.ndim == 2]
    formats = dict(zip(matrices, FORMATS[::-1] * 2, strict=False))
    packed = {name: (random_blocks(*floats[name].shape, format), format) for name, format in formats.items()}
    unpacked = {name: values_of(*pair) for name, pair in packed.items()}
    model, twin = (
        load(write(tmp_path / f"{n}.gguf", "llama", metadata_of(config), floats | weights), "cpu")[0]
        for n, weights in enumerate((packed, unpacked))
    )
    assert sum(x.nbytes for x in model.buffers()) == sum(blocks.nbytes for blocks, _ in packed.values())
    assert all(x.ndim == 1 for x in model.parameters().values())
    np.testing.assert_allclose(logits(model), expected := logits(twin), atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(("kind", "format"), [("llama", "q8_0"), ("gpt2", "q4_0")])
def test_quantize_packs_as_gguf_would_have(kind, format, tmp_path):
    floats, metadata = converted(CONFIGS[kind], arrays_of(tiny_model(kind))), metadata_of(CONFIGS[kind])
    packed = {name: (gguf.quantize(x, kind_of(format)), format) for name, x in floats.items() if x.ndim == 2}
    ours = load(write(tmp_path / "floats.gguf", kind, metadata, floats), "cpu", quantize=format)[0].state_dict()
    theirs = load(write(tmp_path / "packed.gguf", kind, metadata, floats | packed), "cpu")[0].state_dict()
    assert sum(x.dtype is pg.uint8 for x in ours.values()) == len(packed)
    for name, values in theirs.items():
        np.testing.assert_array_equal(np.asarray(ours[name]), np.asarray(values), strict=True)


def nan_scale():
    blocks = random_blocks(32, 32, "q4_1")
    blocks[-1, 2:4] = 255
    return blocks, "q4_1"


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"~.block_count": None}, {}, "lacks the key llama.block_count"),
        ({"~.block_count": 3}, {}, r"model.layers.2.\S* is missing"),
        ({"~.block_count": 1}, {}, r"'blk.1.\S*', which is unknown in a llama model"),
        ({"~.block_count": 2**30}, {}, "num_hidden_layers"),
        ({"~.attention.head_count": 0}, {}, "llama.attention.head_count = 0"),
        ({"~.attention.head_count_kv": [2, 4]}, {}, r"head_count_kv = \[2, 4\]"),
        ({"~.expert_count": 8}, {}, "llama.expert_count = 8"),
        ({"~.attention.sliding_window": 64}, {}, "llama.attention.sliding_window = 64"),
        ({"~.rope.dimension_count": 4}, {}, "llama.rope.dimension_count = 4"),
        ({"~.rope.scaling.type": "longrope"}, {}, "'longrope'"),
        ({"split.count": 2}, {}, "llama-gguf-split --merge"),
        ({}, {"token_embd.weight": None}, "lacks the matrix 'token_embd.weight'"),
        ({}, {"blk.1.attn_q.weight": np.ones((31, 32), np.float32)}, r"q_proj.weight in .* has shape \(31, 32\)"),
        ({}, {"blk.0.ffn_gate_inp.weight": np.ones(4, np.float32)}, "'blk.0.ffn_gate_inp.weight', which is unknown"),
        ({}, {"output_norm.weight": np.ones(32, np.int32)}, "is int32"),
        ({}, {"blk.1.attn_q.weight": nan_scale()}, "holds NaN or infinity"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_would_run_wrongly_is_refused_by_name(metadata, tensors, message, tmp_path):
    with pytest.raises(pg.FileError, match=message) as caught:
        load(model_file(tmp_path, "llama", metadata, tensors), "cpu")
    assert "model.gguf" in str(caught.value)


def test_an_unknown_architecture_is_named(tmp_path):
    with pytest.raises(pg.FileError, match="other.gguf has the architecture 'bert'"):
        load(write(tmp_path / "other.gguf", "bert", {}, {}))


def byte_level(**changes):
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "12", "<|im_end|>", "<s>"]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": [1] * 257 + [3, 3], "merges": ["1 2"]}
    return {f"tokenizer.ggml.{k}": v for k, v in (keys | {"bos_token_id": 258, "eos_token_id": 258} | changes).items()}


@pytest.mark.parametrize(
    ("words", "pieces"),
    [
        ("gpt-2", ["0", "0", "12", "12"]),
        ("smollm", list("001212")),
        ("qwen2", list("001212")),
        ("llama-bpe", ["<s>", "0", "0", "1", "2", "12"]),
    ],
)
def test_text_is_cut_into_words_in_the_way_that_the_file_names(words, pieces, tmp_path):
    _, tokenizer = load(model_file(tmp_path, metadata=byte_level(pre=words)), "cpu")
    assert [tokenizer.decode([token]) for token in tokenizer.encode("001212")] == pieces
    assert tokenizer.decode(tokenizer.encode(TEXT, add_special_tokens=False)) == TEXT


def test_sentencepiece_joins_by_score_and_falls_back_on_bytes(tmp_path):
    tokens = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3] + [6] * 256 + [1] * 5, "bos_token_id": 1}
    keys["scores"] = [0.0] * 261 + [-2.0, -1.0]
    _, tokenizer = load(model_file(tmp_path, metadata={f"tokenizer.ggml.{k}": v for k, v in keys.items()}), "cpu")
    assert [tokens[n] for n in tokenizer.encode("ab aé")] == ["<s>", "▁", "ab", "▁a", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(tokenizer.encode(TEXT, add_special_tokens=False)) == TEXT


def greedy(model, prompt):
    text = list(prompt)
    for _ in range(3):
        text.append(int(model(pg.asarray([(text + [0] * 5)[:6]], device="cpu"))[0, len(text) - 1].argmax()))
    return text[len(prompt) :]


def test_the_chat_template_and_the_stop_tokens_come_from_the_file(tmp_path):
    template = {"tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}<|im_end|>"}
    path = model_file(tmp_path, metadata=byte_level(add_bos_token=True) | template)
    model, tokenizer = load(path, "cpu")
    assert tokenizer.encode_chat([{"role": "user", "content": "12"}]) == [258, 256, 257]
    assert tokenizer.stop_tokens == {257, 258}
    wanted = tokenizer.decode(greedy(model, [258, 256, 257]))
    assert "".join(generate(model, tokenizer, "12", max_tokens=3, temperature=0)) == wanted


def test_a_packed_model_generates_with_int8_products(tmp_path):
    """From the start token alone, since whether a longer prompt's products are rounded depends on the processor."""
    model, tokenizer = load(model_file(tmp_path, metadata=byte_level(add_bos_token=True)), "cpu", quantize="q8_0")
    with pg.matmul_precision("int8"):
        wanted = tokenizer.decode(greedy(model, [258]))
    assert "".join(generate(model, tokenizer, "", max_tokens=3, temperature=0, raw=True)) == wanted


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"merges": ["1 3"]}, "the merge '1 3'"),
        ({"tokens": [1, 2]}, "tokenizer.ggml.tokens"),
        ({"token_type": [1]}, "tokenizer.ggml.token_type"),
        ({"eos_token_id": 999}, "its eos token, 999"),
        ({"pre": "tekken"}, "tokenizer.ggml.pre = 'tekken'"),
        ({"model": "t5"}, "tokenizer.ggml.model = 't5'"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_named(changes, message, tmp_path):
    with pytest.raises(pg.FileError, match=f"model.gguf.*{message}"):
        load(model_file(tmp_path, metadata=byte_level(**changes)), "cpu")[1].encode("a")
