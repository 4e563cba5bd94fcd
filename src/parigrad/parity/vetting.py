"""Runs the op table on a device, to vet its driver."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.control import default_device, stats
from parigrad.arrays.creation import asarray
from parigrad.core.devices import Device
from parigrad.core.dtypes import LOW_PRECISION_FLOATS, bfloat16, float16, float32, int32, int64, is_float
from parigrad.graph.op import OPS, Op
from parigrad.graph.samples import Draw, Sample
from parigrad.ops.casts import CAST
from parigrad.parity.check import check
from parigrad.parity.findings import BUGS
from parigrad.parity.op_cases import Case, every_case
from parigrad.parity.report import Report

_LARGE = 1000  # Elements, from which threads must work together.
# The quick table's dtypes beyond each op's first: those for which a device has other instructions or templates.
_OTHER_DTYPES = {
    "multiply": (bfloat16, float16, int32, int64),
    "floor_divide": (int64,),
    "sum": (bfloat16, int64),
    "matmul": (bfloat16, float16),
    "attention": (bfloat16,),
}


class Failure(NamedTuple):
    case: Case
    device: Device
    reason: str
    in_gradient: bool
    has_crashed: bool


class OpVerdict(NamedTuple):
    """Of one op on one device."""

    failures: list[Failure]
    used_host: bool


class _AllSamples(Case):
    """An elementwise op's ordinary values and edge values end to end, which one kernel then serves."""

    @property
    def sample(self) -> Sample:
        samples = self.op.samples

        def draw(n: int) -> Draw:
            return lambda _, dtype: np.concatenate([np.broadcast_arrays(*x.inputs(dtype))[n].ravel() for x in samples])

        return Sample(tuple(map(draw, range(len(samples[0].draws)))), samples[0].attrs, smooth=False)


def cases_by_op(full: bool) -> dict[str, list[Case]]:
    groups = {name: list(cases) for name, cases in itertools.groupby(every_case(), lambda case: case.op.name)}
    return groups if full else {name: _quick(cases[0].op) for name, cases in groups.items()}


def _quick(op: Op) -> list[Case]:
    """Nearly all of the time goes to compiling, so these are the few cases that need kernels of different kinds."""
    main = op.dtypes[0]
    if op is CAST:
        numbers = {sample.attrs["dtype"]: number for number, sample in enumerate(op.samples)}
        return [Case(op, numbers[dtype], float32) for dtype in (*LOW_PRECISION_FLOATS, int32, int64)]
    others = _OTHER_DTYPES.get(op.name, ())
    if op.kind == "elementwise" and all(sample.attrs == op.samples[0].attrs for sample in op.samples):
        return [_AllSamples(op, 0, dtype) for dtype in (main, *others)]
    sizes = [sum(x.size for x in sample.inputs(main)) for sample in op.samples]
    chosen = sorted({0, sizes.index(max(sizes)) if max(sizes) >= _LARGE else 0})
    return [Case(op, n, main) for n in chosen] + [Case(op, 0, dtype) for dtype in others]


def _has_gradient_kernels(case: Case, full: bool) -> bool:
    """Backward ops have no samples, so they are reached through their forward ones."""
    is_tuned = case.op.vjp is not None and case.op.kind == "composite" and case.sample.smooth
    if full:
        return is_tuned and case.dtype in (float32, bfloat16)
    return is_tuned and case.number == 0 and case.dtype is float32 and f"{case.op.name}_backward" in OPS


def vet(cases: Sequence[Case], device: Device, full: bool) -> OpVerdict:
    before = stats(device).host_fallbacks
    failures = [failure for case in cases if (failure := _failure(case, device, full)) is not None]
    return OpVerdict(failures, stats(device).host_fallbacks > before)


def _failure(case: Case, device: Device, full: bool) -> Failure | None:
    in_gradient = has_crashed = False
    try:
        with default_device(device):
            results = case.assert_right()
        in_gradient = _has_gradient_kernels(case, full) and is_float(results[0].dtype)
        if not in_gradient or (fault := checked(case, device, grad=True).first_fault) is None:
            return None
        reason = f"{fault.op}: {fault.detail}"
    except AssertionError as error:
        reason = str(error)
    except Exception as error:  # Drivers fail in ways of their own, and one op's failure must not hide the rest.
        reason, has_crashed = f"{type(error).__name__}: {error}", True
    return Failure(case, device, " ".join(reason.split()), in_gradient, has_crashed)


def checked(case: Case, device: Device, grad: bool) -> Report:
    """With bugs alone for faults, since samples overflow and cancel on purpose."""
    with default_device(device):
        inputs = [asarray(values) for values in case.inputs()]

        def weighted(*arrays: Array) -> Array:
            result = case.apply(*arrays)[0]
            return (result * asarray(np.random.default_rng(1).uniform(-1, 1, result.shape), result.dtype)).sum()

        report = check(weighted if grad else case.apply, *inputs, device=device, grad=grad)
    return Report(report.device, report.kernels, [fault for fault in report.faults if fault.kind in BUGS])
