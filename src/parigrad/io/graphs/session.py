"""`Session`, and the graph that it has compiled for its device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.control import async_eval
from parigrad.arrays.operands import cast_on_host, chosen_device, host_values
from parigrad.arrays.quantized import Quantized
from parigrad.core.devices import Device
from parigrad.core.dtypes import DType, as_dtype, bool_, is_complex, is_float
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError, StateError
from parigrad.core.modes import Source, using_mode
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node
from parigrad.graph.schema import Range
from parigrad.io.graphs.description import Description
from parigrad.io.graphs.formulas import sizes_text
from parigrad.io.graphs.graph import Graph
from parigrad.io.graphs.indices import reported, with_safe_indices
from parigrad.io.graphs.verify import Leaves, build
from parigrad.ops.sources import transfer
from parigrad.runtime.evaluate import upload
from parigrad.transforms.compile import compile


class Session:
    """Runs graphs on one device: by default, the default device."""

    def __init__(self, device: str | None = None) -> None:
        self.device = chosen_device(device)

    def compile(self, graph: Graph) -> "Executable":
        """Takes the graph as it is now, and puts its stored arrays on the device."""
        if not isinstance(graph, Graph):
            raise DTypeError(
                f"Session.compile needs a Graph, not a {type(graph).__name__}. For a file, use pg.Graph.load; for a "
                "function, pg.compile."
            )
        return Executable(graph._finished(), self.device, graph._sources)


class Executable:
    """A graph on a device, with parameters of its own. Its kernels are compiled by the first `run`."""

    def __init__(self, description: Description, device: Device, sources: Sequence[Source] = ()) -> None:
        self.device, self._name = device, description.name
        self._types = {"input": description.types_of("input"), "parameter": description.types_of("param")}
        self._params: dict[str, Array] = {}
        stored = {("stored", name): upload(description.arrays[name], device) for name in description.types_of("stored")}
        keys = [(op, name) for op in ("input", "param") for name in description.types_of(op)]
        ranges = {
            stored["stored", name]: (int(x.min()), int(x.max()))
            for name, x in description.arrays.items()
            if description.sizes and ("stored", name) in stored and x.size and x.dtype.kind in "iub"
        }
        declared = [x for role in self._types.values() for x in role.items()]
        description = description._replace(arrays={})  # The host's copy may then go with the graph.

        def graph(*arrays: Array) -> list[Array]:
            given = {key: array._value for key, array in zip(keys, arrays, strict=True)}
            if not description.sizes:
                return [Array(node) for node in build(description, device, stored | given, sources)]
            sizes = _sizes_of(description.name, declared, arrays)
            return [Array(node) for node in _built_at(description, sizes, device, stored | given, sources, ranges)]

        self._compiled = compile(graph, dynamic=bool(description.sizes))

    def set_param(self, name: str, value: Any) -> None:
        """Takes a snapshot of `value`, which every later `run` uses."""
        array = self._accepted("parameter", name, value)
        async_eval(array)
        self._params[name] = array

    def run(self, mapping: Mapping[str, Any] | None = None, /, *unnamed: Any, **inputs: Any) -> list[Array]:
        """The outputs, in order. Inputs are arrays on any device, NumPy arrays, or Python numbers and lists.

        They are given by keyword, or in a mapping from their names, or some each way.
        """
        if unnamed or not (mapping is None or isinstance(mapping, Mapping)):
            example = ", ".join(f"{name!r}: ..." for name in self._types["input"])
            raise ArgumentError(
                f"graph {self._name!r} takes its inputs by name. Use keywords, or one dict: run({{{example}}})."
            )
        if mapping:
            if twice := [name for name in inputs if name in mapping]:
                raise ArgumentError(f"graph {self._name!r} was given input {twice[0]!r} twice. Pass it once.")
            inputs = {**mapping, **inputs}
        given = {name: self._accepted("input", name, value) for name, value in inputs.items()}
        if missing := self._missing("input", given):
            raise ArgumentError(f"graph {self._name!r} is missing input {missing}. Pass each to run, by name.")
        if missing := self._missing("parameter", self._params):
            raise StateError(f"graph {self._name!r} is missing parameter {missing}. Give each with set_param first.")
        arrays = [given[name] for name in self._types["input"]]
        arrays += [self._params[name] for name in self._types["parameter"]]
        # The graph fixed its modes when it was built, so the caller's must not cause another trace.
        with using_mode("device", self.device), using_mode("autocast", None), using_mode("matmul_precision", "highest"):
            return self._compiled(*arrays)

    def _missing(self, role: str, given: dict[str, Array]) -> str:
        return ", ".join(f"{name!r} ({x})" for name, x in self._types[role].items() if name not in given)

    def _accepted(self, role: str, name: str, value: Any) -> Array:
        types = self._types[role]
        if not isinstance(name, str) or name not in types:
            cure = f"Use one of: {', '.join(map(repr, types))}." if types else "It has none."
            if isinstance(name, str) and any(name in others for others in self._types.values()):
                cure = "It is a parameter: use set_param." if role == "input" else "It is an input: pass it to run."
            raise ArgumentError(f"graph {self._name!r} has no {role} {name!r}. {cure}")
        wanted, what = types[name], f"{role} {name!r} of graph {self._name!r}"
        value = value.data if isinstance(value, Quantized) else value
        try:
            values = value._value if isinstance(value, Array) else _on_host(value, wanted.dtype)
            actual = ArrayType(values.shape, as_dtype(values.dtype))
        except (ArgumentError, DTypeError) as error:
            raise type(error)(f"{what} must be {wanted}: {error}") from None
        pairs = zip(actual.shape, wanted.shape, strict=False)
        if len(actual.shape) != len(wanted.shape) or any(type(own) is not str and n != own for n, own in pairs):
            raise ShapeError(f"{what} must have shape {wanted.shape}, not {actual.shape}. Reshape or pad it.")
        if actual.dtype is not wanted.dtype:
            raise DTypeError(f"{what} must be {wanted.dtype}, not {actual.dtype}. Cast it with astype.")
        return Array(upload(values, self.device) if isinstance(values, np.ndarray) else transfer(values, self.device))


def _sizes_of(graph: str, declared: Sequence[tuple[str, ArrayType]], arrays: Sequence[Array]) -> dict[str, int]:
    found: dict[str, tuple[int, str]] = {}
    for (name, wanted), array in zip(declared, arrays, strict=True):
        for size, extent in zip(wanted.shape, array.shape, strict=True):
            if isinstance(size, str) and (first := found.setdefault(size, (extent, name)))[0] != extent:
                raise ShapeError(
                    f"graph {graph!r} was given {size} = {first[0]} by {first[1]!r}, and {size} = {extent} by "
                    f"{name!r}. Extents that have one name must be equal."
                )
    return {size: extent for size, (extent, _) in found.items()}


def _built_at(
    description: Description,
    sizes: Mapping[str, int],
    device: Device,
    leaves: Leaves,
    sources: Sequence[Source],
    ranges: Mapping[Node, Range],
) -> Sequence[Node]:
    """The outputs. Loading verified the nodes, and proved their indices, for other sizes than these."""
    try:
        outputs = build(description.at(sizes), device, leaves, sources)
    except ArgumentError as error:
        raise ShapeError(f"graph {description.name!r} cannot run with {sizes_text(sizes)}: {error}") from None
    return with_safe_indices(ClosedGraph(list(leaves.values()), outputs), ranges, reported).outputs


def _on_host(value: Any, dtype: DType) -> np.ndarray:
    """Python numbers are weak: they take `dtype` unless they are of a higher kind. NumPy's values keep their own."""
    values = host_values(value, dtype)
    if isinstance(value, np.ndarray | np.generic) or not isinstance(
        value, list | tuple | range | int | float | complex
    ):
        return values
    fits = (
        is_complex(dtype) or (is_float(dtype) and values.dtype.kind != "c") or values.dtype == bool_ or not values.size
    )
    return cast_on_host(values, dtype) if fits else values
