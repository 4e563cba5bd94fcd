"""Files that llama.cpp's own tools made, and its perplexity on them. PARIGRAD_LLAMA_CPP names a built checkout."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from gguf_files import converted, metadata_of, values_of, write
from op_table import FULL
from tiny_models import CONFIGS, seeded_weights

import parigrad as pg
from benchmarks.contenders import llama_cpp
from benchmarks.rows.quantized import MODEL
from parigrad.cli.main import main
from parigrad.io.gguf import open_gguf
from parigrad.models import load
from parigrad.models.architectures import build
from parigrad.tokenizers.gguf_vocabulary import tokenizer_of

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.skipif(not os.environ.get(llama_cpp.VARIABLE), reason=f"{llama_cpp.VARIABLE} is not set"),
    pytest.mark.usefixtures("on_cpu"),
]
TEXT = {"text_file": ROOT / "LICENSE", "context": 256, "chunks": 4}


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


@pytest.fixture(scope="module")
def real_file(folder, tmp_path_factory):
    return llama_cpp.convert(folder, tmp_path_factory.mktemp("real") / "model.gguf", "bf16")


def seeded_file(config, tokenizer_folder, folder):
    """With a real tokenizer, since the converter accepts no other."""
    weights = seeded_weights({name: slot.shape for name, slot in build(config).slots().items()})
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    # The converter goes by "architectures". This type would make it cut text in a way that the tokenizer does not.
    (folder / "config.json").write_text(json.dumps(config).replace('"qwen2"', '"llama"'))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer_folder / name, folder)
    path = llama_cpp.convert(folder, folder / "model.gguf", "f32")
    (folder / "config.json").write_text(json.dumps(config))
    return path


@pytest.fixture(scope="module")
def wide_file(folder, tmp_path_factory):
    config = CONFIGS["llama"] | {"architectures": ["LlamaForCausalLM"], "vocab_size": 49152, "rms_norm_eps": 1e-5}
    config |= {"hidden_size": 512, "intermediate_size": 768, "tie_word_embeddings": True}
    config["rope_scaling"] = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    config["rope_scaling"] |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return seeded_file(config, folder, tmp_path_factory.mktemp("wide"))


def assert_same_logits(path, folder):
    ours, wanted = (np.asarray(load(source)[0](pg.arange(24)[None] * 99)) for source in (path, folder))
    np.testing.assert_allclose(ours, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())


def test_a_converted_model_has_the_weights_tokens_and_template_of_its_folder(real_file, folder):
    (model, tokenizer), (original, wanted) = (load(source, dtype=pg.bfloat16) for source in (real_file, folder))
    weights = model.state_dict()
    assert [name for name, x in original.state_dict().items() if not np.array_equal(x, weights[name])] == []
    chat = [{"role": "user", "content": (ROOT / "docs" / "benchmarks.md").read_text() + " 日本語 🙂\r\n"}]
    assert tokenizer.encode_chat(chat) == wanted.encode_chat(chat)
    assert tokenizer.stop_tokens >= wanted.stop_tokens


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_perplexity_is_within_a_hundredth_of_llama_cpp(format, real_file):
    path = llama_cpp.quantize(real_file, format)
    wanted, loaded = llama_cpp.perplexity(path, **TEXT), load(path)
    for precision in ("highest", "int8"):
        with pg.matmul_precision(precision):
            ours = llama_cpp.our_perplexity(*loaded, **TEXT)
        print(f"{format} at {precision}: {ours:.4f}, and llama.cpp {wanted}")
        assert ours == pytest.approx(wanted, rel=0.01)


def test_llama_3_scaling_survives_conversion(wide_file):
    assert_same_logits(wide_file, wide_file.parent)


@pytest.mark.parametrize("format", ["q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"])
def test_a_model_of_width_512_agrees_in_each_format(format, wide_file):
    path = llama_cpp.quantize(wide_file, format, "--pure")
    matrices = [x for name, x in pg.load(path).items() if name.startswith("blk.0") and len(x.shape) == 2]
    assert {x.format for x in matrices} == {format}
    for x in matrices:
        np.testing.assert_array_equal(pg.dequantize(x), values_of(np.asarray(x.data), format))
    text = TEXT | {"context": 128, "chunks": 2}
    ours, wanted = llama_cpp.our_perplexity(*load(path), **text), llama_cpp.perplexity(path, **text)
    print(f"{format}: {ours:.1f}, and llama.cpp {wanted}")
    assert ours == pytest.approx(wanted, rel=0.01)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "gpt2", "mamba"] if FULL else ["qwen3"])
def test_other_architectures_survive_conversion(kind, folder, tmp_path):
    name = "GPT2LMHeadModel" if kind == "gpt2" else f"{kind.title()}ForCausalLM"
    extra = {"n_ctx": 400, "layer_norm_epsilon": 1e-5} if kind == "gpt2" else {"rms_norm_eps": 1e-6}
    config = CONFIGS[kind] | {"architectures": [name], "vocab_size": 49152} | ({} if kind == "mamba" else extra)
    assert_same_logits(seeded_file(config, folder, tmp_path), tmp_path)


def cases_of(path):
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    return zip(texts, ([*map(int, line.split())] for line in Path(f"{path}.out").read_text().split("\n")), strict=True)


def tuned_and_converted(path, folder):
    job = [
        "--model",
        path,
        "--steps",
        1,
        "--context",
        8,
        "--batch",
        16,
        "--lr",
        0.1,
        "--device",
        "cpu",
        "--out",
        folder,
    ]
    assert main(["train", str(ROOT / "LICENSE"), *map(str, job)]) == 0
    return llama_cpp.convert(folder, folder / "again.gguf", "f32")


@pytest.mark.parametrize(
    ("kind", "name"),
    [("llama", "llama-spm"), ("llama", "llama-bpe"), ("qwen2", "qwen2"), ("qwen3", "qwen2"), ("gpt2", "gpt-2")]
    + [("mamba", "mpt")],
)
def test_a_model_that_was_fine_tuned_from_a_file_converts_back(kind, name, tmp_path):
    vocabulary = llama_cpp.checkout() / "models" / f"ggml-vocab-{name}.gguf"
    keys = {key: x for key, x in open_gguf(vocabulary).metadata.items() if key.startswith("tokenizer.")}
    config = CONFIGS[kind] | {"vocab_size": len(keys["tokenizer.ggml.tokens"])}
    weights = seeded_weights({name: slot.shape for name, slot in build(config).slots().items()})
    keys |= metadata_of(config) | {"general.sampling.temp": 0.6}
    first = write(tmp_path / "first.gguf", kind, keys, converted(config, weights))
    again = tuned_and_converted(first, tmp_path / "tuned")
    assert_same_logits(again, tmp_path / "tuned")
    (_, before), (model, after) = load(first), load(again)
    assert (after.stop_tokens, model.generation_config["temperature"]) == (before.stop_tokens, 0.6)
    for text, tokens in cases_of(vocabulary):
        assert after.encode(text) == llama_cpp.tokens(again, text) == before.encode("") + tokens


@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "llama-spm", "mpt", "qwen2"])
def test_tokenizers_give_the_tokens_that_llama_cpp_expects(name):
    path = llama_cpp.checkout() / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = tokenizer_of(open_gguf(path))
    for text, tokens in cases_of(path):
        assert tokenizer.encode(text, add_special_tokens=False) == tokens
        assert tokenizer.decode(tokens) == text
