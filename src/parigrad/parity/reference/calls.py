"""Evaluates a call of an implementation: by its op's bounds.py, or else by the op's meaning and a fixed tolerance."""

from collections.abc import Sequence

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel, loaded, rounded, undecided_unless_finite, underflow, unit
from parigrad.core.devices import CPU
from parigrad.core.dtypes import DType, is_float, widened
from parigrad.core.errors import ArgumentError
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.graph.op import op_named
from parigrad.ir.specs import Call
from parigrad.ops.sources import placeholder
from parigrad.parity.reference.fused import strided
from parigrad.parity.reference.graphs import Interpreter
from parigrad.parity.reference.noise import finite_peak
from parigrad.parity.reference.registered import find_reference, host_results

# An op with no bounds.py may err by so many roundings of its result's largest element: in float32 or wider, where it
# is taken to work, and in a low-precision dtype, to which it may round what it multiplies.
_WIDE_UNITS, _LOW_PRECISION_UNITS = 64, 4


def call_results(call: Call, inputs: Sequence[np.ndarray], model: ErrorModel, on_host: bool) -> list[Bounded]:
    """Flat, and before any epilogue."""
    if on_host:
        model = model._replace(flushes=False)
    operands = [loaded(strided(flat, x.layout), model) for flat, x in zip(inputs, call.operands, strict=False)]
    reference = find_reference(call.op)
    evaluate = host_results if on_host else _by_meaning if reference is None else reference.evaluate
    return [x.moved(np.ravel) for x in evaluate(call, model, *operands)]


def _by_meaning(call: Call, model: ErrorModel, *operands: Bounded) -> list[Bounded]:
    op = op_named(call.op)
    if op is None or (op.reference is None and op.decomposition is None):
        raise ArgumentError(
            f"check: nothing says what the kernel of {call.op} should give. Give the op a reference or a "
            "decomposition, or register its bounds with reference_of."
        )
    inputs = [placeholder(ArrayType(x.shape, x.dtype), CPU) for x in call.operands]
    graph = ClosedGraph(inputs, op.all(*inputs, **{name: x for name, x in call.attrs if name != "in_place"}))
    interpreter = Interpreter(model._replace(mode="precise") if model.has_bounds else model)
    values = interpreter.run(graph, [x.value for x in operands])
    return [_with_tolerance(x, result.dtype, model) for x, result in zip(values, call.results, strict=True)]


def _with_tolerance(values: np.ndarray, dtype: DType, model: ErrorModel) -> Bounded:
    if not (model.has_bounds and is_float(dtype)):
        return Bounded(values)
    wide = widened(dtype)
    share = _WIDE_UNITS * unit(wide) + (0 if wide is dtype else _LOW_PRECISION_UNITS * unit(dtype))
    radius = np.full(values.shape, finite_peak(values) * share + _WIDE_UNITS * underflow(wide, model))
    return rounded(undecided_unless_finite(Bounded(values, radius), model), dtype, model)
