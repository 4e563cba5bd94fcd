"""Tells a folder of data shards from a folder of source with stray data in it, and so how to read each file.

A fault in a shard stops the run, or most of the data could be lost. A stray that gives no documents stops nothing.
"""

import os
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice

from parigrad.core.errors import Error, FileError
from parigrad.training import formats
from parigrad.training.decoding import NotTextError, compression_of
from parigrad.training.documents import Source, opened
from parigrad.training.formats import Format, NoDocumentsError
from parigrad.training.text import Text, TextFile

_NOTES = re.compile(r"(readme|licen[sc]e|copying|notice|citation)\b", re.IGNORECASE)  # They come with any folder.
_MARKUP = (Format.JSON, Format.CSV, Format.TSV)  # Projects keep their settings and small tables in these.
_MAX_STRAY_BYTES = 1 << 20  # A smaller log or table may outweigh a small project, and still be no shard.

Plan = dict[TextFile, Source | Error]


def plan(text: Text) -> Plan:
    """How to read each file that is data or was named, or why it is skipped. The others are read by their names."""
    named, found = [x for x in text.files if x.folder is None], [x for x in text.files if x.folder is not None]
    result: Plan = {file: Source(file.path, file.format, is_data=True) for file in named}
    if 2 * sum(map(_is_data, named)) < len(named):  # As when a shell has listed a folder of source.
        result |= {file: _as_stray(file, text) for file in named if _is_markup(file)}
    for folder, files in groupby(found, lambda file: file.folder):
        result |= _plan_folder(str(folder), list(files), text)
    return result


def _plan_folder(folder: str, files: Sequence[TextFile], text: Text) -> Plan:
    faults = dict(_first_faults(files, text))
    judged = [file for file in files if file in faults or not _NOTES.match(os.path.basename(file.path))]
    likely = {file for file, fault in faults.items() if _is_likely_shard(file, fault)}
    if not (any(_majorities(likely, judged)) or all(_majorities(faults, judged))):
        return {file: _as_stray(file, text, fault) for file, fault in faults.items()}
    # Beside shards of another format, a .json or .csv file only describes them.
    kinds = {kind for kind in _MARKUP if _is_main_format(kind, likely, faults)}
    shards = {file: fault for file, fault in faults.items() if not _is_markup(file) or file.format in kinds} or faults
    unread = {file: fault for file, fault in shards.items() if fault is not None}
    for file, fault in unread.items():
        if not isinstance(fault, NoDocumentsError) and not _is_other_binary(file, fault):
            raise fault
    if unread and (len(unread) == len(shards) or all(_majorities(unread, shards))):
        others = f" That is so for {len(unread):,} files, up to {list(unread)[-1].path}." * (len(unread) > 1)
        raise FileError(f"{folder} is mostly data that gives no text. {next(iter(unread.values()))}{others}")
    strays = {file: _as_stray(file, text, fault) for file, fault in faults.items() if file not in shards}
    return strays | {file: fault or Source(file.path, file.format, is_data=True) for file, fault in shards.items()}


def _is_main_format(format: Format, likely: set[TextFile], data: Collection[TextFile]) -> bool:
    alike = {file for file in data if file.format is format}
    return any(_majorities(alike & likely, likely)) or all(_majorities(alike, data))


def _majorities(part: Collection[TextFile], whole: Collection[TextFile]) -> tuple[bool, bool]:
    """Whether it is most of the files, and most of the bytes."""
    return 2 * len(part) > len(whole), 2 * sum(file.size for file in part) > sum(file.size for file in whole)


def _is_data(file: TextFile) -> bool:
    return file.format not in (Format.TEXT, Format.UNNAMED) or file.compression not in (None, "gzip")


def _is_markup(file: TextFile) -> bool:
    return file.format in _MARKUP and file.compression is None and not file.is_pipe


def _is_other_binary(file: TextFile, fault: Error | None) -> bool:
    """Under the name of a format that is read, what cannot be decoded is damaged."""
    return isinstance(fault, NotTextError) and file.format in (Format.TEXT, Format.UNNAMED, Format.UNSUPPORTED)


def _is_likely_shard(file: TextFile, fault: Error | None) -> bool:
    is_large = file.size > _MAX_STRAY_BYTES
    if _is_markup(file):
        return is_large and not isinstance(fault, FileError)
    if file.format is Format.JSON_LINES and file.compression is None:
        return is_large or not isinstance(fault, NoDocumentsError)
    return not _is_other_binary(file, fault)


def _first_faults(files: Sequence[TextFile], text: Text) -> Iterator[tuple[TextFile, Error | None]]:
    """Each data file, with what keeps its first document from being read."""
    for file in files:
        if _is_data(file) or (file.format is Format.UNNAMED and _has_signature(file)):
            fault = _fault(file, text, is_thorough=False)
            if fault is not None or file.format is not Format.UNSUPPORTED:  # Such a name may hold plain text.
                yield file, fault


def _has_signature(file: TextFile) -> bool:
    with suppress(OSError), open(file.path, "rb") as stored:
        return formats.table_format(head := stored.read(16)) is not None or compression_of(head) not in (None, "gzip")
    return False


def _fault(file: TextFile, text: Text, is_thorough: bool) -> Error | None:
    source = Source(file.path, file.format, is_data=file.format is not Format.UNSUPPORTED)
    try:
        # A stray array of strings is a list of names or words.
        with opened(source, text, takes_strings=not is_thorough) as contents:
            if not deque(islice(contents.pieces, None if is_thorough else 1), 1) and _is_markup(file):
                return NoDocumentsError(f"{file.path} holds no documents. Give files that hold some.")
    except Error as error:
        return type(error)(*error.args)  # Without its traceback, which holds what was read.
    return None


def _as_stray(file: TextFile, text: Text, fault: Error | None = None) -> Source | Error:
    source, is_unpacked = Source(file.path, file.format, is_data=True), file.compression in (None, "gzip")
    if file.format is Format.JSON_LINES and is_unpacked:
        return source
    if (fault := fault or _fault(file, text, is_thorough=True)) is None:
        return source
    is_text = file.format in _MARKUP and is_unpacked and isinstance(fault, FileError)  # Not for lack of pyarrow.
    return Source(file.path, Format.TEXT) if is_text else fault
