"""`models.load` on folders: good ones, ones as people save them, and bad ones."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from model_folders import write_folder, write_json
from safetensors.numpy import load_file, save_file
from tiny_models import CONFIGS

import parigrad as pg
from parigrad.cli.main import main
from parigrad.models import load

NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 269060552\n"


@pytest.fixture
def folder(tmp_path):
    write_folder(tmp_path / "model")
    return tmp_path / "model"


def assert_holds(model, weights):
    held = {name: array.numpy() for name, array in model.checkpoint().items()}
    assert held.keys() == weights.keys()
    for name, values in weights.items():
        assert held[name].dtype == values.dtype
        np.testing.assert_array_equal(held[name], values, err_msg=name)


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize("kind", CONFIGS)
def test_every_weight_reaches_its_place_from_shards(tmp_path, kind):
    weights = write_folder(tmp_path, kind, shards=3)
    assert_holds(load(str(tmp_path), "cpu")[0], weights)


@pytest.mark.parametrize(("stored", "wanted"), [(pg.bfloat16, None), (pg.float32, pg.bfloat16), (pg.float16,) * 2])
@pytest.mark.sampled(0.3)
def test_weights_of_many_runs_take_the_dtype_and_the_device(tmp_path, device, stored, wanted):
    write_folder(tmp_path, vocab_size=20001, num_hidden_layers=1)
    edit_weights(tmp_path, lambda weights: weights.update({name: x.astype(stored) for name, x in weights.items()}))
    with pg.default_device("cpu"):
        model, _ = load(tmp_path, device, wanted)
    assert {array.device for array in model.state_dict().values()} == {pg.zeros(1).device}
    assert_holds(
        model, {n: x.astype(wanted or "float32") for n, x in load_file(tmp_path / "model.safetensors").items()}
    )


@pytest.mark.sampled(0)
def test_a_matrix_of_many_runs_is_packed_as_if_whole(tmp_path, device):
    weights = write_folder(tmp_path, vocab_size=20001, num_hidden_layers=1, tie_word_embeddings=True)
    held = load(tmp_path, quantize="q8_0")[0].model.embed_tokens.weight
    np.testing.assert_array_equal(held.data.numpy(), gguf.quantize(weights[EMBEDDING], gguf.GGMLQuantizationType.Q8_0))


def test_gpt2_loads_as_first_published_with_no_prefix_its_masks_and_a_copy_of_its_embedding(tmp_path):
    weights = write_folder(tmp_path, "gpt2")
    extras = {"h.0.attn.bias": np.tri(4, dtype=bool), "lm_head.weight": weights["transformer.wte.weight"].copy()}
    save_file(
        {name.removeprefix("transformer."): x for name, x in weights.items()} | extras, tmp_path / "model.safetensors"
    )
    assert_holds(load(tmp_path, "cpu")[0], weights)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_a_byte_order_mark_and_crlf_loads(tmp_path, encoding):
    weights, chat = write_folder(tmp_path, shards=2), [{"role": "user", "content": "é"}]
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}\n{{ messages[0].content }}\n")
    for path in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    model, tokenizer = load(tmp_path, "cpu")
    assert_holds(model, weights)
    assert tokenizer.decode(tokenizer.encode_chat(chat)) == "<s>\né"


@pytest.mark.parametrize("kind", ["gpt", "rwkv7"])
@pytest.mark.sampled(0.5, on=(None,))
def test_what_train_saved_loads_with_a_tokenizer_of_bytes(tmp_path, kind):
    sizes = "--layers 1 --width 32 --heads 2 --context 16 --batch 8 --steps 1 --device cpu"
    assert main(["train", __file__, "--model", kind, "--out", str(tmp_path), *sizes.split()]) == 0
    model, tokenizer = load(tmp_path, "cpu")
    np.testing.assert_equal(
        {n: x.numpy() for n, x in model.state_dict().items()}, load_file(tmp_path / "model.safetensors")
    )
    assert tokenizer.encode("aé") == [97, 195, 169]
    config = json.loads((tmp_path / "config.json").read_text())
    for change in {"format_version": 2}, {"architecture": "bert"}, {"sizes": config["sizes"] | {"layers": 10**9}}:
        write_json(tmp_path / "config.json", config | change)
        with pytest.raises(pg.FileError, match=f"config.json: .*{min(change)}"):
            load(tmp_path, "cpu")


def test_a_model_without_a_tokenizer_loads_and_says_so_when_given_text(folder):
    (folder / "tokenizer.json").unlink()
    _, tokenizer = load(folder, "cpu")
    with pytest.raises(pg.FileError, match="has no tokenizer.json"):
        tokenizer.encode("hi")


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def weights_file(change):
    return rewrite("model.safetensors", change)


def header(change):
    def changed(data):
        end = 8 + int.from_bytes(data[:8], "little")
        table = json.loads(data[8:end])
        change(table)
        return len(text := json.dumps(table).encode()).to_bytes(8, "little") + text + data[end:]

    return weights_file(changed)


def tensors(**changes):
    return lambda folder: edit_weights(folder, lambda weights: weights.update(changes))


def config(**changes):
    return lambda folder: write_json(folder / "config.json", CONFIGS["llama"] | changes)


def index(places):
    def change(folder):
        (folder / "model.safetensors").rename(folder / "a.safetensors")
        (folder / "b.safetensors").write_bytes((folder / "a.safetensors").read_bytes())
        write_json(folder / "model.safetensors.index.json", {"weight_map": places})

    return change


def tied(folder):
    config(tie_word_embeddings=True)(folder)


FAULTS = {
    "cut in the data": (weights_file(lambda x: x[:-1]), "model.safetensors is truncated: its header claims"),
    "cut in the header": (weights_file(lambda x: x[:99]), "model.safetensors is truncated or corrupt"),
    "empty": (weights_file(lambda x: b""), "model.safetensors is truncated: it holds only 0"),
    "huge header": (weights_file(lambda x: b"\xff" * 8 + x[8:]), "claims 18,446,744,073,709,551,615 bytes"),
    "garbled header": (weights_file(lambda x: x[:20] + b"\xff" * 9 + x[29:]), "model.safetensors is corrupt"),
    "huge tensor": (header(lambda x: x[NORM].update(shape=[2**48], data_offsets=[0, 2**50])), "is truncated"),
    "shape beyond its bytes": (header(lambda x: x[NORM].update(shape=[2**40])), "model.safetensors is corrupt"),
    "overlap": (header(lambda x: x[NORM].update(data_offsets=[0, 128])), "model.safetensors is corrupt"),
    "no offsets": (header(lambda x: x[NORM].pop("data_offsets")), "model.safetensors is corrupt"),
    "web page": (weights_file(lambda x: b"<!DOCTYPE html><p>Sign in"), "not a safetensors file: it starts with b'<!D"),
    "pointer": (weights_file(lambda x: POINTER), "model.safetensors is a Git LFS pointer"),
    "renamed pickle": (weights_file(lambda x: pickle.dumps(list(range(9)))), "model.safetensors is a pickle"),
    "pickle": (lambda x: (x / "model.safetensors").rename(x / "pytorch_model.bin"), "pytorch_model.bin is a pickle"),
    "missing tensor": (lambda x: edit_weights(x, lambda w: w.pop(NORM)), f"{NORM} is missing from .*model.safetensors"),
    "misshapen": (tensors(**{NORM: np.ones(33, "f")}), rf"{NORM} in .*safetensors has shape \(33,\), .* \(32,\)"),
    "integers": (tensors(**{NORM: np.ones(32, "i1")}), f"{NORM} in .*safetensors is I8"),
    "nan": (tensors(**{NORM: np.full(32, np.nan, "f")}), f"{NORM} in .*safetensors holds NaN"),
    "twice": (tensors(**{"norm.weight": np.ones(32, "f")}), "safetensors holds .*norm.weight, which the config"),
    "fewer layers": (config(num_hidden_layers=1), "safetensors holds model.layers.1"),
    "false tie": (tied, f"lm_head.weight in .*safetensors differs from {EMBEDDING}"),
    "huge model": (config(hidden_size=2**23), "has shape"),
    "architecture": (config(model_type="bert", auto_map={"AutoModel": "x.X"}), "config.json: .*'bert' is unknown"),
    "option": (config(quantization_config={"bits": 4}), "config.json: .*quantization_config"),
    "stop token": (config(eos_token_id="2"), "eos_token_id in config.json"),
    "no config": (lambda x: (x / "config.json").unlink(), "has no config.json"),
    "cut config": (rewrite("config.json", lambda x: x[:30]), "config.json is not whole JSON .*line 3"),
    "nested config": (rewrite("config.json", lambda x: b"[" * 10**5), "config.json is not whole JSON"),
    "list config": (rewrite("config.json", lambda x: b"[]"), "config.json holds a JSON list"),
    "latin config": (rewrite("config.json", lambda x: b'{"a": "\xe9"}'), "config.json is not UTF-8"),
    "cut tokenizer": (rewrite("tokenizer.json", lambda x: x[:999]), "tokenizer.json is not a whole tokenizer"),
    "tokenizer pointer": (rewrite("tokenizer.json", lambda x: POINTER), "tokenizer.json is a Git LFS pointer"),
    "missing shard": (index({"x": "a.safetensors", "y": "c.safetensors"}), "has no c.safetensors"),
    "repeated shard": (index({"x": "a.safetensors", "y": "b.safetensors"}), "is in both .*a.safetensors and"),
    "shard elsewhere": (index({"x": "../model/a.safetensors"}), "index.json names '../model/a.safetensors'"),
    "no shards": (index([]), "index.json has no weight_map"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_named_with_its_cause(folder, fault):
    damage, message = FAULTS[fault]
    damage(folder)
    with pytest.raises(pg.FileError, match=message) as caught:
        load(folder, "cpu")
    assert str(folder) in str(caught.value)


def test_a_weight_that_overflows_the_dtype_is_refused(folder):
    tensors(**{NORM: np.full(32, 1e5, "f")})(folder)
    with pytest.raises(pg.FileError, match=f"{NORM} .* overflows float16"):
        load(folder, "cpu", "float16")


def test_a_tokenizers_package_with_another_interface_is_blamed_and_not_the_file(folder, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.0")
    with pytest.raises(pg.Error, match='^pretrained models need tokenizers 0.x.*pip install "tokenizers<1"'):
        load(folder, "cpu")


def test_bad_sources_and_arguments_are_refused(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    Path("pointer.gguf").write_bytes(POINTER)
    sources = {
        "": "name is empty",
        "./absent": "absent does not exist",
        "absent.gguf": "absent.gguf does not exist",
        "models/absent.gguf": "absent.gguf does not exist",
        Path("owner/name"): "does not exist",
        "pointer.gguf": "pointer.gguf is a Git LFS pointer",
        "model.safetensors": "Give the folder",
        "owner/name": r'pip install "parigrad\[models\]"',
        None: "hub name or a path",
    }
    for source, message in sources.items():
        with pytest.raises(pg.Error, match=message):
            load(source, "cpu")
    with pytest.raises(pg.DTypeError, match="cannot be int8"):
        load(folder, "cpu", "int8")


MEASURE = """
import re, sys, parigrad as pg
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
pg.models.load(sys.argv[1], "cpu")
before = peak()
model = pg.models.load(sys.argv[2], "cpu")
print(peak() - before)
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's count of memory")
def test_loading_takes_little_more_memory_than_the_weights_even_if_one_is_most_of_them(folder, tmp_path):
    weights = write_folder(tmp_path / "large", "gpt2", vocab_size=400_000)
    command = [sys.executable, "-c", MEASURE, folder, tmp_path / "large"]
    growth = int(subprocess.run(command, capture_output=True, check=True).stdout)
    assert 0.8 < growth / sum(x.nbytes for x in weights.values()) < 1.3
