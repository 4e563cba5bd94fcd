"""Reads a safetensors file in short runs. Mapping it would count its pages as the process's memory too."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parigrad.core.dtypes import DType
from parigrad.core.errors import FileError
from parigrad.io import checksums

_RUN_BYTES = 1 << 20
_LONGEST_HEADER = 100_000_000  # The format's own limit.
_AGAIN = "Download or copy it again."


class TensorEntry(NamedTuple):
    """`dtype` is the format's name for it, and the offsets are in the file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int
    checksum: int | None = None


def refuse_pointer(path: Path, head: bytes) -> None:
    if head.removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer, not the file itself. Fetch that with: git lfs pull")


def read_header(path: Path) -> dict[str, TensorEntry]:
    """Checked against the file's size, so that no read can ask for more than there is."""
    from safetensors import SafetensorError, safe_open

    try:
        with path.open("rb") as file:
            size, head = os.fstat(file.fileno()).st_size, file.read(32)
            length = _header_length(path, head, size)
            file.seek(8)
            header = file.read(length)
    except OSError as error:
        if isinstance(error, FileError):
            raise
        raise FileError(f"cannot read {path}: {error.strerror}. Check that it is a file that you may read.") from None
    try:
        entries = {
            name: TensorEntry(
                name, x["dtype"], tuple(x["shape"]), *(8 + length + offset for offset in x["data_offsets"])
            )
            for name, x in json.loads(header).items()
            if name != "__metadata__"
        }
    except (ValueError, TypeError, KeyError, RecursionError):
        raise FileError(f"{path} is corrupt: its header is not a table of tensors. {_AGAIN}") from None
    if (claimed := max((entry.end for entry in entries.values()), default=0)) > size:
        raise FileError(f"{path} is truncated: its header claims {claimed:,} bytes, and it holds {size:,}. {_AGAIN}")
    try:
        with safe_open(path, framework="numpy") as opened:  # It checks shapes against offsets, gaps and overlaps.
            expected = checksums.from_metadata(path, opened.metadata(), entries)
    except SafetensorError as error:
        raise FileError(f"{path} is corrupt ({error}). {_AGAIN}") from None
    return {name: entry._replace(checksum=expected.get(name)) for name, entry in entries.items()}


def _header_length(path: Path, head: bytes, size: int) -> int:
    refuse_pointer(path, head)
    if size < 10:
        raise FileError(f"{path} is truncated: it holds only {size} bytes. {_AGAIN}")
    if head[8:9] != b"{":
        if head.startswith((b"PK\x03\x04", b"\x80")):
            raise FileError(f"{path} is a pickle or an archive, which is never loaded. Use safetensors weights.")
        raise FileError(f"{path} is corrupt or not a safetensors file: it starts with {head[:16]!r}. {_AGAIN}")
    if (length := int.from_bytes(head[:8], "little")) > min(size - 8, _LONGEST_HEADER):
        raise FileError(
            f"{path} is truncated or corrupt: its header claims {length:,} bytes, and it holds {size:,}. {_AGAIN}"
        )
    return length


def read_runs(path: Path, entry: TensorEntry, dtype: DType) -> Iterator[np.ndarray]:
    return checksums.checked(path, entry.name, entry.checksum, dtype, entry.shape, _runs(path, entry, dtype))


def _runs(path: Path, entry: TensorEntry, dtype: DType) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        file.seek(entry.start)
        for start in range(entry.start, entry.end, _RUN_BYTES):
            wanted = min(_RUN_BYTES, entry.end - start)
            if len(data := file.read(wanted)) != wanted:
                raise FileError(f"{path} became shorter while it was read. Load it once it is whole.")
            yield np.frombuffer(data, dtype)
