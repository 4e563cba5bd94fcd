"""Reads the files of a text as one stream of UTF-8."""

from collections.abc import Iterator
from dataclasses import dataclass

from parigrad.core.errors import Error, FileError
from parigrad.data import shards
from parigrad.data.decoding import NotTextError
from parigrad.data.documents import DocumentSource, opened, plain
from parigrad.data.formats import Format, NoDocumentsError
from parigrad.data.text import Text, TextFile, unused_field

_PROGRESS_BYTES, _MAX_REASON_LENGTH = 1 << 18, 2000
_PLAINLY_TEXT = (".txt", ".text", ".md", ".markdown", ".rst")


@dataclass
class Tally:
    """What reading found. A file is given by its place in `Text.files`."""

    text_bytes: int = 0
    files: int = 0
    binary_files: int = 0  # Skipped.
    other_records: int = 0  # Data files of a folder that give no documents. Skipped.
    why_other_records: str | None = None  # Of the first.
    markup: int = 0  # JSON and CSV files among others, which are not records of text and are read whole.
    first_markup: int | None = None
    not_utf8: int = 0  # Files in some other encoding, whose bytes are kept.
    first_not_utf8: int | None = None


class Reading:
    """One pass over a text: chunks of its bytes, and `None` where a document starts or ends.

    With `ends_files`, each of several files of plain text is a document too.
    """

    def __init__(self, text: Text, needs_utf8: bool = False, ends_files: bool = False) -> None:
        self._text, self._needs_utf8, self._ends_files = text, needs_utf8, ends_files
        self._first_skip: Error | None = None
        self._has_documents = False
        self.tally = Tally()
        self.done_bytes = 0  # As they are stored, or with a pipe as text.

    def __iter__(self) -> Iterator[bytes | None]:
        text, tally, stored_bytes, with_text = self._text, self.tally, 0, 0
        plan = shards.plan(text) if text.version > 1 else {}
        for place, file in enumerate(text.files):
            before = tally.text_bytes
            if isinstance(source := plan.get(file, DocumentSource(file.path, file.format)), Error):
                self._skip(file, source)
            elif source is not None:
                try:
                    yield from self._chunks_of(source, place, stored_bytes, self._ends_files and with_text > 0)
                except (NoDocumentsError, NotTextError) as error:
                    self._skip(file, error)
            stored_bytes, with_text = stored_bytes + file.size, with_text + (tally.text_bytes > before)
        if not tally.text_bytes:
            skipped = f", only {tally.binary_files} binary file(s)" if tally.binary_files else ""
            raise self._first_skip or FileError(
                f"there is no text in {', '.join(map(str, text.paths))}{skipped}. Give files that hold some."
            )
        if text.field is not None and not self._has_documents and text.version > 1:
            raise self._first_skip or unused_field()
        yield from [None] * (self._ends_files and with_text > 1)

    def _skip(self, file: TextFile, reason: Error) -> None:
        if file.folder is None:
            raise reason
        if isinstance(reason, NotTextError):
            if self._text.version > 1 and file.path.lower().removesuffix(".gz").endswith(_PLAINLY_TEXT):
                raise reason
            self.tally.binary_files += 1
            return
        if self._first_skip is None:
            self._first_skip, self.tally.why_other_records = reason, str(reason)[:_MAX_REASON_LENGTH]
        self.tally.other_records += 1

    def _chunks_of(self, source: DocumentSource, place: int, start: int, ends_last: bool) -> Iterator[bytes | None]:
        tally, due, has_pipe = self.tally, 0, self._text.stored_bytes is None
        with opened(source, self._text) as (stored, pieces, has_documents):
            chunks = map(plain, pieces) if has_documents else self._encoded(pieces, place)
            for count, chunk in enumerate(chunks):
                tally.text_bytes += len(chunk)
                if tally.text_bytes >= due:
                    self.done_bytes = tally.text_bytes if has_pipe else start + stored.tell()
                    due = tally.text_bytes + _PROGRESS_BYTES
                if not count and (has_documents or ends_last):
                    yield None
                yield chunk
                if has_documents:
                    self._has_documents = True
                    yield None
        tally.files += 1
        if source.format is Format.TEXT and self._text.files[place].format is not Format.TEXT:
            tally.first_markup = tally.first_markup if tally.markup else place
            tally.markup += 1

    def _encoded(self, pieces: Iterator[str], place: int) -> Iterator[bytes]:
        for piece in pieces:
            try:
                yield piece.encode()
            except UnicodeEncodeError:
                if self._needs_utf8:
                    path = self._text.files[place].path
                    raise FileError(
                        f"{path} is not UTF-8, which the model's tokenizer needs. Save it as UTF-8."
                    ) from None
                self.tally.first_not_utf8 = self.tally.first_not_utf8 if self.tally.not_utf8 else place
                self.tally.not_utf8 += 1
                yield piece.encode(errors="surrogateescape")
                yield from (rest.encode(errors="surrogateescape") for rest in pieces)
