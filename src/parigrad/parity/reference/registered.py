"""Finds what an op's folder has registered about its kernels, and runs host steps."""

import numpy as np

from parigrad import library
from parigrad.bounds.bounded import Bounded, ErrorModel, in_float64, rounded
from parigrad.bounds.elementwise import apply
from parigrad.bounds.references import REFERENCES, STRAYING, Reference, Straying
from parigrad.core.dtypes import is_float
from parigrad.graph.op import OPS
from parigrad.ir.specs import Call

_HOST_UNITS = 8


def find_reference(op: str) -> Reference | None:
    library.load("bounds")
    return REFERENCES.get(op)


def straying_of(op: str) -> Straying:
    library.load("bounds")
    return STRAYING.get(op, Straying())


def public_name(call: Call) -> str:
    """That of the op of which the kernel is a part."""
    part_of = None if (reference := find_reference(call.op)) is None else reference.part_of
    return part_of(call) if callable(part_of) else part_of or call.op


def host_results(call: Call, model: ErrorModel, *operands: Bounded) -> list[Bounded]:
    """A host step is the op's own reference, so this checks only the way there and back."""
    if OPS[call.op].kind == "elementwise" and not model.has_bounds:
        return [apply(call.op, operands, call.results[0].dtype, model, call.operands[-1].dtype, call.attr("word"))]
    values = np.asarray(OPS[call.op].on_host(*(x.value for x in operands), **dict(call.attrs)))
    dtype = call.results[0].dtype
    if not is_float(dtype):
        return [Bounded(values.astype(dtype))]
    return [rounded(Bounded(in_float64(values).astype(float)), dtype, model, _HOST_UNITS)]
