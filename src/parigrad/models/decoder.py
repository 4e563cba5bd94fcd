"""The device's side of generation: one compiled call prefills a chunk of the prompts, and one decodes each token."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import numpy as np

from parigrad import nn
from parigrad.arrays import random
from parigrad.arrays.array import Array
from parigrad.arrays.control import matmul_precision
from parigrad.arrays.creation import arange, asarray, zeros
from parigrad.arrays.elementwise import minimum
from parigrad.arrays.quantized import Quantized
from parigrad.backends import backend_for
from parigrad.core.dtypes import int32, int64, uint32
from parigrad.core.shapes import round_up
from parigrad.core.trees import Stateful
from parigrad.models.kv_cache import KVCache, State
from parigrad.models.sampling import Sampling, choose
from parigrad.tracing.tracked import attributes_of
from parigrad.transforms.compile import compile

# Prefill takes chunks of one size, so that a prompt's length decides no shape. A short one pays for a whole chunk.
_CPU_CHUNK, _GPU_CHUNK = 64, 128
_MIN_CAPACITY, _CAPACITY_GROWTH = 2048, 4


class LanguageModel(Protocol):
    vocabulary: int

    @property
    def context(self) -> int | None:
        """None for a recurrent model, whose states have one size for any number of tokens."""

    def __call__(self, tokens: Array, kv_cache: KVCache) -> Array: ...

    def new_states(self, batch: int, capacity: int) -> list[State]: ...

    def modules(self) -> Iterator[nn.Module]: ...


def capacity_for(model: LanguageModel, length: int) -> int:
    """Room for `length` tokens in one of a few sizes, since memory for all of a long context would be wasted."""
    capacity = _MIN_CAPACITY
    while model.context is not None and capacity < length:
        capacity *= _CAPACITY_GROWTH
    return min(capacity, round_up(model.context or capacity, max(_CPU_CHUNK, _GPU_CHUNK)))


class Decoder(Stateful):
    """Continues `batch` prompts. The position, the latest token and the random key stay on the device."""

    def __init__(self, model: LanguageModel, batch: int, capacity: int) -> None:
        self.model, self.capacity, self.states = model, capacity, model.new_states(batch, capacity)
        self.device = device = self.states[0][0].device
        self.runs_on_host = backend_for(device).runs_on_host
        self.chunk = min(_CPU_CHUNK if self.runs_on_host else _GPU_CHUNK, model.context or capacity)
        self.chunk = 1 << self.chunk.bit_length() - 1  # It must divide the capacity.
        self._position, self._token = zeros(batch, int32, device=device), zeros(batch, int64, device=device)
        self._key = zeros(2, uint32, device=device)
        self._seen = zeros((batch, model.vocabulary), bool, device=device)
        self._begin, self._prefill_chunk = compile(self.begin), compile(self.prefill_chunk)
        self._step: tuple[Sampling, Callable[..., Array]] | None = None
        self._precision: Callable[[], AbstractContextManager[Any]] = nullcontext

    def begin(self, token: Array, key: Array) -> None:
        self._position[...], self._token[...], self._key[...] = 0, token, key
        if self.model.context is None:  # A cache needs no clearing, since it is never read past the position.
            for array in (array for state in self.states for array in state):
                array[...] = 0

    def prefill_chunk(self, tokens: Array, count: Array) -> None:
        """The logits go unused, so they are never computed."""
        self.model(tokens, KVCache(self.states, self._position, count))
        self._position[...] = self._position + count

    def decode_token(self, sampling: Sampling, bias: Array | None = None) -> Array:
        logits = self.model(self._token[:, None], KVCache(self.states, self._position))[:, 0]
        key = None
        if sampling.temperature:
            self._key[...], key = random.split(self._key)
        self._token[...] = token = choose(logits if bias is None else logits + bias, sampling, self._seen, key)
        if sampling.repetition_penalty != 1:
            self._seen[...] = self._seen | (token[:, None] == arange(self.model.vocabulary, device=self.device))
        # A row that has ended goes on beside the others, and must stay inside its cache.
        self._position[...] = minimum(self._position + 1, self.capacity - 1)
        return token

    def prefill(self, prompts: Sequence[Sequence[int]], key: Array | None = None) -> None:
        """Starts afresh, and prefills all but each prompt's last token, which the first step takes."""
        is_quantized = any(isinstance(vars(module).get("weight"), Quantized) for module in self.model.modules())
        self._precision = partial(matmul_precision, "int8") if is_quantized else nullcontext
        key = random.key(0, device=self.device) if key is None else key
        self._begin(asarray([prompt[-1] for prompt in prompts], int64, device=self.device), key)
        lengths = np.array([len(prompt) - 1 for prompt in prompts], int32)
        padded = np.zeros((len(prompts), round_up(int(lengths.max()), self.chunk)), int64)
        seen = np.zeros(self._seen.shape, bool)
        for row, marks, prompt in zip(padded, seen, prompts, strict=True):
            row[: len(prompt) - 1], marks[list(prompt)] = prompt[:-1], True
        self._seen[...] = asarray(seen, device=self.device)
        for start in range(0, padded.shape[1], self.chunk):
            chunk = padded[:, start : start + self.chunk], np.clip(lengths - start, 0, self.chunk)
            with self._precision():
                self._prefill_chunk(*(asarray(values, device=self.device) for values in chunk))

    def step(self, sampling: Sampling, bias: np.ndarray | None = None) -> Array:
        """Submits the work of one token for each row, and does not wait for it."""
        if self._step is None or self._step[0] != sampling:
            self._step = sampling, compile(partial(self.decode_token, sampling))
        with self._precision():
            return self._step[1]() if bias is None else self._step[1](asarray(bias, device=self.device))

    def tokens(
        self, sampling: Sampling, count: int, bias: Callable[[], np.ndarray] | None = None
    ) -> Iterator[list[int]]:
        """A GPU is given each step before the one before is read, unless a `bias` on the logits depends on that."""
        ahead = None
        for number in range(count):
            current = self.step(sampling, None if bias is None else bias()) if ahead is None else ahead
            ahead = None if self.runs_on_host or bias or number + 1 == count else self.step(sampling)
            yield np.asarray(current).tolist()


class _DecoderCache:
    """Keeps a model's last decoder with the model. A copy of the model starts without one."""

    def __init__(self) -> None:
        self.decoders: list[Decoder] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _DecoderCache, ()


def _types(states: Sequence[State]) -> list[Any]:
    return [(array.shape, array.dtype, array.device) for state in states for array in state]


@contextmanager
def borrowed_decoder(model: Any, batch: int, length: int) -> Iterator[Decoder]:
    """The model's last decoder if it is idle and fits, with all that it has compiled; or else a new one."""
    spare = attributes_of(model).setdefault("_spare_decoder", _DecoderCache()).decoders
    capacity, decoder = capacity_for(model, length), None
    try:
        decoder = spare.pop()
    except IndexError:
        pass
    else:
        is_alike = decoder.model is model and _types(decoder.states) == _types(
            model.new_states(batch, decoder.capacity)
        )
        if not is_alike or decoder.capacity < capacity:
            decoder = None
    decoder = decoder or Decoder(model, batch, capacity)
    try:
        yield decoder
    finally:
        spare[:] = [decoder]
