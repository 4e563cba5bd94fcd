"""The tokenizer of RWKV's World models: the longest entry of a vocabulary of byte strings, again and again."""

import ast
from collections.abc import Iterable

from parigrad.tokenizers.base import Tokenizer, as_ids, utf8

FILE = "rwkv_vocab_v20230424.txt"


class WorldTokenizer(Tokenizer):
    """Each line of `table` is a token, its text as a Python literal, and its length. Token 0 ends a text."""

    start_token = 0
    stop_tokens = frozenset({0})

    def __init__(self, table: str) -> None:
        self._table, self._pieces = table, dict[int, bytes]()
        for line in filter(None, table.split("\n")):
            token, _, rest = line.partition(" ")
            literal, _, length = rest.rpartition(" ")
            piece = ast.literal_eval(literal)
            piece = piece.encode() if isinstance(piece, str) else piece
            if not isinstance(piece, bytes) or len(piece) != int(length):
                raise ValueError(f"token {token} is not a string of {length} bytes")
            self._pieces[int(token)] = piece
        self._tokens = {piece: token for token, piece in self._pieces.items()}
        if any(bytes([byte]) not in self._tokens for byte in range(256)):
            raise ValueError("some bytes have no token")
        self._starts = {piece[:end] for piece in self._tokens for end in range(1, len(piece) + 1)}
        self.vocabulary = max(self._pieces) + 1

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        data, start, tokens = utf8(text), 0, []
        while start < len(data):
            end = longest = start + 1
            while end <= len(data) and (piece := data[start:end]) in self._starts:
                longest = end if piece in self._tokens else longest
                end += 1
            tokens.append(self._tokens[data[start:longest]])
            start = longest
        return tokens

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(self._pieces.get(token, b"") for token in as_ids(tokens)).decode(errors="replace")

    def files(self) -> dict[str, str]:
        return {FILE: self._table}
