"""Judges by its name an option that an architecture has not read: is it a note, or might it change the computation?"""

import re
from typing import Any

from parigrad.models import generation_config

_HARMLESS = re.compile(
    "|".join(
        [
            # Where the file came from, and notes for other programs.
            r"_.*|model_type|architectures|auto_map|(torch_)?dtype|name_or_path|tokenizer_.*|transformers\.js_config",
            r"(transformers|unsloth|parigrad_format)_version|unsloth_fixed|is_llama_config|task_specific_params",
            r".*_(file|path|url|by|model_name)|prefix|output_router_logits|context_window",
            r"id2label|label2id|num_labels|summary_.*|classifier_.*|return_dict.*|torchscript|tf_legacy_loss|is_decoder",
            r"output_(attentions|hidden_states|past|scores|logits)|num_logits_to_keep|keys_to_ignore.*|.*[tpe]p_plan",
            # Other names for the context, and the vocabulary before its padding.
            r"(model_)?(max_)?(seq|sequence|context|model)_len(gth)?|model_max_length|n_ctx|(unpadded|real)_vocab_size",
            r"(n|num|max)_positions|(max_)?context_size|pad_vocab_size_(multiple|to)|make_vocab_size_divisible_by",
            # How it was trained, and how fast it runs elsewhere.
            r"initializer_.*|(.*_)?init_(std|device|method)|.*dropout(_p|_prob|_rate)?|.*_pdrop|layerdrop|.*_loss_coef",
            r"(train|training|trained|eval|adam|optimizer|lr|wandb)_.*|global_(step|batch_size)",
            r"(local|global|node|world)_rank|(.*_)?time_?stamp|(start|end|creation|save|total|elapsed)_time",
            r"(max_)?grad_norm|.*checkpointing|pretraining_tp|use_cache|use_bfloat16|.*softmax_in_fp32",
            r"(tensor|pipeline|data|model|sequence)_parallel(_size)?|_?(use_)?flash_?att(n|ention)_?2?",
            r"chunk_size_feed_forward|attn_implementation|tie_encoder_decoder",
            # Tokens, and settings for generation.
            r".*_token_ids?|max_length|early_stopping|num_(beam_groups|return_sequences)|(length|diversity)_penalty",
            r"remove_invalid_values|renormalize_logits",
            *generation_config.NAMES,
        ]
    )
)
# Left over from other architectures. A model's own code might use them for sparse attention.
_LEFT_OVER = ("block_size", "max_window_layers")
# The starts of words for the parts of a network, and for what is done to them.
_COMPUTATION = re.compile(
    r"att(n|en)|q?kv?$|qk|[qv]$|quer|value$|heads?$|window|sliding|causal|bidirect|mask|sink|alibi|nope|softmax|swa$"
    r"|m?rope|rotary|theta|yarn|ntk|logn|pos$|position|sinusoid|interleav|relative|local$|global$|context|seq$"
    r"|.*norm|ln$|rms|eps|act$|activation|[a-z]*[eigw]lu$|gat(e|ing)|mlp|ffn?$|feed$|intermediate|hidden|inner|bias"
    r"|proj(ection|ector)?$|conv(\dd)?$|ssm|mamba|state$|recurren|time$|expand|emb|logit|vocab$|pooling|tied?$|shared?$|residual|parallel$"
    r"|(re)?scal(e|ing|ar)|mult$|multiplier|mup$|factors?$|(soft)?cap(ping)?$|clip|clamp|limit$|alpha|beta|gamma|threshold"
    r"|layers?$|blocks?$|depth|width|dim$|rank|loop|cycles|moe$|expert|rout(e|ing)|topk|encoder|decoder|adapter|lora|peft"
    r"|quant|bits$|compress|spars|prun|vision|audio|image|mode$|shift|offset|skip|chunk|prefix$|patch|ngram"
)
# Switches for what none of our architectures adds.
_ABSENT = re.compile(
    r"(use_|is_|enable_)?(sliding_window|moe|alibi|qk_(layer)?norm|parallel_(attn|residual)|logn_attn|dynamic_ntk"
    r"|bidirectional(_attention)?|mup|bias|mlp_bias|lm_head_bias|rope_traditional|rope_interleaved?|scale_embeddings?)"
)


def is_harmless(name: str, value: Any, has_own_code: bool) -> bool:
    """A `model_type`'s standard code ignores names that it does not know. A model's own code may read any."""
    if _HARMLESS.fullmatch(name) or (value is False and _ABSENT.fullmatch(name)):
        return True
    if name in _LEFT_OVER:
        return not has_own_code
    words = re.findall(r"[a-z\d]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if any(map(_COMPUTATION.match, words)) or {"text", "config"} <= {*words}:
        return False
    return isinstance(value, str) or not has_own_code
