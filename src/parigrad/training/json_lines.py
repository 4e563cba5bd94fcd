"""The documents of a JSON-lines file, in pieces, so that not even one line has to fit in memory."""

import codecs
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator

from parigrad.core.errors import FileError
from parigrad.training.decoding import plain

_LONG_LINE_BYTES = 1 << 20
_LOOKAHEAD = 512  # More than any number, or any pair of escapes.
_MOST_NAMED_FIELDS = 8
_SURROGATE = re.compile("[\ud800-\udfff]")
_SPACE = re.compile(r"[ \t]*")
_SCALAR = re.compile(r"[\w.+-]+")
# It stops before an escape that may be cut short, and never between the halves of a surrogate pair.
_STRING_PART = re.compile(
    r'(?:[^"\\\n]+|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\(?=.{11})(?:u....|.)){1,4096}', re.DOTALL
)
_DECODER = json.JSONDecoder(strict=False)  # Raw tabs are common in files that were made by hand.


class OtherRecordsError(FileError):
    """Not even the first record has the field, as in a log."""


class _NoFieldError(Exception):
    def __init__(self, fields: Iterable[str]) -> None:
        self.fields = list(fields)[:_MOST_NAMED_FIELDS]


class _NoTextError(Exception):
    pass


def documents(chunks: Iterable[bytes], name: str, field: str) -> Iterator[bytes | None]:
    """Each document's pieces of UTF-8, and then `None`."""
    parts, is_first = _line_parts(chunks), True
    for number, (part, is_whole) in enumerate(parts, 1):
        part = part.removeprefix(codecs.BOM_UTF8)  # Joined files have one each.
        if is_whole and not part.strip():
            continue
        try:
            pieces = [_text_of(part, field)] if is_whole else _LongLine(part, parts).text_of(field)
            yield from plain(map(_utf8, pieces))
        except FileError:
            raise
        except _NoFieldError as error:
            raise (OtherRecordsError if is_first else FileError)(
                f"{name}, line {number} has no field {field!r}, only {error.fields!r:.200}. "
                "Name the right one with --text-field, or correct the line."
            ) from None
        except _NoTextError:
            raise FileError(
                f"{name}, line {number}: {field!r} is not a string. "
                "Name another field with --text-field, or correct the line."
            ) from None
        except UnicodeDecodeError:
            raise FileError(f"{name}, line {number} is not UTF-8. Save the file as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
            raise FileError(
                f"{name}, line {number} is not one JSON object ({reason}). "
                f'Correct or remove it: each line is like {{"{field}": "..."}}.'
            ) from None
        is_first = False
        yield None


def _line_parts(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Whole lines, or parts of a long one, each with whether it ends its line."""
    held = b""
    for chunk in chunks:
        *lines, held = (held + chunk).split(b"\n")
        yield from ((line, True) for line in lines)
        if len(held) > _LONG_LINE_BYTES:
            yield held, False
            held = b""
    yield held, True


def _text_of(line: bytes, field: str) -> str:
    if not isinstance(record := _DECODER.decode(line.decode()), dict):
        raise ValueError("Expecting '{'")
    if field not in record:
        raise _NoFieldError(record)
    if not isinstance(record[field], str):
        raise _NoTextError
    return record[field]


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:  # Half an emoji, as where a post was cut to length.
        return _SURROGATE.sub("\ufffd", text).encode()


class _LongLine:
    """Walks a line's structure, and leaves the values to `json`. Streaming parsers hold each string whole."""

    def __init__(self, start: bytes, parts: Iterator[tuple[bytes, bool]]) -> None:
        self._parts, self._decoder = parts, codecs.getincrementaldecoder("utf-8")()
        self._text, self._at = self._decoder.decode(start), 0

    def text_of(self, field: str) -> Iterator[str]:
        others, is_found = deque[str](maxlen=_MOST_NAMED_FIELDS), False
        for key in self._keys():
            if key != field:
                others.append(key)
                self._skip_value()
            elif is_found:
                raise ValueError(f"{field!r} comes twice")
            elif self._next() == '"':
                is_found = True
                yield from self._string()
            else:
                raise _NoTextError
        self._expect("\n")
        if not is_found:
            raise _NoFieldError(others)

    def _fill(self) -> None:
        while len(self._text) - self._at < _LOOKAHEAD and not self._text.endswith("\n"):
            part, is_last = next(self._parts)
            self._text = self._text[self._at :] + self._decoder.decode(part, is_last) + "\n" * _LOOKAHEAD * is_last
            self._at = 0

    def _match(self, pattern: re.Pattern[str]) -> str:
        self._fill()
        found = match[0] if (match := pattern.match(self._text, self._at)) else ""
        self._at += len(found)
        return found

    def _next(self) -> str:
        while self._match(_SPACE):
            pass
        return self._text[self._at]

    def _accept(self, mark: str) -> bool:
        is_next = self._next() == mark
        self._at += is_next
        return is_next

    def _expect(self, mark: str) -> None:
        if not self._accept(mark):
            raise ValueError("Extra data" if mark == "\n" else f"Expecting {mark!r}")

    def _string(self) -> Iterator[str]:
        self._expect('"')
        while part := self._match(_STRING_PART):
            yield _DECODER.decode(f'"{part}"')
        self._expect('"')

    def _items(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each item, for the caller to read it."""
        self._expect(opening)
        if not self._accept(closing):
            yield
            while self._accept(","):
                yield
            self._expect(closing)

    def _keys(self) -> Iterator[str]:
        for _ in self._items("{", "}"):
            key = ""
            for piece in self._string():
                key = (key + piece)[:_LOOKAHEAD]
            self._expect(":")
            yield key

    def _skip_value(self) -> None:
        if (mark := self._next()) == '"':
            deque(self._string(), maxlen=0)
        elif mark in "{[":
            for _ in self._keys() if mark == "{" else self._items("[", "]"):
                self._skip_value()
        else:
            _DECODER.decode(self._match(_SCALAR))
