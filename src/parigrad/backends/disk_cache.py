"""Machine code on disk, keyed by its source, target and compiler. Any trouble with the cache costs only time."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_MOST_BYTES = 256 << 20
_DIGEST_BYTES = 32
_trimmed: set[Path] = set()


def cache_folder() -> Path:
    if chosen := os.environ.get("PARIGRAD_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return Path(platformdirs.user_cache_dir("parigrad"))


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    name = hashlib.sha256(key.encode()).hexdigest()
    path = cache_folder() / f"{name}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(name, stored[_DIGEST_BYTES:]):
            with contextlib.suppress(OSError):
                path.touch()
            return stored[_DIGEST_BYTES:]
    code = build()
    with contextlib.suppress(OSError):
        _write(path, _digest(name, code) + code)
    return code


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.parent not in _trimmed:
        _trimmed.add(path.parent)
        _trim(path.parent)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".kernel")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    except OSError:
        os.unlink(partial)
        raise


def _trim(folder: Path) -> None:
    """Drops the entries used longest ago. It runs at a process's first write."""
    total = 0
    for status, path in sorted(((path.stat(), path) for path in folder.glob("*.kernel")), key=lambda e: -e[0].st_mtime):
        total += status.st_size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)
