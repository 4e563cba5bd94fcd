"""The logits processor: the settings that ban or favour tokens by the text so far. It runs on the host."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np


class LogitsProcessor(NamedTuple):
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()  # Added to the token that would end the sequence.
    begin_suppress_tokens: tuple[int, ...] = ()
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0

    def bias(
        self, prompt: Sequence[int], new: Sequence[int], eos_tokens: Collection[int], vocabulary: int
    ) -> np.ndarray:
        """What to add to the logits of the next token."""
        text, banned = (*prompt, *new), [] if new else [*self.begin_suppress_tokens]
        counts = np.bincount(np.array(new, np.int64), minlength=vocabulary)
        bias = -(self.frequency_penalty * counts + self.presence_penalty * (counts > 0)).astype(np.float32)
        for sequence, amount in self.sequence_bias:
            if sequence[-1] < vocabulary and text[len(text) + 1 - len(sequence) :] == sequence[:-1]:
                bias[sequence[-1]] += amount
        if 0 < (size := self.no_repeat_ngram_size) <= len(text):
            grams = np.lib.stride_tricks.sliding_window_view(np.array(text), size)
            banned += grams[(grams[:, :-1] == grams[-1, 1:]).all(1), -1].tolist()
        if len(new) < self.min_new_tokens or len(text) < self.min_length:
            banned += eos_tokens
        bias[[token for token in banned if token < vocabulary]] = -math.inf
        return bias
