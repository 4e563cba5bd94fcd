"""Reads a model and its tensors, and trusts neither."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from parigrad.core.errors import DTypeError, FileError
from parigrad.core.extras import require

onnx = require("onnx", "onnx", "ONNX models need")


def graphs_in(nodes: Any) -> Iterator[Any]:
    """The subgraphs of these nodes, at any depth."""
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield attribute.g
                yield from graphs_in(attribute.g.node)


class OnnxFile:
    """`model` may be the caller's own, so nothing changes it."""

    def __init__(self, source: Any) -> None:
        self.path: Path | None = None
        self.name = "the ONNX model"
        if isinstance(source, str | os.PathLike):
            self.path = Path(source)
            self.name = str(self.path)
            try:
                source = self.path.read_bytes()
            except OSError as error:
                raise FileError(f"cannot read {self.path}: {error.strerror}. Give the path of an .onnx file.") from None
        if isinstance(source, bytes):
            source = self._parsed(source)
        if not isinstance(source, onnx.ModelProto):
            raise DTypeError(f"from_onnx takes a path, bytes or an onnx.ModelProto, not a {type(source).__name__}.")
        if not source.graph.output or not source.opset_import:
            raise self.damaged("it has no graph with outputs, or names no opset")
        if not all(0 < opset.version < 2**31 and isinstance(opset.domain, str) for opset in source.opset_import):
            raise self.damaged("an opset has no valid name or version")
        self.model = source

    def _parsed(self, data: bytes) -> Any:
        if data.startswith(b"version https://git-lfs"):
            raise FileError(f"{self.name} is a Git LFS pointer. Fetch the model with: git lfs pull")
        try:
            return onnx.ModelProto.FromString(data)
        except require("google.protobuf.message", "onnx", "ONNX models need").DecodeError:
            raise self.damaged("it cannot be parsed") from None

    def damaged(self, reason: str) -> FileError:
        return FileError(f"{self.name} is damaged or is no ONNX model: {reason}. Download or export it again.")

    def values(self, tensor: Any) -> np.ndarray:
        if any(extent < 0 for extent in tensor.dims):
            raise self.damaged(f"the tensor {tensor.name!r} has shape {tuple(tensor.dims)}")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = self._external(tensor)
            tensor = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        try:
            return onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, OverflowError):
            raise self.damaged(f"the data of {tensor.name!r} do not fit its shape {tuple(tensor.dims)}") from None

    def _external(self, tensor: Any) -> bytes:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = str(fields.get("location", ""))
        subject = f"{self.name} keeps the tensor {tensor.name!r} in {location!r}"
        if self.path is None:
            raise FileError(f"{subject}, and has no folder to find that in. Pass the model's path.")
        if "\0" in location or os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir:
            raise FileError(f"{subject}, which is outside the model's folder. Save it again with its data beside it.")
        # In Hugging Face's cache, the model and its data are both links into one other folder.
        file, real_model = Path(os.path.realpath(self.path.parent / location)), self.path.resolve()
        if not file.is_relative_to(self.path.parent.resolve()) and file.parent != real_model.parent:
            raise FileError(f"{subject}, which links to {file}, outside the model's folder. Copy the file there.")
        if not os.path.isfile(file):
            raise FileError(f"{subject}, which is missing. Put that file in the model's folder.")
        most = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        try:
            size, offset = file.stat().st_size, int(fields.get("offset", 0))
            length = int(fields.get("length", min(size - offset, most)))
            if not (offset >= 0 and 0 <= length <= size - offset):
                raise self.damaged(f"{location!r} has {size} bytes, which is too few for the tensor {tensor.name!r}")
            with file.open("rb") as stream:
                stream.seek(offset)
                return stream.read(length)
        except FileError:
            raise
        except ValueError:
            raise self.damaged(f"the offset or length of {tensor.name!r} is no number") from None
        except OSError as error:
            raise FileError(f"{subject}, which cannot be read: {error.strerror}.") from None
