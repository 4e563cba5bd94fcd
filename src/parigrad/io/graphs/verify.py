"""Turns a description into nodes, checking each against its op's record. A file has no other way to the compiler."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from parigrad import library
from parigrad.core.devices import CPU, Device
from parigrad.core.dtypes import as_dtype
from parigrad.core.errors import ArgumentError, DeviceError, Error
from parigrad.core.modes import Source, modes, using_mode
from parigrad.core.shapes import Shape
from parigrad.core.sizes import maximum
from parigrad.core.sources import source_text
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType, ancestors
from parigrad.graph.op import OPS, Node, Op
from parigrad.graph.schema import BOOL, COUNT, FLAG, STRING, checked_attrs, integer
from parigrad.io.graphs.describing import describe
from parigrad.io.graphs.description import NAMED, STEP_INPUT, Description, NodeEntry, require
from parigrad.io.graphs.formulas import Formula
from parigrad.io.graphs.indices import reported, with_safe_indices
from parigrad.library.loop.op import ENDLESS, LOOP, MAX_LENGTH, Body
from parigrad.ops.sources import PLACEHOLDER, RESULT, placeholder
from parigrad.ops.views import CONCAT
from parigrad.runtime.loaded_executable import watchers

_MAX_AXES = 32
_MAX_ELEMENTS = 1 << 40
_LOOP_ATTRS = {
    "carries": COUNT,
    "slices": COUNT,
    "constants": COUNT,
    "length": integer(1, MAX_LENGTH).optional(ENDLESS),
    "reverse": BOOL,
    "guarded": FLAG,
}

Leaves = Mapping[tuple[str, str], Node]  # The inputs, parameters and stored arrays, by op and name.


def verify(description: Description, sources: Sequence[Source] = ()) -> Description:
    """Raises an error that names the node at fault, with the line that made it if `sources` has one for each.

    Gives the description with a check of each index that it does not prove to be in range. `describe` leaves none.
    One with named sizes is verified for its example values, and gets those checks as it is built for others.
    """
    if description.sizes:
        _check_names(description)
        verify(description.at(description.sizes), sources)
        return description
    types = {(op, name): x for op in ("input", "param") for name, x in _named(description.entries, op).items()}
    types |= {("stored", name): ArrayType(x.shape, as_dtype(x.dtype)) for name, x in description.arrays.items()}
    leaves = {key: placeholder(array_type, CPU) for key, array_type in types.items()}
    with using_mode("exact", False):  # Each entry has its own mode.
        graph = ClosedGraph(list(leaves.values()), build(description, CPU, leaves, sources))
    safe = with_safe_indices(graph, {leaves["stored", name]: x for name, x in description.arrays.items()}, reported)
    return description if safe is graph else describe(description.name, safe, list(leaves), description.arrays)[0]


def _check_names(description: Description) -> None:
    """Each run finds the named sizes in the shapes of its inputs and parameters."""
    types = [x.type for x in description.entries if x.op in ("input", "param") and x.type is not None]
    names = {n.name for x in types for n in x.shape if isinstance(n, Formula)}
    require(
        names == description.sizes.keys(), "its inputs and parameters must have each named size, and no other formula."
    )


def _named(entries: Sequence[NodeEntry], op: str) -> dict[str, ArrayType]:
    """As `types_of`, for entries that are not yet checked."""
    return {name: x.type for x in entries if x.op == op and x.type and type(name := x.attrs.get("name")) is str}


def build(description: Description, device: Device, leaves: Leaves, sources: Sequence[Source] = ()) -> list[Node]:
    """The outputs, given a node for each input, parameter and stored array, by op and name."""
    reader = _EntryReader(device, leaves)
    for number, entry in enumerate(description.entries):
        source: Source = f"graph {description.name!r}, node", number
        if sources and watchers:  # A fault names the user's line.
            source = sources[number]
        try:
            with using_mode("source", source), using_mode("exact", modes.exact or entry.exact):
                reader.add(entry)
        except DeviceError:  # The graph is not at fault.
            raise
        except Error as error:
            made = f", made at {source_text(sources[number])}" if sources else ""
            reason = str(error).removeprefix(f"{entry.op}: ")
            raise ArgumentError(f"node {number} ({entry.op:.40}{made}) is not valid: {reason}") from None
    require(description.outputs, "the graph has no outputs.")
    for place, number in enumerate(description.outputs):
        is_array = 0 <= number < len(reader.nodes) and not reader.nodes[number].results
        require(is_array, f"output {place} is node {number}, which is not an array of this graph.")
    outputs = [reader.nodes[number] for number in description.outputs]
    require(reader.step_inputs.isdisjoint(ancestors(outputs)), "an output reads a step_input outside its loop.")
    return outputs


def _check_size(shape: Shape) -> None:
    require(len(shape) <= _MAX_AXES, f"a shape may have at most {_MAX_AXES} axes, not {len(shape)}.")
    if any(n < 0 for n in shape):  # A message that was written beforehand would pin run-time sizes.
        raise ArgumentError(f"shape {shape} has a negative extent.")
    if math.prod(maximum(n, 1) for n in shape) > _MAX_ELEMENTS:
        raise ArgumentError(f"shape {shape} spans more than 2**40 elements.")


def _op_named(name: str) -> Op:
    if name not in OPS:
        library.load("op")
    require(name in OPS and OPS[name].is_stored, "this release has no such op. If a module defines it, import that.")
    return OPS[name]


def _decoded(op: Op, attrs: Mapping[str, Any]) -> dict[str, Any]:
    decoded = dict(attrs)
    for name, value in attrs.items():
        if (attr := op.attrs.get(name)) is not None:
            require(attr.is_stored, f"no file may set its attribute {name!r}.")
            try:
                decoded[name] = value if attr.decode is None else attr.decode(value)
            except (TypeError, ValueError):
                raise ArgumentError(f"{name}={value!r:.80} is not valid. It must be {attr.wanted}.") from None
    return decoded


def _without_empty(parts: list[Node], axis: Any) -> list[Node]:
    """A named size may leave a part of a concatenation empty."""
    if type(axis) is not int or not all(0 <= axis < x.ndim for x in parts):
        return parts
    return [x for x in parts if x.shape[axis]] or parts[:1]


class _EntryReader:
    def __init__(self, device: Device, leaves: Leaves) -> None:
        self.nodes: list[Node] = []
        self.step_inputs: set[Node] = set()
        self._device, self._leaves = device, leaves
        self._names: set[str] = set()

    def add(self, entry: NodeEntry) -> None:
        for number in entry.inputs:
            require(0 <= number < len(self.nodes), f"its operand, node {number}, does not come before it.")
            is_array = entry.op == RESULT.name or not self.nodes[number].results
            require(is_array, f"its operand, node {number}, is not one array.")
        if entry.type is not None:
            _check_size(entry.type.shape)
        node = self._node(entry, [self.nodes[number] for number in entry.inputs])
        require((entry.type is None) == bool(node.results), f"it must have {'no' if node.results else 'a'} type.")
        if entry.type not in (None, node.type):
            raise ArgumentError(f"it gives {node.type}, but claims {entry.type}.")
        for result in node.results:
            _check_size(result.shape)
        self.nodes.append(node)

    def _node(self, entry: NodeEntry, inputs: list[Node]) -> Node:
        if entry.op in (*NAMED, STEP_INPUT):
            require(not inputs, "it takes no operands.")
            return self._step_input(entry) if entry.op == STEP_INPUT else self._leaf(entry)
        op = _op_named(entry.op)
        if op is LOOP:
            inputs, attrs = self._loop(inputs, **checked_attrs(op.name, _LOOP_ATTRS, entry.attrs))
        else:
            attrs = _decoded(op, entry.attrs)
        if op is CONCAT:
            inputs = _without_empty(inputs, attrs.get("axis"))
            if len(inputs) == 1 < len(entry.inputs):
                return inputs[0]
        types = op.verified_types(inputs, attrs, entry.type)
        return op(*inputs, **attrs) if inputs else Node(op, (), attrs, types.shape, types.dtype, self._device)

    def _leaf(self, entry: NodeEntry) -> Node:
        name = checked_attrs(entry.op, {"name": STRING}, entry.attrs)["name"]
        require((entry.op, name) in self._leaves, f"there is no array named {name!r}.")
        if entry.op != "stored":
            require(name not in self._names, f"the name {name!r} is taken.")
            self._names.add(name)
        return self._leaves[entry.op, name]

    def _step_input(self, entry: NodeEntry) -> Node:
        if entry.type is None or entry.attrs:
            raise ArgumentError("it must have a type, and no attributes.")
        self.step_inputs.add(node := placeholder(entry.type, self._device))
        return node

    def _loop(self, nodes: list[Node], carries: int, slices: int, constants: int, **attrs: Any) -> Any:
        """A loop's entry lists its operands, a step input for each, and the outputs of its body."""
        count = carries + slices + constants
        require(0 < 2 * count < len(nodes), "its counts do not fit its operands.")
        operands, inputs, outputs = nodes[:count], nodes[count : 2 * count], nodes[2 * count :]
        require(len(self.step_inputs.intersection(inputs)) == count, "each operand needs a step_input of its own.")
        body, outer = Body(inputs, outputs, carries, slices), set(self._leaves.values())
        is_closed = not any(x.op is PLACEHOLDER or x in outer for x in body.nodes)
        require(is_closed, "its body reads an array that is not one of its step inputs.")
        return operands, {"body": body, "length": ENDLESS} | attrs
