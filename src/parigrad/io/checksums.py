"""A checksum for each array of a safetensors file, kept in its metadata. The format has none of its own."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from parigrad.core.dtypes import DType
from parigrad.core.errors import FileError
from parigrad.core.shapes import Shape

KEY = "parigrad.crc32"


def bytes_of(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1).view(np.uint8)


def _of_type(dtype: DType, shape: Shape) -> int:
    return zlib.crc32(f"{dtype.name}[{','.join(map(str, shape))}]".encode())


def as_metadata(arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    table = {name: zlib.crc32(bytes_of(x).data, _of_type(x.dtype, x.shape)) for name, x in arrays.items()}
    return {KEY: json.dumps(table, sort_keys=True, separators=(",", ":"))}


def from_metadata(path: Path, metadata: Mapping[str, str] | None, names: Iterable[str]) -> dict[str, int]:
    """Empty for a file without them, as other programs write."""
    if not metadata or KEY not in metadata:
        return {}
    try:
        table = json.loads(metadata[KEY])
    except (ValueError, RecursionError):
        table = None
    if not isinstance(table, dict) or table.keys() != set(names):
        raise _damage(path, "its arrays' names do not match its checksums")
    return table


def checked(
    path: Path, name: str, expected: int | None, dtype: DType, shape: Shape, chunks: Iterable[np.ndarray]
) -> Iterator[np.ndarray]:
    """Passes on the parts of one array. If they are damaged, it raises in place of the last."""
    found, left = _of_type(dtype, shape), int(np.prod(shape))
    for chunk in chunks:
        if expected is not None:
            found, left = zlib.crc32(bytes_of(chunk).data, found), left - chunk.size
            if left <= 0 and found != expected:
                raise _damage(path, f"{name!r} does not match its checksum")
        yield chunk


def _damage(path: Path, what: str) -> FileError:
    return FileError(
        f"{path} is damaged: {what}. Copy or save it again. If it was edited on purpose, remove {KEY!r} from its "
        "metadata."
    )
