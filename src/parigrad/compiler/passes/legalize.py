"""Rewrites a graph into what a target can run.

An op becomes a call of the first implementation that supports it, or else its decomposition, or else a step on the
host. Before that, the lowering rule in its folder may cut it into the kernels that suit its sizes. Views become strided
layouts, and operands are copied where a kernel cannot read them.
"""

import math
from collections.abc import Callable, Hashable, Sequence

from parigrad.compiler.passes.channel_norms import by_columns
from parigrad.compiler.passes.layouts import in_memory_order, prefers_channels_last, reshaped_in_memory_order
from parigrad.compiler.passes.simplify import simplify
from parigrad.core.dtypes import BYTE_FLOATS, HALF_FLOATS, float64, is_float
from parigrad.graph.closed import ClosedGraph, Mapped, copy_node, rebuild
from parigrad.graph.node import on_behalf_of
from parigrad.graph.op import Node, constant
from parigrad.ir.arithmetic import has_kernel
from parigrad.ir.layout import Layout
from parigrad.library.impl import choose_impl, family_of, impls_of
from parigrad.library.loop.lowering import REPEAT
from parigrad.library.lowered import HOST, as_view, is_free, reshaped, viewed, zeros
from parigrad.library.lowering import lowering_rule_of
from parigrad.library.target import Target
from parigrad.ops.casts import BITCAST
from parigrad.ops.elementwise import COPY, COPYSIGN, SIGNBIT, STOP_GRADIENT, WHERE
from parigrad.ops.sources import PLACEHOLDER, RESULT, placeholder
from parigrad.ops.views import BROADCAST, CONCAT, PERMUTE, RESHAPE, SLICE, concat


def legalize(graph: ClosedGraph, target: Target) -> ClosedGraph:
    nodes = graph.nodes()
    lowering = _Legalizer(target, prefers_channels_last(nodes, target))
    graph = rebuild(graph, lowering.lower, nodes)
    stored: set[Node] = set()
    outputs = []
    for node in graph.outputs:
        base, layout = as_view(lowering.copies.get(_elements(node), node) if lowering.copies else node)
        if not layout.is_whole(base.size) or is_free(base) or base.op is PLACEHOLDER or base in stored:
            base = COPY(node)
        elif base.op is RESULT and base.inputs[0].op is REPEAT:
            # A back end may move a plan's results between segments, and a loop's must stay where they are.
            with on_behalf_of(base):
                base = COPY(base)
        stored.add(base)
        outputs.append(base)
    return ClosedGraph(graph.inputs, outputs)


def _elements(x: Node) -> Hashable:
    """Equal for views that show the same elements in the same order."""
    base, layout = as_view(x)
    return base, layout.offset, *layout.runs()


def _stored(x: Node) -> Node:
    if x.size == 0:  # No kernel writes an empty array, so it is a view of one element.
        return viewed(COPY(constant(0, x.dtype, x.device)), Layout(x.shape, (0,) * x.ndim))
    return COPY(x) if is_free(x) else x


def _widened(node: Node, operands: Sequence[Node]) -> Mapped:
    """The op with float32 in place of float8, which products' kernels and cuBLASLt do not read."""
    made = node.op.all(*[x.wide() if x.dtype in BYTE_FLOATS else x for x in operands], **node.attrs)
    results = tuple(x.astype(wanted.dtype) for x, wanted in zip(made, node.results or [node.type], strict=True))
    return results if node.results else results[0]


def _with_fast_math(made: Mapped) -> Mapped:
    for node in ClosedGraph((), made if isinstance(made, tuple) else [made]).nodes():
        if "fast_math" in node.op.attrs:
            node.attrs = {"fast_math": True}
    return made


class _Legalizer:
    def __init__(self, target: Target, channels_last: bool) -> None:
        self.target, self.channels_last = target, channels_last
        self.copies: dict[Hashable, Node] = {}  # Those that `stored` made, which can serve as outputs too.
        self._arrays: dict[Hashable, Node] = {}

    def lower(self, node: Node, inputs: list[Node]) -> Mapped:
        op = node.op
        if node.size == 0:
            return zeros(node.shape, node)
        if op is STOP_GRADIENT:
            return inputs[0]
        if op.kind == "view":
            return self._view(node, inputs[0])
        if self._lacks_dtype(node, inputs):
            return self.on_host(node, inputs)
        if op in (SIGNBIT, COPYSIGN, BITCAST) and node.exact and is_float(inputs[-1].dtype):
            inputs = [*inputs[:-1], self._with_one_nan(inputs[-1])]
        if op is CONCAT and len(inputs) > (most := self.target.max_arguments // 2):
            halves = slice(most), slice(most, None)
            return self.inline(
                inputs, lambda *x: concat([concat(x[half], **node.attrs) for half in halves], **node.attrs)
            )
        if self.channels_last and (made := in_memory_order(self, node, inputs) or by_columns(self, node, inputs)):
            return made
        has_bytes = any(operand.dtype in BYTE_FLOATS for operand in inputs)
        rule = lowering_rule_of(op)
        if has_bytes and op.kind == "composite" and (rule or impls_of(op.name, family_of(self.target))):
            return self.inline(inputs, lambda *operands: _widened(node, operands))
        if rule is not None and (lowered := rule(self, node, *inputs)) is not None:
            return lowered
        if op.kind in ("composite", "opaque") and choose_impl(node, self.target) is not None:
            return self.call(node, inputs)
        if (decomposition := op.decomposition) is not None:
            if self._allows_fast_math(node):
                return self.inline(inputs, lambda *operands: _with_fast_math(decomposition(*operands, **node.attrs)))
            return self.inline(inputs, lambda *operands: decomposition(*operands, **node.attrs))
        if op.kind == "opaque" or (op.kind == "elementwise" and not has_kernel(op.name)):
            return self.on_host(node, inputs)
        return copy_node(node, inputs)

    def _allows_fast_math(self, node: Node) -> bool:
        gpu = self.target.gpu
        is_low_precision = node.op.allows_fast_math and node.inputs[0].dtype in HALF_FLOATS
        return is_low_precision and gpu is not None and gpu.has_tensor_cores and not node.exact

    def _with_one_nan(self, x: Node) -> Node:
        """Devices give a NaN different signs and payloads, which an op that reads bits would turn into numbers."""
        plain = self.inline([x], lambda x: WHERE(x.differs(x), math.nan, x))
        assert isinstance(plain, Node)
        return plain

    def _lacks_dtype(self, node: Node, inputs: list[Node]) -> bool:
        op = node.op
        computes = op.kind in ("elementwise", "reduce") and op not in (COPY, WHERE)
        computes = computes and all(x.size for x in inputs)  # With an empty operand there is nothing to work out.
        return computes and not self.target.has_float64 and any(x.dtype is float64 for x in (node, *inputs))

    def inline(self, inputs: Sequence[Node], define: Callable[..., Mapped]) -> Mapped:
        stand_ins = [placeholder(operand.type, operand.device) for operand in inputs]
        made = define(*stand_ins)
        actual = dict(zip(stand_ins, inputs, strict=True))
        body = ClosedGraph((), made if isinstance(made, tuple) else [made])
        outputs = rebuild(body, lambda node, operands: actual.get(node) or self.lower(node, operands)).outputs
        return tuple(outputs) if isinstance(made, tuple) else outputs[0]

    def _view(self, node: Node, x: Node) -> Node:
        if node.op is RESHAPE:
            return reshaped_in_memory_order(x, node.shape) if self.channels_last else reshaped(x, node.shape)
        base, layout = as_view(x)
        if node.op is PERMUTE:
            return viewed(base, layout.permuted(node.attrs["axes"]))
        if node.op is BROADCAST:
            return viewed(base, layout.broadcast(node.shape))
        assert node.op is SLICE
        return viewed(base, layout.sliced(**node.attrs))

    def call(self, node: Node, inputs: Sequence[Node]) -> Node:
        impl, operands = choose_impl(node, self.target), []
        assert impl is not None, f"{node.op} has no implementation for {self.target.kind}"
        for position, operand in enumerate(inputs):
            base, layout = as_view(operand)
            if not impl.reads_layout(node, position, layout):
                operand = COPY(operand)
            elif is_free(base):
                operand = viewed(COPY(base), layout)
            operands.append(operand)
        return copy_node(node, operands)

    def stored(self, x: Node, define: Callable[..., Node], *options: Hashable) -> Node:
        if (key := (_elements(x), x.shape, define, *options)) not in self._arrays:
            made = self.inline([x], lambda x: define(x, *options))
            assert isinstance(made, Node)
            base, layout = as_view(made)
            if not layout.is_whole(base.size) or is_free(base):
                made = reshaped(self.copies.setdefault(_elements(made), COPY(made)), made.shape)
            self._arrays[key] = made
        return self._arrays[key]

    def on_host(self, node: Node, inputs: Sequence[Node]) -> Node:
        return HOST(*map(_stored, inputs), op=node.op.name, attrs=tuple(node.attrs.items()), type=node.type)

    def simplified(self, graph: ClosedGraph) -> ClosedGraph:
        return simplify(graph)
