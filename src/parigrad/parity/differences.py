"""Holds what a plan computes against the graph that the user recorded, both in float64, on the same inputs."""

import math
from typing import NamedTuple

import numpy as np

from parigrad.bounds.bounded import ErrorModel, are_same
from parigrad.compiler.pipeline import Draft
from parigrad.core.dtypes import LOW_PRECISION_FLOATS, float64, is_inexact, part_dtype
from parigrad.graph.op import Node
from parigrad.ops.casts import CAST
from parigrad.parity.comparison import number_text
from parigrad.parity.interpreting import Interpreted, run_draft
from parigrad.parity.reference.graphs import Arrays, with_bodies
from parigrad.parity.reference.noise import Noise, has_own_kernels

_SAME = 2.0**-34  # Of an element, or of a typical one. So small a difference needs no explanation.
_TIMES_THE_SPREAD = 16
_JUMP = 2.0**-12  # Of an element. Noise that moves it less has flipped no comparison or rounding.
_SAMPLE = 4096


class Difference(NamedTuple):
    output: int | None  # `None` if they differ on whether an index is out of range.
    detail: str


def models_for(recorded: Draft) -> list[ErrorModel]:
    """Without any rounding, a long program still agrees to many digits. But only a run that rounds shows a cast that
    is lost or added, so a second one does, unless kernels have the say in where low-precision floats are rounded.
    """

    def is_low_precision(node: Node) -> bool:
        return any(x.dtype in LOW_PRECISION_FLOATS for x in (*node.inputs, *(node.results or [node])))

    def loses_digits(node: Node) -> bool:
        return node.op is CAST and is_inexact(node.dtype) and part_dtype(node.inputs[0].dtype) is float64

    nodes = with_bodies(recorded.graph)
    narrow = [*filter(is_low_precision, nodes)]
    is_rounded = (narrow or any(map(loses_digits, nodes))) and not any(map(has_own_kernels, narrow))
    return [ErrorModel("precise"), ErrorModel("low_precision")] if is_rounded else [ErrorModel("precise")]


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integers are the same, or infinitely far apart."""
    if a.dtype.kind != "f":
        return np.where(a == b, 0, np.inf)
    distance = np.abs(a - b)
    return distance if np.isfinite(distance).all() else np.where(are_same(a, b), 0, np.fmin(distance, np.inf))


def _size(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.abs(values), copy=False, posinf=0) if values.dtype.kind == "f" else np.zeros(values.shape)


def _negligible(size: np.ndarray) -> np.ndarray:
    """For elements that differ at all. A typical one counts only up to 1, since it may be a mask's huge filler."""
    sample = size[:: math.ceil(size.size / _SAMPLE) | 1]
    return (size + (min(float(np.median(sample[sample > 0])), 1) if sample.any() else 0)) * _SAME


class Expectation:
    """The recorded graph's results. How far rounding can move them is found only if some result needs that."""

    def __init__(
        self, recorded: Draft, inputs: Arrays, model: ErrorModel, max_pairs: int, shakes_constants: bool = False
    ) -> None:
        self._shakes_constants = shakes_constants
        self._recorded, self._inputs, self._model, self._pairs_left = recorded, inputs, model, max_pairs
        self._wanted = run_draft(recorded, (), inputs, model)
        self._spreads: list[np.ndarray] = []

    def difference(self, found: Interpreted) -> Difference | None:
        """The first that rounding does not explain."""
        while (difference := self._first(found)) is not None and self._pairs_left:
            self._add_noisy_runs()
        return difference

    def _first(self, found: Interpreted) -> Difference | None:
        has_bad_index = self._wanted.has_bad_index
        if has_bad_index is None or (has_bad_index and found.has_bad_index is None):
            return None
        if has_bad_index != found.has_bad_index:
            return Difference(None, "a bad index goes unreported" if has_bad_index else "a valid index is refused")
        # An error has no results.
        for number in self._recorded.updates if has_bad_index else range(len(found.outputs)):
            if detail := self._unexplained(number, found.outputs[number]):
                return Difference(number, detail)
        return None

    def _add_noisy_runs(self) -> None:
        self._pairs_left -= 1
        noise, wanted = Noise(self._pairs_left, self._shakes_constants), self._wanted.outputs
        self._spreads = self._spreads or [np.zeros(x.shape) for x in wanted]
        for _ in range(2):
            noisy = run_draft(self._recorded, (), self._inputs, self._model, noise)
            noise.reverse()
            if noisy.has_bad_index != self._wanted.has_bad_index:
                self._wanted = self._wanted._replace(has_bad_index=None)
            for spread, x, y in zip(self._spreads, wanted, noisy.outputs, strict=True):
                np.maximum(spread, _distance(x, y), out=spread)
                if x.dtype.kind == "f":  # What a little noise wipes out lies at a pole, and could be anything.
                    spread[np.abs(y) < np.abs(x) / 2] = np.inf

    def _unexplained(self, number: int, actual: np.ndarray) -> str | None:
        wanted = self._wanted.outputs[number]
        distance = _distance(wanted, actual)
        allowed = self._spreads[number] * _TIMES_THE_SPREAD if self._spreads else np.zeros(wanted.size)
        (wrong,) = np.nonzero(distance)
        wrong = wrong[distance[wrong] > allowed[wrong] + _negligible(_size(wanted[wrong]))]
        if not wrong.size:
            return None
        # Among many ties, a few escape the noise by chance. So more must differ by some amount than jump so far in it.
        if self._spreads:
            jumps = np.where(allowed > _size(wanted) * _JUMP, allowed, 0)
            if not (np.sort(distance[wrong]) > np.sort(jumps)[-wrong.size :]).any():
                return None
        at = wrong[np.argmax(distance[wrong])]
        return (
            f"{wrong.size:,} of {wanted.size:,} elements differ, and element {at:,} is {number_text(actual[at])} "
            f"where the program as written gives {number_text(wanted[at])}"
        )
