"""Resizing along one axis: a weighted sum of a few elements, by a table from the host."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.host_tables import host_table
from parigrad.arrays.indexing import take
from parigrad.core.dtypes import DType
from parigrad.ops.grid_sample import cubic_weights

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"
]
_TIE = 1e-6  # ONNX Runtime takes a place this near the middle of two elements for a tie.
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class AxisResizer(NamedTuple):
    """Its methods take the old and the new extent. Without a `scale`, that is their ratio."""

    mode: str
    coordinates: str
    rounding: str
    cubic_a: float
    excludes_outside: bool
    scale: float | None
    region: tuple[float, float]
    stretch: float  # Antialiasing widens the filter by this much.
    dtype: DType

    @property
    def taps(self) -> int:
        return 1 if self.mode == "nearest" else 2 * math.ceil((1 if self.mode == "linear" else 2) * self.stretch)

    def centers(self, old: int, new: int) -> np.ndarray:
        """The nearest is found in float32, as runtimes do. There 2 / 0.4 is 5, though the stored scale is over 0.4."""
        real: Any = np.float32 if self.mode == "nearest" else np.float64
        places, scale = np.arange(new, dtype=real), real(self.scale or new / old)
        match self.coordinates:
            case "asymmetric":
                return places / scale
            case "align_corners":
                return places * (old - 1) / max(new - 1, 1)
            case "tf_crop_and_resize":
                start, end = self.region
                return (start + (end - start) * (places / (new - 1) if new != 1 else places + 0.5)) * (old - 1)
            case "pytorch_half_pixel" if new == 1:
                return places
        shift = old / 2 * (1 - new / (scale * old)) if self.coordinates == "half_pixel_symmetric" else 0
        return shift + (places + 0.5) / scale - 0.5

    def _neighbours(self, old: int, new: int) -> np.ndarray:
        centers = self.centers(old, new).astype(np.float64)[:, None]
        if self.mode == "nearest":
            return _ROUNDINGS[self.rounding](centers)
        return np.floor(centers) + np.arange(1 - self.taps // 2, 1 + self.taps // 2)

    def places(self, old: int, new: int) -> np.ndarray:
        return self._neighbours(old, new).clip(0, old - 1).astype(np.int32)

    def weights(self, old: int, new: int) -> np.ndarray:
        places = self._neighbours(old, new)
        gap = np.abs(places - self.centers(old, new)[:, None]) / self.stretch
        if self.mode == "linear":
            weights = np.maximum(1 - gap, 0)
        else:
            near, far = cubic_weights(gap, self.cubic_a)
            weights = np.where(gap <= 1, near, np.where(gap < 2, far, 0))
        if self.excludes_outside:
            weights = np.where((places < 0) | (places >= old), 0, weights)
        totals = weights.sum(1, keepdims=True)
        return (weights / np.where(totals == 0, 1, totals)).astype(self.dtype)

    def inside(self, old: int, new: int) -> np.ndarray:
        centers = self.centers(old, new)
        return (centers >= 0) & (centers <= old - 1)

    def table(self, method: Any, x: Array, axis: int, new: int, *taps: int) -> Array:
        """What the method gives, in a shape that broadcasts from that axis of `x` on."""
        values = host_table(method, x.shape[axis], new, device=x._value.device, shape=(new, *taps))
        return Array(values.reshape(values.shape + (1,) * (x.ndim - 1 - axis)))

    def resized(self, x: Array, axis: int, new: int) -> Array:
        taken = take(x, self.table(self.places, x, axis, new, self.taps).reshape((new, self.taps)), axis)
        if self.mode == "nearest":
            return taken.squeeze(axis + 1)
        return (taken * self.table(self.weights, x, axis, new, self.taps)).sum(axis + 1)
