"""Disturbs a run in float64 wherever a right plan may differ from it, to learn how far that can move the results.

A plan adds in another order, rounds some constants, and is free in the sign of a zero or a NaN. Runs come in pairs
with opposite noise, so that whatever lies on the edge of a comparison falls to each side of it once.
"""

from collections.abc import Sequence

import numpy as np

from parigrad.core.dtypes import float32, float64, is_inexact, part_dtype
from parigrad.graph.op import Node
from parigrad.library.lowering import has_kernels
from parigrad.parity.reference.registered import straying_of

_FINE, _COARSE = 2.0**-38, 2.0**-22  # Far beyond float64's rounding in any order, and beyond float32's of a constant.
_READ_A_SIGN = "signbit", "copysign", "bitcast"
_PICK_A_ZERO = "max", "min", "cummax", "cummin"
_LARGEST_SAFE, _MAX_OCTAVES = 1e150, 1000  # Beyond these, even float64 overflows in some order.


def finite_peak(x: np.ndarray) -> float:
    size = np.abs(x)
    return float(size.max(initial=0, where=size < np.inf))


def has_own_kernels(node: Node) -> bool:
    """Whether the plan may compute it by other formulas than its reference, and not only in another order."""
    straying = straying_of(node.op.name)
    has_other_formulas = straying.is_normwise or (node.op.decomposition is not None and not straying.only_reorders)
    return has_other_formulas and has_kernels(node.op)


def _is_approximate(node: Node) -> bool:
    is_rounded = any(is_inexact(dtype) for _, dtype in node.results or [node.type])
    return is_rounded and (node.op.accuracy != "exact" or node.op.name.endswith("_backward"))


def _is_open(node: Node, operands: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> bool:
    """Whether the order of work decides where NaN and infinity arise, or how far they spread."""
    floats = [x for x in operands if x.dtype.kind in "fc"]
    if node.op.name in ("prod", "cumprod"):
        octaves = np.nan_to_num(np.abs(np.log2(np.abs(floats[0]))), posinf=0)
        return octaves.sum(node.attrs.get("axes", node.attrs.get("axis"))).max(initial=0) > _MAX_OCTAVES
    is_inlined = node.op.decomposition is not None and not has_kernels(node.op)  # Its own ops are asked in turn.
    if node.op.kind != "elementwise" and not is_inlined and any(finite_peak(x) > _LARGEST_SAFE for x in floats):
        return True
    if not has_own_kernels(node) and (node.op.kind != "opaque" or has_kernels(node.op)):
        return False
    return not all(np.isfinite(x).all() for x in results) or not all((x.real < np.inf).all() for x in floats)


class Noise:
    """For two runs: the second follows `reverse`."""

    def __init__(self, seed: int, shakes_constants: bool = False) -> None:
        """A fused op has its own constants in place of the written ones, which were rounded to float32."""
        self._seed, self._sign, self._shakes_constants = seed, 1.0, shakes_constants
        self._random = np.random.default_rng(seed)
        self._orders: list[np.ndarray] = []  # For each test of equality in the first run, where the left side was less.

    def reverse(self) -> None:
        self._sign, self._random = -1.0, np.random.default_rng(self._seed)
        self._orders.reverse()

    def _drawn(self, x: np.ndarray) -> np.ndarray:
        """One part is common to all elements, as a constant's error is."""

        def part() -> np.ndarray:
            return (self._random.random(x.shape) * 2 + (self._random.choice((-3, 1)))) * (self._sign / 2)

        return part() + 1j * part() if x.dtype.kind == "c" else part()

    def _shaken(self, node: Node, x: np.ndarray) -> np.ndarray:
        if x.dtype.kind not in "fc":
            return x
        is_coarse = has_own_kernels(node) or (node.op.kind == "opaque" and not has_kernels(node.op))
        is_coarse &= all(part_dtype(dtype) is not float64 for _, dtype in node.results or [node.type])
        drawn = self._drawn(x) * (_COARSE if is_coarse else _FINE)
        return np.where(np.isfinite(x), x + drawn * (finite_peak(x) if straying_of(node.op.name).is_normwise else x), x)

    def before(self, node: Node, operands: list[np.ndarray]) -> list[np.ndarray]:
        if node.op.name in _READ_A_SIGN and (x := operands[-1]).dtype.kind == "f":
            return [*operands[:-1], np.where(x != x, np.copysign(np.nan, self._sign), x)]
        if not _is_approximate(node) or node.op.kind == "elementwise":
            return operands
        # Attention's mask is a broadcast, which would be vast with noise in each element.
        return [x if x.ndim == 4 and 0 in x.strides else self._shaken(node, x) for x in operands]

    def after(self, node: Node, operands: list[np.ndarray], results: list[np.ndarray]) -> list[np.ndarray]:
        name, results = node.op.name, [np.asarray(x) for x in results]
        if self._shakes_constants and name == "constant" and node.dtype is float32:
            return [x * (1 + self._drawn(x) * _COARSE) if np.isfinite(x) and x % 1 else x for x in results]
        if name in ("equal", "not_equal") and operands[0].dtype.kind == "f":
            if self._sign > 0:
                self._orders.append(operands[0] < operands[1])
                return results
            return [np.where(self._orders.pop() != (operands[0] < operands[1]), name == "equal", results[0])]
        if _is_approximate(node):
            results = [self._shaken(node, x) for x in results]
            if _is_open(node, operands, results):
                return [
                    np.full_like(x, np.nan if self._sign > 0 else 1) if x.dtype.kind in "fc" else x for x in results
                ]
        if node.op.kind != "elementwise" and (_is_approximate(node) or name in _PICK_A_ZERO):
            return [np.where(x == 0, 0.0 * self._sign, x) if x.dtype.kind == "f" else x for x in results]
        return results
