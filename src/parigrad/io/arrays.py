"""`save` and `load`: a dict of arrays as safetensors, or from GGUF or NumPy's .npz."""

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
from parigrad.core.dtypes import as_dtype
from parigrad.core.errors import ArgumentError, DTypeError, FileError
from parigrad.io.files import read_head
from parigrad.io.safetensors import read_safetensors, write_safetensors
from parigrad.runtime.faults import saving

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")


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


def _stored_values(name: object, array: Any) -> np.ndarray:
    if not isinstance(name, str) or name == "__metadata__":
        raise ArgumentError(f"save: {name!r} cannot name an array. Use a string other than '__metadata__'.")
    if isinstance(array, Mapping):
        raise DTypeError(f"save: {name!r} holds a dict. Flatten it, with names such as '{name}.weight'.")
    values = array.numpy() if isinstance(array, Array) else host_values(array)
    return np.asarray(values, as_dtype(values.dtype), order="C")  # safetensors would ignore strides.


def load(path: str | os.PathLike[str], device: str | None = None) -> dict[str, Any]:
    """The arrays of a safetensors, GGUF or .npz file, which is known by its contents. Nothing is ever unpickled.

    A GGUF file's quantized tensors come as `Quantized`.
    """
    path, place = Path(path), chosen_device(device)
    head = read_head(path, "Give a safetensors, GGUF or .npz file.")
    if head.startswith(b"GGUF") or path.suffix.lower() == ".gguf":
        from parigrad.io.gguf import open_gguf

        return {
            name: Quantized(x.read(), x.format, device=place) if x.format else asarray(x.read(), device=place)
            for name, x in open_gguf(path).tensors.items()
        }
    arrays = {}
    for name, values in _read_npz(path) if head.startswith(_ZIP) else read_safetensors(path):
        try:
            arrays[name] = asarray(values, device=place)
        except DTypeError as error:
            raise FileError(f"cannot load {name!r} from {path}: {error}") from None
    return arrays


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
