"""Text to tokens and back: the interface, bytes, and the `tokenizers` library."""

import codecs
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from parigrad.core.errors import ArgumentError, DTypeError, FileError

Messages = Sequence[Mapping[str, Any]]
_BROKEN = "\ufffd"
_MAX_CHARACTER_BYTES = 4  # And so the most tokens too.


class TextStream(Protocol):
    def add(self, token: int) -> str:
        """The text that this token completes, which never ends inside a character."""

    def finish(self) -> str:
        """Whatever was held back."""


class Tokenizer(ABC):
    vocabulary: int
    chat_template: str | None = None
    named_tokens: Mapping[str, str] = {}  # What a template calls them, such as "eos_token", and their text.
    stop_tokens: frozenset[int] = frozenset()
    start_token: int | None = None

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` adds those that the model expects around any text, such as a first one."""

    @abstractmethod
    def decode(self, tokens: Iterable[int]) -> str:
        """Special tokens are spelled out. Bytes that make no character become U+FFFD."""

    def files(self) -> dict[str, str]:
        """What a saved folder needs for this tokenizer, by file name."""
        return {}

    def stream(self, prompt: Iterable[int] = ()) -> TextStream:
        """Decodes the tokens that follow a prompt, one at a time."""
        return _Redecoding(self, as_ids(prompt))

    def render_chat(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> str:
        """Messages, each a dict with a "role" and a "content", as the text that the model was trained on."""
        from parigrad.tokenizers.chat_template import render

        if self.chat_template is None:
            raise ArgumentError("this model has no chat template. Give it plain text.")
        variables = {**self.named_tokens, **variables, "add_generation_prompt": add_generation_prompt}
        return render(self.chat_template, messages, variables)

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> list[int]:
        return self.encode(self.render_chat(messages, add_generation_prompt, **variables), add_special_tokens=False)


class ByteTokenizer(Tokenizer):
    """Each byte of UTF-8 is a token."""

    vocabulary = 256

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(utf8(text))

    def decode(self, tokens: Iterable[int]) -> str:
        return bytes(token for token in as_ids(tokens) if token < self.vocabulary).decode(errors="replace")

    def stream(self, prompt: Iterable[int] = ()) -> TextStream:
        return _ByteStream()


class FastTokenizer(Tokenizer):
    """Wraps a `tokenizers.Tokenizer`."""

    def __init__(
        self,
        backend: Any,
        chat_template: str | None = None,
        named_tokens: Mapping[str, str] | None = None,
        stop_tokens: Iterable[int] = (),
    ) -> None:
        backend.no_truncation()  # A file may keep the settings of its last use, which would cut prompts silently.
        backend.no_padding()
        self.backend, self.chat_template, self.named_tokens = backend, chat_template, dict(named_tokens or {})
        self.vocabulary = backend.get_vocab_size()
        ids = {name: backend.token_to_id(text) for name, text in self.named_tokens.items()}
        self.start_token = ids.get("bos_token")
        self.stop_tokens = frozenset(x for x in (*stop_tokens, ids.get("eos_token")) if x is not None)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        utf8(text)
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, tokens: Iterable[int]) -> str:
        return self.backend.decode(as_ids(tokens), skip_special_tokens=False)

    @property
    def adds_space(self) -> bool:
        """Whether it puts SentencePiece's sign for a space before a text."""
        return "".join(self.backend.encode("a", add_special_tokens=False).tokens).startswith("▁")

    def files(self) -> dict[str, str]:
        settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **self.named_tokens}
        if getattr(self.backend.model, "byte_fallback", False):  # llama.cpp would assume both.
            settings["add_prefix_space"] = self.adds_space
            settings["add_bos_token"] = self.encode("")[:1] == [self.start_token]
        settings |= {"chat_template": self.chat_template} if self.chat_template else {}
        return {"tokenizer.json": self.backend.to_str(), "tokenizer_config.json": json.dumps(settings, indent=2) + "\n"}


class AbsentTokenizer(Tokenizer):
    """Stands in for one that a model's files lack, so that the model still serves those who bring tokens."""

    vocabulary = 0

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        raise FileError(self._reason)

    def decode(self, tokens: Iterable[int]) -> str:
        raise FileError(self._reason)


def utf8(text: str) -> bytes:
    if not isinstance(text, str):
        raise DTypeError(f"encode needs a str, not a {type(text).__name__}. Encode one text at a time.")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"the text is not valid Unicode at character {error.start}. Give it as UTF-8.") from None


def as_ids(tokens: Any) -> list[int]:
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    try:
        ids = [token.__index__() for token in tokens]
    except (AttributeError, TypeError):
        raise DTypeError(f"tokens are one row of integers, not {tokens!r:.60}. Decode one row at a time.") from None
    if odd := [token for token in ids if not 0 <= token < 2**32]:
        raise ArgumentError(f"{odd[0]} is not a token. Leave out padding and ignored labels before decoding.")
    return ids


class _ByteStream:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        return self._decoder.decode(bytes([token] if token < 256 else []))

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)


class _Redecoding:
    """Decodes new tokens after a few shown ones, since a token's text, such as its first space, depends on those."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._decode = tokenizer.decode
        ends = (prompt[-count:] for count in range(1, _MAX_CHARACTER_BYTES + 1))
        self._shown = next((end for end in ends if not self._decode(end).startswith(_BROKEN)), prompt)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._new_text()
        if not text or text.endswith(_BROKEN):
            return ""
        self._shown, self._held = self._held, []
        return text

    def finish(self) -> str:
        text, self._held = self._new_text(), []
        return text

    def _new_text(self) -> str:
        before, after = self._decode(self._shown), self._decode(self._shown + self._held)
        # A run of byte tokens with one bad byte is replaced whole, shown ones included.
        return after[len(before) :] if after.startswith(before) else self._decode(self._held)


def token_count(tokenizer: Tokenizer) -> int:
    """One more than the largest token. A vocabulary may have gaps."""
    if isinstance(tokenizer, FastTokenizer):
        return max(tokenizer.backend.get_vocab().values(), default=-1) + 1
    return tokenizer.vocabulary
