"""Looks into the data files of a folder: whether each gives documents, and whether it is meant to."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from parigrad.core.errors import Error, FileError
from parigrad.data import formats, tables
from parigrad.data.decoding import NotTextError, compression_of
from parigrad.data.documents import DocumentSource, opened
from parigrad.data.formats import Format, NoDocumentsError
from parigrad.data.text import Text, TextFile
from parigrad.io.files import refuse_pointer

_MARKUP = (Format.JSON, Format.CSV, Format.TSV)  # Projects keep their settings and small tables in these.
_ASSETS = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".ico", ".ttf", ".woff", ".woff2", ".pyc", ".o", ".so", ".dll")
_POINTER_BYTES = range(100, 256)
_MAX_LINKED_FILES = 1000
# A list, an object that holds a list of objects, or one object after another. Settings are one object.
_JSON_RECORDS = re.compile(r"\A\s*\[|\[\s*\{|\}\s*\{")


class Finding(NamedTuple):
    fault: Error | None  # What keeps its first document from being read.
    is_shard: bool  # It holds records of text, or it has a name for those and cannot be looked into.
    is_absent: bool = False  # A link or a Git LFS pointer, whose size says nothing.


def survey(files: Sequence[TextFile], text: Text) -> Iterator[tuple[TextFile, Finding]]:
    """Of those that are data, or stand for something that is elsewhere."""
    for file in files:
        if (finding := _absence(file) or _finding(file, text)) is not None:
            yield file, finding


def has_data_name(file: TextFile) -> bool:
    return file.format not in (Format.TEXT, Format.UNNAMED) or file.compression not in (None, "gzip")


def is_markup(file: TextFile) -> bool:
    return file.format in _MARKUP and file.compression is None and not file.is_pipe


def is_asset(file: TextFile) -> bool:
    """An image, a font or compiled code, in which nobody expects text."""
    return file.path.lower().endswith(_ASSETS)


def first_fault(file: TextFile, text: Text) -> Error | None:
    try:
        with opened(
            DocumentSource(file.path, file.format, is_data=file.format is not Format.UNSUPPORTED), text
        ) as contents:
            if next(contents.pieces, None) is None and is_markup(file):
                return NoDocumentsError(f"{file.path} holds no documents. Give files that hold some.")
    except Error as error:
        return kept(error)
    return None


def kept(error: Error) -> Error:
    """Without its traceback, which holds what was read."""
    return type(error)(*error.args)


def _absence(file: TextFile) -> Finding | None:
    if file.link is not None:
        if not os.path.isdir(file.path):
            fault = FileError(
                f"{file.path} is a link to {file.link}, which is missing. Restore that, or remove the link."
            )
            return Finding(fault, has_data_name(file), is_absent=True)
        names = islice((name for _, _, names in os.walk(file.path) for name in names), _MAX_LINKED_FILES)
        are_data = [formats.format_of(name)[0] not in (Format.TEXT, Format.UNNAMED) for name in names]
        fault = FileError(f"{file.path} is a link to a folder, which is read only if you name it too.")
        return Finding(fault, 2 * sum(are_data) > len(are_data), is_absent=True)
    if file.size in _POINTER_BYTES and not is_asset(file):
        try:
            refuse_pointer(Path(file.path), _head(file))
        except FileError as error:
            return Finding(kept(error), is_shard=True, is_absent=True)
    return None


def _finding(file: TextFile, text: Text) -> Finding | None:
    if not has_data_name(file) and not (file.format is Format.UNNAMED and _starts_as_data(file, text)):
        return None
    if (fault := first_fault(file, text)) is None:
        return None if file.format is Format.UNSUPPORTED else Finding(None, True)  # Such a name may hold plain text.
    if isinstance(fault, NotTextError):  # Under the name of a format that is read, it is damaged.
        return Finding(fault, file.format not in (Format.TEXT, Format.UNNAMED, Format.UNSUPPORTED))
    if not isinstance(fault, NoDocumentsError) and not is_markup(file):
        return Finding(fault, True)
    return Finding(fault, _holds_records_of_prose(file, text))


def _head(file: TextFile) -> bytes:
    with suppress(OSError), open(file.path, "rb") as stored:
        return stored.read(64)
    return b""


def _starts_as_data(file: TextFile, text: Text) -> bool:
    if formats.table_format(head := _head(file)) is not None or compression_of(head) not in (None, "gzip"):
        return True
    with suppress(Error), opened(DocumentSource(file.path, file.format, is_data=True), text) as contents:
        return contents.has_documents
    return False


def _holds_records_of_prose(file: TextFile, text: Text) -> bool:
    with suppress(Error):
        if (format := formats.table_format(_head(file)) or file.format) in (Format.PARQUET, Format.ARROW):
            return formats.is_prose(tables.stored_sample(file.path, format))
        with opened(DocumentSource(file.path, Format.TEXT, is_data=True), text) as contents:
            start = next(contents.pieces, "")
        has_records = file.format is not Format.JSON or file.compression is not None or _JSON_RECORDS.search(start)
        return bool(has_records) and formats.is_prose(start)
    return True
