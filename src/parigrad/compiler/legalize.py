"""Rewrites a graph into what a target can run.

Composites that the target does not claim are inlined, views become strided layouts, reductions take one canonical
form and are split when long, operands are copied where a kernel cannot read them, and the rest goes to the host.
"""

import math
from collections.abc import Callable

from parigrad.compiler.graph import Graph, Mapped, copy_node, rebuild
from parigrad.compiler.lowered import HOST, LONGEST_LONE_ROW, REDUCE, VIEW, as_view, fits_rows
from parigrad.compiler.target import Target
from parigrad.core.dtypes import float64, int32, is_float, widened
from parigrad.core.shapes import Shape, ceil_div
from parigrad.kernels.arithmetic import has_kernel
from parigrad.kernels.layout import Layout
from parigrad.kernels.specs import Space
from parigrad.ops.attention import ATTENTION, ATTENTION_BACKWARD
from parigrad.ops.elementwise import CAST, COPY, STOP_GRADIENT, WHERE
from parigrad.ops.indexing import SCATTER, SCATTER_ADD
from parigrad.ops.matmul import MATMUL, matmul_composed
from parigrad.ops.registry import OPS, Node, constant
from parigrad.ops.sources import CONSTANT, IOTA, PLACEHOLDER, placeholder
from parigrad.ops.views import BROADCAST, CONCAT, PERMUTE, RESHAPE, SLICE, concat

_LONGEST_COLUMN = 512
_MANY_COLUMNS = 2048  # With this many, one stage has enough tasks even if the columns are long.
_LONGEST_OF_MANY_COLUMNS = 4096
_MOST_STACKED_VIEWS = 3  # Every kernel that reads a stack of views works through all of it.
_ENOUGH_RESULTS = 1 << 22
_SHORTEST_PART, _LONGEST_PART = 512, 1 << 16
_COMBINERS = {"sum": "add", "max": "maximum", "min": "minimum"}


def is_free(node: Node) -> bool:
    """Whether the node costs so little that each kernel that reads it computes it anew."""
    if node.op is CAST:
        return node.dtype is widened(node.inputs[0].dtype)
    return node.op is VIEW or node.op is CONSTANT or node.op is IOTA


def legalize(graph: Graph, target: Target) -> Graph:
    lowering = _Lowering(target)
    graph = rebuild(graph, lowering.lower)
    stored: set[Node] = set()
    outputs = []
    for node in graph.outputs:
        base, layout = as_view(node)
        if not layout.is_whole(base.size) or is_free(base) or base.op is PLACEHOLDER or base in stored:
            base = COPY(node)
        stored.add(base)
        outputs.append(base)
    return Graph(graph.inputs, outputs)


def _viewed(base: Node, layout: Layout) -> Node:
    return base if layout.shape == base.shape and layout.is_whole(base.size) else VIEW(base, layout=layout)


def _reshaped(x: Node, shape: Shape) -> Node:
    base, layout = as_view(x)
    if (reshaped := layout.reshaped(shape)) is not None:
        return _viewed(base, reshaped)
    stacked = 1
    while base.op is VIEW:
        base, stacked = base.inputs[0], stacked + 1
    return _viewed(x if stacked < _MOST_STACKED_VIEWS else COPY(x), Layout.contiguous(shape))


def _sliced(x: Node, axis: int, start: int, length: int) -> Node:
    base, layout = as_view(x)
    return _viewed(base, layout.sliced(axis, start, length, 1))


def _zeros(shape: Shape, like: Node) -> Node:
    return _viewed(constant(0, like.dtype, like.device), Layout(shape, (0,) * len(shape)))


def _on_host(node: Node, inputs: list[Node]) -> Node:
    stored = [COPY(operand) if is_free(operand) else operand for operand in inputs]
    return HOST(*stored, op=node.op.name, attrs=tuple(node.attrs.items()), type=node.type)


def _product_parts(results: int, inner: int) -> int:
    """Into how many parts to cut a matmul's inner axis, so that there are enough results to fill a GPU."""
    return max(min(_ENOUGH_RESULTS // results, inner // _SHORTEST_PART), ceil_div(inner, _LONGEST_PART))


def _split_product(a: Node, b: Node, chunk: int) -> Node:
    """A batch of shorter products, summed."""
    *batch, rows, inner = a.shape
    parts, left = divmod(inner, chunk)
    lefts = a.transposed().narrow(-2, 0, parts * chunk).reshape((*batch, parts, chunk, rows)).transposed()
    rights = b.narrow(-2, 0, parts * chunk).reshape((*batch, parts, chunk, b.shape[-1]))
    total = MATMUL(lefts, rights, wide=True).sum(-3)
    if left:
        total += MATMUL(a.narrow(-1, parts * chunk, left), b.narrow(-2, parts * chunk, left), wide=True)
    return total


def _fits_one_stage(space: Space) -> bool:
    outer, length, inner = space
    if inner == 1:
        return fits_rows(outer, length)
    return length <= (min(inner, _LONGEST_OF_MANY_COLUMNS) if inner >= _MANY_COLUMNS else _LONGEST_COLUMN)


def _chunk_length(length: int, most: int) -> int:
    """A divisor of `length` near `most` if there is one, so that no remainder needs a kernel of its own."""
    return next((chunk for chunk in range(most, most // 4, -1) if length % chunk == 0), most)


class _Lowering:
    def __init__(self, target: Target) -> None:
        self.target = target

    def lower(self, node: Node, inputs: list[Node]) -> Mapped:
        op = node.op
        if node.size == 0:
            return _zeros(node.shape, node)
        if op is STOP_GRADIENT:
            return inputs[0]
        if op.kind == "view":
            return self._view(node, inputs[0])
        if self._lacks_dtype(node, inputs):
            return _on_host(node, inputs)
        if op is CONCAT and len(inputs) > (most := self.target.most_arguments // 2):
            halves = slice(most), slice(most, None)
            return self._inline(
                inputs, lambda *x: concat([concat(x[half], **node.attrs) for half in halves], **node.attrs)
            )
        if op.kind == "reduce":
            return self._reduce(node, inputs[0])
        if op is MATMUL:
            return self._matmul(node, inputs)
        if op in (ATTENTION, ATTENTION_BACKWARD) and any(operand.size == 0 for operand in inputs):
            return tuple(_zeros(shape, constant(0, dtype, node.device)) for shape, dtype in node.results)
        if op in (SCATTER, SCATTER_ADD):
            return self._scatter(node, *inputs)
        if op.kind in ("composite", "opaque") and self.target.claims(node):
            return self._call(node, inputs)
        if (twin := op.twin) is not None:
            return self._inline(inputs, lambda *operands: twin(*operands, **node.attrs))
        if op.kind == "opaque" or (op.kind == "elementwise" and not has_kernel(op.name, node.dtype)):
            return _on_host(node, inputs)
        return copy_node(node, inputs)

    def _lacks_dtype(self, node: Node, inputs: list[Node]) -> bool:
        op = node.op
        computes = op in (MATMUL, SCATTER_ADD) or (op.kind in ("elementwise", "reduce") and op not in (COPY, WHERE))
        computes = computes and all(x.size for x in inputs)  # With an empty operand there is nothing to work out.
        return computes and not self.target.has_float64 and any(x.dtype is float64 for x in (node, *inputs))

    def _inline(self, inputs: list[Node], define: Callable[..., Mapped]) -> Mapped:
        """Lowers what `define` makes of the inputs. The depth is that of the nesting of composites."""
        stand_ins = [placeholder(operand.type, operand.device) for operand in inputs]
        made = define(*stand_ins)
        actual = dict(zip(stand_ins, inputs, strict=True))
        body = Graph((), made if isinstance(made, tuple) else [made])
        outputs = rebuild(body, lambda node, operands: actual.get(node) or self.lower(node, operands)).outputs
        return tuple(outputs) if isinstance(made, tuple) else outputs[0]

    def _view(self, node: Node, x: Node) -> Node:
        if node.op is RESHAPE:
            return _reshaped(x, node.shape)
        base, layout = as_view(x)
        if node.op is PERMUTE:
            return _viewed(base, layout.permuted(node.attrs["axes"]))
        if node.op is BROADCAST:
            return _viewed(base, layout.broadcast(node.shape))
        assert node.op is SLICE
        return _viewed(base, layout.sliced(**node.attrs))

    def _reduce(self, node: Node, x: Node) -> Node:
        if x.size == 0:
            return _zeros(node.shape, node)
        axes = [axis for axis in node.attrs["axes"] if x.shape[axis] > 1]
        if not axes:
            return x
        if any(x.shape[axis] > 1 and axis not in axes for axis in range(axes[0], axes[-1])):
            # Bring the reduced axes together at the last of them, which leaves the innermost axis in place.
            before = [axis for axis in range(axes[-1]) if axis not in axes]
            base, layout = as_view(x)
            x = _viewed(base, layout.permuted((*before, *axes, *range(axes[-1] + 1, x.ndim))))
            axes = [len(before), axes[-1]]
        outer, inner = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
        wide = widened(x.dtype) if is_float(x.dtype) or x.dtype.itemsize >= 4 else int32
        total = self._staged(x.astype(wide), node.op.name, Space(outer, x.size // (outer * inner), inner))
        return _reshaped(total.astype(node.dtype), node.shape)

    def _staged(self, x: Node, how: str, space: Space) -> Node:
        """Reduces in chunks, then reduces the chunks' results. Each stage shrinks the length a hundredfold or more."""
        outer, length, inner = space
        if length == 1:
            return _reshaped(x, (outer, inner))
        if _fits_one_stage(space):
            return REDUCE(x, how=how, space=space)
        chunk = _chunk_length(length, LONGEST_LONE_ROW if inner == 1 else _LONGEST_COLUMN)
        chunks, left = divmod(length, chunk)
        x = _reshaped(x, space)
        partial = REDUCE(_sliced(x, 1, 0, chunks * chunk), how=how, space=Space(outer * chunks, chunk, inner))
        total = self._staged(partial, how, Space(outer, chunks, inner))
        if not left:
            return total
        rest = _sliced(x, 1, chunks * chunk, left)
        return OPS[_COMBINERS[how]](total, self._staged(rest, how, Space(outer, left, inner)))

    def _matmul(self, node: Node, inputs: list[Node]) -> Mapped:
        a, b, *bias = inputs
        (rows, inner), columns = a.shape[-2:], b.shape[-1]
        if min(rows, inner, columns) <= 1 or not self.target.claims(node):
            # With nothing to reuse, this is a reduction; let it run along whichever axis is contiguous.
            inner_last = as_view(a)[1].strides[-1] == 1 if columns == 1 else as_view(b)[1].strides[-2] == 1
            return self._inline(inputs, lambda *nodes: matmul_composed(*nodes, **node.attrs, inner_last=inner_last))
        if bias and self.target.matmul_epilogues:
            return self._inline(inputs, lambda a, b, bias: (MATMUL(a, b, wide=True) + bias.wide()).astype(node.dtype))
        if self.target.splits_products and (parts := _product_parts(node.size, inner)) > 2:
            chunk = _chunk_length(inner, ceil_div(inner, parts))
            return self._inline(inputs, lambda a, b: _split_product(a, b, chunk).astype(node.dtype))
        return self._call(node, inputs)

    def _scatter(self, node: Node, x: Node, index: Node, updates: Node) -> Node:
        if index.size == 0:
            return x
        axis = node.attrs["axis"]
        outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        if node.op is SCATTER_ADD:
            x, updates = x.wide(), updates.wide()
        x, index = _reshaped(x, (outer, x.shape[axis], inner)), _reshaped(index, (index.size,))
        updates, most = _reshaped(updates, (outer, index.size, inner)), self.target.most_scattered or index.size
        for start in range(0, index.size, most):
            count = min(most, index.size - start)
            operands = [x, _sliced(index, 0, start, count), _sliced(updates, 1, start, count)]
            x = self._call(node.op(*operands, axis=1), operands)
        return _reshaped(x.astype(node.dtype), node.shape)

    def _call(self, node: Node, inputs: list[Node]) -> Node:
        operands = []
        for position, operand in enumerate(inputs):
            base, layout = as_view(operand)
            if not self.target.reads_layout(node, position, layout):
                operand = COPY(operand)
            elif is_free(base):
                operand = _viewed(COPY(base), layout)
            operands.append(operand)
        return copy_node(node, operands)
