"""The table of references for kernels that have a template or a library call of their own."""

from collections.abc import Callable, Sequence

import numpy as np

from parigrad.bounds.bounded import Bounded, Model, in_float64, loaded, rounded
from parigrad.bounds.elementwise import apply
from parigrad.core.dtypes import is_float
from parigrad.graph.op import OPS
from parigrad.ir.specs import Call
from parigrad.parity.reference.fused import strided

Reference = Callable[..., Sequence[Bounded]]

# `reference(call, model, *operands)` gives the results. Operands have their shapes, and results any with that order.
CALLS: dict[str, Reference] = {}
# The op that each internal kernel is a part of.
PUBLIC_NAMES: dict[str, str] = {}
_HOST_UNITS = 8


def reference_of(*names: str, part_of: str | None = None) -> Callable[[Reference], Reference]:
    def register(reference: Reference) -> Reference:
        CALLS.update(dict.fromkeys(names, reference))
        PUBLIC_NAMES.update({name: part_of or name for name in names})
        return reference

    return register


def public_name(call: Call) -> str:
    return f"cum{call.attr('how')}" if call.op == "running" else PUBLIC_NAMES.get(call.op, call.op)


def by_registry(op: str, call: Call, operands: Sequence[Bounded]) -> list[np.ndarray]:
    reference = OPS[op].reference
    assert reference is not None
    results = reference(*(x.value for x in operands), **dict(call.attrs))
    return [np.asarray(x) for x in (results if isinstance(results, tuple) else [results])]


def host_results(call: Call, model: Model, *operands: Bounded) -> list[Bounded]:
    """A host step is the op's own reference, so this checks only the way there and back."""
    if OPS[call.op].kind == "elementwise" and not model.has_bounds:
        return [apply(call.op, operands, call.results[0].dtype, model, call.operands[-1].dtype, call.attr("word"))]
    values = np.asarray(OPS[call.op].on_host(*(x.value for x in operands), **dict(call.attrs)))
    dtype = call.results[0].dtype
    if not is_float(dtype):
        return [Bounded(values.astype(dtype))]
    return [rounded(Bounded(in_float64(values).astype(float)), dtype, model, _HOST_UNITS)]


def call_results(call: Call, inputs: Sequence[np.ndarray], model: Model, on_host: bool) -> list[Bounded]:
    """Flat, and before any epilogue."""
    if on_host:
        model = model._replace(flushes=False)
    operands = [loaded(strided(flat, x.layout), model) for flat, x in zip(inputs, call.operands, strict=False)]
    return [x.moved(np.ravel) for x in (host_results if on_host else CALLS[call.op])(call, model, *operands)]
