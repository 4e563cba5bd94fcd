"""`Graph`: a computation with named inputs and parameters, apart from any device and any Python code."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.core.dtypes import as_dtype, float32
from parigrad.core.errors import ArgumentError, DTypeError, StateError
from parigrad.core.modes import Source
from parigrad.core.shapes import as_integer, as_shape
from parigrad.core.sizes import Size, variable
from parigrad.core.sizes.named import NamedSizes
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.io.graphs.describing import describe
from parigrad.io.graphs.description import Description
from parigrad.io.graphs.file import read_graph, write_graph
from parigrad.io.graphs.formulas import condition_of, with_formulas
from parigrad.io.graphs.verify import verify
from parigrad.runtime.evaluate import read
from parigrad.runtime.faults import saving
from parigrad.runtime.lock import lock
from parigrad.tracing.open_trace import OpenTrace
from parigrad.tracing.traced_graph import TracedGraph


class Graph:
    """Apply the ordinary functions to `input` and `param` placeholders, then call `set_outputs`.

    Python code that compares named sizes takes the branch for some typical values, which `sizes` may give by name.
    """

    def __init__(self, name: str = "graph", *, sizes: Mapping[str, int] | None = None) -> None:
        if not isinstance(name, str):
            raise DTypeError(f"a graph's name must be a string, not {name!r:.60}. To read a file, use Graph.load.")
        self.name = name
        if not isinstance(sizes, Mapping | None) or any(as_integer(n, "a size") < 2 for n in (sizes or {}).values()):
            raise ArgumentError(f"a graph's sizes must map names to typical values of 2 or more, not {sizes!r:.60}.")
        self._trace, self._sizes = OpenTrace(name), NamedSizes({x: int(n) for x, n in (sizes or {}).items()})
        self._declared: dict[str, tuple[str, ArrayType]] = {}  # By name: "input" or "param", and the type.
        self._description: Description | None = None
        self._sources: list[Source] = []  # The line that made each node. A file keeps none.

    def input(self, name: str, shape: Any, dtype: Any = float32) -> Array:
        """A placeholder for a value that each `run` is given. A string in `shape` names a size that it may choose."""
        return self._declare("input", name, shape, dtype)

    def param(self, name: str, shape: Any, dtype: Any = float32) -> Array:
        """A placeholder for a value that `set_param` gives once, for many runs. It is not saved with the graph."""
        return self._declare("param", name, shape, dtype)

    def _declare(self, op: str, name: str, shape: Any, dtype: Any) -> Array:
        if self._description is not None:
            raise StateError(f"graph {self.name!r} has its outputs already. Declare {name!r} before set_outputs.")
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"{op}: {name!r:.60} is not a name. Call it as {op}(name, shape, dtype).")
        if name in self._declared:
            raise ArgumentError(f"graph {self.name!r} already has an input or parameter {name!r}. Use another name.")
        given = shape if isinstance(shape, tuple | list) else (shape,) if isinstance(shape, str) else as_shape(shape)
        names = [self._name_in(extent) for extent in given]
        plain, dtype = (
            as_shape([1 if own else extent for own, extent in zip(names, given, strict=True)]),
            as_dtype(dtype),
        )
        declared: Any = tuple([own or extent for own, extent in zip(names, plain, strict=True)])
        self._declared[str(name)] = op, ArrayType(declared, dtype)
        extents = [variable(self._sizes.number_of(x), least=0) if isinstance(x, str) else x for x in declared]
        return self._trace.input(ArrayType(tuple(extents), dtype))

    def _name_in(self, extent: Any) -> str | None:
        """An extent of another placeholder stands for its name."""
        if type(extent) is Size and (extent := with_formulas(extent, self._sizes.names).name) is None:
            raise ArgumentError("an input's extent is a number or a name, and no formula. Give it a name of its own.")
        if isinstance(extent, str) and not extent.isidentifier():
            raise ArgumentError(f"{extent!r:.60} cannot name a size. Use a word such as 'batch'.")
        return str(extent) if isinstance(extent, str) else None

    def set_outputs(self, *arrays: Array) -> None:
        """Verifies the graph, and takes a snapshot of the other arrays that it uses, such as a module's weights."""
        if not arrays:
            raise ArgumentError("set_outputs needs at least one array.")
        for place, array in enumerate(arrays):
            if not isinstance(array, Array):
                raise DTypeError(
                    f"set_outputs: output {place} is a {type(array).__name__}, not an Array. Pass each array as an "
                    "argument of its own, as in set_outputs(*arrays)."
                )
        with lock:
            traced = self._trace.graph_of([x._value for x in arrays])
            description, sources = _described(self.name, traced, [(op, x) for x, (op, _) in self._declared.items()])
        if names := self._sizes.names:
            description = description._replace(
                entries=with_formulas(description.entries, names),
                sizes={name: self._sizes.values[number] for number, name in names.items()},
                conditions=tuple(condition_of(x, names) for x in self._sizes.conditions),
            )
        verify(description, sources)
        self._sources = sources
        self._finish(description)

    def _finish(self, description: Description) -> None:
        self._description = description
        self._trace.close()
        self._sizes.finish()

    def _finished(self) -> Description:
        if self._description is None:
            raise StateError(f"graph {self.name!r} has no outputs yet. Call set_outputs first.")
        return self._description

    @property
    def inputs(self) -> dict[str, ArrayType]:
        """The `shape` and `dtype` of each input, by name."""
        return self._types_of("input")

    @property
    def params(self) -> dict[str, ArrayType]:
        """The `shape` and `dtype` of each parameter, by name."""
        return self._types_of("param")

    def _types_of(self, op: str) -> dict[str, ArrayType]:
        if self._description is not None:
            return self._description.types_of(op)
        return {name: array_type for name, (role, array_type) in self._declared.items() if role == op}

    @saving()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which holds no code. A file that is already there is replaced only by a whole one."""
        write_graph(Path(path), self._finished())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Graph":
        """Reads what `save` wrote. A file that is damaged, or unsafe to run, raises `FileError`."""
        description = read_graph(Path(path))
        graph = cls(description.name)
        graph._finish(description)
        return graph

    def __repr__(self) -> str:
        inputs, params = (", ".join(f"{name}: {x}" for name, x in d.items()) for d in (self.inputs, self.params))
        return f"Graph({self.name!r}, inputs=({inputs}), params=({params}))"


def _described(name: str, traced: TracedGraph, names: list[tuple[str, str]]) -> tuple[Description, list[Source]]:
    """`names` has the role and the name of each lifted array. The constants are stored, as they are now."""
    constants = traced.inputs.constants
    arrays = {str(place): np.array(read(node), order="C") for place, node in enumerate(constants)}
    graph = ClosedGraph([*(x.placeholder for x in traced.lifted), *constants], traced.results)
    return describe(name, graph, [*names, *(("stored", key) for key in arrays)], arrays)
