"""What `parigrad train` was asked to do: the settings that a checkpoint stores, and how a resume may change them."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from parigrad.core.errors import ArgumentError
from parigrad.models import GPTConfig, RWKV7Config

ARCHITECTURES: dict[str, type[GPTConfig | RWKV7Config]] = {"gpt": GPTConfig, "rwkv7": RWKV7Config}
STEPS, BATCH = 400, 16
TUNING_STEPS, TUNING_BATCH, TUNING_LR, LORA_LR = 100, 4, 5e-5, 1e-3
_SHAPE = ("layers", "width", "heads")
_FIXED = ("lora", *_SHAPE, "context", "seed")
_ADJUSTABLE = ("steps", "batch", "lr", "dtype", "exact")


@dataclass(frozen=True)
class Job:
    """Each field is a flag of the command. An empty `text` is the default text."""

    text: tuple[str, ...] = ()
    text_field: str | None = None
    model: str = "gpt"
    tokenizer: str | None = None
    lora: int | None = None
    layers: int | None = None
    width: int | None = None
    heads: int | None = None
    context: int | None = None
    steps: int = STEPS
    batch: int = BATCH
    lr: float = 4e-3
    dtype: str = "float32"
    seed: int = 0
    exact: bool = False

    @classmethod
    def new(cls, given: Mapping[str, Any]) -> Self:
        job = cls(**given)
        if job.is_fine_tuning:
            usual = {"steps": TUNING_STEPS, "batch": TUNING_BATCH, "lr": LORA_LR if job.lora else TUNING_LR}
        else:
            usual = {name: getattr(GPTConfig, name) for name in (*_SHAPE, "context")}
            usual["lr"] = job.lr * min(1, 128 / (job.width or GPTConfig.width))  # Adam's best rate falls about so.
        return cls(**{**usual, **given})

    @classmethod
    def resumed(cls, stored: Mapping[str, Any], given: Mapping[str, Any], checkpoint: Path) -> tuple[Self, list[str]]:
        """Also names the changes. Files may have moved: what they hold is compared later."""
        before = cls(**{**stored, "text": tuple(stored["text"])})
        job = replace(before, **given)
        for name in (*_FIXED, *["model"] * (not job.is_fine_tuning or not before.is_fine_tuning)):
            if (was := getattr(before, name)) != (now := getattr(job, name)):
                raise ArgumentError(
                    f"{checkpoint} is of a run with {f'no --{name}' if was is None else f'--{name} {was}'}, not "
                    f"--{name} {now}. Leave the flag out, or start a new run with another --out."
                )
        pairs = {name: (getattr(before, name), getattr(job, name)) for name in _ADJUSTABLE}
        return job, [f"--{name} from {was} to {now}" for name, (was, now) in pairs.items() if was != now]

    def stored(self) -> dict[str, Any]:
        """With whole paths, so that it resumes from any folder."""
        sources = {"tokenizer": self.tokenizer, "model": self.model if self.is_fine_tuning else None}
        paths = {name: os.path.abspath(x) for name, x in sources.items() if x is not None and os.path.exists(x)}
        return asdict(self) | paths | {"text": [os.path.abspath(path) for path in self.text]}

    @property
    def is_fine_tuning(self) -> bool:
        return self.model not in ARCHITECTURES

    @property
    def saves_tokenizer(self) -> bool:
        return self.is_fine_tuning or self.tokenizer is not None

    def sizes(self, vocabulary: int) -> GPTConfig | RWKV7Config:
        assert self.layers and self.width and self.heads and self.context
        return ARCHITECTURES[self.model](self.layers, self.width, self.heads, self.context, vocabulary)

    def fault(self) -> tuple[str, str] | None:
        """A flag that does not go with the others, and why."""
        if self.text_field is not None and not self.text:
            return "text-field", "it is for JSON lines, JSON arrays and tables. Name such a file."
        if self.is_fine_tuning:
            if self.tokenizer is not None:
                return "tokenizer", "a stored model has its own. Leave it out."
            given = [name for name in _SHAPE if getattr(self, name) is not None]
            return (min(given), "a stored model has its own size. Leave it out.") if given else None
        if self.lora is not None:
            return "lora", "it adapts a trained model. Name one with --model."
        if self.width and self.heads and self.width % self.heads:
            return "width", f"{self.width}. Use a multiple of --heads, which is {self.heads}."
        return None
