"""Holds a kernel's outputs against the reference and its bounds."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from parigrad.backends.base import Backend
from parigrad.bounds.bounded import Bounded, ErrorModel, are_same, in_float64
from parigrad.bounds.pieces import in_threads, pieces_of
from parigrad.core.dtypes import float64, is_float
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.specs import Call, Spec
from parigrad.library.target import CUBLAS
from parigrad.parity.reference.registered import find_reference


class Comparison(NamedTuple):
    error: float  # As a share of the largest value.
    share_of_bound: float
    undecided: float
    detail: str = ""

    @property
    def is_wrong(self) -> bool:
        return self.share_of_bound > 1


def model_of(backend: Backend) -> ErrorModel:
    target = backend.target
    dots = target.hardware.dots if isinstance(target.hardware, Processor) else "none"
    return ErrorModel("bounded", target.gpu, target.kind == "webgpu", CUBLAS in target.libraries, dots)


def comparable(spec: Spec, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """In the form that the reference gives."""
    if isinstance(spec, Call) and (reference := find_reference(spec.op)) is not None and reference.comparable:
        with np.errstate(all="ignore"):
            return reference.comparable(spec, *outputs)
    return list(outputs)


class _Extremes(NamedTuple):
    """Of a piece of an output."""

    share_of_bound: float
    worst: int  # The first element that has that share, if it is wrong.
    error: float
    scale: float
    wrong: int
    undecided: int


def _extremes(actual: np.ndarray, value: np.ndarray, radius: np.ndarray, piece: slice) -> _Extremes:
    actual, value, radius = in_float64(actual[piece]), value[piece], radius[piece]
    if is_float(actual.dtype):
        errors = np.abs(actual - value)
    else:  # Large integers that differ can be one float64.
        errors = np.maximum(np.abs(actual.astype(float64) - value), actual != value)
    scale, undecided = float(max(value.max(), -float(value.min()))), 0
    if not math.isfinite(errors.max() + radius.max()):
        is_undecided = radius == np.inf
        errors = np.where(are_same(actual, value) | is_undecided, 0, np.where(errors == errors, errors, np.inf))
        scale, undecided = float(np.abs(value[np.isfinite(value)]).max(initial=0)), int(is_undecided.sum())
    shares = errors / radius
    share = float(np.fmax.reduce(shares, initial=0))
    worst, wrong = (int(np.argmax(shares == share)), int((shares > 1).sum())) if share > 1 else (0, 0)
    return _Extremes(share, piece.start + worst, float(errors.max()), scale, wrong, undecided)


def compare(actual: np.ndarray, wanted: Bounded) -> Comparison:
    """Both are flat."""
    if not actual.size:
        return Comparison(0, 0, 0)
    value, radius = wanted.value, np.broadcast_to(wanted.slack, actual.shape)
    parts = list(in_threads(partial(_extremes, actual, value, radius), pieces_of(actual.size)))
    share, at, *_ = max(parts, key=lambda x: x.share_of_bound)
    error, scale = max(x.error for x in parts), max(x.scale for x in parts)
    found = Comparison(error / scale if scale else error, share, sum(x.undecided for x in parts) / actual.size)
    if not found.is_wrong:
        return found
    return found._replace(
        detail=f"{sum(x.wrong for x in parts):,} of {actual.size:,} elements are wrong. Element {at:,} is "
        f"{number_text(actual[at])}, where float64 gives {number_text(value[at])} "
        f"and rounding explains {radius[at]:.2g}."
    )


def number_text(value: np.generic) -> str:
    return f"{float(value.astype(float64)):.9g}" if is_float(value.dtype) else str(value)
