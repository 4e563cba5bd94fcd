"""The frequencies of rotary embedding, with the scalings that stretch a model's context."""

import math
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.creation import asarray
from parigrad.arrays.elementwise import cos, sin
from parigrad.core.dtypes import float32
from parigrad.models.architectures.settings import Settings


class Rotary:
    """Angles are float32 whatever the model's dtype, as they were in training."""

    def __init__(self, settings: Settings, width: int, context: int) -> None:
        scaling = settings.group("rope_scaling" if settings.get("rope_scaling") else "rope_parameters")
        for level in (settings, scaling):
            level.choice("partial_rotary_factor", 1)
        settings.choice("rope_interleaved", False)
        settings.choice("use_mrope", False)
        base = scaling.number("rope_theta", settings.number("rope_theta", 10000))
        kind_name = "rope_type" if scaling.get("rope_type") else "type"
        scaling.ignore("type", "finetuned", "original_max_position_embeddings")  # Those that need the last read it.
        kind = scaling.choice(kind_name, "default", "linear", "llama3", "yarn", "divisors")
        plain = 1 / (base ** (np.arange(0, width, 2, dtype=float32) / width).astype(float)).astype(float32)
        self.gain = 1.0
        if kind == "default":
            scaled = plain
        elif kind == "divisors":
            scaled = plain / _divisors(scaling, len(plain))
        else:
            factor, kept = scaling.number("factor"), np.zeros(len(plain))
            if kind == "llama3":
                kept = _kept_by_llama3(scaling, plain, context)
            elif kind == "yarn":
                kept = _kept_by_yarn(scaling, base, width, context)
                self.gain = scaling.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
            scaled = plain * (kept + (1 - kept) / factor)
        scaling.refuse_unread()
        self.frequencies = scaled.astype(float32)

    def tables(self, positions: Array) -> tuple[Array, Array]:
        angles = positions.astype(float32)[..., None] * asarray(self.frequencies, device=positions.device)
        return cos(angles) * self.gain, sin(angles) * self.gain


def scaling_of_divisors(divisors: np.ndarray, base: float) -> dict[str, Any]:
    """Llama 3's options if they give these divisors, since other libraries read only those."""
    listed = {"rope_type": "divisors", "divisors": divisors.tolist()}
    if divisors.ndim != 1 or not divisors.size or not (np.isfinite(divisors) & (divisors >= 1)).all():
        return listed
    divisors, plain = divisors.astype(float), base ** -(np.arange(len(divisors)) / len(divisors))
    factor = float(divisors.max())
    if base <= 1 or (on_ramp := (divisors > 1) & (divisors < factor)).sum() < 2:
        return listed
    # The share that stays unscaled is linear in the frequency. The ramp is taken to start at one turn.
    slope, offset = np.polyfit(plain[on_ramp], (factor / divisors[on_ramp] - 1) / (factor - 1), 1)
    if not offset < 0 < slope:
        return listed
    trained, high = round(2 * math.pi * slope / -offset), float(f"{1 - 1 / offset:.5g}")
    if high <= 1:
        return listed
    kept = _ramp(trained * plain / (2 * math.pi), 1, high)
    if not np.allclose(divisors * (kept + (1 - kept) / factor), 1, rtol=0, atol=1e-5):
        return listed
    edges = {"low_freq_factor": 1.0, "high_freq_factor": high, "original_max_position_embeddings": trained}
    return {"rope_type": "llama3", "factor": factor, **edges}


def _ramp(x: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.clip((x - low) / (high - low), 0, 1)


def _divisors(scaling: Settings, count: int) -> np.ndarray:
    """One for each frequency, which is how a GGUF file states Llama 3's scaling."""
    values = scaling.get("divisors")
    if not isinstance(values, list) or [type(x) in (int, float) and 0 < x < math.inf for x in values] != [True] * count:
        scaling.refuse("divisors", f"It must be {count} numbers above 0.")
    return np.array(values)


def _kept_by_llama3(scaling: Settings, frequencies: np.ndarray, context: int) -> np.ndarray:
    """The share of each frequency that stays unscaled, by its turns within the first context."""
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    if high <= low:
        scaling.refuse("high_freq_factor", "It must be above low_freq_factor.")
    turns = scaling.size("original_max_position_embeddings", context) * frequencies.astype(float) / (2 * math.pi)
    return _ramp(turns, low, high)


def _kept_by_yarn(scaling: Settings, base: float, width: int, context: int) -> np.ndarray:
    trained = scaling.size("original_max_position_embeddings", context)
    if base <= 1:
        scaling.refuse("rope_type", "It needs a rope_theta above 1.")
    first, last = (
        width * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(base))
        for turns in (scaling.number("beta_fast", 32), scaling.number("beta_slow", 1))
    )
    if scaling.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return 1 - np.clip((np.arange(width // 2) - first) / (last - first or 0.001), 0, 1)
