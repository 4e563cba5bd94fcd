"""Rewrites a graph to have no complex dtype, since kernels know none.

Inputs and outputs become real arrays with a last axis of 2. Between them a complex value stays in the form in which it
arose, `from_pairs` or `complex_of`, so that a chain of arithmetic never interleaves its parts.
"""

from collections.abc import Callable, Sequence
from typing import Any

from parigrad.compiler.passes.simplify import simplify
from parigrad.core.dtypes import DType, bool_, is_complex, part_dtype
from parigrad.core.errors import DTypeError
from parigrad.graph.closed import ClosedGraph, Mapped, copy_node, rebuild
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, constant
from parigrad.library.lowering import has_kernels
from parigrad.ops.casts import CAST
from parigrad.ops.complex import COMPLEX_OF, FROM_PAIRS, IMAG, ON_PAIRS, PAIRS, REAL, stored_type
from parigrad.ops.custom import BARRIER
from parigrad.ops.elementwise import COPY, STOP_GRADIENT, WHERE
from parigrad.ops.indexing import SCATTER, TAKE
from parigrad.ops.sources import CONSTANT, constant_value, placeholder
from parigrad.ops.views import BROADCAST, CONCAT, PERMUTE, RESHAPE, SLICE

_MOVES = (RESHAPE, BROADCAST, PERMUTE, SLICE, CONCAT, TAKE, SCATTER, WHERE, COPY, STOP_GRADIENT, BARRIER)


def without_complex(graph: ClosedGraph) -> ClosedGraph:
    if not any(_makes_complex(node) for node in graph.nodes()):
        return graph
    inputs = [placeholder(ArrayType(*stored_type(*x.type)), x.device) for x in graph.inputs]
    given = {
        old: FROM_PAIRS(new) if is_complex(old.dtype) else new for old, new in zip(graph.inputs, inputs, strict=True)
    }
    return simplify(ClosedGraph(inputs, [_stored(node) for node in _rewritten(graph.outputs, given)]))


def _makes_complex(node: Node) -> bool:
    return is_complex(node.dtype) or any(is_complex(result.dtype) for result in node.results)


def _rewritten(outputs: Sequence[Node], given: dict[Node, Node]) -> list[Node]:
    return list(
        rebuild(ClosedGraph((), outputs), lambda node, inputs: given.get(node) or _rewrite(node, inputs)).outputs
    )


def _part(z: Node, number: int) -> Node:
    return z.inputs[number] if z.op is COMPLEX_OF else z.inputs[0].slice(-1, number, 1).reshape(z.shape)


def _stored(x: Node) -> Node:
    if x.op is COMPLEX_OF:
        return CONCAT(*[part.reshape((*x.shape, 1)) for part in x.inputs], axis=x.ndim)
    return x.inputs[0] if x.op is FROM_PAIRS else x


def _rewrite(node: Node, inputs: list[Node]) -> Mapped:
    op = node.op
    if op is COMPLEX_OF or op is FROM_PAIRS or not any(map(_makes_complex, (node, *node.inputs))):
        return copy_node(node, inputs)
    if op is REAL or op is IMAG:
        return _part(inputs[0], int(op is IMAG))
    if op is PAIRS:
        return _stored(inputs[0])
    if op is CONSTANT:
        value = complex(constant_value(node))
        return COMPLEX_OF(*[constant(x, part_dtype(node.dtype), node.device) for x in (value.real, value.imag)])
    if op is CAST:
        return _cast(inputs[0], node.dtype)
    if op in _MOVES:
        return _move(node, inputs)
    if op.decomposition is not None:
        return _inline(op.decomposition, inputs, node.attrs)
    if op.reference is None or has_kernels(op):
        raise DTypeError(f"{op.name}: complex numbers are not supported. Apply it to pg.real(x) and pg.imag(x).")
    return _on_host(node, inputs)


def _cast(x: Node, dtype: DType) -> Node:
    re, im = (_part(x, 0), _part(x, 1)) if is_complex(x.dtype) else (x, x.filled(0))
    if is_complex(dtype):
        return COMPLEX_OF(re.astype(part_dtype(dtype)), im.astype(part_dtype(dtype)))
    return re.astype(bool_) | im.astype(bool_) if dtype is bool_ else re.astype(dtype)


def _move(node: Node, inputs: list[Node]) -> Node:
    """An op that only picks and places elements, on whole pairs if it can."""
    op, attrs = node.op, node.attrs
    if op is WHERE or (op is not SCATTER and any(x.op is COMPLEX_OF for x in inputs)):
        return COMPLEX_OF(*[op(*[_part(x, n) if is_complex(x.dtype) else x for x in inputs], **attrs) for n in (0, 1)])
    if op is PERMUTE:
        attrs = {"axes": (*attrs["axes"], node.ndim)}
    elif op is RESHAPE or op is BROADCAST:
        attrs = {"shape": (*node.shape, 2)}
    return FROM_PAIRS(op(*[_stored(x) if is_complex(x.dtype) else x for x in inputs], **attrs))


def _inline(decomposition: Callable[..., Mapped], inputs: list[Node], attrs: dict[str, Any]) -> Mapped:
    stand_ins = [placeholder(x.type, x.device) for x in inputs]
    made = decomposition(*stand_ins, **attrs)
    outputs = _rewritten(made if isinstance(made, tuple) else [made], dict(zip(stand_ins, inputs, strict=True)))
    return tuple(outputs) if isinstance(made, tuple) else outputs[0]


def _on_host(node: Node, inputs: list[Node]) -> Mapped:
    joined, types = tuple(n for n, x in enumerate(inputs) if is_complex(x.dtype)), node.results or (node.type,)
    stored = ON_PAIRS.all(
        *map(_stored, inputs), op=node.op.name, attrs=tuple(node.attrs.items()), joined=joined, types=types
    )
    made = [FROM_PAIRS(x) if is_complex(wanted.dtype) else x for x, wanted in zip(stored, types, strict=True)]
    return tuple(made) if node.results else made[0]
