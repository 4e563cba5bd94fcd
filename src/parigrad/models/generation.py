"""Prompts in and text out: checks, chat templates, the reasons to stop, and streaming."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, Self

import numpy as np

from parigrad.arrays import random
from parigrad.core.errors import ArgumentError, DTypeError
from parigrad.core.shapes import as_integer
from parigrad.models.decoder import LanguageModel, borrowed_decoder
from parigrad.models.generation_config import options_of
from parigrad.models.logits_processor import LogitsProcessor
from parigrad.models.sampling import Sampling
from parigrad.tokenizers.base import Messages, Tokenizer

Prompt = str | Messages
FinishReason = Literal["stop", "max_tokens", "context"]
_NO_PROCESSING = LogitsProcessor()


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and all(isinstance(x, Mapping) for x in prompt)


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt, raw: bool) -> list[int]:
    if not isinstance(prompt, str):
        if not _is_chat(prompt):
            raise DTypeError(f"a prompt is a str or a list of messages, not {prompt!r:.60}. Pass text.")
        if raw:
            raise ArgumentError("messages need the chat template. Pass a str, or leave out raw.")
        return tokenizer.encode_chat(prompt)
    if tokenizer.chat_template is not None and not raw:
        return tokenizer.encode_chat([{"role": "user", "content": prompt}])
    tokens, bare = tokenizer.encode(prompt), tokenizer.encode(prompt, add_special_tokens=False)
    if bare and tokens[: len(bare) + 1] == [bare[0], *bare]:
        return bare  # It spells out its own start token, as a rendered chat does.
    return tokens or ([] if tokenizer.start_token is None else [tokenizer.start_token])


def _check_prompt(model: LanguageModel, tokens: Sequence[int]) -> None:
    if not tokens:
        raise ArgumentError("the prompt is empty, and this model has no token that starts a text. Give it some text.")
    if model.context is not None and len(tokens) > model.context:
        raise ArgumentError(
            f"the prompt has {len(tokens)} tokens, but the model's context holds {model.context}. Shorten the prompt."
        )
    if max(tokens) >= model.vocabulary:
        raise ArgumentError(
            f"the prompt has token {max(tokens)}, but the model knows only {model.vocabulary} tokens. "
            "Use the tokenizer that came with the model."
        )


class Continuation:
    """What one prompt has led to so far. A stop token is left out of `tokens`, and a stop text out of the text."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], max_tokens: int, context: int | None, stops: Sequence[str | int]
    ) -> None:
        self.prompt, self.tokens = prompt, list[int]()
        # The last token is only written, so it needs no place in the context.
        self.max_tokens = max_tokens if context is None else min(max_tokens, context + 1 - len(prompt))
        self._limit: FinishReason = "max_tokens" if self.max_tokens == max_tokens else "context"
        self.finish_reason: FinishReason | None = None if max_tokens else self._limit
        self._stream, self._held = tokenizer.stream(prompt), ""
        self._stop_tokens = {stop for stop in stops if not isinstance(stop, str)}
        self._stop_texts = [stop for stop in stops if isinstance(stop, str)]

    def add(self, token: int) -> str:
        """The text that can now be shown."""
        if self.finish_reason:
            return ""
        if token in self._stop_tokens:
            self.finish_reason = "stop"
        else:
            self.tokens.append(token)
            self._held += self._stream.add(token)
            self.finish_reason = self._limit if len(self.tokens) == self.max_tokens else None
        text = self._held + (self._stream.finish() if self.finish_reason else "")
        if places := [place for stop in self._stop_texts if (place := text.find(stop)) >= 0]:
            text, self.finish_reason = text[: min(places)], "stop"
        end = len(text) if self.finish_reason else self._start_of_possible_stop(text)
        self._held = text[end:]
        return text[:end]

    def _start_of_possible_stop(self, text: str) -> int:
        places = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self._stop_texts))
        return next(places, len(text))


class Generation:
    """Checks everything at once. `steps()` does the work."""

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        prompts: Sequence[Prompt],
        max_tokens: int,
        sampling: Sampling,
        seed: int | None = None,
        stop: str | int | Iterable[str | int] = (),
        raw: bool = False,
        processor: LogitsProcessor = _NO_PROCESSING,
        stop_texts: Iterable[str] = (),
    ) -> None:
        if not hasattr(model, "new_states") or not isinstance(tokenizer, Tokenizer):
            raise DTypeError(
                f"generate cannot use a {type(model).__name__} with a {type(tokenizer).__name__}. "
                "Pass the model and the tokenizer that parigrad.models.load gave."
            )
        if (max_tokens := as_integer(max_tokens, "max_tokens")) < 0:
            raise ArgumentError(f"max_tokens cannot be {max_tokens}. Use a count of tokens.")
        given = [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else stop
        stops = [x if isinstance(x, str) else as_integer(x, "stop") for x in given]
        stops += [*tokenizer.stop_tokens, *stop_texts]
        if "" in stops:
            raise ArgumentError("an empty stop text would end the text before it starts. Leave it out.")
        self._model, self._sampling, self._processor, self._eos_tokens = (
            model,
            sampling,
            processor,
            tokenizer.stop_tokens,
        )
        self._seed = None if seed is None else as_integer(seed, "seed")
        self.rows: list[Continuation] = []
        for prompt in prompts:
            _check_prompt(model, tokens := encode_prompt(tokenizer, prompt, raw))
            self.rows.append(Continuation(tokenizer, tokens, max_tokens, model.context, stops))

    @classmethod
    def configured(
        cls,
        model: LanguageModel,
        tokenizer: Tokenizer,
        prompts: Sequence[Prompt],
        max_tokens: int | None,
        config: Mapping[str, Any] | None,
        seed: int | None,
        stop: str | int | Iterable[str | int],
        raw: bool,
        **sampling: Any,
    ) -> Self:
        """What is None comes from `config`, which by default is the model's own."""
        config = getattr(model, "generation_config", {}) if config is None else config
        max_tokens, chosen, processor, stop_texts = options_of(config, max_tokens, **sampling)
        return cls(model, tokenizer, prompts, max_tokens, chosen, seed, stop, raw, processor, stop_texts)

    def _bias(self) -> np.ndarray:
        return np.stack(
            [self._processor.bias(x.prompt, x.tokens, self._eos_tokens, self._model.vocabulary) for x in self.rows]
        )

    def steps(self) -> Generator[list[str], None, None]:
        """For each token, the new text of each row."""
        rows = self.rows
        if all(row.finish_reason for row in rows):
            return
        with borrowed_decoder(
            self._model, len(rows), max(len(row.prompt) + row.max_tokens - 1 for row in rows)
        ) as decoder:
            if self._seed is None and self._sampling.temperature:
                key = random.bits((2,), device=decoder.device)
            else:
                key = random.key(self._seed or 0, device=decoder.device)
            decoder.prefill([row.prompt for row in rows], key)
            bias = None if self._processor == _NO_PROCESSING else self._bias
            for tokens in decoder.tokens(self._sampling, max(row.max_tokens for row in rows), bias):
                yield [row.add(token) for row, token in zip(rows, tokens, strict=True)]
                if all(row.finish_reason for row in rows):
                    return


def generate(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompt: Prompt | Sequence[Prompt],
    max_tokens: int | None = None,
    temperature: float | None = None,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop: str | int | Iterable[str | int] = (),
    raw: bool = False,
    generation_config: Mapping[str, Any] | None = None,
) -> Iterator[Any]:
    """Yields pieces of the text that follows a prompt, which is a str or a list of chat messages.

    For a list of prompts it yields lists, with a piece for each. A str goes through the model's chat template, if it
    has one, unless `raw`. The text ends at one of the tokenizer's stop tokens, at a token or text in `stop`, after
    `max_tokens`, or when the context is full. Without a `seed`, the key comes from `pg.random`'s stream.

    Options that are left out come from `generation_config`, by default the model's own. If that has none, it samples up
    to 256 tokens at a temperature of 0.7.
    """
    is_batch = isinstance(prompt, list | tuple) and not _is_chat(prompt)
    prompts: Any = prompt if is_batch else [prompt]
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    sampling["repetition_penalty"] = repetition_penalty
    config = generation_config
    steps = Generation.configured(model, tokenizer, prompts, max_tokens, config, seed, stop, raw, **sampling).steps()

    def pieces() -> Iterator[Any]:
        with closing(steps):
            yield from (step if is_batch else step[0] for step in steps if any(step))

    return pieces()
