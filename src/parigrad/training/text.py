"""Finds the files of a text, and reads them as one stream of UTF-8."""

import gzip
import hashlib
import os
import stat
import sysconfig
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from parigrad.backends.disk_cache import cache_folder
from parigrad.core.errors import ArgumentError, FileError
from parigrad.training.decoding import text_chunks
from parigrad.training.json_lines import OtherRecordsError, documents
from parigrad.training.run_folder import made_by_a_run

_JSON_LINES = (".jsonl", ".ndjson")
# Installed packages, parts that distributions leave out, and generated tables.
_NOT_LIBRARY = {
    *("site-packages", "dist-packages", "test", "tests", "idlelib", "tkinter", "turtledemo", "ensurepip", "lib2to3"),
    *("encodings", "pydoc_data"),
}


class TextFile(NamedTuple):
    path: str
    is_named: bool  # By the user, and not found in a folder.
    field: str | None  # Of JSON lines.


@dataclass(frozen=True)
class Text:
    """Files that have been found, and not yet read."""

    paths: Sequence[Path]
    files: Sequence[TextFile]
    stored_bytes: int | None  # `None` with a pipe, which can be read only once.
    identity: str  # Changes when a file does.
    changed_ns: int  # The latest time on any file.


@dataclass
class Tally:
    """What reading found. A file is given by its place in `Text.files`."""

    text_bytes: int = 0
    files: int = 0
    binary_files: int = 0  # Skipped.
    other_records: int = 0  # JSON-lines files of a folder that lack the field. Skipped.
    first_other_records: int | None = None
    not_utf8: int = 0  # Files in some other encoding, whose bytes are kept.
    first_not_utf8: int | None = None


def read_text(paths: Sequence[Path], leave_out: Collection[Path] = (), field: str | None = None) -> Text:
    """Files in the order given, each once, and a folder's in the order of their names.

    A folder in `leave_out` is passed over where it lies inside one of `paths`. With a `field`, pipes and .json files
    are JSON lines too.
    """
    seen = {os.path.realpath(path) for path in (*leave_out, cache_folder(), token_folder())}
    files, identity, size, changed, has_pipe = [], hashlib.sha256(), 0, 0, False
    for path in paths:
        is_folder = os.path.isdir(path)
        for name in _files_under(path, lambda x: os.path.realpath(x) in seen) if is_folder else [str(path)]:
            if (real := os.path.realpath(name)) in seen:
                continue  # A second copy could be held out while the first is trained on.
            seen.add(real)
            try:
                status = os.stat(name)
            except OSError as error:
                raise _unreadable(error, name) from None
            is_pipe = not stat.S_ISREG(status.st_mode)
            files.append(file := TextFile(name, not is_folder, _field_of(name, is_pipe, field)))
            # The time of the last change of status gives away an edit that put the other time back.
            times = status.st_mtime_ns, status.st_ctime_ns
            identity.update(ascii((real, file.is_named, file.field, status.st_ino, status.st_size, times)).encode())
            size, changed, has_pipe = size + status.st_size, max(changed, status.st_ctime_ns), has_pipe or is_pipe
    if field is not None and all(file.field is None for file in files):
        raise ArgumentError("--text-field is for JSON lines, and the text has none. End their names in .jsonl.")
    return Text(paths, files, None if has_pipe else size, identity.hexdigest(), changed)


def read_standard_library() -> Text:
    root = Path(sysconfig.get_path("stdlib"))
    names = _files_under(root, lambda folder: os.path.basename(folder) in _NOT_LIBRARY) if root.is_dir() else ()
    files = [file for file in map(Path, names) if file.suffix == ".py"]
    files = [file for file in files if "_sysconfigdata" not in file.name and "config-" not in file.parent.name]
    if not files:
        raise FileError(f"this Python has no library source in {root}. Name a text: parigrad train FILE")
    # By name, the last tenth would be little but `xml`. A hash of the name makes it a fair sample of the rest.
    return read_text(sorted(files, key=lambda x: hashlib.sha256(os.fsencode(x.relative_to(root).as_posix())).digest()))


def token_folder() -> Path:
    return cache_folder() / "tokens"


def _field_of(name: str, is_pipe: bool, field: str | None) -> str | None:
    name = name.lower().removesuffix(".gz")
    if field is None:
        return "text" if name.endswith(_JSON_LINES) else None
    is_stream = is_pipe or name == "/dev/stdin"  # Which a shell may have opened on a file.
    return field if is_stream or name.endswith((*_JSON_LINES, ".json")) else None


def _unreadable(error: OSError, path: object) -> FileError:
    return FileError(f"cannot read {path}: {error.strerror}. Give a file or folder that exists and that you may read.")


def _files_under(root: Path, is_unwanted: Callable[[str], bool]) -> Iterator[str]:
    """Regular files, without hidden ones such as those of .git, or those that a training run made."""

    def fail(error: OSError) -> None:
        raise _unreadable(error, error.filename) from None

    for folder, folders, names in os.walk(root, onerror=fail):
        made = made_by_a_run(Path(folder))
        kept = {x for x in (*folders, *names) if not x.startswith(".") and x not in made}
        folders[:] = sorted(x for x in folders if x in kept and not is_unwanted(os.path.join(folder, x)))
        files = (str(Path(folder, name)) for name in sorted(names) if name in kept)
        yield from filter(os.path.isfile, files)


class Reading:
    """One pass over a text: chunks of its bytes, and `None` where a document of JSON lines starts or ends."""

    def __init__(self, text: Text, needs_utf8: bool = False) -> None:
        self._text, self._needs_utf8 = text, needs_utf8
        self._other_records: OtherRecordsError | None = None
        self.tally = Tally()
        self.done_bytes = 0  # As they are stored, or with a pipe as text.

    def __iter__(self) -> Iterator[bytes | None]:
        tally = self.tally
        for place, file in enumerate(self._text.files):
            try:
                for chunk in self._chunks_of(file, place):
                    tally.text_bytes += len(chunk or b"")
                    yield chunk
            except OtherRecordsError as error:
                if file.is_named:
                    raise
                if self._other_records is None:
                    self._other_records, tally.first_other_records = error, place
                tally.other_records += 1
            except FileError:
                raise
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise FileError(f"{file.path} is damaged gzip ({error}). Download or copy it again.") from None
            except OSError as error:
                raise _unreadable(error, file.path) from None
        if not tally.text_bytes:
            skipped = f", only {tally.binary_files} binary file(s)" if tally.binary_files else ""
            raise self._other_records or FileError(
                f"there is no text in {', '.join(map(str, self._text.paths))}{skipped}. Give files that hold some."
            )

    def _chunks_of(self, file: TextFile, place: int) -> Iterator[bytes | None]:
        def when_not_utf8() -> None:
            if file.field is not None:
                return  # The line will be named.
            if self._needs_utf8:
                raise FileError(f"{file.path} is not UTF-8, which the model's tokenizer needs. Save it as UTF-8.")
            if not self.tally.not_utf8:
                self.tally.first_not_utf8 = place
            self.tally.not_utf8 += 1

        def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
            for chunk in chunks:
                self.done_bytes = self.done_bytes + len(chunk) if has_pipe else start + stored.tell()
                yield chunk

        start, has_pipe = self.done_bytes, self._text.stored_bytes is None
        with open(file.path, "rb") as stored:
            if (chunks := text_chunks(stored, file.path, when_not_utf8)) is None:
                if file.is_named:
                    raise FileError(
                        f"{file.path} is not text. If it is an archive or a document, save it as plain text first."
                    )
                self.tally.binary_files += 1
                self.done_bytes += os.fstat(stored.fileno()).st_size
                return
            if file.field is None:
                yield from counted(chunks)
            else:
                for count, piece in enumerate(documents(counted(chunks), file.path, file.field)):
                    yield from (piece,) if count else (None, piece)
        self.tally.files += 1
