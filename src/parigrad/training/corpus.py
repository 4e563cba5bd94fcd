"""Tokens split for training and for measuring, the batches of each, and the bigram model that training must beat."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parigrad.core.errors import ArgumentError

# On Python's library, this many give the held-out loss to about 0.02 nats, for the price of 20 default steps.
_MOST_MEASURED_TOKENS = 1 << 17
_COUNTING_CHUNK = 1 << 20
_BIGRAM_PRIOR = 0.1


class Corpus:
    """The last tenth is held out. A window is `context + 1` tokens: each but the last predicts the next."""

    def __init__(
        self, tokens: np.ndarray, context: int, unit: str = "byte", measured: int = _MOST_MEASURED_TOKENS
    ) -> None:
        cut = len(tokens) * 9 // 10
        self.training, self.held_out, self.context = tokens[:cut], tokens[cut:], context
        self.unit, self._measured = unit, measured
        if len(tokens) < (least := 10 * (context + 1)):
            cure = f", or use --context {len(tokens) // 10 - 1} or less" if len(tokens) >= 20 else ""
            raise ArgumentError(
                f"the text is too short: it has {len(tokens):,} {unit}s, and a context of {context} needs {least:,}. "
                f"Give more text{cure}."
            )
        self._windows = sliding_window_view(self.training, context + 1)

    def batch(self, size: int, seed: int, step: int) -> np.ndarray:
        """Random training windows. They depend on the arguments alone, so any step can be drawn again."""
        return self._windows[np.random.default_rng([seed, step]).integers(len(self._windows), size=size)]

    def held_out_windows(self) -> np.ndarray:
        """Windows that predict no token twice: all of them, or for a long text an evenly spread sample."""
        windows = sliding_window_view(self.held_out, self.context + 1)[:: self.context]
        count = min(len(windows), max(1, self._measured // self.context))
        return windows[np.arange(count) * len(windows) // count]

    def bigram_loss(self, vocabulary: int) -> float:
        """Nats a token on the held-out windows, from how often each token follows each other in the training text."""
        counts = np.full(vocabulary**2, _BIGRAM_PRIOR)
        for start in range(0, len(self.training), _COUNTING_CHUNK):
            chunk = self.training[start : start + _COUNTING_CHUNK + 1].astype(np.int64)
            counts += np.bincount(chunk[:-1] * vocabulary + chunk[1:], minlength=counts.size)
        table, windows = counts.reshape(vocabulary, vocabulary), self.held_out_windows()
        return float(-np.log(table / table.sum(1, keepdims=True))[windows[:, :-1], windows[:, 1:]].mean())
