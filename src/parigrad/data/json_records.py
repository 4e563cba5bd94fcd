"""The documents of a JSON file: a line each, the items of an array, or a run of indented objects."""

import json
import re
from collections.abc import Iterator
from typing import Any

from parigrad.core.errors import FileError
from parigrad.data import formats
from parigrad.data.decoding import DecodedStream
from parigrad.data.formats import NoDocumentsError

_DECODER = json.JSONDecoder(strict=False)  # Raw tabs are common in files that were made by hand.
_SPACE = re.compile(r"[\s\ufeff]*")


def starts_with_document(text: DecodedStream, field: str, in_any_field: bool) -> bool:
    if not isinstance(record := _first_line(text), dict):
        return False
    return isinstance(record.get(field), str) or (in_any_field and formats.is_prose(text.start))


def documents(text: DecodedStream, name: str, field: str, takes_strings: bool) -> Iterator[str]:
    """With `takes_strings`, an array may hold the documents themselves."""
    if _first_line(text) is not None:
        yield from line_documents(text, name, field, formats.MAX_RECORD)
        return
    for number, record in enumerate(_records(text, name), 1):
        if takes_strings and isinstance(record, str):
            yield record
        else:
            yield _text_of(record, field, f"{name}, JSON record", number, is_first=number == 1)


def line_documents(text: DecodedStream, name: str, field: str, longest: int) -> Iterator[str]:
    place, is_first = f"{name}, line", True
    for number, line in enumerate(text.lines(longest), 1):
        if len(line) > longest and len(line.rstrip("\n")) > longest:
            raise formats.too_long(f"{place} {number}")
        line = line.removeprefix("\ufeff")  # Joined files have one each.
        if not line or line.isspace():
            continue
        try:
            if not isinstance(record := _DECODER.decode(_checked(line, name, number)), dict):
                raise ValueError("Expecting '{'")
        except FileError:
            raise
        except (ValueError, RecursionError) as error:
            raise FileError(
                f"{place} {number} is not one JSON object ({_reason(error)}). "
                f'Correct or remove it: each line of JSON lines is like {{"{field}": "..."}}.'
                + " If the file is one array, end its name in .json."
                * is_first
            ) from None
        yield _text_of(record, field, place, number, is_first)
        is_first = False


def _first_line(text: DecodedStream) -> Any:
    """The object there, if it holds one and no more."""
    if not text.start.lstrip().startswith("{"):
        return None
    if len(line := text.first_line(formats.MAX_RECORD)) > formats.MAX_RECORD:
        return {}  # The reader of lines will name it.
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError):
        return None


def _records(text: DecodedStream, name: str) -> Iterator[Any]:
    parts, size = [], 0
    for part in text.chunks():
        parts.append(part)
        if (size := size + len(part)) > formats.MAX_JSON_FILE:
            raise FileError(
                f"{name} is JSON of over {formats.MAX_JSON_FILE:,} characters, which is the limit unless each line "
                "is one object. Convert it to JSON lines, as with: jq -c '.[]' FILE > FILE.jsonl"
            )
    whole, end = _checked("".join(parts), name, 1), 0
    parts.clear()
    while (start := _SPACE.match(whole, end).end()) < len(whole):  # type: ignore[union-attr]
        try:
            value, end = _DECODER.raw_decode(whole, start)
        except (ValueError, RecursionError) as error:
            line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise FileError(
                f"{name}{line} is not whole JSON ({_reason(error)}). Correct it, or get it again."
            ) from None
        yield from value if isinstance(value, list) else [value]


def _checked(text: str, name: str, first_line: int) -> str:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise FileError(f"{name}, line {line} is not UTF-8. Save the file as UTF-8.") from None
    return text


def _text_of(record: Any, field: str, place: str, number: int, is_first: bool) -> str:
    if not isinstance(record, dict) or field not in record:
        found = list(record) if isinstance(record, dict) else [f"{record!r:.40}"]
        raise (NoDocumentsError if is_first else FileError)(
            formats.no_field(f"{place} {number}", "field", field, found)
        )
    if not isinstance(text := record[field], str):
        raise FileError(
            f"{place} {number}: {field!r} is not a string. Name another field with --text-field, or correct the record."
        )
    return text


def _reason(error: Exception) -> str:
    return error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else str(error)
