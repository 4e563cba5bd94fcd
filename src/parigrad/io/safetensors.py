"""Reads and writes safetensors files. A file is never mapped, which would count its pages as our memory too."""

import json
import os
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parigrad.core import dtypes
from parigrad.core.dtypes import DType, complex128
from parigrad.core.errors import DTypeError, FileError
from parigrad.io import checksums
from parigrad.io.atomic import replacing, unwritable
from parigrad.io.files import HEAD_BYTES, opened, refuse_pointer

DTYPES: dict[str, DType] = {
    "BOOL": dtypes.bool_,
    **{f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype for dtype in dtypes.INTEGERS},
    "F8_E4M3": dtypes.float8_e4m3fn,
    "F8_E5M2": dtypes.float8_e5m2,
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
    "F64": dtypes.float64,
    "C64": dtypes.complex64,
}
_CHUNK_BYTES = 1 << 20
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_AGAIN = "Download or copy it again."


class TensorEntry(NamedTuple):
    """`dtype` is the format's name for it, and the offsets are in the file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int
    checksum: int | None = None


class SafetensorsHeader(NamedTuple):
    tensors: dict[str, TensorEntry]
    metadata: dict[str, str]


def read_header(path: Path) -> SafetensorsHeader:
    with opened(path) as file:
        return _header(path, file)


def read_chunks(path: Path, entry: TensorEntry) -> Iterator[np.ndarray]:
    """One tensor, flat and a little at a time."""
    with opened(path) as file:
        yield from _chunks(path, file, entry, _CHUNK_BYTES)


def read_safetensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor whole, in the order of their names. All come from one file, even if a save replaces it meanwhile."""
    with opened(path) as file:
        for name, entry in sorted(_header(path, file).tensors.items()):
            (flat,) = _chunks(path, file, entry, entry.end)
            try:
                values = flat.reshape(entry.shape)
            except ValueError as error:
                raise FileError(f"{name!r} in {path} has a shape that no array can have ({error}). {_AGAIN}") from None
            yield name, values


def _header(path: Path, file: BufferedReader) -> SafetensorsHeader:
    """Checked against the file's size, so that no read can ask for more than there is."""
    from safetensors import SafetensorError, safe_open

    size = os.fstat(file.fileno()).st_size
    length = _header_length(path, file.read(HEAD_BYTES), size)
    file.seek(8)
    text = file.read(length)
    try:
        table = json.loads(text)
        metadata = table.pop("__metadata__", None) or {}
        entries = {
            name: TensorEntry(name, x["dtype"], tuple(x["shape"]), 8 + length + start, 8 + length + end)
            for name, x in table.items()
            for start, end in [x["data_offsets"]]
        }
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise FileError(f"{path} is corrupt: its header is not a table of tensors. {_AGAIN}") from None
    if (claimed := max((entry.end for entry in entries.values()), default=0)) > size:
        raise FileError(f"{path} is truncated: its header claims {claimed:,} bytes, and it holds {size:,}. {_AGAIN}")
    try:
        with safe_open(path, framework="numpy"):  # It checks types, and shapes against offsets, gaps and overlaps.
            expected = checksums.from_metadata(path, metadata, entries)
    except SafetensorError as error:
        raise FileError(f"{path} is corrupt ({error}). {_AGAIN}") from None
    return SafetensorsHeader({name: x._replace(checksum=expected.get(name)) for name, x in entries.items()}, metadata)


def _header_length(path: Path, head: bytes, size: int) -> int:
    refuse_pointer(path, head)
    if size < 10:
        raise FileError(f"{path} is truncated: it holds only {size} bytes. {_AGAIN}")
    if head[8:].lstrip()[:1] not in (b"{", b""):
        if head.startswith((b"PK\x03\x04", b"\x80")):
            raise FileError(f"{path} is a pickle or an archive, which is never loaded. Use safetensors weights.")
        raise FileError(f"{path} is corrupt or not a safetensors file: it starts with {head[:16]!r}. {_AGAIN}")
    if (length := int.from_bytes(head[:8], "little")) > min(size - 8, _MAX_HEADER_BYTES):
        raise FileError(
            f"{path} is truncated or corrupt: its header claims {length:,} bytes, and it holds {size:,}. {_AGAIN}"
        )
    return length


def _chunks(path: Path, file: BufferedReader, entry: TensorEntry, chunk_bytes: int) -> Iterator[np.ndarray]:
    """At least one, so that the checksum of an empty tensor is checked too."""
    if (dtype := DTYPES.get(entry.dtype)) is None:
        raise FileError(f"{entry.name!r} in {path} is {entry.dtype}, which is not supported. Use a wider one.")

    def read(start: int) -> np.ndarray:
        chunk = np.empty(min(chunk_bytes, entry.end - start), np.uint8)
        file.seek(start)
        if file.readinto(chunk.data) != chunk.size:
            raise FileError(f"{path} became shorter while it was read. Load it once it is whole.")
        return chunk.view(dtype)

    starts = range(entry.start, entry.end, chunk_bytes) or [entry.start]
    return checksums.checked(path, entry.name, entry.checksum, dtype, entry.shape, map(read, starts))


def write_safetensors(
    path: Path, values: dict[str, np.ndarray], metadata: dict[str, str] | None = None, adds_checksums: bool = True
) -> None:
    """The values must be contiguous."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    for name, array in values.items():
        if array.dtype == complex128:
            raise DTypeError(
                f"save: {name!r} is complex128, which safetensors cannot hold. "
                "Cast it to complex64, or save its real and imaginary parts."
            )
    if adds_checksums:  # Releases of transformers before 5 refuse metadata that names no format.
        metadata = {"format": "pt"} | (metadata or {}) | checksums.as_metadata(values)
    with replacing(path) as draft:
        try:
            save_file(values, draft, metadata)
        except SafetensorError as error:
            raise unwritable(path, error) from None
        if metadata:
            _sort_metadata(draft)


def _sort_metadata(path: Path) -> None:
    """safetensors writes its keys in a random order, and equal arrays should make equal files."""
    with path.open("rb+") as file:
        header = json.loads(file.read(length := int.from_bytes(file.read(8), "little")))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        assert len(text) <= length
        file.seek(8)
        file.write(text.ljust(length))
