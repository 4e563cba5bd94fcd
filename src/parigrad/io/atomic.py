"""Replaces a file so that a crash or a full disk leaves either the old one or the new one, whole."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from parigrad.core.errors import Error, FileError


def unwritable(path: Path, reason: object) -> FileError:
    reason = getattr(reason, "strerror", None) or reason
    error = FileError(f"cannot write {path}: {reason}. Choose a place that you may write to and that has free space.")
    error.strerror = str(reason)
    return error


def flush_folder(folder: Path) -> None:
    """Makes renames in it outlast a power cut, where the system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives an empty file beside `path`, which takes its place if the `with` block ends without an error."""
    target = Path(os.path.realpath(path))  # Through a link, as `open` would write.
    if os.path.exists(target) and not os.path.isfile(target):
        raise FileError(f"cannot write {path}: it is a folder or a device. Give the name of a file.")
    draft = target.parent / f".{target.name[:40]}.{secrets.token_hex(4)}.tmp"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(exist_ok=False)
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())  # Or a power cut could keep the rename and lose the contents.
        draft.chmod(mode)  # safetensors makes its files private.
        draft.replace(target)
    except OSError as error:
        if isinstance(error, Error):
            raise
        raise unwritable(path, error) from None
    finally:
        with suppress(OSError):
            draft.unlink()
