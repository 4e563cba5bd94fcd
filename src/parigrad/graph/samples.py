"""Seeded sample inputs, which drive the table of tests that every op passes on every device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from parigrad.core.dtypes import DType, bool_, int64, is_complex, is_float, limits
from parigrad.core.shapes import Shape

Draw: TypeAlias = Callable[["np.random.Generator", DType], np.ndarray]  # Quoted, as NumPy imports it on first use.


@dataclass(frozen=True)
class Sample:
    """One call of an op. Each draw makes an input for the dtype under test."""

    draws: tuple[Draw, ...]
    attrs: dict[str, Any]
    smooth: bool  # Whether finite differences make sense here.

    def inputs(self, dtype: DType) -> list[np.ndarray]:
        return [np.asarray(draw(np.random.default_rng([7, n]), dtype)) for n, draw in enumerate(self.draws)]


def sample(*draws: Draw, smooth: bool = True, **attrs: Any) -> Sample:
    return Sample(draws, attrs, smooth)


def values(*shape: int, low: float = -2.0, high: float = 2.0, dtype: DType | None = None) -> Draw:
    """Floats between `low` and `high`; integers over their whole range."""

    def draw(generator: np.random.Generator, tested: DType) -> np.ndarray:
        chosen = tested if dtype is None else dtype
        if is_complex(chosen):
            return np.asarray(generator.uniform(low, high, shape) + 1j * generator.uniform(-2, 2, shape), chosen)
        if is_float(chosen):
            return np.asarray(generator.uniform(low, high, shape)).astype(chosen)
        least, most = limits(chosen)
        return np.asarray(generator.integers(int(least), int(most), shape, dtype=chosen, endpoint=True))

    return draw


def positive(*shape: int) -> Draw:
    return values(*shape, low=0.25, high=4.0)


def booleans(*shape: int) -> Draw:
    return values(*shape, dtype=bool_)


def integers(shape: Shape, low: int, high: int, dtype: DType | None = int64) -> Draw:
    return lambda generator, tested: generator.integers(low, high, shape).astype(tested if dtype is None else dtype)


def edges(dtype: DType) -> np.ndarray:
    """The values on which arithmetic most often goes wrong."""
    chosen: Sequence[Any]
    if is_complex(dtype):  # Infinite parts have tests of their own, since NumPy's results for them vary.
        return np.array([1, -1, 1j, -2.5j, 0.5 - 7j, 1e-9 + 20j, -30 - 1e-5j], dtype)
    if is_float(dtype):
        chosen = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -7.0, 60.0, -100.0, 1e-40, 3e9, -3e38, np.inf, -np.inf, np.nan]
        with np.errstate(over="ignore"):
            return np.array(chosen).astype(dtype)
    least, most = limits(dtype)
    chosen = [least, most, 0, 1, 2, 7, *([-1, -2, -7] if least else [])]
    return np.array(chosen, dtype)


def edge_values(_: np.random.Generator, dtype: DType) -> np.ndarray:
    return edges(dtype)


def edge_pairs(side: int) -> Draw:
    """One side of every pair of edge values."""
    return lambda _, dtype: np.ascontiguousarray(np.meshgrid(edges(dtype), edges(dtype))[side])
