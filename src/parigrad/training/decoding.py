"""One file's bytes as chunks of UTF-8 with LF line ends, however it was saved or compressed."""

import codecs
import gzip
import itertools
from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader

from parigrad.core.errors import FileError

_HEAD_BYTES, _CHUNK_BYTES = 8192, 1 << 18
_GZIP_MARK = b"\x1f\x8b"
# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROLS = bytes(set(range(32)) - set(b"\b\t\n\v\f\r\x1b"))


def text_chunks(file: BufferedReader, name: str, when_not_utf8: Callable[[], None]) -> Iterator[bytes] | None:
    """`None` for a binary file. Text in an unknown encoding keeps its bytes."""
    start = file.peek(2)[:2]  # A pipe may have only one byte ready.
    source = gzip.GzipFile(fileobj=file) if start and _GZIP_MARK.startswith(start) else file
    head = source.read(_HEAD_BYTES)
    if (encoding := _encoding_of(head)) is None:
        return None
    chunks = itertools.chain([head], iter(lambda: source.read(_CHUNK_BYTES), b""), [b""])
    return plain(_checked(chunks, when_not_utf8) if encoding == "utf-8" else _recoded(chunks, encoding, name))


def plain(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """UTF-8 without its byte-order mark, and with LF line ends."""
    unwanted = codecs.BOM_UTF8
    for chunk in filter(None, chunks):
        chunk = chunk.removeprefix(unwanted)
        unwanted = b"\n" if chunk.endswith(b"\r") else b""
        yield chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk


def _checked(chunks: Iterator[bytes], when_not_utf8: Callable[[], None]) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder("utf-8")()
    for chunk in chunks:
        try:
            decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError:
            when_not_utf8()
            yield from itertools.chain([chunk], chunks)
            return
        yield chunk


def _recoded(chunks: Iterator[bytes], encoding: str, name: str) -> Iterator[bytes]:
    decoder, end = codecs.getincrementaldecoder(encoding)(), 0
    for chunk in chunks:
        end += len(chunk)
        try:
            yield decoder.decode(chunk, final=not chunk).encode()
        except UnicodeDecodeError as error:
            place = end - len(error.object) + error.start
            raise FileError(f"{name} is broken {encoding.upper()} at byte {place}. Save it as UTF-8.") from None


def _encoding_of(head: bytes) -> str | None:
    """`None` for a binary file."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding if _decodes_as_text(head, encoding) else None
    if b"\0" not in head:
        return "utf-8" if _has_few_controls(head) else None
    # In UTF-16 with no mark, the zero halves of spaces, line ends and Latin letters fall on one side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    wide = "utf-16-le" if odd > even else "utf-16-be"
    encoding = wide if abs(odd - even) > len(head) // 32 else "utf-8"  # Logs hold stray zeros.
    return encoding if _decodes_as_text(head, encoding) else None


def _decodes_as_text(head: bytes, encoding: str) -> bool:
    try:
        return _has_few_controls(codecs.getincrementaldecoder(encoding)().decode(head).encode())
    except UnicodeError:
        return False


def _has_few_controls(data: bytes) -> bool:
    """Compressed and random bytes are about a tenth control codes."""
    return len(data) - len(data.translate(None, _CONTROLS)) <= len(data) // 32
