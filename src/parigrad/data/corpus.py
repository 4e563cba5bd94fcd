"""Tokens split for training and for measuring, the batches of each, and the bigram model that training must beat."""

import hashlib
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parigrad.core.errors import ArgumentError
from parigrad.data.loader import ahead
from parigrad.data.token_file import TokenFile

# On Python's library, this many give the held-out loss to about 0.02 nats, for the price of 20 default steps.
_MAX_MEASURED_TOKENS = 1 << 17
_COUNTING_CHUNK, _MAX_COUNTED_CHUNKS = 1 << 18, 1 << 7
_BIGRAM_PRIOR = 0.1  # For each pair of bytes. A larger vocabulary shares the same total.
_PREFETCHED_BATCHES = 4


class Corpus:
    """The last tenth is held out. A window is `context + 1` tokens: each but the last predicts the next."""

    def __init__(
        self, tokens: TokenFile | np.ndarray, context: int, unit: str = "byte", measured: int = _MAX_MEASURED_TOKENS
    ) -> None:
        self.tokens, self.context, self.unit, self._measured = tokens, context, unit, measured
        self._cut = len(tokens) * 9 // 10
        if len(tokens) < (least := 10 * (context + 1)):
            cure = f", or use --context {len(tokens) // 10 - 1} or less" if len(tokens) >= 20 else ""
            raise ArgumentError(
                f"the text is too short: it has {len(tokens):,} {unit}s, and a context of {context} needs {least:,}. "
                f"Give more text{cure}."
            )
        # The SHA-256 of the tokens, whatever files they came from.
        self.fingerprint: str = (
            tokens.fingerprint if isinstance(tokens, TokenFile) else hashlib.sha256(tokens.tobytes()).hexdigest()
        )

    def _windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        if isinstance(self.tokens, TokenFile):
            return self.tokens.windows(starts, length)
        return sliding_window_view(self.tokens, length)[starts]

    def _span(self, start: int, stop: int) -> np.ndarray:
        return self._windows(np.array([start]), stop - start)[0]

    def batch(self, size: int, seed: int, step: int, rows: slice = slice(None)) -> np.ndarray:
        """Random training windows. They depend on the arguments alone, so any step can be drawn again."""
        starts = np.random.default_rng([seed, step]).integers(self._cut - self.context, size=size)
        return self._windows(starts[rows], self.context + 1)

    def batches(
        self, size: int, seed: int, steps: range, rows: slice = slice(None)
    ) -> Generator[np.ndarray, None, None]:
        """These rows of each step's batch, which a thread reads ahead until the generator is closed."""
        reader = ThreadPoolExecutor(1, thread_name_prefix="parigrad-corpus")
        try:
            jobs = (reader.submit(self.batch, size, seed, step, rows).result for step in steps)
            yield from ahead(jobs, _PREFETCHED_BATCHES)
        finally:
            reader.shutdown(wait=False, cancel_futures=True)

    def held_out_start(self, most: int) -> np.ndarray:
        return self._span(self._cut, min(self._cut + most, len(self.tokens)))

    def held_out_windows(self) -> np.ndarray:
        """Windows that predict no token twice: all of them, or for a long text an evenly spread sample."""
        available = (len(self.tokens) - self._cut - 1) // self.context
        count = min(available, max(1, self._measured // self.context))
        return self._windows(self._cut + np.arange(count) * available // count * self.context, self.context + 1)

    def bigram_loss(self, vocabulary: int) -> float:
        """Nats a token on the held-out windows, from how often each token follows each other in the training text.

        Only the pairs in those windows are counted, and of a long text only in evenly spread chunks.
        """
        windows = self.held_out_windows().astype(np.int64)
        pairs, places = np.unique((windows[:, :-1] * vocabulary + windows[:, 1:]).ravel(), return_inverse=True)
        prior = _BIGRAM_PRIOR * min(1, 256 / vocabulary)
        counts, totals = np.full(len(pairs), prior), np.full(vocabulary, prior * vocabulary)
        starts = range(0, self._cut, _COUNTING_CHUNK)
        chunks = min(len(starts), _MAX_COUNTED_CHUNKS)
        for start in (starts[n * len(starts) // chunks] for n in range(chunks)):
            chunk = self._span(start, min(start + _COUNTING_CHUNK + 1, self._cut)).astype(np.int64)
            seen = np.sort(chunk[:-1] * vocabulary + chunk[1:])
            counts += seen.searchsorted(pairs, "right") - seen.searchsorted(pairs, "left")
            totals += np.bincount(chunk[:-1], minlength=vocabulary)
        return float(-np.log(counts / totals[pairs // vocabulary])[places].mean())
