"""Opens one file of a text, and gives its plain text or its documents."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from parigrad.core.errors import Error, FileError
from parigrad.data import formats, json_records, tables
from parigrad.data.decoding import compression_of, decoded, decompressed, peekable
from parigrad.data.formats import Format
from parigrad.data.text import Text, unreadable
from parigrad.io.files import refuse_pointer

_SURROGATE = re.compile("[\ud800-\udfff]")


class DocumentSource(NamedTuple):
    """How to read a file."""

    path: str
    format: Format
    is_data: bool = False  # Otherwise only gzip is opened, so that a folder's other packed files count as binary.


class Contents(NamedTuple):
    stored: IO[bytes]
    pieces: Iterator[str]
    has_documents: bool  # If so, each piece is one.


@contextmanager
def opened(source: DocumentSource, text: Text, takes_strings: bool = True) -> Iterator[Contents]:
    name, format, field = source.path, source.format, text.field or "text"
    try:
        with open(name, "rb") as file:
            head = (stored := peekable(file)).peek()
            if source.is_data:
                refuse_pointer(Path(name), head)
            compression = compression_of(head)
            compression = compression if source.is_data or compression == "gzip" else None
            format = (source.is_data and formats.table_format(head)) or format
            if format in (Format.PARQUET, Format.ARROW):
                if compression is not None:
                    raise FileError(f"{name} is {format.value} inside {compression}. Unpack it first.")
                yield Contents(file, tables.stored_documents(stored, name, format, field), True)
                return
            with decompressed(stored, compression, name) as unpacked, decoded(unpacked, name) as stream:
                if format is Format.UNNAMED and json_records.starts_with_document(stream, field, source.is_data):
                    format = Format.JSON_LINES
                if format is Format.JSON_LINES:
                    longest = formats.MAX_RECORD if text.version > 1 else sys.maxsize // 2
                    yield Contents(file, json_records.line_documents(stream, name, field, longest), True)
                elif format is Format.JSON:
                    yield Contents(file, json_records.documents(stream, name, field, takes_strings), True)
                elif format in (Format.CSV, Format.TSV):
                    yield Contents(file, tables.delimited_documents(stream, name, format, field), True)
                else:
                    yield Contents(file, stream.chunks(), False)
    except Error:
        raise
    except OSError as error:
        raise unreadable(error, name) from None


def plain(document: str) -> bytes:
    """UTF-8 without a byte-order mark, and with LF line ends."""
    document = document.removeprefix("\ufeff")
    if "\r" in document:
        document = document.replace("\r\n", "\n").replace("\r", "\n")
    try:
        return document.encode()
    except UnicodeEncodeError:  # Half an emoji, as where a post was cut to length.
        return _SURROGATE.sub("\ufffd", document).encode()
