"""A run's checkpoints. They are a stored format, which docs/training.md describes."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from parigrad.core.errors import FileError
from parigrad.io.atomic import flush_folder, replacing
from parigrad.io.safetensors import read_safetensors, write_safetensors

FORMAT, FORMAT_VERSION = "parigrad-checkpoint", 2
FOLDER, _RECORD, _ARRAYS = "checkpoints", "checkpoint.json", "state.safetensors"
_WHOLE = re.compile(r"step-(\d{8,})", re.ASCII)  # Other trainers write step-500, which must never be removed.
_LEFTOVER = re.compile(r"\.(draft|old)-[0-9a-f]{8}")
_MAX_RECORD_BYTES = 1 << 26


class Checkpoint(NamedTuple):
    """One whose checksums have been verified."""

    path: Path
    record: dict[str, Any]

    @property
    def step(self) -> int:
        return self.record["step"]

    @property
    def text_version(self) -> int:
        """Of the rules by which its run reads files."""
        return self.record["data"].get("version", 1)

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(read_safetensors(self.path / _ARRAYS))


class _Damage(Exception):
    pass


def stored_in(run_folder: Path) -> list[Path]:
    """Newest first, damaged or not."""
    found = {path: int(match[1]) for path in _entries(run_folder) if (match := _WHOLE.fullmatch(path.name))}
    return sorted(found, key=found.__getitem__, reverse=True)


def newest(run_folder: Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """The newest whole one. Each damaged one after it is named, and it is an error if all are."""
    for path in (paths := stored_in(run_folder)):
        try:
            return _verified(path)
        except _Damage as damage:
            if path == paths[-1]:
                raise FileError(
                    f"{path} is damaged ({damage}), and there is no earlier checkpoint. Restore it from a copy, or "
                    "start again with --overwrite in place of --resume."
                ) from None
            warn(f"{path} is damaged ({damage}), so the one before it is used")
    return None


def write(run_folder: Path, record: Mapping[str, Any], arrays: dict[str, np.ndarray], keep: Path | None) -> Path:
    """Leaves the new checkpoint and `keep`. Nothing whole is removed until the new one is on the disk."""
    folder = run_folder / FOLDER
    draft, path = _leftover(folder, "draft"), folder / f"step-{record['step']:08}"
    try:
        _sweep(run_folder)
        write_safetensors(draft / _ARRAYS, arrays)
        record = {"format": FORMAT, "format_version": FORMAT_VERSION, **record}
        record |= {"files": {_ARRAYS: _description(draft / _ARRAYS)}}
        with replacing(draft / _RECORD) as file:
            file.write_text(json.dumps(record | {"sha256": _digest(record)}, indent=2) + "\n", "ascii")
        flush_folder(draft)
        for old in stored_in(run_folder):
            if old != keep or old == path:
                old.rename(_leftover(folder, "old"))  # In one move, so that no half of a checkpoint is ever seen.
        draft.rename(path)
        flush_folder(folder)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}. Make room there, then use --resume.") from None
    finally:
        _sweep(run_folder)
    return path


def _entries(run_folder: Path) -> list[Path]:
    return list((run_folder / FOLDER).iterdir()) if (run_folder / FOLDER).is_dir() else []


def _leftover(folder: Path, kind: str) -> Path:
    return folder / f".{kind}-{secrets.token_hex(4)}"


def _sweep(run_folder: Path) -> None:
    for path in _entries(run_folder):
        if _LEFTOVER.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def _digest(record: Mapping[str, Any]) -> str:
    """Of the values, so that new line ends or indents are no damage."""
    return hashlib.sha256(json.dumps(record, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _description(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": os.fstat(file.fileno()).st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _verified(path: Path) -> Checkpoint:
    name = _RECORD
    try:
        with (path / name).open("rb") as file:
            record = json.loads(file.read(_MAX_RECORD_BYTES))
        if not isinstance(record, dict) or record.pop("sha256", None) != _digest(record):
            raise _Damage(f"{name} does not match its checksum")
        if record.get("format") != FORMAT or record.get("format_version") not in range(1, FORMAT_VERSION + 1):
            raise FileError(
                f"{path} has format version {record.get('format_version')!r}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade parigrad."
            )
        name = _ARRAYS
        if (found := _description(path / name)) != (wanted := record["files"][name]):
            fault = "does not match its checksum" if found["bytes"] == wanted["bytes"] else "has the wrong length"
            raise _Damage(f"{name} {fault}")
    except FileError:
        raise
    except PermissionError:  # It may be whole, and going on from an earlier one would remove it.
        raise FileError(f"cannot read {path / name}: permission denied. Allow it, then resume again.") from None
    except OSError as error:
        raise _Damage(f"cannot read {name}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise _Damage(f"{name} is not whole JSON") from None
    return Checkpoint(path, record)
