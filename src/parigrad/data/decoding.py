"""One file's bytes as text with LF line ends, however it was saved or compressed."""

import codecs
import importlib
import io
import json
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

from parigrad.core.errors import Error, FileError
from parigrad.core.extras import require

_HEAD_BYTES, _CHUNK_BYTES = 8192, 1 << 18
_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18)|(?P<bzip2>BZh[1-9](1AY&SY|\x17rE8P))"
    rb"|(?P<xz>\xfd7zXZ\x00)|(?P<lz4>\x04\x22\x4d\x18)"
)
_MODULES = {"gzip": "gzip", "bzip2": "bz2", "xz": "lzma"}
_CONTROLS = bytes(set(range(32)) - set(b"\b\t\n\v\f\r\x1b"))
_UNMARKED, _HIGH_SURROGATES = ("utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"), range(0xD8, 0xDC)


class NotTextError(FileError):
    pass


def peekable(stream: Any) -> io.BufferedReader:
    """Its `peek` gives a whole head, where a pipe's gives only what has arrived."""
    return io.BufferedReader(stream, _HEAD_BYTES)


def compression_of(head: bytes) -> str | None:
    return match.lastgroup if (match := _SIGNATURES.match(head)) else None


@contextmanager
def decompressed(stored: io.BufferedReader, compression: str | None, name: str) -> Iterator[io.BufferedReader]:
    if compression is None:
        yield stored
        return
    if compression in _MODULES:
        module = importlib.import_module(_MODULES[compression])
        stream, faults = module.open(stored), (OSError, EOFError, getattr(module, "LZMAError", zlib.error))
    else:
        pyarrow = require("pyarrow", "data", f"{name} is {compression}, which needs")
        stream, faults = pyarrow.CompressedInputStream(stored, compression), (OSError, EOFError, pyarrow.ArrowException)
    try:
        yield peekable(stream)
    except faults as error:
        if isinstance(error, Error) or getattr(error, "errno", None):  # Those are not the compression's.
            raise
        if "too much memory" in str(error):
            raise FileError(
                f"{name} is zstd with a window over 128 MiB. Unpack it first with: zstd -d --long=31 FILE"
            ) from None
        raise FileError(f"{name} is damaged {compression} ({error}). Download or copy it again.") from None


@contextmanager
def decoded(stream: io.BufferedReader, name: str) -> Iterator["DecodedStream"]:
    """Bytes of an 8-bit encoding that are not UTF-8 come through as lone surrogates."""
    if (encoding := _encoding_of(stream.peek())) is None:
        raise NotTextError(
            f"{name} is not text, or its encoding cannot be told. If it is an archive or a document, unpack it or "
            "save it as plain text first, in UTF-8."
        )
    try:
        yield DecodedStream(io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding == "utf-8" else "strict"))
    except UnicodeDecodeError as error:
        raise FileError(f"{name} is broken {encoding.upper()} ({error.reason}). Save it as UTF-8.") from None


class DecodedStream:
    """Text without its byte-order mark, whose start can be looked at first even in a pipe."""

    def __init__(self, text: io.TextIOWrapper) -> None:
        self._rest, self.start = text, text.read(_HEAD_BYTES).removeprefix("\ufeff")

    def first_line(self, longest: int) -> str:
        """The first that is not blank, up to a little past `longest` characters. It stays to be read."""
        if "\n" not in self.start.lstrip():
            self.start += self._rest.readline(longest + 1)
        return self.start.lstrip().partition("\n")[0]

    def chunks(self) -> Iterator[str]:
        return chain([self.start] * bool(self.start), iter(partial(self._rest.read, _CHUNK_BYTES), ""))

    def lines(self, longest: int) -> Iterator[str]:
        """One of over `longest` characters may come in parts, of which the first is over that too."""
        read = partial(self._rest.readline, longest + 1)
        *whole, part = self.start.split("\n")
        return chain((line + "\n" for line in whole), filter(None, [part + read()]), iter(read, ""))


def _encoding_of(head: bytes) -> str | None:
    """`None` for a binary file."""
    marked = json.detect_encoding(head)
    if _is_text(head, encoding := marked if marked in ("utf-16", "utf-32") else "utf-8"):
        return encoding
    from charset_normalizer import from_bytes

    # It decodes strictly, so the sample must not end within a character.
    end = len(head) // 2 * 2
    while end > 4 and any(byte in _HIGH_SURROGATES for byte in head[end - 2 : end]):
        end -= 4
    # No limit on disorder, or it would refuse source code and drawn tables.
    match = from_bytes(head[:end], cp_isolation=list(_UNMARKED), threshold=math.inf).best()
    wide = match and match.encoding.replace("_", "-")
    return wide if wide and _is_text(head, wide) else None


def _is_text(head: bytes, encoding: str) -> bool:
    """Compressed and random bytes are about a tenth control codes. Logs hold stray zeros."""
    if encoding != "utf-8" or b"\0" in head:
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(head)
        except UnicodeError:
            return False
        # Almost any bytes pass for UTF-16 without a mark, but then they spell zeros, or next to no ASCII.
        is_odd = "\0" in text.rstrip("\0") or len(text.encode("ascii", "ignore")) < max(len(text) // 100, 1)
        if is_odd and encoding.endswith(("-le", "-be")):
            return False
        head = text.encode()
    return len(head) - len(head.translate(None, _CONTROLS)) <= len(head) // 32
