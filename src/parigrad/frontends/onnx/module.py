"""`from_onnx`, and the module that it gives."""

import functools
import importlib
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.control import default_device
from parigrad.arrays.creation import asarray
from parigrad.arrays.operands import device_among
from parigrad.core.dtypes import DType, is_float
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.frontends.onnx import rules  # noqa: F401  It fills the table.
from parigrad.frontends.onnx.program import OnnxProgram
from parigrad.frontends.onnx.values import DTYPES, as_array
from parigrad.nn.module import Module


class OnnxInput(NamedTuple):
    """In `shape`, a size that each call may choose is its name, or "?" if it has none."""

    name: str
    dtype: DType | None
    shape: tuple[int | str, ...] | None

    def checked(self, given: Any) -> Array:
        x = asarray(given, None if hasattr(given, "dtype") else self.dtype)
        if self.dtype is not None and x.dtype != self.dtype:
            are_floats = is_float(x.dtype) and is_float(self.dtype)
            if not are_floats and (is_float(self.dtype) or not np.can_cast(x.dtype, self.dtype)):
                raise DTypeError(
                    f"the input {self.name!r} must be {self.dtype}, not {x.dtype}. Convert it with astype."
                )
            x = x.astype(self.dtype)
        if self.shape is not None and (
            x.ndim != len(self.shape)
            or any(type(n) is int and n != m for n, m in zip(self.shape, x.shape, strict=True))
        ):
            raise ShapeError(f"the input {self.name!r} must have shape {self.shape}, not {x.shape}.")
        return x


def _described(value: Any) -> OnnxInput:
    kind = value.type.tensor_type
    shape = tuple(
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or "?" for x in kind.shape.dim
    )
    return OnnxInput(value.name, DTYPES.get(kind.elem_type), shape if kind.HasField("shape") else None)


class _Definition:
    """All that never changes. An input that has an initializer is optional, and is given only by name."""

    def __init__(self, program: OnnxProgram, inputs: list[OnnxInput], paths: list[tuple[str, ...]]) -> None:
        self.program, self.inputs, self.paths = program, {x.name: x for x in inputs}, paths
        self.required = tuple(x for x in self.inputs if x not in program.constants and x not in program.stored)

    def bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given, cure = dict(zip(self.required, args, strict=False)), f"The model takes {', '.join(self.required)}."
        if len(args) > len(self.required):
            raise ArgumentError(f"{len(args)} inputs are too many. {cure}")
        for name in kwargs:
            if name in given or name not in self.inputs:
                raise ArgumentError(f"the input {name!r} is {'given twice' if name in given else 'unknown'}. {cure}")
        given |= kwargs
        if missing := [name for name in self.required if given.get(name) is None]:
            raise ArgumentError(f"the input {missing[0]!r} is missing. {cure}")
        return given


class OnnxModule(Module):
    """Its arrays have the names of their initializers, with a submodule for each part before a dot."""

    def __init__(self, program: OnnxProgram, inputs: list[OnnxInput], stored: list[Any]) -> None:
        self._definition = _Definition(program, inputs, [])
        self.input_names, self.output_names = self._definition.required, tuple(program.outputs)
        self._definition.paths.extend(self._store(*tensor) for tensor in stored)

    def _store(self, name: str, values: np.ndarray, role: str) -> tuple[str, ...]:
        """A part that is taken, as `training` is, gets an underscore at its end."""
        owner: Module = self
        *folders, last = ("constants", "value") if role == "constant" else name.split(".")
        path = []
        for part in folders:
            while not part or (hasattr(owner, part) and type(getattr(owner, part)) is not Module):
                part += "_"
            if not hasattr(owner, part):
                setattr(owner, part, Module())
            owner = getattr(owner, part)
            path.append(part)
        last += str(len(self._definition.paths)) if role == "constant" else ""
        while not last or hasattr(owner, last):
            last += "_"
        if role == "parameter":
            owner.register_parameter(last, asarray(values))
        else:
            owner.register_buffer(last, asarray(values), persistent=role == "buffer")
        return (*path, last)

    def _stored(self) -> list[Any]:
        return [functools.reduce(getattr, path, self) for path in self._definition.paths]

    def forward(self, /, *args: Any, **kwargs: Any) -> tuple[Array, ...]:
        definition = self._definition
        given = definition.bound(args, kwargs)
        stored = self._stored()
        with default_device(str(device_among(*stored[:1], *given.values()))):
            inputs = [
                None if given.get(name) is None else x.checked(given[name]) for name, x in definition.inputs.items()
            ]
            # New handles, so that a write to a result cannot change a weight or another result.
            return tuple(asarray(as_array(x)) for x in definition.program.run({}, stored, *inputs))


def from_onnx(path_or_model: Any) -> OnnxModule:
    """An ONNX model as a module on the default device, whose float initializers are its parameters.

    It takes the inputs by position or by name, and returns a tuple. What is not supported is refused at load.
    """
    loading = importlib.import_module("parigrad.frontends.onnx.loading")  # It needs `onnx`, and running does not.
    file = loading.OnnxFile(path_or_model)
    loader = loading.OnnxLoader(file)
    return OnnxModule(loader.program, [_described(value) for value in file.model.graph.input], loader.stored)
