"""Ops that read shapes, make arrays, or rearrange their elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from parigrad.arrays import creation, diagonals, manipulation, repetition
from parigrad.arrays.array import Array
from parigrad.arrays.elementwise import where
from parigrad.core.dtypes import DType, float32, int64, is_integer, widened
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import as_axis, broadcast_shapes, ceil_div
from parigrad.frontends.common import at_axis
from parigrad.frontends.onnx.rules.table import Flag, rule
from parigrad.frontends.onnx.values import (
    MAX_FOLDED,
    FromShapes,
    Number,
    Numbers,
    Value,
    are_constants,
    as_array,
    as_numbers,
    as_scalar,
    moved,
)

_ENDLESS = 2**62  # Exporters write the end of an axis as the largest int64.


def _namespace(x: Any) -> Any:
    return manipulation if isinstance(x, Array) else np


def along(x: Any, axis: int, part: Any) -> Any:
    return x[at_axis(x, axis, part)]


@rule("Identity")
def identity(x: Value) -> Value:
    return x


def _extents(x: Value, items: list[int], shape: tuple[int, ...]) -> Value:
    return FromShapes(items, shape, int64) if isinstance(x, Array) else np.array(items, int64).reshape(shape)


@rule("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    items = list(x.shape[start:end])
    return _extents(x, items, (len(items),))


@rule("Size")
def size_of(x: Value) -> Value:
    return _extents(x, [math.prod(x.shape)], ())


@rule("Reshape", reads=[1])
def reshape(x: Value, shape: Value, *, allowzero: Flag = 0) -> Value:
    extents = [x.shape[axis] if not allowzero and n == 0 else n for axis, n in enumerate(as_numbers(shape))]
    return moved(lambda x: x.reshape(extents), x, folds=are_constants(shape))


@rule("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    if not -x.ndim <= axis <= x.ndim:
        raise ShapeError(f"axis {axis} is out of range for shape {x.shape}.")
    return moved(lambda x: x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))), x)


@rule("Squeeze")
def squeeze(x: Value, axes: Numbers | None = None) -> Value:
    return moved(lambda x: x.squeeze(None if axes is None else tuple(axes)), x)


@rule("Unsqueeze")
def unsqueeze(x: Value, axes: Numbers) -> Value:
    return moved(lambda x: _namespace(x).expand_dims(x, tuple(axes)), x)


@rule("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return moved(lambda x: _namespace(x).transpose(x, perm), x)


@rule("Concat")
def concat(*inputs: Value, axis: int) -> Value:
    return moved(lambda *parts: _namespace(parts[0]).concat(parts, axis=axis), *inputs)


@rule("Expand", reads=[1])
def expand(x: Value, shape: Value) -> Value:
    extents = broadcast_shapes("Expand", x.shape, tuple(as_numbers(shape)))
    folds = are_constants(shape) and not isinstance(x, Array) and math.prod(extents) <= MAX_FOLDED
    return moved(lambda x: _namespace(x).broadcast_to(x, extents), x, folds=folds)


@rule("ConstantOfShape", reads=[0])
def constant_of_shape(shape: Value, *, value: np.ndarray | None = None) -> Value:
    return expand(np.zeros((), float32) if value is None else value.reshape(()), shape)


@rule("Tile")
def tile(x: Array, repeats: Numbers) -> Array:
    return repetition.tile(x, tuple(repeats))


@rule("Range", reads=[0, 1, 2])
def range_of(start: Value, limit: Value, delta: Value, *, stash_type: Literal[1] = 1) -> Value:
    first, last, step = map(as_scalar, (start, limit, delta))
    if step == 0:
        raise ArgumentError("its step is 0.")
    if not is_integer(start.dtype):
        return creation.arange(first, last, step, widened(start.dtype)).astype(start.dtype)
    if are_constants(start, limit, delta) and len(range(first, last, step)) <= MAX_FOLDED:
        return np.arange(first, last, step, dtype=start.dtype)
    return creation.arange(first, last, step, start.dtype)


@rule("Slice", reads=[1, 2, 4])
def slice_of(x: Value, starts: Value, ends: Value, axes: Numbers | None = None, steps: Value = None) -> Value:
    key = [slice(None)] * x.ndim
    strides = [1] * starts.size if steps is None else as_numbers(steps)
    bounds = as_numbers(starts), as_numbers(ends), strides
    for axis, start, end, step in zip(range(starts.size) if axes is None else axes, *bounds, strict=True):
        axis = as_axis(axis, x.ndim)
        if step < 0 and start < -x.shape[axis]:  # ONNX clamps it to the first element, where Python gives nothing.
            start = 0
        is_open = type(end) is int and (end >= _ENDLESS if step > 0 else end <= -_ENDLESS)
        key[axis] = slice(start, None if is_open else end, step)
    return moved(lambda x: x[tuple(key)], x, folds=are_constants(starts, ends, steps))


@rule("Split", outputs=None, reads=[1])
def split_up(x: Value, split: Value = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int) -> Any:
    extent = x.shape[as_axis(axis, x.ndim)]
    if split is not None:
        split = np.array(split) if type(split) is tuple else split  # It was an attribute before opset 13.
        lengths = as_numbers(split)
    elif num_outputs is None:
        lengths = [extent // outputs] * outputs
    else:
        length = ceil_div(extent, num_outputs)
        lengths = [*[length] * (num_outputs - 1), extent - length * (num_outputs - 1)]
    if len(lengths) != outputs or sum(lengths) != extent or any(length < 0 for length in lengths):
        raise ShapeError(f"cannot split axis {axis} of {x.shape} into {outputs} parts of lengths {lengths}.")
    parts = itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(lengths)]))
    return [moved(lambda x, part=part: along(x, axis, part), x, folds=are_constants(split)) for part in parts]


def _cropped(x: Array, widths: Sequence[tuple[int, int]]) -> Array:
    for axis, (before, after) in enumerate(widths):
        if before < 0 or after < 0:
            x = along(x, axis, slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0)))
    return x


def padded(x: Array, widths: Sequence[tuple[int, int]], mode: Any = "constant", fill: Any = 0) -> Array:
    """Pads the last axes. A negative width crops, and may crop a constant that the other end added."""
    widths = [*[(0, 0)] * (x.ndim - len(widths)), *widths]
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    if all(type(n) is int and n == 0 for pair in added for n in pair):
        return _cropped(x, widths)
    if mode == "constant":
        return _cropped(repetition.pad(x, added, constant_values=fill), widths)
    return repetition.pad(_cropped(x, widths), added, mode)


@rule("Pad")
def pad(
    x: Array,
    pads: Numbers,
    fill: Value = None,
    axes: Numbers | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    widths, chosen = [(0, 0)] * x.ndim, range(x.ndim) if axes is None else axes
    for axis, before, after in zip(chosen, pads[: len(chosen)], pads[len(chosen) :], strict=True):
        widths[as_axis(axis, x.ndim)] = before, after
    if fill is None or fill.size == 0:
        return padded(x, widths, mode)
    if are_constants(fill) or mode != "constant":
        return padded(x, widths, mode, as_scalar(fill) if mode == "constant" else 0)
    inside = padded(creation.ones(x.shape, bool), widths)
    return where(inside, padded(x, widths), as_array(fill).reshape(()))


@rule("Trilu")
def trilu(x: Array, k: Number = 0, *, upper: Flag = 1) -> Array:
    return (diagonals.triu if upper else diagonals.tril)(x, k)


@rule("EyeLike")
def eye_like(x: Value, *, dtype: DType | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    return diagonals.eye(rows, columns, k, x.dtype if dtype is None else dtype)


@rule("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    (batch, depth, height, width), block = x.shape, blocksize
    depth //= block * block
    if mode == "DCR":
        x = x.reshape((batch, block, block, depth, height, width)).transpose((0, 3, 4, 1, 5, 2))
    else:
        x = x.reshape((batch, depth, block, block, height, width)).transpose((0, 1, 4, 2, 5, 3))
    return x.reshape((batch, depth, height * block, width * block))


@rule("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    (batch, depth, height, width), block = x.shape, blocksize
    x = x.reshape((batch, depth, height // block, block, width // block, block))
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape((batch, depth * block * block, height // block, width // block))
