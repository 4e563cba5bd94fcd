"""A model's own settings for generation, under the names of generation_config.json, and what a call makes of them."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from parigrad.core.errors import ArgumentError, DTypeError, Error
from parigrad.io.hub import GENERATION_CONFIG
from parigrad.models.logits_processor import LogitsProcessor
from parigrad.models.sampling import Sampling, checked

MAX_TOKENS, TEMPERATURE = 256, 0.7
# Settings that would change the text and that we lack, each with the value at which it does nothing.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "encoder_no_repeat_ngram_size", "token_healing", "mirostat"), 0),
    **dict.fromkeys(("top_h", "dola_layers", "constraints", "force_words_ids", "watermarking_config")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    "xtc_probability": 0,
    "penalty_last_n": -1,
}
NAMES = frozenset(
    (*Sampling._fields, *LogitsProcessor._fields, *_UNSUPPORTED)
    + ("do_sample", "max_new_tokens", "stop_strings", "suppress_tokens", "bad_words_ids")
)
# Older libraries wrote their own defaults into every config.json.
_WRITTEN_BY_DEFAULT = {"do_sample": False, "temperature": 1, "top_k": 50}
_CURE = "Correct it there, or pass generation_config={} (--ignore-generation-config)."


class GenerationOptions(NamedTuple):
    max_tokens: int
    sampling: Sampling
    processor: LogitsProcessor
    stop_texts: tuple[str, ...]


def within_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a model that has no file for them."""
    return {name: x for name, x in config.items() if name in NAMES and x not in (None, _WRITTEN_BY_DEFAULT.get(name))}


def options_of(config: Mapping[str, Any], max_tokens: int | None, **given: Any) -> GenerationOptions:
    """What the call gives goes before the config. `given` has fields of `Sampling`, and None for those left out."""
    if not isinstance(config, Mapping):
        raise DTypeError(f"generation_config cannot be a {type(config).__name__}. Pass a dict of settings.")
    given = {name: checked(name, value) for name, value in given.items() if value is not None}
    config = {name: value for name, value in config.items() if value not in (None, [], {})}
    for name, neutral in _UNSUPPORTED.items():
        if config.get(name, neutral) != neutral:
            raise ArgumentError(
                f"the model's {GENERATION_CONFIG} has {name} = {config[name]!r:.60}, which is not supported. {_CURE}"
            )

    def read(name: str, parse: Callable[[Any], Any], default: Any) -> Any:
        try:
            return parse(config[name]) if name in config else default
        except (Error, TypeError, ValueError, OverflowError):
            raise ArgumentError(
                f"{name} in the model's {GENERATION_CONFIG} cannot be {config[name]!r:.60}. {_CURE}"
            ) from None

    config |= {"top_k": 0} if config.get("top_k") == -1 else {}  # Servers' way to say that there is no limit.
    stored = {name for name in Sampling._fields if name in config and name not in given}
    fields: dict[str, Any] = {name: read(name, partial(checked, name), None) for name in stored} | given
    samples = read("do_sample", _flag, None)
    if samples is False and given.keys() <= {"repetition_penalty"}:
        fields["temperature"] = 0
    sampling = Sampling(1.0 if samples else TEMPERATURE)._replace(**fields)
    banned = [*read("bad_words_ids", _each(_sequence), ()), *((x,) for x in read("suppress_tokens", _each(_count), ()))]
    processor = LogitsProcessor(
        (*read("sequence_bias", _each(_biased), ()), *((sequence, -math.inf) for sequence in banned)),
        read("begin_suppress_tokens", _each(_count), ()),
        read("no_repeat_ngram_size", _count, 0),
        0 if "min_new_tokens" in config else read("min_length", _count, 0),
        read("min_new_tokens", _count, 0),
        read("presence_penalty", _finite, 0),
        read("frequency_penalty", _finite, 0),
    )
    return GenerationOptions(
        read("max_new_tokens", _count, MAX_TOKENS) if max_tokens is None else max_tokens,
        sampling if sampling.temperature else Sampling(repetition_penalty=sampling.repetition_penalty),
        processor,
        read("stop_strings", lambda texts: _each(_text)([texts] if isinstance(texts, str) else texts), ()),
    )


def _valid(value: Any, is_valid: bool) -> Any:
    if not is_valid:
        raise ValueError
    return value


def _flag(value: Any) -> bool:
    return _valid(value, isinstance(value, bool))


def _count(value: Any) -> int:
    return _valid(value, type(value) is int and value >= 0)


def _finite(value: Any) -> float:
    return _valid(value, math.isfinite(value))


def _text(value: Any) -> str:
    return _valid(value, isinstance(value, str) and value != "")


def _each(parse: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    return lambda values: tuple(map(parse, values))


def _sequence(tokens: Any) -> tuple[int, ...]:
    return _valid(_each(_count)(tokens), len(tokens) > 0)


def _biased(entry: Any) -> tuple[tuple[int, ...], float]:
    tokens, amount = entry
    return _sequence(tokens), _valid(amount, amount < math.inf)
