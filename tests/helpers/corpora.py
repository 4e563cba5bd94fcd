"""Reads back what the token cache makes of some files."""

import numpy as np

from parigrad.data.text import read_text
from parigrad.data.token_cache import encoded, unreported
from parigrad.tokenizers.base import ByteTokenizer

PLAIN = "Grüße, 世界 🌍\n\n\tsecond line\n" * 500


def stored(*paths, tokenizer=None, report=unreported, **options):
    return encoded(read_text(paths, **options), tokenizer or ByteTokenizer(), report)


def whole(tokens):
    return tokens.windows(np.array([0]), len(tokens))[0]


def read(*paths, **options):
    return whole(stored(*paths, **options)).tobytes()
