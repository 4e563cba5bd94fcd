"""The config of a folder that `parigrad train` saves for a new model. docs/training.md describes it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from parigrad.core.errors import ArgumentError
from parigrad.models.gpt import GPT, GPTConfig
from parigrad.models.rwkv7 import RWKV7, RWKV7Config

FORMAT, FORMAT_VERSION = "parigrad-model", 1
_MAX_LAYERS = 1 << 12  # Building millions would take hours, and only then fail.


def config_of(sizes: GPTConfig | RWKV7Config, has_tokenizer: bool = False) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "architecture": "gpt" if isinstance(sizes, GPTConfig) else "rwkv7",
        "tokenizer": "files" if has_tokenizer else "bytes",
        "sizes": dataclasses.asdict(sizes),
    }


def is_own(config: Mapping[str, Any]) -> bool:
    return config.get("format") == FORMAT


def is_of_bytes(config: Mapping[str, Any]) -> bool:
    """Otherwise the folder holds a tokenizer's files."""
    return is_own(config) and config.get("tokenizer") != "files"


def sizes_in(config: Mapping[str, Any]) -> GPTConfig | RWKV7Config:
    if (version := config.get("format_version")) != FORMAT_VERSION:
        raise ArgumentError(
            f"format_version is {version!r}, and this release reads {FORMAT_VERSION}. Upgrade parigrad."
        )
    for key, known in ("architecture", ("gpt", "rwkv7")), ("tokenizer", ("bytes", "files")):
        if config.get(key) not in known:
            raise ArgumentError(f"the {key} {config.get(key)!r} is unknown. This release has {' and '.join(known)}.")
    kind, sizes = GPTConfig if config["architecture"] == "gpt" else RWKV7Config, config.get("sizes")
    names = [field.name for field in dataclasses.fields(kind)]
    if not isinstance(sizes, dict) or {name: type(x) for name, x in sizes.items()} != dict.fromkeys(names, int):
        raise ArgumentError(f"sizes is {sizes!r:.200}. Give a whole number for each of: {', '.join(names)}.")
    if sizes["layers"] > _MAX_LAYERS or max(sizes.values()) >= 2**31:
        raise ArgumentError(f"sizes is {sizes!r:.200}, which no model has. Correct it.")
    return kind(**sizes)


def build(sizes: GPTConfig | RWKV7Config) -> GPT | RWKV7:
    return GPT(sizes) if isinstance(sizes, GPTConfig) else RWKV7(sizes)
