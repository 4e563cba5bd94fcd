"""A run that starts from a stored model, and trains all of it or low-rank corrections."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from parigrad import models
from parigrad.arrays import random
from parigrad.arrays.array import Array
from parigrad.arrays.quantized import Quantized, dequantize
from parigrad.core.devices import Device
from parigrad.core.errors import ArgumentError, FileError
from parigrad.data.corpus import Corpus
from parigrad.data.text import Text
from parigrad.data.token_cache import Report, encoded, unreported
from parigrad.distributed import world
from parigrad.models.architectures import Pretrained
from parigrad.models.weights import slots_of
from parigrad.tokenizers.base import Tokenizer
from parigrad.training import lora
from parigrad.training.job import Job
from parigrad.training.model_folder import save_pretrained
from parigrad.training.run import SAMPLE_TEMPERATURE, SAMPLE_TOKENS, Run, check_memory

_CONTEXT, _MIN_CONTEXT = 128, 8
_MEASURED_TOKENS = 1 << 12  # A large model takes seconds for as many on a cpu.


def tokenized(text: Text, model: Any, tokenizer: Tokenizer, context: int | None, report: Report = unreported) -> Corpus:
    """Without a `context`, it is as long as the model and the text allow, up to a default."""
    if context is not None and model.context is not None and context > model.context:
        raise ArgumentError(f"--context {context} is more than the model can read. Use {model.context} or less.")
    if (tokens := encoded(text, tokenizer, report, ends_files=True)).largest >= model.vocabulary:
        raise FileError(
            f"the text has token {tokens.largest}, but the model knows only {model.vocabulary} tokens. "
            "Use the tokenizer that came with the model."
        )
    context = context or min(_CONTEXT, model.context or _CONTEXT, max(len(tokens) // 10 - 1, _MIN_CONTEXT))
    return Corpus(tokens, context, "token", _MEASURED_TOKENS)


class FineTuning(Run):
    """Under LoRA, packed weights stay packed. What it saves is float32, with any corrections merged."""

    def __init__(
        self, job: Job, corpus: Corpus, device: Device, model: Any, tokenizer: Tokenizer, shard_optimizer: bool
    ) -> None:
        self._slots, rank = slots_of(model), job.lora
        self.size = sum(int(np.prod(slot.shape)) for slot in self._slots.values())
        logits = job.batch // world.world_size() * corpus.context * model.vocabulary
        cure = f"Use a smaller --batch or --context{'' if rank else ', or --lora 8'}."
        check_memory(4 * logits + (0 if rank else 16 * self.size), device, cure)  # With gradients and Adam's moments.
        random.seed(job.seed)
        self._adapters = {id(adapter.base): adapter for adapter in lora.adapt(model, rank)} if rank else {}
        for slot in () if rank else self._slots.values():
            setattr(slot.owner, slot.attribute, _unpacked(getattr(slot.owner, slot.attribute)))
        super().__init__(job, corpus, device, model, tokenizer, shard_optimizer)

    def weights(self) -> dict[str, np.ndarray]:
        weights = {}
        for name, slot in self._slots.items():
            held = _unpacked(getattr(slot.owner, slot.attribute))
            if slot.attribute == "weight" and id(slot.owner) in self._adapters:
                held = held + self._adapters[id(slot.owner)].correction()
            values = held.numpy()
            weights[name] = np.ascontiguousarray(values.T if slot.is_transposed else values.reshape(slot.shape))
        return weights

    def write(self, folder: Path, weights: dict[str, np.ndarray]) -> None:
        if isinstance(self.model, Pretrained):
            save_pretrained(folder, self.model, self.tokenizer, weights)
        else:
            super().write(folder, weights)

    def sample(self, max_seconds: float) -> str:
        text = self._prompt()
        if self.model.context is not None and len(self.tokenizer.encode(text)) > self.model.context:
            text = "\n"
        pieces: Any = models.generate(
            self.model, self.tokenizer, text, SAMPLE_TOKENS, SAMPLE_TEMPERATURE, raw=True, generation_config={}
        )
        deadline = None
        with closing(pieces):
            for piece in pieces:
                text, deadline = text + piece, deadline or time.monotonic() + max_seconds
                if time.monotonic() > deadline:
                    break
        return text


def _unpacked(weight: Array | Quantized) -> Array:
    return dequantize(weight) if isinstance(weight, Quantized) else weight
