"""Turns a stream of text into arrays of tokens, a bounded piece at a time."""

import codecs
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from parigrad.core.errors import FileError
from parigrad.tokenizers.base import ByteTokenizer, FastTokenizer, Tokenizer, token_count

_BLANK_LINE = "\n\n"
# In characters. `tokenizers` takes a hundred times a text's size, and gives each piece of a batch to one core.
_MIN_PIECE, _MAX_PIECE, _BATCH = 1 << 16, 1 << 18, 1 << 19
_MAX_BATCHED_PIECES = 1 << 12
# The best first. No token spans the end of a word that ends a line, and hardly any that of another word.
_CUTS = [re.compile(rf"[^\W_](?={after})") for after in (r"\n", " ", r"\W")]


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.needs_utf8 = tokenizer, not isinstance(tokenizer, ByteTokenizer)
        self.dtype = np.min_scalar_type(max(token_count(tokenizer) - 1, 0)).newbyteorder("<")
        self.end = _end_token(tokenizer)
        description = type(tokenizer).__name__, self.end, tokenizer.files()
        self.identity = hashlib.sha256(ascii(description).encode()).hexdigest()

    def encode(self, chunks: Iterable[bytes | None]) -> Iterator[np.ndarray]:
        """`None` ends a document, with the end token or else a blank line."""
        chunks = _without_empty_documents(chunks)
        if self.end is None:
            chunks = (_BLANK_LINE.encode() if chunk is None else chunk for chunk in chunks)
        if not self.needs_utf8:
            return (np.frombuffer(chunk, np.uint8) for chunk in _joined(chunks))
        return map(self._encoded, _batched(_pieces(chunks)))

    def _encoded(self, pieces: list[str | None]) -> np.ndarray:
        texts, tokenizer = [piece for piece in pieces if piece is not None], self._tokenizer
        if isinstance(tokenizer, FastTokenizer):
            try:
                rows = (x.ids for x in tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False))
            except Exception as error:  # `tokenizers` raises plain ones.
                raise FileError(f"the tokenizer cannot encode the text ({error}). Use another tokenizer.") from None
        else:
            rows = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
        tokens = itertools.chain.from_iterable([self.end] if piece is None else next(rows) for piece in pieces)
        return np.fromiter(tokens, self.dtype)


def _end_token(tokenizer: Tokenizer) -> int | None:
    if isinstance(tokenizer, FastTokenizer) and "eos_token" in tokenizer.named_tokens:
        return tokenizer.backend.token_to_id(tokenizer.named_tokens["eos_token"])
    return min((x for x in tokenizer.stop_tokens if x < tokenizer.vocabulary), default=None)


def _without_empty_documents(chunks: Iterable[bytes | None]) -> Iterator[bytes | None]:
    has_text = False
    for chunk in chunks:
        if chunk or (chunk is None and has_text):
            has_text = chunk is not None
            yield chunk


def _joined(chunks: Iterable[bytes | None]) -> Iterator[bytearray]:
    """A run has a cost of its own, which would outweigh that of a short document."""
    held = bytearray()
    for chunk in chunks:
        held += chunk or b""
        if len(held) >= _MIN_PIECE:
            yield held
            held = bytearray()
    yield held


def _pieces(chunks: Iterable[bytes | None]) -> Iterator[str | None]:
    """Where they are cut depends on the text alone, and not on its chunks."""
    decoder, held = codecs.getincrementaldecoder("utf-8")(), ""
    for chunk in itertools.chain(chunks, [b""]):
        held += decoder.decode(chunk or b"")
        while len(held) > (_MAX_PIECE if chunk else 0):
            cut = _first_cut(held)
            yield held[:cut]
            held = held[cut:]
        if chunk is None:
            yield None


def _first_cut(text: str) -> int:
    patterns = _CUTS if len(text) > _MAX_PIECE else _CUTS[:1]
    matches = (pattern.search(text, _MIN_PIECE, _MAX_PIECE) for pattern in patterns)
    return next((match.end() for match in matches if match), _MAX_PIECE)


def _batched(pieces: Iterable[str | None]) -> Iterator[list[str | None]]:
    batch, size = list[str | None](), 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece or "")) >= _BATCH or len(batch) >= _MAX_BATCHED_PIECES:
            yield batch
            batch, size = [], 0
    yield batch
