"""Sequences of tensors. The host keeps the list, so they make no kernel, but only tensors enter or leave a model."""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from parigrad.core.dtypes import DType, int64
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.shapes import as_axis, ceil_div
from parigrad.frontends.onnx.rules import shapes
from parigrad.frontends.onnx.rules.table import Flag, rule
from parigrad.frontends.onnx.values import Number, Value, are_constants, as_scalar, moved


@dataclass(frozen=True)
class TensorSequence:
    tensors: tuple[Value, ...]

    def _refuse(self) -> NoReturn:
        """A `Loop` that meets this error runs round by round on the host."""
        raise ShapeError("a sequence stands where a tensor is needed.")

    shape = size = ndim = dtype = property(_refuse)


def _tensors(sequence: Value) -> tuple[Value, ...]:
    if not isinstance(sequence, TensorSequence):
        raise DTypeError("a tensor stands where a sequence is needed.")
    return sequence.tensors


def _place(sequence: Value, position: int, may_be_end: bool = False) -> int:
    count = len(_tensors(sequence))
    if not -count <= position < count + may_be_end:
        raise ArgumentError(f"position {position} is out of range for a sequence of {count} tensors.")
    return position + count if position < 0 else position


@rule("SequenceEmpty")
def empty(*, dtype: DType | None = None) -> TensorSequence:
    return TensorSequence(())


@rule("SequenceConstruct")
def construct(*tensors: Value) -> TensorSequence:
    return TensorSequence(tensors)


@rule("SequenceLength")
def length(sequence: Value) -> np.ndarray:
    return np.array(len(_tensors(sequence)), int64)


@rule("SequenceAt")
def at(sequence: Value, position: Number) -> Value:
    return _tensors(sequence)[_place(sequence, position)]


@rule("SequenceInsert")
def insert(sequence: Value, tensor: Value, position: Number | None = None) -> TensorSequence:
    tensors = _tensors(sequence)
    place = len(tensors) if position is None else _place(sequence, position, may_be_end=True)
    return TensorSequence((*tensors[:place], tensor, *tensors[place:]))


@rule("SequenceErase")
def erase(sequence: Value, position: Number = -1) -> TensorSequence:
    tensors, place = _tensors(sequence), _place(sequence, position)
    return TensorSequence(tensors[:place] + tensors[place + 1 :])


@rule("SplitToSequence", reads=[1])
def split_to_sequence(x: Value, split: Value = None, *, axis: int = 0, keepdims: Flag = 1) -> TensorSequence:
    """`split` has each part's length, or one length for all but the last.

    The standard ignores `keepdims` if there is a `split`. PyTorch's exporter writes `unbind` with a length of 1 and
    expects the axis to go, as it does in ONNX Runtime.
    """
    if split is not None and split.ndim:
        return TensorSequence(tuple(shapes.split_up(x, split, axis=axis, outputs=split.size)))
    extent, step = x.shape[as_axis(axis, x.ndim)], 1 if split is None else as_scalar(split)
    if step < 1:
        raise ArgumentError(f"the parts cannot have {step} elements.")
    count, folds = ceil_div(extent, step), are_constants(split)
    keys: list[Any] = [n if step == 1 and not keepdims else slice(n * step, (n + 1) * step) for n in range(count)]
    return TensorSequence(tuple(moved(lambda x, key=key: shapes.along(x, axis, key), x, folds=folds) for key in keys))


@rule("ConcatFromSequence")
def concat_from_sequence(sequence: Value, *, axis: int, new_axis: Flag = 0) -> Value:
    if not (tensors := _tensors(sequence)):
        raise ShapeError("the sequence is empty, so the result has no shape.")
    return shapes.concat(*(shapes.unsqueeze(x, [axis]) if new_axis else x for x in tensors), axis=axis)
