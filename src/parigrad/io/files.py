"""Opens the files that a user names, with errors that give the cause and the cure."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from parigrad.core.errors import FileError

HEAD_BYTES = 32  # Enough to tell one format from another.
_MAY_READ = "Check that it is a file that you may read."


@contextmanager
def opened(path: Path, cure: str = _MAY_READ) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}. {cure}") from None


def refuse_pointer(path: Path, head: bytes) -> None:
    if head.removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer, not the file itself. Fetch that with: git lfs pull")


def read_head(path: Path, cure: str = _MAY_READ) -> bytes:
    with opened(path, cure) as file:
        head = file.read(HEAD_BYTES)
    refuse_pointer(path, head)
    return head


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with LF line ends."""
    with opened(path) as file:
        data = file.read()
    refuse_pointer(path, data)
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not UTF-8 text at byte {error.start}. Save it as UTF-8, or get it again.") from None


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not whole JSON ({error}). Correct it, or get it again.") from None
    if not isinstance(value, dict):
        raise FileError(f"{path} holds a JSON {type(value).__name__}, not an object. Get it again.")
    return value
