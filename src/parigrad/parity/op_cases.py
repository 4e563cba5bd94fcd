"""The op table: each sample of each op in each dtype, and how near to float64 its result must be."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.creation import asarray
from parigrad.backends import current_device
from parigrad.core.devices import Device
from parigrad.core.dtypes import COMPLEXES, DType, bfloat16, complex64, float32, is_complex, is_float, is_inexact
from parigrad.graph.op import OPS, Op
from parigrad.graph.samples import Sample
from parigrad.ops.complex_forms import takes_complex
from parigrad.ops.complex_functions import FUNCTIONS

# The largest error allowed, in units of the dtype's epsilon.
TOLERANCES = {
    "exact": 0,  # Correctly rounded, so equal to the rounded float64 result.
    "elementary": 2,  # Of each value: the promised 2 ULP.
    "complex": 8,  # Of each value's magnitude: a formula of several real functions, each good to 2 or 4 ULP.
    "accumulated": 16,  # Of the largest value: rounding grows like the root of a sum's length, here 20,011 at most.
}
# Low-precision floats accumulate in float32. Beside the last rounding, GPU attention rounds its weights.
LOW_PRECISION_ACCUMULATED = 1.5


def flushes_subnormals() -> bool:
    """WebGPU lets a driver treat float32 subnormals as zero, and NVIDIA's does."""
    return _flushes(current_device())


@functools.cache
def _flushes(device: Device) -> bool:
    return device.kind == "webgpu" and (asarray([1e-40], device=device) * 2).item() == 0


def is_subnormal(values: np.ndarray) -> np.ndarray:
    return (np.abs(values) < 2.0**-126) & (values != 0)


def forgive_flushing(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """`expected`, with a zero where such a driver gave one for a subnormal."""
    if actual.dtype == complex64 and flushes_subnormals():
        expected = np.array(expected, np.complex128)
        expected.real = forgive_flushing(actual.real, expected.real)
        expected.imag = forgive_flushing(actual.imag, expected.imag)
    if actual.dtype in (float32, bfloat16) and flushes_subnormals():
        return np.where(is_subnormal(expected) & (actual == 0), 0, expected)
    return expected


def in_double(values: np.ndarray) -> np.ndarray:
    return (
        values.astype(np.complex128 if is_complex(values.dtype) else np.float64) if is_inexact(values.dtype) else values
    )


class Case(NamedTuple):
    op: Op
    number: int
    dtype: DType

    @property
    def sample(self) -> Sample:
        return self.op.samples[self.number]

    @property
    def accuracy(self) -> str:
        formulas = {"multiply", "chain", "abs", "holomorphic", *FUNCTIONS} - {"power"}  # See `condition`.
        return "complex" if is_complex(self.dtype) and self.op.name in formulas else self.op.accuracy

    def __str__(self) -> str:
        return f"{self.op.name}-{self.number}-{self.dtype}"

    def inputs(self) -> list[np.ndarray]:
        inputs = self.sample.inputs(self.dtype)
        if self.dtype in (float32, bfloat16) and flushes_subnormals():
            return [np.where(is_subnormal(x), np.zeros_like(x), x) if is_float(x.dtype) else x for x in inputs]
        return inputs

    def apply(self, *arrays: Array, decomposition: bool = False) -> list[Array]:
        record: Any = self.op.decomposition if decomposition else self.op.all
        results = record(*(array._value for array in arrays), **self.sample.attrs)
        return [Array(node) for node in (results if isinstance(results, tuple) else (results,))]

    def reference(self, *arrays: np.ndarray) -> list[np.ndarray]:
        assert self.op.reference is not None
        given: Sequence[np.ndarray] = arrays if self.op.reference_needs_dtype else [in_double(x) for x in arrays]
        with np.errstate(all="ignore"):
            results = self.op.reference(*given, **self.sample.attrs)
        return [np.asarray(x) for x in (results if isinstance(results, tuple) else (results,))]

    def condition(self, *arrays: np.ndarray) -> np.ndarray | int:
        """How much the problem magnifies a rounding error, for each element.

        An error of one epsilon in `w * log(z)` is one of `abs(w * log(z))` epsilons in its exponential, `z ** w`.
        """
        if self.op.name != "power" or not is_complex(self.dtype):
            return 1
        z, w = map(in_double, arrays)
        return 1 + np.abs(w * np.log(z))

    def assert_right(self) -> list[Array]:
        """Runs on the default device, and gives the results."""
        inputs = self.inputs()
        results = self.apply(*map(asarray, inputs))
        for actual, expected in zip(results, self.reference(*inputs), strict=True):
            try:
                assert_matches(actual, expected, self.accuracy, condition=self.condition(*inputs))
            except AssertionError as error:
                raise AssertionError(_furthest(np.asarray(actual), expected)) from error
        return results


def _furthest(actual: np.ndarray, expected: np.ndarray) -> str:
    if actual.shape != expected.shape:
        return f"The shape is {actual.shape}, not {expected.shape}."
    with np.errstate(all="ignore"):
        found, wanted = (x.astype(np.complex128).ravel() for x in (actual, expected.astype(actual.dtype)))
        is_same = (actual == expected.astype(actual.dtype)).ravel() | (np.isnan(found) & np.isnan(wanted))
        worst = np.argmax(np.where(is_same, -1, np.nan_to_num(np.abs(found - wanted), nan=np.inf)))
    return f"Element {worst} of {actual.size} is {actual.flat[worst]!s}, and should be {expected.flat[worst]!s}."


def dtypes_of(op: Op) -> list[DType]:
    real = [dtype for dtype in op.dtypes if not is_complex(dtype)]
    return [*real, *COMPLEXES] if takes_complex(op) else real


def every_case() -> list[Case]:
    return [Case(op, n, dtype) for op in OPS.values() for n in range(len(op.samples)) for dtype in dtypes_of(op)]


def assert_matches(
    actual: Any, expected: np.ndarray, accuracy: str, precision: DType | None = None, condition: Any = 1
) -> None:
    """`precision` is the narrowest dtype on the way, if that is not the result's. `condition` scales the bound."""
    actual = np.asarray(actual)
    if actual.shape != expected.shape:
        raise AssertionError(f"the shape is {actual.shape}, not {expected.shape}")
    expected = forgive_flushing(actual, expected)
    with np.errstate(all="ignore"):
        rounded = expected.astype(actual.dtype)
    if accuracy == "exact" or not is_inexact(actual.dtype):
        np.testing.assert_array_equal(in_double(actual), in_double(rounded))
        return
    info = ml_dtypes.finfo(precision or actual.dtype)
    units = LOW_PRECISION_ACCUMULATED if accuracy == "accumulated" and info.bits < 32 else TOLERANCES[accuracy]
    rounded = in_double(rounded)
    expected = np.where(np.isfinite(rounded), expected, rounded)
    floor = float(info.smallest_normal)
    if accuracy == "accumulated":
        floor = max(1.0, np.abs(expected[np.isfinite(expected)]).max(initial=0))
    bound = units * float(info.eps)
    conditions = np.broadcast_to(condition, actual.shape)
    for factor in np.unique(condition):  # NumPy's assertion takes one tolerance at a time.
        chosen = conditions == factor if np.ndim(condition) else ...
        relative = bound * factor * (accuracy != "accumulated")
        np.testing.assert_allclose(in_double(actual)[chosen], expected[chosen], rtol=relative, atol=bound * floor)
