"""Resizing, padding and rearranging images."""

import functools
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.arrays import operands, repetition
from parigrad.arrays.array import Array
from parigrad.arrays.host_tables import host_table
from parigrad.core.dtypes import FLOATS, DType, Scalar, float32, float64
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import as_integer, as_integers, replaced
from parigrad.core.sizes import as_number, divides, is_same, is_sized, maximum
from parigrad.core.symbols import applied
from parigrad.graph.op import Node
from parigrad.graph.schema import check_dtype
from parigrad.nn.functional._pooling import averaged
from parigrad.nn.functional._sliding import Sizes, each_axis
from parigrad.ops.grid_sample import cubic_weights
from parigrad.ops.indexing import TAKE

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = ("nearest", "nearest-exact", "area", *_RANKS)
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_EXACT_PARTS = 1024


def _step(extent: int, count: int) -> float:
    return 1 / (count // extent) if divides(extent, count) else extent / count


def _nearest(x: Node, axis: int, count: int, step: float, mode: str) -> Node:
    """Places are worked out in float32, because PyTorch's rounding decides which neighbour is nearer."""
    extent = x.shape[axis]
    if mode == "nearest" and x.ndim == 4 and count in (extent, 2 * extent):  # PyTorch then sets the factor aside.
        step = _step(extent, count)
    for times in (1, 2, 4, 8):  # Such a step is exact, so that an extent may be a run-time size.
        if is_same(count, times * extent) and count <= 1 << 23 and step == 1 / times:
            return repetition.repeated(x, axis, each=times)
    if count % extent == 0:
        times = operator.index(count // extent)  # It seldom changes, as in going back to a skip connection's size.
        if applied(_only_repeats, as_number(extent), times, step if is_sized(extent) else float(step), mode):
            return repetition.repeated(x, axis, each=times).reshape(replaced(x.shape, axis, count))
    places = host_table(_nearest_places, extent, count, step, mode, device=x.device, shape=(count,))
    return TAKE(x, places, axis=axis)


def _nearest_places(extent: int, count: int, step: float, mode: str) -> np.ndarray:
    centres = np.arange(count, dtype=float32) + np.float32(0.5 if mode == "nearest-exact" else 0)
    return np.minimum((centres * np.float32(step)).astype(np.int64), extent - 1)


def _only_repeats(extent: int, times: int, step: float, mode: str) -> bool:
    return np.array_equal(_nearest_places(extent, extent * times, step, mode), np.arange(extent * times) // times)


@functools.lru_cache(8)
def _blend_table(extent: int, count: int, step: float, cubic: bool, corners: bool, dtype: DType) -> list[np.ndarray]:
    """[neighbours, count]: their places and their weights."""
    outputs = np.arange(count, dtype=dtype)
    if corners:
        centres = outputs * dtype.type((extent - 1) / max(count - 1, 1))
    else:
        centres = (outputs + 0.5) * dtype.type(step) - 0.5
    centres = centres if cubic else centres.clip(0)
    places = np.floor(centres) + np.arange(-1 if cubic else 0, 3 if cubic else 2)[:, None]
    distance = np.abs(places - centres.astype(float64))
    weights = 1 - distance
    if cubic:
        weights = np.where(distance <= 1, *cubic_weights(distance))
    return [places.clip(0, extent - 1).astype(np.int64), weights.astype(dtype)]


def _blended(x: Node, axis: int, count: int, step: float, cubic: bool, corners: bool) -> Node:
    def table(part: int, *arguments: Any) -> np.ndarray:
        return _blend_table(*arguments)[part]

    arguments, shape = (x.shape[axis], count, step, cubic, corners, x.dtype), (4 if cubic else 2, count)
    places, weights = (host_table(table, part, *arguments, device=x.device, shape=shape) for part in range(2))
    return (TAKE(x, places, axis=axis) * weights.reshape(weights.shape + (1,) * (x.ndim - 1 - axis))).sum(axis)


def _scaled(extent: int, factor: float) -> int:
    if factor % 1 == 0:
        return extent * int(factor)
    if is_sized(extent) and factor * _EXACT_PARTS % 1 == 0:  # The product is exact, so it has a formula.
        return extent * int(factor * _EXACT_PARTS) // _EXACT_PARTS
    return math.floor(extent * factor)


def _scale_factors(scale_factor: float | Sequence[float], rank: int) -> list[float]:
    factors = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * rank
    if len(factors) != rank or not all(isinstance(x, numbers.Real) and 0 < float(x) < math.inf for x in factors):
        raise ArgumentError(f"interpolate: scale_factor is {scale_factor!r}. Give one positive number, or {rank}.")
    return factors


def interpolate(
    x: Array,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Array:
    """Resizes the axes that follow [batch, channels], to `size` or by `scale_factor`."""
    node = operands.as_node(x)
    extents, rank = node.shape[2:], node.ndim - 2
    if mode not in _MODES:
        raise ArgumentError(f"interpolate: the mode {mode!r} is unknown. Use one of: {', '.join(_MODES)}.")
    if rank < 1 or rank != _RANKS.get(mode, rank) or 0 in extents:
        wanted = _RANKS.get(mode, "1 or more")
        raise ShapeError(
            f"interpolate: the input is {node.shape}. Give {mode!r} a batch, channels and {wanted} more axes."
        )
    if align_corners is not None and mode not in _RANKS:
        raise ArgumentError(f"interpolate: align_corners means nothing to {mode!r}. Leave it out.")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate: give either size or scale_factor.")
    factors = [] if scale_factor is None else _scale_factors(scale_factor, rank)
    scaled = list(map(_scaled, extents, factors))
    counts = each_axis("interpolate", "size", scaled or size, rank)
    steps = list(map(_step, extents, counts))
    if factors and not recompute_scale_factor:
        steps = [1 / factor for factor in factors]
    if not mode.startswith("nearest"):
        check_dtype("interpolate", node.dtype, FLOATS)
    if mode == "area":
        return Array(averaged(node, counts))
    result = node.wide() if mode in _RANKS else node
    for axis, (count, step) in reversed(list(enumerate(zip(counts, steps, strict=True), 2))):
        if mode not in _RANKS:
            result = _nearest(result, axis, count, step, mode)
        elif count != result.shape[axis] or (mode == "bicubic" and step != 1):
            result = _blended(result, axis, count, step, mode == "bicubic", bool(align_corners))
    return Array(result.astype(node.dtype))


def pad(x: Array, pad: Sequence[int], mode: str = "constant", value: Scalar | None = None) -> Array:
    """`pad` is (before, after) for the last axis, then for the one before it, and so on. A negative width crops."""
    node, widths = operands.as_node(x), as_integers(pad, "pad's widths")
    if mode not in _PAD_MODES:
        raise ArgumentError(f"pad: the mode {mode!r} is unknown. Use one of: {', '.join(_PAD_MODES)}.")
    if len(widths) % 2 or len(widths) > 2 * node.ndim:
        raise ArgumentError(f"pad: {widths} does not fit {node.shape}. Give two widths an axis, the last axis first.")
    if value and mode != "constant":
        raise ArgumentError(f"pad: the mode {mode!r} takes no value. Leave it out, or use mode='constant'.")
    pairs = [(0, 0)] * (node.ndim - len(widths) // 2) + list(zip(widths[-2::-2], widths[::-2], strict=True))
    crops = [[-width if width < 0 else 0 for width in pair] for pair in pairs]
    for pair, crop, extent in zip(pairs, crops, node.shape, strict=True):
        most = {"reflect": maximum(extent - 1, 0), "circular": extent - maximum(*crop)}.get(mode)
        if (most is not None and max(pair) > most) or extent < sum(crop):
            raise ShapeError(f"pad: an axis of {extent} is too short for {pair} in mode {mode!r}. Use smaller widths.")

    def cropped(node: Node) -> Node:
        for axis, (before, after) in enumerate(crops):
            node = node.slice(axis, before, node.shape[axis] - before - after)
        return node

    def grown(node: Node) -> Node:
        added = [tuple(0 if width < 0 else width for width in pair) for pair in pairs]
        return operands.as_node(repetition.pad(Array(node), added, _PAD_MODES[mode], constant_values=value or 0))

    # As in PyTorch, a reflection may show what is cropped, and a wrap may not.
    return Array(grown(cropped(node)) if mode == "circular" else cropped(grown(node)))


def pixel_shuffle(x: Array, upscale_factor: int) -> Array:
    """From [..., channels * r * r, height, width] to [..., channels, height * r, width * r]."""
    node, r = operands.as_node(x), as_integer(upscale_factor, "upscale_factor")
    if node.ndim < 3 or r < 1 or node.shape[-3] % (r * r):
        raise ShapeError(
            f"pixel_shuffle: cannot upscale {node.shape} by {r}. Give [..., channels * r * r, height, width]."
        )
    *leading, channels, height, width = node.shape
    split = node.reshape((math.prod(leading) * channels // (r * r), r, r, height, width))
    return Array(split.permute(0, 3, 1, 4, 2).reshape((*leading, channels // (r * r), height * r, width * r)))


def pixel_unshuffle(x: Array, downscale_factor: int) -> Array:
    """The inverse of `pixel_shuffle`."""
    node, r = operands.as_node(x), as_integer(downscale_factor, "downscale_factor")
    if node.ndim < 3 or r < 1 or node.shape[-2] % r or node.shape[-1] % r:
        raise ShapeError(
            f"pixel_unshuffle: cannot downscale {node.shape} by {r}. Give [..., channels, height * r, width * r]."
        )
    *leading, channels, height, width = node.shape
    split = node.reshape((math.prod(leading) * channels, height // r, r, width // r, r))
    return Array(split.permute(0, 2, 4, 1, 3).reshape((*leading, channels * r * r, height // r, width // r)))
