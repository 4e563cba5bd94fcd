"""From a GGUF file's metadata to the config.json of its model."""

from typing import Any, NoReturn

from parigrad.core.errors import FileError
from parigrad.io.gguf import GgufFile
from parigrad.models.architectures.rotary import scaling_of_divisors

ROPE_DIVISORS = "rope_freqs.weight"

_LLAMA = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
# For each architecture, the keys that a file must have, and their names in a config.
_REQUIRED = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gpt2": {
        "context_length": "n_positions",
        "embedding_length": "n_embd",
        "feed_forward_length": "n_inner",
        "block_count": "n_layer",
        "attention.head_count": "n_head",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
    },
    "mamba": {
        "embedding_length": "hidden_size",
        "block_count": "num_hidden_layers",
        "ssm.conv_kernel": "conv_kernel",
        "ssm.inner_size": "intermediate_size",
        "ssm.state_size": "state_size",
        "ssm.time_step_rank": "time_step_rank",
        "attention.layer_norm_rms_epsilon": "layer_norm_epsilon",
    },
}
_ROPE_SCALING = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_HARMLESS = {"vocab_size", "rope.scaling.finetuned"}
_UNUSED_BY_MAMBA = {"context_length", "feed_forward_length", "attention.head_count"}
_NEUTRAL = {"expert_count": 0, "expert_used_count": 0, "attention.causal": True, "ssm.dt_b_c_rms": False}
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p", "penalty_last_n", "xtc_probability", "mirostat")}


class _Keys:
    """The keys of one architecture. Each is taken once, so that those left over can be refused."""

    def __init__(self, file: GgufFile, kind: str) -> None:
        self.path, self.prefix = file.path, f"{kind}."
        self.left = {k.removeprefix(self.prefix): v for k, v in file.metadata.items() if k.startswith(self.prefix)}

    def refuse(self, key: str, value: Any) -> NoReturn:
        raise FileError(
            f"{self.path} has {self.prefix}{key:.80} = {value!r:.80}, which is not supported. "
            "Use a model without that option."
        )

    def take(self, key: str, default: Any = None) -> Any:
        if (value := self.left.pop(key, default)) is None:
            raise FileError(f"{self.path} lacks the key {self.prefix}{key}. Convert the model again.")
        if type(value) not in ((int, float) if key.endswith(("epsilon", "freq_base")) else (int,)) or not value > 0:
            self.refuse(key, value)
        return value

    def expect(self, key: str, value: Any) -> None:
        if (found := self.left.pop(key, value)) != value:
            self.refuse(key, found)


def config_of(file: GgufFile) -> dict[str, Any]:
    kind = file.metadata.get("general.architecture")
    if not isinstance(kind, str) or kind not in _REQUIRED:
        raise FileError(
            f"{file.path} has the architecture {kind!r:.80}, which is unknown in GGUF files. "
            f"Use a model that is one of {', '.join(_REQUIRED)}."
        )
    if (embedding := file.tensors.get("token_embd.weight")) is None or len(embedding.shape) != 2:
        raise FileError(f"{file.path} lacks the matrix 'token_embd.weight'. Give the file of a whole model.")
    keys = _Keys(file, kind)
    config = {name: keys.take(key) for key, name in _REQUIRED[kind].items()}
    config |= {"model_type": kind, "vocab_size": embedding.shape[0]}
    config["tie_word_embeddings"] = "output.weight" not in file.tensors
    roles = {role: file.metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")}
    config |= {f"{role}_token_id": token for role, token in roles.items() if type(token) is int}
    if kind == "mamba":
        config["use_bias"] = "blk.0.ssm_in.bias" in file.tensors
    elif kind != "gpt2":
        config |= _llama_options(file, keys, config)
    for key, value in list(keys.left.items()):
        if key not in _HARMLESS and not (kind == "mamba" and key in _UNUSED_BY_MAMBA) and _NEUTRAL.get(key) != value:
            keys.refuse(key, value)
    return config


def generation_config_of(file: GgufFile) -> dict[str, Any]:
    found = {name: file.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    # A float32 0.6 would be saved as 0.6000000238418579.
    settings = {
        name: float(f"{x:.7g}") if type(x) is float else x for name, x in found.items() if type(x) in (int, float)
    }
    return settings | ({"do_sample": True} if settings.get("temperature") else {})


def _llama_options(file: GgufFile, keys: _Keys, config: dict[str, Any]) -> dict[str, Any]:
    heads = config["num_attention_heads"]
    head_width = keys.take("attention.key_length", config["hidden_size"] // heads)
    keys.expect("attention.value_length", head_width)
    keys.expect("rope.dimension_count", head_width)
    base = keys.take("rope.freq_base", 10000.0)
    return {
        "head_dim": head_width,
        "num_key_value_heads": keys.take("attention.head_count_kv", heads),
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
        "rope_theta": base,
        "rope_scaling": _rope_scaling(file, keys, base),
    }


def _rope_scaling(file: GgufFile, keys: _Keys, base: float) -> dict[str, Any] | None:
    if (divisors := file.tensors.get(ROPE_DIVISORS)) is not None:
        return scaling_of_divisors(divisors.read(), base)
    options = {name: keys.left.pop(f"rope.scaling.{key}", None) for key, name in _ROPE_SCALING.items()}
    kind = keys.left.pop("rope.scaling.type", "linear" if options["factor"] else "none")
    if kind not in ("none", "linear", "yarn"):
        keys.refuse("rope.scaling.type", kind)
    return (
        None if kind == "none" else {"rope_type": kind} | (options if kind == "yarn" else {"factor": options["factor"]})
    )
