"""Tells a data set from a folder of source with stray data in it, and so how to read each file.

A fault in a shard stops the run, or most of the data could be lost. A stray that gives no documents stops nothing.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby

from parigrad.core.errors import Error, FileError
from parigrad.data.decoding import NotTextError
from parigrad.data.documents import DocumentSource, opened
from parigrad.data.formats import Format, NoDocumentsError
from parigrad.data.survey import Finding, first_fault, has_data_name, is_asset, is_markup, kept, survey
from parigrad.data.text import Text, TextFile

_NOTES = re.compile(  # They come with any folder.
    r"(readme|licen[sc]e|copying|notice|citation|authors|changelog|requirements|datasheet|(check|md5|sha\d+)sums?)\b",
    re.IGNORECASE,
)
_BOOKKEEPING = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")  # Of `datasets`.
_SCRIPTS, _SETTINGS = (".py", ".sh", ".ipynb"), (".yaml", ".yml", ".toml")
_MAX_LOADERS = 2
_MAX_STRAY_BYTES = 1 << 20  # A smaller log or table may outweigh a small project, and still be no shard.

Plan = dict[TextFile, DocumentSource | Error | None]
_Findings = Mapping[TextFile, Finding]


def plan(text: Text) -> Plan:
    """How to read each file that is data or was named, why it is skipped, or `None` if it only describes others.

    The rest are read by their names.
    """
    named, found = [x for x in text.files if x.folder is None], [x for x in text.files if x.folder is not None]
    result: Plan = {file: DocumentSource(file.path, file.format, is_data=True) for file in named}
    if 2 * sum(map(has_data_name, named)) < len(named):  # As when a shell has listed a folder of source.
        result |= {file: _as_stray(file, text) for file in named if is_markup(file)}
    for folder, files in groupby(found, lambda file: file.folder):
        result |= _plan_folder(str(folder), list(files), text)
    return result


def _plan_folder(folder: str, files: Sequence[TextFile], text: Text) -> Plan:
    data = dict(survey(files, text))
    judged = [x for x in files if (x in data and data[x].fault is None) or not _is_aside(x)]
    if not _is_data_set(judged, data):
        if unread := _unread_if_nothing_else(judged, data, text):
            raise _no_text(folder, unread)
        return {file: _as_stray(file, text, finding) for file, finding in data.items()}
    faults = {file: finding.fault for file, finding in data.items() if finding.is_shard}
    result: Plan = {file: None for file in data if file not in faults and os.path.basename(file.path) in _BOOKKEEPING}
    # A file that is named as the shards are is never learned as markup, whatever it holds.
    kinds = {file.format for file in faults if is_markup(file)}
    alike = {file: data[file].fault for file in data if file.format in kinds and file not in result} | faults
    for fault in alike.values():
        if fault is not None and not isinstance(fault, NoDocumentsError):
            raise fault
    unread = {file: fault for file, fault in faults.items() if fault is not None}
    if not faults or 2 * _size(unread) > _size(faults):
        raise _no_text(folder, unread or {file: x.fault for file, x in data.items() if x.fault and not is_markup(file)})
    result |= {file: fault or DocumentSource(file.path, file.format, is_data=True) for file, fault in alike.items()}
    return result | {file: _as_stray(file, text, finding) for file, finding in data.items() if file not in result}


def _is_data_set(files: Sequence[TextFile], data: _Findings) -> bool:
    shards = {file for file in files if file in data and data[file].is_shard}
    sure = {file for file in shards if _is_sure_shard(file, data[file])}
    possible = shards | {file for file in files if file in data and file.format is Format.UNSUPPORTED}
    helpers = {file for file in files if file not in possible and _is_helper(file)}
    if _only_serve(helpers, possible, data):
        files = [file for file in files if file not in helpers]
    return any(_majorities(sure, files)) or all(_majorities(possible, files))


def _is_sure_shard(file: TextFile, finding: Finding) -> bool:
    """Whether a project would hardly have it as a fixture or a log."""
    lacks_pyarrow = finding.fault is not None and not isinstance(finding.fault, FileError)
    if is_markup(file) or lacks_pyarrow or (file.format is Format.UNNAMED and finding.fault is not None):
        return file.size > _MAX_STRAY_BYTES
    if file.format is Format.JSON_LINES and file.compression is None:
        return file.size > _MAX_STRAY_BYTES or not isinstance(finding.fault, NoDocumentsError)
    return True


def _unread_if_nothing_else(files: Sequence[TextFile], data: _Findings, text: Text) -> dict[TextFile, Error]:
    """The files that give no text, if all the others only describe or load them."""
    unread, helpers = {}, []
    for file in (file for file in files if not is_asset(file)):
        if _is_helper(file) and not (file in data and (data[file].is_absent or data[file].fault is None)):
            helpers.append(file)
        elif (fault := data[file].fault if file in data else first_fault(file, text)) is None:
            return {}
        else:
            unread[file] = fault
    if unread:
        return unread if _only_serve(helpers, unread, data) else {}
    markup = {file: fault for file in helpers if file in data and (fault := data[file].fault)}
    return markup if len(markup) == len(helpers) else {}


def _is_aside(file: TextFile) -> bool:
    return _NOTES.match(os.path.basename(file.path)) is not None or not (file.size or file.link or has_data_name(file))


def _is_helper(file: TextFile) -> bool:
    return is_markup(file) or file.path.lower().endswith(_SCRIPTS + _SETTINGS)


def _only_serve(helpers: Collection[TextFile], served: Collection[TextFile], data: _Findings) -> bool:
    """Whether these scripts and settings are too few and too small to be what the folder is about."""
    is_small = 4 * _size(helpers) <= _size(served) or any(
        data[file].is_absent and data[file].is_shard for file in served if file in data
    )
    return is_small and sum(file.path.lower().endswith(_SCRIPTS) for file in helpers) <= _MAX_LOADERS


def _size(files: Iterable[TextFile]) -> int:
    return sum(file.size for file in files)


def _majorities(part: Collection[TextFile], whole: Collection[TextFile]) -> tuple[bool, bool]:
    """Whether it is most of the files, and most of the bytes."""
    return 2 * len(part) > len(whole), 2 * _size(part) > _size(whole)


def _no_text(folder: str, unread: Mapping[TextFile, Error]) -> Error:
    first = next(iter(unread.values()))
    others = f" That is so for {len(unread):,} files, up to {list(unread)[-1].path}." * (len(unread) > 1)
    cure = "To train on the rest, name its files or subfolders."
    kind = FileError if isinstance(first, FileError) else type(first)
    return kind(f"{folder} is mostly data that gives no text. {first}{others} {cure}")


def _as_stray(file: TextFile, text: Text, finding: Finding | None = None) -> DocumentSource | Error:
    fault, is_unpacked = finding and finding.fault, file.compression in (None, "gzip")
    source, whole = DocumentSource(file.path, file.format, is_data=True), DocumentSource(file.path, Format.TEXT)
    if finding is not None and finding.is_absent and fault:
        return whole if file.link is None and file.format is Format.TEXT else fault
    if file.format is Format.JSON_LINES and is_unpacked:
        return source
    may_be_whole = is_unpacked and file.format in (Format.JSON, Format.CSV, Format.TSV, Format.UNNAMED)
    if fault is None:
        try:
            # A stray array of strings is a list of names or words.
            with opened(source, text, takes_strings=False) as contents:
                count, length = 0, 0
                for piece in contents.pieces:
                    count, length = count + 1, length + len(piece)
            # In a message or a list of labels, the field is one of many, and not what the file is for.
            return whole if is_markup(file) and (count < 2 or 10 * length < file.size) else source
        except Error as error:
            fault = kept(error)
    # Not for lack of pyarrow.
    return whole if may_be_whole and isinstance(fault, FileError) and not isinstance(fault, NotTextError) else fault
