"""The formats of training data, as a file's name or its first bytes give them away."""

import os
import re
from enum import Enum

from parigrad.core.errors import FileError

# In characters. A record is a line of JSON or a row of CSV, and is held whole.
MAX_RECORD, MAX_JSON_FILE = 1 << 26, 1 << 29


class Format(Enum):
    TEXT = "plain text"
    UNNAMED = "plain text or JSON lines"  # A pipe, or a name such as part-00001.
    JSON_LINES = "JSON lines"
    JSON = "JSON"  # Lines, an array, or indented objects.
    CSV = "CSV"
    TSV = "TSV"
    PARQUET = "Parquet"
    ARROW = "Arrow"
    UNSUPPORTED = "an archive or data format that is not supported"


class NoDocumentsError(FileError):
    """Not even the first record has the field, as in a log or a file of settings."""


_UNSUPPORTED = (
    *("tar", "tgz", "zip", "7z", "rar", "br", "snappy", "orc", "avro", "tfrecord", "tfrecords", "array_record", "mds"),
    *(
        "lance",
        "xlsx",
        "xls",
        "ods",
        "sqlite",
        "db",
    ),
)
_EXTENSIONS = {
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines", "ldjson"), Format.JSON_LINES),
    **dict.fromkeys(("parquet", "parq", "pq"), Format.PARQUET),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), Format.ARROW),
    **dict.fromkeys(_UNSUPPORTED, Format.UNSUPPORTED),
    **dict.fromkeys(("jl", "dat", "data", "part"), Format.UNNAMED),  # Julia's source is .jl too.
    "json": Format.JSON,
    "csv": Format.CSV,
    "tsv": Format.TSV,
}
_COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bzip2", "xz": "xz", "lz4": "lz4"}
_SIGNATURES = {b"PAR1\x15": Format.PARQUET, b"ARROW1\0\0": Format.ARROW}
# Words in a row, but not two that make a name, or a run of letters beyond ASCII, which JSON may have escaped.
_PHRASE = re.compile(r"\b[^\W\d]\w*+(?:(?: \w++){2,}| [a-z]\w*+)|(?:(?:[^\x00-\x7f]|\\u\w{4}) ?){6,}")


def format_of(name: str) -> tuple[Format, str | None]:
    """Also the compression that the name ends in."""
    extensions = os.path.basename(name).lower().split(".")[1:]
    compression = _COMPRESSIONS[extensions.pop()] if extensions and extensions[-1] in _COMPRESSIONS else None
    last = extensions[-1] if extensions else ""
    return _EXTENSIONS.get(last, Format.TEXT if last.isalpha() else Format.UNNAMED), compression


def table_format(head: bytes) -> Format | None:
    return next((format for signature, format in _SIGNATURES.items() if head.startswith(signature)), None)


def is_prose(sample: str) -> bool:
    """Whether a tenth of it is phrases. Settings, lock files and tables of numbers have next to none."""
    return 10 * sum(map(len, _PHRASE.findall(sample))) > len(sample)


def no_field(place: str, kind: str, field: str, found: list[str]) -> str:
    return (
        f"{place} has no {kind} {field!r}, only {found[:8]!r:.200}. Name the right one with --text-field. "
        "To learn a file's markup, end its name in .txt."
    )


def too_long(place: str) -> FileError:
    return FileError(
        f"{place} is longer than {MAX_RECORD:,} characters, which is the limit. "
        "Split it into several documents, or save its text as a .txt file."
    )
