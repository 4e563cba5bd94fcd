"""Reads GGUF files: the header at once, with each count checked against the file's size, and tensors on demand.

`gguf.GGUFReader` trusts those counts, and is 40 times slower on a vocabulary, so only the package's tables are used.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType

from parigrad.core.blocks import FORMATS
from parigrad.core.dtypes import DType, bfloat16, float16, float32, float64, int8, int16, int32, int64, uint8
from parigrad.core.errors import FileError
from parigrad.core.shapes import Shape, round_up
from parigrad.io.files import refuse_pointer

_SCALARS = {int(kind): np.dtype(scalar) for kind, scalar in gguf.GGUFReader.gguf_scalar_to_np.items()}
_PLAIN = {
    TensorType.F32: float32, TensorType.F16: float16, TensorType.BF16: bfloat16, TensorType.F64: float64,
    TensorType.I8: int8, TensorType.I16: int16, TensorType.I32: int32, TensorType.I64: int64,
}  # fmt: skip
_TYPE_NAMES = {kind.value: kind.name for kind in TensorType}
# Far beyond any real file. They keep a corrupt count in a large file from filling memory.
_MAX_ENTRIES, _MAX_ITEMS, _MAX_TEXT_BYTES, _MAX_AXES, _MAX_NESTING = 1 << 16, 1 << 22, 1 << 26, 4, 4
_CHUNK_BYTES = 1 << 20


class GgufTensor(NamedTuple):
    """With a block `format`, `dtype` is uint8, and `shape` is still that of the values."""

    path: Path
    shape: Shape
    dtype: DType
    format: str | None
    start: int

    @property
    def stored_shape(self) -> Shape:
        if self.format is None:
            return self.shape
        return gguf.quant_shape_to_byte_shape(self.shape, TensorType[self.format.upper()])

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        return self._part(0, self.nbytes).reshape(self.stored_shape)

    def chunks(self) -> Iterator[np.ndarray]:
        """The same elements, flat, about a megabyte of whole blocks and words at a time."""
        step = round_up(_CHUNK_BYTES, 8 * FORMATS[self.format].nbytes if self.format else 8)
        return (self._part(at, min(step, self.nbytes - at)) for at in range(0, self.nbytes, step))

    def _part(self, offset: int, nbytes: int) -> np.ndarray:
        with _opened(self.path) as file:
            part = np.fromfile(file, uint8, nbytes, offset=self.start + offset)
        if len(part) < nbytes:
            raise FileError(f"{self.path} became shorter while it was read. Load it again once it is whole.")
        return part.view(self.dtype)


class GgufFile(NamedTuple):
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def _opened(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Give the path of a GGUF file.") from None


class _GgufHeader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file, self.size = path, file, os.fstat(file.fileno()).st_size
        self.left = self.size

    def refuse(self, fault: str) -> NoReturn:
        raise FileError(f"{self.path} is truncated or corrupt: {fault}. Download or convert it again.")

    def take(self, nbytes: int) -> bytes:
        if nbytes > self.left:
            self.refuse(f"its header runs past the file's {self.size} bytes")
        self.left -= nbytes
        return self.file.read(nbytes)

    def number(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def count(self, things: str, most: int, min_bytes: int) -> int:
        if (count := self.number(8)) > most or count * min_bytes > self.left:
            self.refuse(f"its header claims {count} {things}, in a file of {self.size} bytes")
        return count

    def text(self) -> str:
        return self.take(self.count("bytes of text", _MAX_TEXT_BYTES, 1)).decode(errors="replace")

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind in _SCALARS:
            return np.frombuffer(self.take(count * _SCALARS[kind].itemsize), _SCALARS[kind]).tolist()
        if kind == ValueType.STRING:
            return [self.text() for _ in range(count)]
        if kind != ValueType.ARRAY:
            self.refuse(f"a value has the unknown type {kind}")
        if depth == _MAX_NESTING:
            self.refuse("its lists nest too deeply")
        return [self.values(self.number(4), self.count("items", _MAX_ITEMS, 1), depth + 1) for _ in range(count)]

    def new_name(self, taken: dict[str, Any]) -> str:
        if (name := self.text()) in taken:
            self.refuse(f"it has {name!r:.80} twice")
        return name

    def tensor(self, name: str) -> GgufTensor:
        if (axes := self.number(4)) > _MAX_AXES:
            self.refuse(f"{name!r:.80} has {axes} axes")
        shape, kind, start = tuple(self.number(8) for _ in range(axes))[::-1], self.number(4), self.number(8)
        if math.prod(filter(None, shape)) > 2 * self.size + _MAX_ITEMS:  # An empty shape has no bytes to bound it.
            self.refuse(f"{name!r:.80} claims the shape {shape}, in a file of {self.size} bytes")
        if kind in _PLAIN:
            return GgufTensor(self.path, shape, _PLAIN[TensorType(kind)], None, start)
        if (type_name := _TYPE_NAMES.get(kind, str(kind))).lower() not in FORMATS:
            raise FileError(
                f"{name!r:.80} in {self.path} has the type {type_name}, which is not supported. "
                f"Use a file of floats, or of {', '.join(FORMATS).upper()}."
            )
        if not shape or shape[-1] % gguf.GGML_QUANT_SIZES[TensorType(kind)][0]:
            self.refuse(f"the rows of {name!r:.80}, of shape {shape}, are not whole {type_name} blocks")
        return GgufTensor(self.path, shape, uint8, type_name.lower(), start)

    def check_kind(self) -> None:
        refuse_pointer(self.path, head := self.file.read(32))
        self.file.seek(0)
        if self.number(4) != gguf.GGUF_MAGIC:
            raise FileError(f"{self.path} is not a GGUF file: it starts with {head[:4]!r}. Download it again.")
        if (version := self.number(4)) not in (2, 3):
            kind = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version}"
            raise FileError(f"{self.path} {kind}. Use a little-endian GGUF file of version 2 or 3.")

    def placed(self, tensors: dict[str, GgufTensor], alignment: Any) -> dict[str, GgufTensor]:
        """Offsets count from the aligned end of the header."""
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            self.refuse(f"its alignment, {alignment!r:.40}, is not a power of two")
        base, end = round_up(self.size - self.left, alignment), 0
        for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].nbytes)):
            if tensor.start < end or tensor.start % alignment:
                self.refuse(f"{name!r:.80} starts inside another tensor, or at an unaligned byte")
            if base + (end := tensor.start + tensor.nbytes) > self.size:
                self.refuse(f"{name!r:.80} ends at byte {base + end}, but the file has {self.size}")
        return {name: tensor._replace(start=base + tensor.start) for name, tensor in tensors.items()}


def open_gguf(path: Path) -> GgufFile:
    metadata: dict[str, Any] = {}
    tensors: dict[str, GgufTensor] = {}
    with _opened(path) as file:
        header = _GgufHeader(path, file)
        header.check_kind()
        tensor_count, key_count = header.count("tensors", _MAX_ENTRIES, 24), header.count("keys", _MAX_ENTRIES, 13)
        for _ in range(key_count):
            key = header.new_name(metadata)
            (metadata[key],) = header.values(header.number(4), 1)
        for _ in range(tensor_count):
            name = header.new_name(tensors)
            tensors[name] = header.tensor(name)
    alignment = metadata.get(gguf.Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
    return GgufFile(path, metadata, header.placed(tensors, alignment))
