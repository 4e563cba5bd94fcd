"""The one cost model: the arithmetic that a kernel does and the bytes that it moves, as functions of its spec.

The profiler reports them, and the runtime estimates times from them. Each op's cost.py registers its own counts.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from parigrad import library
from parigrad.core.dtypes import LOW_PRECISION_FLOATS
from parigrad.ir.layout import Layout
from parigrad.ir.specs import REDUCTIONS, Call, Fused, Spec


class Cost(NamedTuple):
    """Of one run of a kernel, on one set of arguments."""

    flops: int = 0  # A multiply-add is two. Kernels that only map, reduce or move have none.
    suits_tensor_cores: bool = False  # Whether they are of low-precision floats or tf32, in matrix products.
    elementwise_ops: int = 0  # A fused kernel's terms, each once for each of its elements.


class Traffic(NamedTuple):
    """Bytes. Each element counts once, however often the kernel comes back to it."""

    reads: tuple[int, ...]  # For each input.
    written: int


CostRule: TypeAlias = Callable[[Call], Cost]
TrafficRule: TypeAlias = Callable[[Call, Traffic], Traffic]  # From that of a kernel that touches all of its arrays.

_COSTS: dict[str, CostRule] = {}
_TRAFFIC: dict[str, TrafficRule] = {}


def cost_rule(*names: str) -> Callable[[CostRule], None]:
    return lambda rule: _COSTS.update(dict.fromkeys(names, rule))


def traffic_rule(*names: str) -> Callable[[TrafficRule], None]:
    return lambda rule: _TRAFFIC.update(dict.fromkeys(names, rule))


def cost_of(spec: Spec) -> Cost:
    if isinstance(spec, Fused):
        return Cost(elementwise_ops=sum(term.size for term in spec.terms))
    library.load("cost")
    return _COSTS[spec.op](spec) if spec.op in _COSTS else Cost()


def products_cost(call: Call, multiply_adds: int) -> Cost:
    """Of matrix products in the dtype of the call's first operand."""
    return Cost(2 * multiply_adds, call.operands[0].dtype in LOW_PRECISION_FLOATS or bool(call.attr("tf32")))


def gemm_cost(call: Call) -> Cost:
    """Where each result is a sum of products along the last axis of the first operand."""
    return products_cost(call, math.prod(call.results[0].shape) * call.operands[0].shape[-1])


def traffic_of(spec: Spec) -> Traffic:
    if isinstance(spec, Fused):
        return Traffic(
            _loaded_bytes(spec), sum(spec.terms[n].size * spec.terms[n].dtype.itemsize for n in spec.outputs)
        )
    library.load("cost")
    after = traffic_of(spec.epilogue) if spec.epilogue else Traffic((), sum(x.nbytes for x in spec.results))
    operands = (_distinct(layout) * dtype.itemsize for layout, dtype in spec.operands)
    whole = after._replace(reads=(*operands, *after.reads))
    return _TRAFFIC[spec.op](spec, whole) if spec.op in _TRAFFIC else whole


def _distinct(layout: Layout) -> int:
    return math.prod(extent for extent, stride in zip(layout.shape, layout.strides, strict=True) if stride)


def _loaded_bytes(fused: Fused) -> tuple[int, ...]:
    """For each input. A slice or a gather needs only a part of what lies beneath it."""
    needed = [0] * len(fused.terms)
    for number in fused.outputs:
        needed[number] = fused.terms[number].size
    for number, term in reversed(list(enumerate(fused.terms))):
        count = min(needed[number], _distinct(term.attr)) if term.op == "view" else needed[number]
        for arg in term.args:
            size = fused.terms[arg].size
            needed[arg] = size if term.op in (*REDUCTIONS, "partial_column_sum") else min(size, needed[arg] + count)
    return tuple(
        (count if term.op == "load" else 1) * term.dtype.itemsize
        for term, count in zip(fused.terms, needed, strict=True)
        if term.op in ("load", "element")
    )
