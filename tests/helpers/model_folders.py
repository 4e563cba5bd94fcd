"""Folders laid out as the hub's models are, written by the formats' own libraries."""

import json

import gguf
from gguf_files import converted, kind_of, metadata_of, write
from safetensors.numpy import save_file
from tiny_models import CONFIGS, seeded_weights
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from parigrad.models.architectures import build

TEMPLATE = (
    "{% for m in messages %}{{ bos_token + m.role + '\n' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token + 'assistant\n' }}{% endif %}"
)


def byte_level_tokenizer():
    """256 bytes, and then <s>, </s> and <pad>."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>"])
    return tokenizer


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2), encoding="utf-8")


def write_packed(path, more=()):
    """A Llama of one layer, in Q8_0."""
    config = CONFIGS["llama"] | {"num_hidden_layers": 1}
    floats = converted(config, seeded_weights({name: slot.shape for name, slot in build(config).slots().items()}))
    packed = {name: (gguf.quantize(x, kind_of("q8_0")), "q8_0") for name, x in floats.items() if x.ndim == 2}
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "<s>", "</s>"]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": [1] * 257 + [3, 3], "merges": ["t h"]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"eos_token_id": 258}).items()}
    write(path, "llama", metadata_of(config) | metadata | dict(more), floats | packed)


def write_folder(folder, kind="llama", shards=1, **options):
    """Gives the weights."""
    folder.mkdir(exist_ok=True)
    config = CONFIGS[kind] | options
    weights = seeded_weights({name: slot.shape for name, slot in build(config).slots().items()})
    write_json(folder / "config.json", config)
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE})
    if shards == 1:
        save_file(weights, folder / "model.safetensors")
        return weights
    places = {name: f"model-{1 + n % shards:05}-of-{shards:05}.safetensors" for n, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: x for name, x in weights.items() if places[name] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    return weights
