"""Machine code and executables on disk, keyed by all that decides them. Any trouble with the cache costs only time.

Processes share it without locks: an entry appears whole, by a rename, and is checked against its name when it is read.
"""

import contextlib
import functools
import hashlib
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

_MAX_BYTES = 256 << 20
_DIGEST_BYTES = 32
_OURS = "[0-9a-f]" * 64 + "*.kernel"  # Entries, and the drafts of processes that were killed.


def cache_folder() -> Path:
    if chosen := os.environ.get("PARIGRAD_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    # For a user with no home, as in many containers, platformdirs raises, and its older versions leave a "~".
    with contextlib.suppress(RuntimeError):
        if (folder := Path(platformdirs.user_cache_dir("parigrad"))).is_absolute():
            return folder
    return Path(_private_folder().name)


@functools.cache
def _private_folder() -> Any:
    import tempfile

    return tempfile.TemporaryDirectory(prefix="parigrad-", ignore_cleanup_errors=True)


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    if (code := recall(key)) is None:
        store(key, code := build())
    return code


def recall(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = _read(path := path_of(key))
        if stored[:_DIGEST_BYTES] == _digest(path.stem, stored[_DIGEST_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return stored[_DIGEST_BYTES:]
    return None


def store(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError):
        _write(path := path_of(key), _digest(path.stem, content) + content)


def short_key(text: str) -> str:
    """For an entry that another refers to."""
    return hashlib.sha256(text.encode()).hexdigest()


def path_of(key: str) -> Path:
    return cache_folder() / f"{short_key(key)}.kernel"


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _read(path: Path) -> bytes:
    """Nothing, in place of a pipe or a huge file, which could take for ever."""
    status = path.stat()
    return path.read_bytes() if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_BYTES else b""


def _write(path: Path, content: bytes) -> None:
    folder = path.parent
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Trimming looks at every entry, so it must be rare. By chance, it comes once in an eighth of the limit, however
    # many processes write those bytes.
    if int.from_bytes(os.urandom(8), "little") % (_MAX_BYTES // 8) < len(content):
        _trim(folder)
    # Not `tempfile`, which on Windows tries name after name in a folder that it may not write to.
    draft = path.with_suffix(f".{os.urandom(8).hex()}.kernel")
    try:
        draft.touch(mode=0o600, exist_ok=False)
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Drops the entries used longest ago. Other processes add, rename and drop entries meanwhile."""
    entries, total = [], 0
    for path in folder.glob(_OURS):
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > _MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
