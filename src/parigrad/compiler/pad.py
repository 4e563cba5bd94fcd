"""Rewrites a legal graph of small arrays so that its kernels do not depend on their shapes.

Every array becomes flat and takes one of a few lengths. What its shape decided, which is where each element comes
from, moves into tables of indices that are further inputs. The results keep their bits.
"""

import math

import numpy as np

from parigrad.compiler.graph import Graph, rebuild
from parigrad.compiler.lowered import REDUCE, VIEW, viewed
from parigrad.compiler.target import Target
from parigrad.core.dtypes import bool_, int32, is_float
from parigrad.core.node import ArrayType
from parigrad.kernels.layout import Layout
from parigrad.kernels.specs import Space
from parigrad.ops.elementwise import WHERE
from parigrad.ops.indexing import TAKE
from parigrad.ops.reductions import identity
from parigrad.ops.registry import Node
from parigrad.ops.sources import CONSTANT, IOTA, PLACEHOLDER, iota, placeholder
from parigrad.ops.views import CONCAT

_LENGTHS = 1, 64, 512, 4096, 32768
MOST_ELEMENTS = _LENGTHS[-1]
_MOVERS = PLACEHOLDER, CONSTANT, IOTA, VIEW, TAKE, CONCAT


def _padded_length(size: int) -> int:
    return next(length for length in _LENGTHS if length >= size)


def _can_pad(node: Node, target: Target) -> bool:
    if node.op is REDUCE:  # On a GPU the order in which floats are combined depends on their count.
        is_rounded = is_float(node.dtype) and node.attrs["how"] not in ("max", "min")
        return target.gpu is None or not is_rounded
    return (node.op in _MOVERS or node.op.kind == "elementwise") and 0 < node.size <= MOST_ELEMENTS


def pad(graph: Graph, target: Target) -> tuple[Graph, list[np.ndarray]] | None:
    """The graph, whose last inputs are the tables, or `None` if it needs more than fused kernels."""
    if not all(_can_pad(node, target) for node in (*graph.inputs, *graph.nodes())):
        return None
    padding = _Padding()
    inputs = {x: placeholder(ArrayType((_padded_length(x.size),), x.dtype), x.device) for x in graph.inputs}
    padding.unpadded = {inputs[x]: x.size for x in inputs}
    outputs = rebuild(Graph((), graph.outputs), lambda x, operands: inputs.get(x) or padding.visit(x, operands)).outputs
    return Graph([*inputs.values(), *padding.tables], outputs), list(padding.tables.values())


def _spread(x: Node, length: int) -> Node:
    return viewed(x, Layout((length,), (0,)))


class _Padding:
    def __init__(self) -> None:
        self.tables: dict[Node, np.ndarray] = {}
        self.unpadded: dict[Node, int] = {}  # The inputs, whose memory ends where their elements do.
        self._whole: dict[Node, Node] = {}

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op, length = node.op, _padded_length(node.size)
        if op is CONSTANT:
            return Node(CONSTANT, (), node.attrs, (1,), node.dtype, node.device)
        if op is IOTA:
            return iota(length, node.device, node.dtype)
        if op is VIEW:
            return self._view(node, operands[0], length)
        if op is TAKE:
            return self._take(node, *operands)
        if op is CONCAT:
            return self._concat(node, operands)
        if op is REDUCE:
            return self._reduce(node, operands[0])
        return Node(op, tuple(map(self._whole_of, operands)), node.attrs, (length,), node.dtype, node.device)

    def _table(self, entries: np.ndarray, like: Node, length: int | None = None) -> Node:
        values = np.zeros(length or _padded_length(entries.size), int32)
        values[: entries.size] = entries.ravel()
        self.tables[node := placeholder(ArrayType(values.shape, int32), like.device)] = values
        return node

    def _pick(self, x: Node, places: np.ndarray) -> Node:
        return TAKE(x, self._table(places, x), axis=0)

    def _whole_of(self, x: Node) -> Node:
        """What can be read to the end of its padding."""
        if x.size > 1 and x in self.unpadded and x not in self._whole:
            self._whole[x] = self._pick(x, np.arange(self.unpadded[x]))
        return self._whole.get(x, x)

    def _view(self, node: Node, x: Node, length: int) -> Node:
        layout: Layout = node.attrs["layout"]
        if layout.is_whole(node.inputs[0].size):
            return x
        if x.size == 1:
            return _spread(x, length)
        steps = np.ix_(*(np.arange(n) * stride for n, stride in zip(layout.shape, layout.strides, strict=True)))
        return self._pick(x, np.asarray(layout.offset + sum(steps)))

    def _take(self, node: Node, x: Node, index: Node) -> Node:
        shape, axis, count = node.inputs[0].shape, node.attrs["axis"], node.inputs[1].size
        inner = math.prod(shape[axis + 1 :])
        slab, pick, within = np.indices((math.prod(shape[:axis]), count, inner))
        rows = self._pick(index, pick).astype(int32)
        stride = _spread(self._table(np.array(inner), x), rows.size)
        return TAKE(x, rows * stride + self._table(slab * (shape[axis] * inner) + within, x), axis=0)

    def _concat(self, node: Node, parts: list[Node]) -> Node:
        starts = np.cumsum([0, *(part.size for part in parts)])
        places = [np.arange(x.size).reshape(x.shape) + start for x, start in zip(node.inputs, starts, strict=False)]
        return self._pick(CONCAT(*map(self._whole_of, parts), axis=0), np.concatenate(places, node.attrs["axis"]))

    def _reduce(self, node: Node, x: Node) -> Node:
        """Rows stay rows and columns stay columns, with the identity in the padding, so sums keep their order."""
        outer, length, inner = node.attrs["space"]
        results, terms = _padded_length(node.size), _padded_length(length)
        places = np.full((results, terms), -1)
        places[: node.size, :length] = (
            np.arange(outer * length * inner).reshape(outer, length, inner).swapaxes(1, 2).reshape(-1, length)
        )
        space = Space(results, terms, 1) if inner == 1 else Space(1, terms, results)
        places = places if inner == 1 else places.T
        table, is_real = (self._table(entries, x, places.size) for entries in (places.clip(0), places >= 0))
        neutral = _spread(x.scalar(identity(node.attrs["how"], x.dtype)), places.size)
        values = WHERE(is_real.astype(bool_), TAKE(x, table, axis=0), neutral)
        return Node(REDUCE, (values,), node.attrs | {"space": space}, (results,), x.dtype, x.device)
