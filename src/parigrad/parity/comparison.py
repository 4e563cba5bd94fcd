"""Holds a kernel's outputs against the reference and its bounds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parigrad.backends.base import Backend
from parigrad.core.dtypes import float64, is_float
from parigrad.kernels.specs import Call, Spec
from parigrad.parity.reference.attention import evenly_shared
from parigrad.parity.reference.bounded import Bounded, Model, are_same, in_float64


class Comparison(NamedTuple):
    error: float  # As a share of the largest value.
    share_of_bound: float
    undecided: float
    detail: str = ""

    @property
    def is_wrong(self) -> bool:
        return self.share_of_bound > 1


def model_of(backend: Backend) -> Model:
    kind = backend.device.kind
    return Model("bounded", backend.target.gpu, flushes=kind == "webgpu", has_library=kind == "cuda")


def comparable(spec: Spec, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """In the form that the reference gives."""
    values = [in_float64(x) for x in outputs]
    if isinstance(spec, Call) and spec.op == "attention_decoding" and spec.attr("parts") > 1:
        with np.errstate(all="ignore"):
            return evenly_shared(spec, *values)
    return values


def compare(actual: np.ndarray, wanted: Bounded) -> Comparison:
    if not actual.size:
        return Comparison(0, 0, 0)
    value, radius = wanted.value, np.broadcast_to(wanted.slack, actual.shape)
    with np.errstate(all="ignore"):
        if is_float(actual.dtype):
            errors = np.abs(actual - value)
        else:  # Large integers that differ can be one float64.
            errors = np.maximum(np.abs(actual.astype(float64) - value), actual != value)
        scale, undecided = float(max(value.max(), -float(value.min()))), 0.0
        if not math.isfinite(errors.max() + wanted.slack.max()):
            is_undecided = radius == np.inf
            errors = np.where(are_same(actual, value) | is_undecided, 0, np.where(errors == errors, errors, np.inf))
            scale, undecided = float(np.abs(value[np.isfinite(value)]).max(initial=0)), float(is_undecided.mean())
        shares = errors / radius
        worst, error = float(np.fmax.reduce(shares, initial=0)), float(errors.max())
    found = Comparison(error / scale if scale else error, worst, undecided)
    if not found.is_wrong:
        return found
    at = int(np.argmax(shares == worst))
    return found._replace(
        detail=f"{np.count_nonzero(shares > 1):,} of {actual.size:,} elements are wrong. Element {at:,} is "
        f"{_number(actual[at])}, where float64 gives {_number(value[at])} and rounding explains {radius[at]:.2g}."
    )


def _number(value: np.generic) -> str:
    return f"{value:.9g}" if is_float(value.dtype) else str(value)
