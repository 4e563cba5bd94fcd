"""`save` and `load`: a dict of arrays as safetensors, or from GGUF or NumPy's .npz."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.control import async_eval
from parigrad.arrays.creation import asarray
from parigrad.arrays.operands import chosen_device, host_values
from parigrad.arrays.quantized import Quantized
from parigrad.core.dtypes import DType, as_dtype, complex128, float8_e4m3fn, float8_e5m2
from parigrad.core.errors import ArgumentError, DTypeError, FileError
from parigrad.io import checksums
from parigrad.io.atomic import replacing, unwritable
from parigrad.io.safetensors import refuse_pointer
from parigrad.runtime.queues import saving

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_BYTE_FLOATS = {"F8_E4M3": float8_e4m3fn, "F8_E5M2": float8_e5m2}


@saving()
def save(path: str | os.PathLike[str], arrays: Mapping[str, Any]) -> None:
    """Writes named arrays as safetensors. A file that is already there is replaced only once the new one is whole."""
    if isinstance(arrays, str | os.PathLike):
        raise DTypeError("save takes the path first, then a dict of arrays: pg.save(path, arrays).")
    if not isinstance(arrays, Mapping):
        raise DTypeError(f"save needs a dict of arrays, not a {type(arrays).__name__}. For a model, pass state_dict().")
    path, arrays = Path(path), dict(arrays.items())
    if path.suffix.lower() in (".npz", ".npy", ".gguf"):
        raise ArgumentError(f"save writes safetensors, so the name {path.name} would mislead. End it in .safetensors.")
    async_eval(arrays)  # Lazy arrays run as one plan, not as one each.
    write_safetensors(path, {name: _stored_values(name, array) for name, array in arrays.items()})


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


def _stored_values(name: object, array: Any) -> np.ndarray:
    if not isinstance(name, str) or name == "__metadata__":
        raise ArgumentError(f"save: {name!r} cannot name an array. Use a string other than '__metadata__'.")
    if isinstance(array, Mapping):
        raise DTypeError(f"save: {name!r} holds a dict. Flatten it, with names such as '{name}.weight'.")
    values = array.numpy() if isinstance(array, Array) else host_values(array)
    return np.asarray(values, as_dtype(values.dtype), order="C")  # safetensors would ignore strides.


def load(path: str | os.PathLike[str], device: str | None = None) -> dict[str, Any]:
    """The arrays of a safetensors, GGUF or .npz file, which is known by its contents. Nothing is ever unpickled.

    A GGUF file's packed tensors come as `Quantized`.
    """
    path, place = Path(path), chosen_device(device)
    try:
        with path.open("rb") as file:
            head = file.read(32)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Give a safetensors, GGUF or .npz file.") from None
    if head.startswith(b"GGUF") or path.suffix.lower() == ".gguf":
        from parigrad.io.gguf import open_gguf

        return {
            name: Quantized(x.read(), x.format, device=place) if x.format else asarray(x.read(), device=place)
            for name, x in open_gguf(path).tensors.items()
        }
    refuse_pointer(path, head)
    arrays = {}
    for name, values in _read_npz(path) if head.startswith(_ZIP) else read_safetensors(path):
        try:
            arrays[name] = asarray(values, device=place)
        except DTypeError as error:
            raise FileError(f"cannot load {name!r} from {path}: {error}") from None
    return arrays


def read_safetensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            expected = checksums.from_metadata(path, file.metadata(), file.keys())
            for name in sorted(file.keys()):
                dtype = file.get_slice(name).get_dtype()
                try:
                    values = (
                        _read_bytes(path, name, _BYTE_FLOATS[dtype]) if dtype in _BYTE_FLOATS else file.get_tensor(name)
                    )
                except (AttributeError, TypeError):  # How safetensors reports a dtype that NumPy lacks.
                    raise FileError(
                        f"{name!r} in {path} is {dtype}, which is not supported. Use a wider one."
                    ) from None
                (values,) = checksums.checked(path, name, expected.get(name), values.dtype, values.shape, [values])
                yield name, values
    except SafetensorError as error:
        raise FileError(f"{path} is not a whole safetensors or .npz file ({error}). Copy or save it again.") from None


def _read_bytes(path: Path, name: str, dtype: DType) -> np.ndarray:
    """safetensors has checked the header, but cannot hand float8 to NumPy."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, end = entry["data_offsets"]
        file.seek(start, os.SEEK_CUR)
        return np.frombuffer(file.read(end - start), dtype).reshape(entry["shape"])


def _read_npz(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                with archive.open(member) as file:
                    yield member.removesuffix(".npy"), np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(
            f"{path} is not a whole .npz file of plain arrays ({error}). Pickles, such as PyTorch's .pt files, are "
            "never loaded: save the arrays as safetensors."
        ) from None
