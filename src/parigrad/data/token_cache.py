"""Encodes a text once, into the user's cache folder. Any trouble there but a full disk costs only time."""

import errno
import hashlib
import importlib.util
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

from parigrad.core.errors import Error, FileError
from parigrad.data import token_file
from parigrad.data.encoding import Encoder
from parigrad.data.formats import Format
from parigrad.data.reading import Reading
from parigrad.data.text import Text, token_folder
from parigrad.data.token_file import TokenFile
from parigrad.tokenizers.base import Tokenizer

# Takes the work, the bytes done, and their total if that is known.
Report = Callable[[Literal["encoding", "checking", "waiting"], int, int | None], None]
_Write = Callable[[IO[bytes]], dict[str, Any]]

_VERSION = 3  # Raise it when the same files would give other tokens, or an entry's layout changes.
_MAX_BYTES = 16 << 30
_DAY = 24 * 60 * 60
_SPARED_SECONDS, _KEPT_SECONDS = _DAY, 30 * _DAY
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def unreported(work: str, done: int, total: int | None) -> None:
    """The `Report` of a caller who shows no progress."""


def encoded(text: Text, tokenizer: Tokenizer, report: Report = unreported, ends_files: bool = False) -> TokenFile:
    """With `ends_files`, each of several files is followed by the tokenizer's end token, if it has one."""
    encoder = Encoder(tokenizer)
    ends_files = ends_files and encoder.end is not None and text.version > 1
    rules = _VERSION, text.version, text.field, ends_files, encoder.identity
    has_pyarrow = importlib.util.find_spec("pyarrow") is not None  # Without it, stray tables are passed over.
    key = hashlib.sha256(ascii((rules, text.identity, has_pyarrow)).encode()).hexdigest()

    def write(file: IO[bytes]) -> dict[str, Any]:
        reading = Reading(text, encoder.needs_utf8, ends_files)

        def chunks() -> Iterator[bytes | None]:
            reported = None
            for chunk in reading:
                if reported != (progress := (reading.done_bytes, reading.tally.text_bytes >> 20)):
                    report("encoding", reading.done_bytes, text.stored_bytes)
                    reported = progress
                yield chunk

        return token_file.write(file, encoder.encode(chunks()), encoder.dtype, reading.tally, key)

    if text.stored_bytes is not None:
        if text.version == 1 and (tokens := _first_version_entry(text, encoder, report)) is not None:
            return tokens
        # Named without the files' identity, so that a changed text takes the place of its old tokens.
        entry = _entry(ascii((rules, [os.path.realpath(path) for path in text.paths])))
        try:
            while (tokens := _opened(entry, key, report)) is None:
                with _turn(entry, report) as has_waited:
                    if not has_waited:  # Those who waited check the other's work outside the lock, all at once.
                        return _opened(entry, key, report) or _made(entry, text, write)
            return tokens
        except Error:
            raise
        except OSError as error:
            if error.errno in _NO_ROOM:
                raise _unwritable(entry.parent, error, "PARIGRAD_CACHE_DIR") from None
    return _temporary(write)


def _first_version_entry(text: Text, encoder: Encoder, report: Report) -> TokenFile | None:
    """The very tokens that a checkpoint of version 1 was trained on, however its files would be decoded now."""
    fields = [text.field or "text"] * any(file.format is Format.JSON_LINES for file in text.files)
    name = ascii((1, [os.path.realpath(path) for path in text.paths], fields, encoder.identity))
    return _opened(_entry(name), f"1 {text.identity} {encoder.identity}", report)


def _entry(name: str) -> Path:
    return token_folder() / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.tokens"


def _opened(entry: Path, key: str, report: Report) -> TokenFile | None:
    with suppress(OSError), ExitStack() as unless_used:
        file = unless_used.enter_context(entry.open("rb"))
        if description := token_file.checked_description(file, key, partial(report, "checking")):
            with suppress(OSError):
                os.utime(entry)
            unless_used.pop_all()
            return TokenFile(file, description)
    return None


def _lock(entry: Path, seconds: float) -> AbstractContextManager[Any]:
    """The system frees it when its holder dies. Raises `TimeoutError`."""
    from filelock import FileLock

    return FileLock(entry.with_suffix(".lock"), seconds, fallback_to_soft=False)


@contextmanager
def _turn(entry: Path, report: Report) -> Iterator[bool]:
    """Gives whether another process had the turn before. The lock only saves work: entries are safe without it."""
    for folder in (entry.parent.parent, entry.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # The tokens give away the text.
    with ExitStack() as held:
        has_waited = False
        while True:
            try:
                held.enter_context(_lock(entry, 1 if has_waited else 0))
            except TimeoutError:
                has_waited = True
                report("waiting", 0, None)
                continue
            except (OSError, NotImplementedError):
                has_waited = False  # Some network file systems have no locks.
            else:
                _remove(entry.parent.glob(f"{entry.stem}.*.draft"))
            break
        yield has_waited


def _made(entry: Path, text: Text, write: _Write) -> TokenFile:
    _remove([entry])
    _remove_old_entries(entry.parent)
    _outwait_clock_tick(text.changed_ns)
    draft = entry.with_suffix(f".{secrets.token_hex(4)}.draft")
    try:
        with draft.open("xb") as file:
            description = write(file)
        # Opened before the rename, after which it might be another's. Windows cannot rename an open file.
        kept = None if os.name == "nt" else draft.open("rb")
        draft.replace(entry)
        return TokenFile(kept or entry.open("rb"), description)
    finally:
        _remove([draft])


def _temporary(write: _Write) -> TokenFile:
    try:
        with ExitStack() as unless_written:
            file = unless_written.enter_context(tempfile.TemporaryFile())
            tokens = TokenFile(file, write(file))
            unless_written.pop_all()
            return tokens
    except Error:
        raise
    except OSError as error:
        raise _unwritable(tempfile.tempdir or "a temporary folder", error, "TMPDIR") from None


def _outwait_clock_tick(changed_ns: int) -> None:
    """A second change within the same tick of the file system's clock would leave the file's times as they are."""
    tick = 0.02 if changed_ns % 10**7 else 2
    if 0 < (left := tick - (time.time_ns() - changed_ns) / 1e9) <= 2 * tick:
        time.sleep(left)


def _remove_old_entries(folder: Path) -> None:
    """Also what killed processes left. An entry that is being made is locked, and stays."""
    found, total = [], 0
    for path in folder.iterdir():
        with suppress(OSError):
            found.append((path.stat(), path))
    for status, path in sorted(found, key=lambda x: -x[0].st_mtime):
        age, entry = time.time() - status.st_mtime, folder / f"{path.name.partition('.')[0]}.tokens"
        total += status.st_size * (path == entry)
        if path == entry and (age > _KEPT_SECONDS or (total > _MAX_BYTES and age > _SPARED_SECONDS)):
            _remove([path])
        elif path.suffix == ".draft" or (path.suffix == ".lock" and age > _SPARED_SECONDS):
            with suppress(OSError, NotImplementedError), _lock(entry, 0):
                _remove([path])


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _unwritable(folder: object, error: OSError, variable: str) -> FileError:
    return FileError(
        f"cannot keep the text's tokens in {folder}: {error.strerror}. "
        f"Free some space, or set {variable} to a folder with room."
    )
