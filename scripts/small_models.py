"""Builds the architectures of transformers and timm small, with seeded weights and inputs. It does not use parigrad."""

import contextlib
import importlib.util
import inspect
import itertools
import random
import re

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

FAMILIES = ("text", "vision", "speech", "experts", "text+image", "timm")
MAX_PARAMETERS = 30_000_000
IMAGE_TOKEN = 21  # Above the tokens that are drawn.
SMALL = {
    "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim d_embed word_embed_proj_dim pooler_hidden_size "
    "projection_dim projection_size output_hidden_size input_embedding_size output_embedding_size "
    "attention_hidden_size": 32,
    "intermediate_size ffn_dim d_ff d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dff mlp_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp": 48,
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers depth num_experts_per_tok moe_topk moe_k": 2,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "num_conv_pos_embedding_groups": 4,
    "head_dim d_kv d_head rotary_dim qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank patch_size "
    "num_conv_pos_embeddings num_queries": 8,
    "n_group topk_group first_k_dense_replace": 1,
    "vocab_size": 128,
    "image_size": 64,
    "max_source_positions": 32,
}
SMALL = {name: value for names, value in SMALL.items() for name in names.split()}
# Where not everything can shrink, ever more settings keep their values.
KEPT = ("$^", "image_size|patch_size", "size(?<!vocab_size)|dim|head|^d_|n_embd")
TIMM_SETTINGS = (
    {"img_size": 64}, {"depth": 2}, {"depths": (1, 1, 1, 1)}, {"depths": (1, 1, 1)}, {"layers": (1, 1, 1, 1)},
    {"depth": (1, 1, 1, 1)}, {"depth": (1, 1, 1)}, {"depth_multiplier": 0.2}, {"block_config": (2, 2, 2, 2)},
)  # fmt: skip
TIMM_SIZES = ("test", "zepto|atto|femto|pico", "nano|xx", "tiny|_ti|_t$|micro|mini|xs|0$", "small|_s")


def model_class(name):
    found = MODEL_MAPPING_NAMES[name]
    return getattr(transformers, found if isinstance(found, str) else found[0])


def family_of(name):
    if name.startswith("timm/"):
        return "timm"
    kind = model_class(name)
    takes = {*inspect.signature(kind.forward).parameters}
    has_sound = {"input_values", "input_features"} & takes
    if "input_ids" not in takes:
        return "vision" if "pixel_values" in takes else "speech" if has_sound else None
    if "pixel_values" in takes or has_sound:
        return None if has_sound else "text+image"
    settings = kind.config_class().to_dict()
    return "experts" if any("experts" in key and (settings[key] or 0) > 1 for key in settings) else "text"


def drawn(seed, families=FAMILIES):
    """Every architecture once, with the families in turn. One of timm's is a source file, with all its variants."""
    names, waiting = sorted(MODEL_MAPPING_NAMES), {family: [] for family in (*FAMILIES, None)}
    random.Random(seed).shuffle(names)
    if "timm" in families and importlib.util.find_spec("timm"):
        waiting["timm"] = [f"timm/{name}" for name in sorted(importlib.import_module("timm").list_modules())]
        random.Random(seed).shuffle(waiting["timm"])
    for family in itertools.cycle(families):
        while names and not waiting[family] and family != "timm":
            name = names.pop()
            with contextlib.suppress(Exception):  # It needs another package, or has no default settings.
                waiting[family_of(name)].append(name)
        if waiting[family]:
            yield family, waiting[family].pop(0)
        elif not names and not any(waiting[other] for other in families):
            return


def small_settings(config, kept):
    settings = {}
    for key, value in config.to_dict().items():
        is_list = isinstance(value, list | tuple) and value
        if isinstance(getattr(config, key, None), transformers.PretrainedConfig):
            settings[key] = value | small_settings(getattr(config, key), kept)
        elif re.search(kept, key):
            continue
        elif key in SMALL and type(value) is int:
            settings[key] = min(value, SMALL[key])
        elif key in ("image_token_id", "image_token_index"):
            settings[key] = IMAGE_TOKEN
        elif re.search("token_(id|index)$", key) and type(value) is int:
            settings[key] = min(value, 3)
        elif key == "image_size" and is_list:
            settings[key] = [SMALL[key]] * len(value)
        elif key == "depth_coefficient":
            settings[key] = 0.2
        elif key in ("out_features", "out_indices") and is_list and len(value) == 1:
            settings[key] = None  # The last layer.
        elif key in ("layer_types", "mlp_layer_types") and is_list and isinstance(value[0], str):
            settings[key] = [value[0], value[-1]]
        elif key in ("depths", "depth", "num_blocks", "num_block_repeats", "stage_num_blocks") and is_list:
            settings[key] = [1] * len(value)
        elif key in ("hidden_sizes", "conv_dim") and is_list:
            settings[key] = [16 if key == "conv_dim" else max(8, width // 64 * 8) for width in value]
        elif key in ("num_heads", "num_attention_heads") and is_list:  # One for each stage.
            settings[key] = [2] * len(value)
        elif key in ("use_cache", "use_pretrained_backbone"):
            settings[key] = False
    if "depth_coefficient" in settings:  # EfficientNet's last width follows from the others.
        settings |= {"width_coefficient": 1.0, "hidden_dim": 1280}
    return settings


def size_of(build):
    with torch.device("meta"):
        return sum(x.numel() for x in build().parameters())


def transformers_builders(name):
    kind = model_class(name)
    for kept in KEPT:
        yield lambda kept=kept: kind(kind.config_class(**small_settings(kind.config_class(), kept)))


def timm_builders(name):
    """The smallest of a few variants, with each setting that shrinks it and leaves it working."""
    import timm

    def rank(variant):
        return next((n for n, word in enumerate(TIMM_SIZES) if re.search(word, variant)), len(TIMM_SIZES))

    variants = sorted(timm.list_models(module=name) or [name], key=rank)[:5]
    variant, settings = min(variants, key=lambda x: size_of(lambda: timm.create_model(x))), {"num_classes": 10}
    for more in TIMM_SETTINGS:
        with contextlib.suppress(Exception), torch.device("meta"):
            model = timm.create_model(variant, **settings | more).eval()
            side = (settings | more).get("img_size", model.pretrained_cfg["input_size"][-1])
            model(torch.empty(2, 3, side, side))
            settings |= more
    yield lambda: timm.create_model(variant, **settings)


def seeded(build):
    if size_of(build) > MAX_PARAMETERS:
        raise ValueError("it is still too large")
    torch.manual_seed(0)
    model = build().float().eval()
    with torch.no_grad():
        for x in model.parameters():  # Zeros and ones would hide a bias or a scale that is left out.
            x.add_(torch.randn_like(x) * min(0.05, 0.3 * max(1, x.shape[1:].numel()) ** -0.5))
        for name, x in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                x.add_(torch.rand_like(x) * 0.1)
    return model


def images_for(model, batch, step):
    config = getattr(model.config, "vision_config", None) or model.config
    side = getattr(config, "image_size", None) or 64
    side = (side if isinstance(side, int) else side[0]) + 32 * step
    frames = (config.num_frames,) if hasattr(config, "num_frames") else ()
    return torch.randn(batch, *frames, getattr(config, "num_channels", 3), side, side)


def tokens_for(model, batch, step, images):
    """A language model that sees images needs a placeholder token for each of their features."""
    tokens = torch.randint(4, 20, (batch, 7 + 5 * step))
    if images is None or getattr(model.config, "image_token_id", None) != IMAGE_TOKEN:
        return tokens
    features = model.get_image_features(images)
    features = tree_leaves(getattr(features, "pooler_output", features))
    places = sum(x.shape[:-1].numel() for x in features) // batch
    return torch.cat([torch.full((batch, places), IMAGE_TOKEN), tokens], 1)


def inputs_for(model, batch, step, image_step):
    """The length grows with `step`, and the image with `image_step`."""
    takes, inputs = inspect.signature(model.forward).parameters, {}
    if hasattr(model, "pretrained_cfg"):
        side = model.pretrained_cfg["input_size"][-1] if image_step is None else 64 + 32 * image_step
        return {next(iter(takes)): torch.randn(batch, 3, side, side)}
    if "pixel_values" in takes:
        inputs["pixel_values"] = images_for(model, batch, image_step or 0)
    if "input_ids" in takes:
        inputs["input_ids"] = tokens_for(model, batch, step, inputs.get("pixel_values"))
        if "attention_mask" in takes:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            inputs["attention_mask"][0, -2:] = 0
    elif "input_values" in takes:
        inputs["input_values"] = torch.randn(batch, 2000 + 700 * step)
    elif not inputs:
        config, names = model.config, ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
        bins = next((getattr(config, name) for name in names if hasattr(config, name)), 80)
        shape = (bins, 64) if hasattr(config, "max_source_positions") and hasattr(config, names[0]) else None
        inputs["input_features"] = torch.randn(batch, *(shape or (40 + 12 * step, bins)))
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(4, 20, (batch, 5 + 2 * step))
    return inputs


def first_that_works(attempt, choices):
    errors = []
    for choice in choices:
        try:
            return attempt(choice)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def tensors_in(result):
    return [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]


@torch.no_grad()
def three_inputs(model):
    """Where the model takes only one length or size of image, the batch alone changes."""

    def tried(sizes):
        first, second = (tensors_in(model(**inputs)) for inputs in [inputs_for(model, *sizes)] * 2)
        if not first or not all(x.isfinite().all() for x in first) or not all(map(torch.equal, first, second)):
            raise ValueError("PyTorch's outputs are not finite, or are random")
        return inputs_for(model, *sizes)

    return [first_that_works(tried, [(2 + n, n, n), (2 + n, n, 0), (2 + n, 0, 0), (2 + n, 0, None)]) for n in range(3)]


def small_model(name):
    """The model in evaluation mode, and its keyword arguments at three sizes."""
    builders = timm_builders(name[5:]) if name.startswith("timm/") else transformers_builders(name)
    return first_that_works(lambda build: (model := seeded(build), three_inputs(model)), builders)
