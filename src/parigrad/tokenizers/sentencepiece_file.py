"""Writes a tokenizer as SentencePiece's tokenizer.model, the only file from which llama.cpp takes its merges' order.

The file is a protocol buffer, whose field numbers are those of sentencepiece_model.proto.
"""

import json
import re
import struct

from parigrad.tokenizers.base import FastTokenizer, Tokenizer

FILE = "tokenizer.model"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6
_BPE = 2


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, value: int | float | bytes) -> bytes:
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    return _varint(number << 3) + _varint(value)


def written(tokenizer: Tokenizer) -> bytes | None:
    """`None` unless it is SentencePiece's kind of BPE."""
    if not isinstance(tokenizer, FastTokenizer) or not getattr(tokenizer.backend.model, "byte_fallback", False):
        return None
    model = (settings := json.loads(tokenizer.backend.to_str()))["model"]
    if model["type"] != "BPE" or model.get("unk_token") not in model["vocab"]:
        return None
    added = {x["content"]: x for x in settings["added_tokens"]}
    ids = model["vocab"] | {text: x["id"] for text, x in added.items()}
    if sorted(ids.values()) != list(range(len(ids))):
        return None
    made = dict.fromkeys(map("".join, model["merges"]))
    ranks, pieces = {text: rank for rank, text in enumerate(made)}, []
    for text in sorted(ids, key=ids.__getitem__):
        kind = _NORMAL
        if text == model["unk_token"]:
            kind = _UNKNOWN
        elif re.fullmatch("<0x[0-9A-F]{2}>", text):
            kind = _BYTE
        elif text in added:
            kind = _CONTROL if added[text]["special"] else _USER_DEFINED
        score = -float(ranks.get(text, len(ranks)))
        pieces.append(_field(1, _field(1, text.encode()) + _field(2, score) + _field(3, kind)))
    trainer = _field(3, _BPE) + _field(35, True)  # model_type and byte_fallback
    normalizer = (
        _field(1, b"identity") + _field(3, tokenizer.adds_space) + _field(4, False)
    )  # The last keeps runs of spaces.
    return b"".join(pieces) + _field(2, trainer) + _field(3, normalizer)
