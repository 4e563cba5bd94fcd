"""Checks and arithmetic on shapes and axes."""

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from parigrad.core.errors import AxisError, DTypeError, ShapeError
from parigrad.core.sizes import Size
from parigrad.core.symbols import as_size

Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = int | Sequence[int] | None

_MAX_ELEMENTS = 1 << 59  # The bytes of so many fit in an int64.


def as_index(value: Any) -> int:
    """As `operator.index`, but a run-time size stays one."""
    if type(value) is int or type(value := as_size(value)) is Size:
        return value  # type: ignore[return-value]
    return operator.index(value)


def as_integer(value: Any, what: str) -> int:
    try:
        return as_index(value)
    except TypeError:
        raise DTypeError(f"{what} must be one integer, not {value!r}.") from None


def as_integers(value: Any, what: str) -> tuple[int, ...]:
    try:
        if isinstance(value, tuple | list | range):
            return tuple(map(as_index, value))
        return (as_index(value),)
    except TypeError:
        raise DTypeError(f"{what} must be an integer or a tuple of integers, not {value!r}.") from None


def as_shape(value: Any) -> Shape:
    shape = as_integers(value, "a shape")
    if any(extent < 0 for extent in shape):
        raise ShapeError(f"shape {shape} has a negative extent. Use extents of 0 or more.")
    if math.prod(shape) > _MAX_ELEMENTS:
        raise ShapeError(f"shape {shape} has more elements than any device can address. Use a smaller one.")
    return shape


def _refuse_flag(axis: Any) -> None:
    if axis is True or axis is False:  # It is meant for another parameter, as in PyTorch's `x.std(False)`.
        raise DTypeError(f"an axis must be an integer, not {axis}. Pass a flag by its name, as in keepdims=True.")


def as_axis(axis: int, rank: int) -> int:
    if type(axis) is not int:
        _refuse_flag(axis)
        axis = operator.index(as_integer(axis, "an axis"))
    if not -rank <= axis < rank:
        cure = f"Use an axis from {-rank} to {rank - 1}." if rank else "Reshape it to have one."
        raise AxisError(f"axis {axis} is out of range for an array with {rank} axes. {cure}")
    return axis % rank


def as_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Non-negative axes, in the order given. `None` means all."""
    if axes is None:
        return tuple(range(rank))
    if type(axes) is int:
        return (as_axis(axes, rank),)
    _refuse_flag(axes)
    result = tuple([as_axis(axis, rank) for axis in as_integers(axes, "axis")])
    if len(set(result)) != len(result):
        raise ShapeError(f"axes {axes} name one axis twice. Give each axis once.")
    return result


def broadcast_shapes(name: str, *shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if not shape or (len(shape) == len(result) and shape == result):
            continue
        rank = max(len(shape), len(result))
        pairs = list(zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape, strict=True))
        if any(a != b and a != 1 and b != 1 for a, b in pairs):
            raise ShapeError(
                f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast. "
                "Counting from the last axis, extents must be equal or 1."
            )
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def replaced(shape: Shape, axis: int, *extents: int) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def contiguous_strides(shape: Shape) -> tuple[int, ...]:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(reversed(strides))


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1 if b > 0 else b + 1)) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
