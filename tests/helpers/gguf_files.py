"""Blocks and files of GGUF, as the `gguf` package reads and writes them."""

import gguf
import numpy as np

# The offsets of each format's float16 fields. Any other byte may have any value.
HALVES = {name: [0] for name in ("q8_0", "q4_0", "q5_0")} | {name: [0, 2] for name in ("q4_1", "q5_1", "q4_k", "q5_k")}
HALVES["q6_k"] = [208]
FORMATS = list(HALVES)


def kind_of(format):
    return gguf.GGMLQuantizationType[format.upper()]


def random_blocks(rows, width, format):
    (length, nbytes), generator = gguf.GGML_QUANT_SIZES[kind_of(format)], np.random.default_rng([rows, width])
    blocks = generator.integers(0, 256, (rows, width // length, nbytes), np.uint8)
    for at in HALVES[format]:
        scales = generator.uniform(-1, 1, (*blocks.shape[:2], 1)) / (64 if length == 32 else 4096)
        blocks[..., at : at + 2] = scales.astype("<f2").view(np.uint8)
    return blocks.reshape(rows, -1)


def values_of(blocks, format):
    return gguf.dequantize(blocks, kind_of(format))


def write(path, architecture, metadata, tensors):
    """A tensor is an array, or a pair of packed rows and their format. "~" in a key stands for the architecture."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            writer.add_key_value(key.replace("~", architecture), value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        values, format = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, values, raw_dtype=format and kind_of(format))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def metadata_of(config):
    if config["model_type"] == "gpt2":
        sizes = {"~.embedding_length": config["n_embd"], "~.feed_forward_length": 4 * config["n_embd"]}
        sizes |= {"~.block_count": config["n_layer"], "~.context_length": config["n_positions"]}
        return sizes | {"~.attention.head_count": config["n_head"], "~.attention.layer_norm_epsilon": 1e-5}
    sizes = {"~.embedding_length": config["hidden_size"], "~.block_count": config["num_hidden_layers"]}
    if config["model_type"] == "mamba":
        sizes |= {"~.ssm.conv_kernel": 4, "~.ssm.inner_size": 2 * config["hidden_size"], "~.ssm.state_size": 16}
        sizes |= {"~.ssm.time_step_rank": config["hidden_size"] // 16, "~.ssm.dt_b_c_rms": False}
        return sizes | {"~.attention.layer_norm_rms_epsilon": 1e-5, "~.attention.head_count": 0}
    return sizes | {
        "~.context_length": config["max_position_embeddings"],
        "~.feed_forward_length": config["intermediate_size"],
        "~.attention.head_count": config["num_attention_heads"],
        "~.attention.head_count_kv": config["num_key_value_heads"],
        "~.attention.key_length": config.get("head_dim"),
        "~.attention.layer_norm_rms_epsilon": 1e-6,
    }


def converted(config, weights):
    """A checkpoint's weights under the package's names for them, and changed as llama.cpp's converter does."""
    kind, tensors = config["model_type"], {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], 2)
    for name, x in weights.items():
        if kind == "llama" and ("q_proj" in name or "k_proj" in name):
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            x = x.reshape(heads, 2, -1, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        x = x.T if ".c_" in name else -np.exp(x) if name.endswith("A_log") else x.squeeze()
        new_name = names.get_name(name.removeprefix("transformer."), try_suffixes=(".weight", ".bias"))
        tensors[new_name] = np.ascontiguousarray(x)
    return tensors
