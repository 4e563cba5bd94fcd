"""Compares two traces of one call, of which one may have had stand-ins for sizes and numbers."""

from collections.abc import Hashable, Sequence
from typing import Any

from parigrad.arrays.host_tables import HostTable
from parigrad.core.dtypes import DType
from parigrad.core.shapes import Shape
from parigrad.core.sizes import Values, at
from parigrad.graph.node import ancestors, on_behalf_of
from parigrad.graph.op import Node, scalar_bits
from parigrad.graph.plain_forms import sized_calls
from parigrad.library.loop.op import Body
from parigrad.ops.custom import BARRIER, CHECKPOINT
from parigrad.ops.sources import CONSTANT, DATA, RESULT, SIZE, placeholder
from parigrad.runtime.evaluate import read
from parigrad.runtime.lock import lock
from parigrad.tracing.overlay import SymbolicNumber
from parigrad.tracing.traced_graph import OutputLeaf, TracedGraph

_MAX_COMPARED_BYTES = 1 << 16  # Of a constant. Reading one may wait for the device.


def do_the_same(plain: TracedGraph, general: TracedGraph, values: Values) -> bool:
    """At these values of the sizes, and whichever of their scalars come from the host."""
    numbering = _ValueNumbering(values)
    return numbering.outline(plain) == numbering.outline(general)


class _ValueNumbering:
    """Gives one number to all nodes that compute the same."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._numbers: dict[Hashable, int] = {}

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def outline(self, traced: TracedGraph) -> object:
        lifted, host, constants = traced.inputs
        tables = {node: produce() for produce, node in host if node is not None and type(produce) is HostTable}
        produced = [node for _, node in host if node is not None and node not in traced.scalars and node not in tables]
        known = {traced.lifted[n].placeholder: self._number("lifted", n) for n in lifted}
        known |= {node: self._number("host", n, node.type) for n, node in enumerate(produced)}
        for node, table in tables.items():
            contents = table.tobytes() if table.nbytes <= _MAX_COMPARED_BYTES else None
            known[node] = self._data(node.dtype, at(node.shape, self._values), contents)
        known |= {node: self._data(node.dtype, (), bits) for node, bits in traced.scalars.items()}
        known |= {node: self._data(node.dtype, node.shape, _contents(node)) for node in constants if node not in known}
        with lock:
            outputs = self._outputs(known, traced.work.pending, traced.work.outputs)

        def leaf_for(x: Any) -> Any:
            value = x.get() if type(x) is SymbolicNumber else x
            return x._replace(number=outputs[x.number]) if type(x) is OutputLeaf else (type(value), value)

        trees = [traced.result, *(each[-1] for each in traced.assignments), *(each[-1] for each in traced.effects)]
        return (
            [(list(map(leaf_for, leaves)), structure) for leaves, structure in trees],
            (traced.donated, outputs[len(outputs) - len(traced.donated) :]),
            [(number, outputs[output]) for number, output in traced.rebound],
            [known[each.node] for each in traced.size_reads],
            [(id(owner()), name) for owner, name, _ in traced.assignments],
        )

    def _data(self, dtype: DType, shape: Shape, contents: bytes | None) -> int:
        return self._number("data", dtype, shape, contents)

    def _outputs(self, known: dict[Node, int], nodes: Sequence[Node], outputs: Sequence[Node]) -> list[int]:
        for node in nodes:
            # What a checkpoint keeps, and so hides behind barriers, depends on which scalars are constants.
            if node.op is BARRIER:
                known[node] = known[node.inputs[0]]
            elif node.op is RESULT and node.inputs[0].op is CHECKPOINT:
                known[node] = known[node.inputs[0].inputs[node.attrs["index"]]]
            elif (call := sized_calls.get(node)) is not None and call.x in known:
                x = placeholder(at(call.x.type, self._values), node.device)
                with on_behalf_of(node):
                    plain = call.function(x, *at(call.args, self._values), **at(call.kwargs, self._values))
                (known[node],) = self._outputs({x: known[call.x]}, ancestors([plain])[1:], [plain])
            else:
                known[node] = self._node(node, [known[x] for x in node.inputs])
        return [known[node] for node in outputs]

    def _node(self, node: Node, operands: list[int]) -> int:
        op, attrs, shape = node.op, at(node.attrs, self._values), at(node.shape, self._values)
        if op is CONSTANT or op is SIZE:
            return self._data(
                node.dtype, (), attrs["bits"] if op is CONSTANT else scalar_bits(attrs["value"], node.dtype)
            )
        if 0 in shape and op.kind == "view":
            return self._data(node.dtype, shape, b"")
        if op.name == "slice" and attrs["length"] == 1:
            attrs["step"] = 1
        is_plain_view = op.name in ("reshape", "broadcast") or (op.name == "slice" and attrs["step"] == 1)
        if is_plain_view and shape == at(node.inputs[0].shape, self._values):  # Only plain sizes let it be left out.
            return operands[0]
        if isinstance(body := attrs.get("body"), Body):
            given = {x: self._number("input", n, at(x.type, self._values)) for n, x in enumerate(body.inputs)}
            attrs["body"] = body.carries, body.slices, *self._outputs(given, body.nodes, body.outputs)
        return self._number(op, shape, node.dtype, node.exact, tuple(attrs.items()), *operands)


def _contents(node: Node) -> bytes | None:
    is_cheap = node.op is DATA and not node.is_unchecked and node.type.nbytes <= _MAX_COMPARED_BYTES
    return read(node).tobytes() if is_cheap else None
