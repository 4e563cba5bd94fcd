"""Turns a description into nodes, checking each on the way. There is no other way for a graph to reach the compiler."""

from collections.abc import Mapping, Sequence

from parigrad.core.devices import CPU, Device
from parigrad.core.dtypes import as_dtype, bool_
from parigrad.core.errors import ArgumentError, DeviceError, Error
from parigrad.core.modes import Source, modes, using_mode
from parigrad.graph.node import ArrayType, ancestors
from parigrad.graph.op import Node
from parigrad.io.graphs.description import EXACT, Description, NodeEntry
from parigrad.io.graphs.rules import RULES, Site, check_shape, require
from parigrad.io.graphs.rules.loops import is_step_input
from parigrad.ops.sources import placeholder
from parigrad.runtime.program import watchers

_KINDS = {int: "an integer", float: "a float", bool: "true or false", str: "a string", tuple: "a list of integers"}


def verify(description: Description, sources: Sequence[Source] = ()) -> None:
    """Raises an error that names the node at fault, with the line that made it if `sources` has one for each."""
    types = {(op, name): x for op in ("input", "param") for name, x in _named(description.entries, op).items()}
    types |= {("stored", name): ArrayType(x.shape, as_dtype(x.dtype)) for name, x in description.arrays.items()}
    build(description, CPU, {key: placeholder(array_type, CPU) for key, array_type in types.items()}, sources)


def _named(entries: Sequence[NodeEntry], op: str) -> dict[str, ArrayType]:
    """As `types_of`, for entries that are not yet checked."""
    return {name: x.type for x in entries if x.op == op and x.type and type(name := x.attrs.get("name")) is str}


def build(
    description: Description, device: Device, leaves: Mapping[tuple[str, str], Node], sources: Sequence[Source] = ()
) -> list[Node]:
    """The outputs, given a node for each input, parameter and stored array, by op and name."""
    nodes: list[Node] = []
    names: set[str] = set()
    for number, entry in enumerate(description.entries):
        source: Source = f"graph {description.name!r}, node", number
        if sources and watchers:  # A fault names the user's line.
            source = sources[number]
        exact = modes.exact
        if entry.attrs.get(EXACT) is True:
            attrs = {name: value for name, value in entry.attrs.items() if name != EXACT}
            exact, entry = True, entry._replace(attrs=attrs)
        try:
            _check_form(entry, nodes)
            if entry.op in ("input", "param"):
                require(entry.attrs["name"] not in names, f"the name {entry.attrs['name']!r} is taken.")
                names.add(entry.attrs["name"])
            with using_mode("source", source), using_mode("exact", exact):
                nodes.append(_node(entry, nodes, Site(entry.type or ArrayType((), bool_), device, leaves)))
        except DeviceError:  # The graph is not at fault.
            raise
        except Error as error:
            made = ", made at {}:{}".format(*sources[number]) if sources else ""
            raise ArgumentError(f"node {number} ({entry.op:.40}{made}) is not valid: {error}") from None
    require(description.outputs, "the graph has no outputs.")
    for place, number in enumerate(description.outputs):
        is_array = 0 <= number < len(nodes) and not nodes[number].results
        require(is_array, f"output {place} is node {number}, which is not an array of this graph.")
    outputs = [nodes[number] for number in description.outputs]
    require(not any(map(is_step_input, ancestors(outputs))), "an output reads a step_input outside its loop.")
    return outputs


def _check_form(entry: NodeEntry, earlier: list[Node]) -> None:
    require(entry.op in RULES, "this release has no such op.")
    rule = RULES[entry.op]
    counts = " to ".join(map(str, sorted({rule.operands[0], rule.operands[-1]})))
    require(len(entry.inputs) in rule.operands, f"it takes {counts} operands, not {len(entry.inputs)}.")
    for number in entry.inputs:
        require(0 <= number < len(earlier), f"its operand, node {number}, does not come before it.")
        require(entry.op == "result" or not earlier[number].results, f"its operand, node {number}, is not one array.")
    has_all = set(entry.attrs).union(rule.optional) == set(rule.attrs)
    require(has_all, f"it takes the attributes {[*rule.attrs]}, not {[*entry.attrs]}.")
    for name, value in entry.attrs.items():
        kind = rule.attrs[name]
        fits = type(value) is kind and (kind is not tuple or all(type(x) is int for x in entry.attrs[name]))
        require(fits, f"its attribute {name!r} must be {_KINDS[kind]}.")
        require(kind is not int or abs(value) < 1 << 63, f"its attribute {name!r} does not fit in 64 bits.")
    require((entry.type is None) == rule.has_results, f"it must have {'no' if rule.has_results else 'a'} type.")
    if entry.type is not None:
        check_shape(entry.type.shape)


def _node(entry: NodeEntry, earlier: list[Node], site: Site) -> Node:
    node = RULES[entry.op].build(site, *(earlier[number] for number in entry.inputs), **entry.attrs)
    if entry.type is not None and node.type != entry.type:
        raise ArgumentError(f"it gives {node.type}, but claims {entry.type}.")
    return node
