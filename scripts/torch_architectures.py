"""Draws architectures from transformers at random, and compares `pg.from_torch` with PyTorch on each.

    python scripts/torch_architectures.py --seed 0 --count 20
    python scripts/torch_architectures.py bert vit

Each is built small with seeded weights, and its outputs and gradients are compared at three input sizes. The draws go
round text, vision, speech and experts. One counts only if it can be built small by the rules here, runs in PyTorch on
the inputs made here, and is accepted by `torch.export`. None of that depends on parigrad.
"""

import argparse
import contextlib
import inspect
import io
import itertools
import random
import sys
import traceback
import warnings
from collections import Counter

import numpy as np
import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import parigrad as pg

FAMILIES = ("text", "vision", "speech", "experts")
MAX_PARAMETERS = 8_000_000
TOLERANCE = 1e-3  # Of the largest value in an output, or in a gradient.
SMALL = {
    "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim d_embed word_embed_proj_dim pooler_hidden_size "
    "output_hidden_size input_embedding_size output_embedding_size attention_hidden_size": 32,
    "intermediate_size ffn_dim d_ff d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dff mlp_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp": 48,
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_experts_per_tok moe_topk moe_k": 2,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "num_conv_pos_embedding_groups": 4,
    "head_dim d_kv d_head rotary_dim qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank patch_size "
    "num_conv_pos_embeddings": 8,
    "n_group topk_group first_k_dense_replace": 1,
    "vocab_size": 128,
    "image_size": 64,
    "max_source_positions": 32,
}
SMALL = {name: value for names, value in SMALL.items() for name in names.split()}


def model_class(name):
    found = MODEL_MAPPING_NAMES[name]
    return getattr(transformers, found if isinstance(found, str) else found[0])


def family_of(name):
    kind = model_class(name)
    takes = inspect.signature(kind.forward).parameters
    if "input_ids" in takes:
        settings = kind.config_class().to_dict()
        if kind.config_class.sub_configs:
            return None
        return "experts" if any("experts" in key and (settings[key] or 0) > 1 for key in settings) else "text"
    return "vision" if "pixel_values" in takes else "speech" if {"input_values", "input_features"} & {*takes} else None


def small_settings(config):
    settings = {}
    for key, value in config.to_dict().items():
        if isinstance(getattr(config, key, None), transformers.PretrainedConfig):
            settings[key] = value | small_settings(getattr(config, key))
        elif key in SMALL and type(value) is int:
            settings[key] = min(value, SMALL[key])
        elif key.endswith("token_id") and type(value) is int:
            settings[key] = min(value, 3)
        elif key in ("layer_types", "mlp_layer_types") and value:
            settings[key] = [value[0], value[-1]]
        elif key in ("depths", "num_blocks") and isinstance(value, list | tuple):
            settings[key] = [1] * len(value)
        elif key in ("hidden_sizes", "conv_dim") and isinstance(value, list | tuple):
            settings[key] = [16 if key == "conv_dim" else max(8, width // 64 * 8) for width in value]
        elif key == "use_cache":
            settings[key] = False
    return settings


def small_model(name):
    kind = model_class(name)
    settings = small_settings(default := kind.config_class())
    if isinstance(getattr(default, "num_heads", None), list | tuple):  # Swin's stages double the width.
        settings["num_heads"] = [2] * len(default.num_heads)
    config = kind.config_class(**settings)
    with torch.device("meta"):
        if sum(x.numel() for x in kind(config).parameters()) > MAX_PARAMETERS:
            raise ValueError("it is still too large")
    torch.manual_seed(0)
    model = kind(config).float().eval()
    with torch.no_grad():
        for x in model.parameters():  # Zeros and ones would hide a bias or a scale that is left out.
            x.add_(torch.randn_like(x) * 0.05)
    return model


def inputs_for(model, batch, step):
    """The length or the image grows with `step`."""
    takes, config, inputs = inspect.signature(model.forward).parameters, model.config, {}
    if "input_ids" in takes:
        inputs["input_ids"] = torch.randint(4, 20, (batch, 7 + 5 * step))
        if "attention_mask" in takes:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            inputs["attention_mask"][0, -2:] = 0
    elif "pixel_values" in takes:
        side = getattr(config, "image_size", 64)
        side = (side if isinstance(side, int) else side[0]) + 32 * step
        inputs["pixel_values"] = torch.randn(batch, getattr(config, "num_channels", 3), side, side)
    elif "input_values" in takes:
        inputs["input_values"] = torch.randn(batch, 2000 + 700 * step)
    else:
        names = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel"
        bins = next((getattr(config, name) for name in names if hasattr(config, name)), 80)
        shape = (bins, 64) if hasattr(config, "max_source_positions") and hasattr(config, names[0]) else None
        inputs["input_features"] = torch.randn(batch, *(shape or (40 + 12 * step, bins)))
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(4, 20, (batch, 5 + 2 * step))
    return inputs


def three_inputs(model):
    """Where the model takes only one length or size of image, the batch alone changes."""
    found = []
    for step, batch in enumerate((2, 3, 4)):
        try:
            model(**(inputs := inputs_for(model, batch, step)))
        except Exception:
            model(**(inputs := inputs_for(model, batch, 0)))
        found.append(inputs)
    return found


def check_close(what, actual, expected, floor=0.0):
    actual, expected = actual.numpy(), expected.detach().numpy()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{what} has another shape or dtype"
    error, largest = np.abs(actual * 1.0 - expected).max(initial=0), np.abs(expected * 1.0).max(initial=floor)
    assert error <= TOLERANCE * largest, f"{what} is off by {error:.2g} of {largest:.2g}"


def compare(model, samples):
    converted = pg.from_torch(model, **samples[0])
    for inputs in samples:
        expected = [x for x in tree_leaves(model(**inputs)) if isinstance(x, torch.Tensor)]
        weights = {n: torch.randn_like(x) for n, x in enumerate(expected) if x.requires_grad}
        model.zero_grad()
        sum((expected[n] * weight).sum() for n, weight in weights.items()).backward()

        def loss(converted, inputs=inputs, weights=weights):
            result = converted(**{name: pg.asarray(x.numpy()) for name, x in inputs.items()})
            outputs = [x for x in tree_leaves(result if isinstance(result, tuple) else dict(result))]  # noqa: C416
            outputs = [x for x in outputs if isinstance(x, pg.Array)]
            return sum((outputs[n] * pg.asarray(weight.numpy())).sum() for n, weight in weights.items()), outputs

        grads, outputs = pg.grad(loss, has_aux=True)(converted)
        pg.eval(grads, outputs)
        for n, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
            check_close(f"output {n}", actual, wanted)
        wanted = {k: torch.zeros_like(x) if x.grad is None else x.grad for k, x in model.named_parameters()}
        assert grads.keys() == {name for name, x in model.named_parameters() if x.requires_grad}
        # Some gradients, such as that of the keys' bias, are zero but for rounding.
        floor = 1e-3 * max(float(x.abs().max()) for x in wanted.values() if x.numel())
        for name, grad in grads.items():
            check_close(f"the gradient of {name}", grad, wanted[name], floor)


def first_line(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.300}"


def verdict(name, verbose=False):
    try:
        model = small_model(name)
        samples = three_inputs(model)
        if not all(x.isfinite().all() for x in tree_leaves(model(**samples[0])) if isinstance(x, torch.Tensor)):
            raise ValueError("PyTorch's outputs are not finite")
    except Exception as error:
        return "not built", first_line(error)
    try:
        compare(model, samples)
    except Exception as error:
        if verbose:
            traceback.print_exc()
        try:
            torch.export.export(model, (), samples[0])
        except Exception as refusal:
            return "not exported", first_line(refusal)
        return "FAILED", first_line(error)
    return "passed", ""


def drawn(seed):
    """Every architecture once, with the families in turn."""
    names = sorted(MODEL_MAPPING_NAMES)
    random.Random(seed).shuffle(names)
    waiting = {family: [] for family in (*FAMILIES, None)}
    for family in itertools.cycle(FAMILIES):
        while names and not waiting[family]:
            name = names.pop()
            try:
                waiting[family_of(name)].append(name)
            except Exception:  # It needs another package, or has no default settings.
                continue
        if waiting[family]:
            yield family, waiting[family].pop(0)
        elif not any(waiting[other] for other in FAMILIES):
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="model types to run, instead of a draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip", type=int, default=0, help="how many draws to pass over first")
    parser.add_argument("--count", type=int, default=20, help="how many that count to run")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    totals = Counter()
    draws = [(family_of(name), name) for name in options.names] or drawn(options.seed)
    for number, (family, name) in itertools.islice(enumerate(draws), options.skip, None):
        with contextlib.redirect_stderr(sys.stderr if options.names else io.StringIO()):  # Refused graphs are printed.
            outcome, reason = verdict(name, verbose=bool(options.names))
        print(f"{number:3} {family!s:8} {name:28} {outcome} {reason}", flush=True)
        totals[outcome] += 1
        if totals["passed"] + totals["FAILED"] == options.count:
            break
    print(dict(totals))
    return bool(totals["FAILED"])


if __name__ == "__main__":
    raise SystemExit(main())
