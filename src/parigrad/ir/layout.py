"""Strided layouts: how a view's elements map to the flat positions of the array beneath it."""

from __future__ import annotations

import math
from typing import NamedTuple

from parigrad.core.shapes import Shape, contiguous_strides, replaced


class Layout(NamedTuple):
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def contiguous(shape: Shape) -> Layout:
        return Layout(shape, contiguous_strides(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def repeats(self) -> bool:
        """Whether it reads some element more than once."""
        return any(stride == 0 and extent > 1 for extent, stride in zip(self.shape, self.strides, strict=True))

    def runs(self) -> list[tuple[int, int]]:
        """The fewest (extent, stride) pairs that visit the same positions in the same order."""
        runs: list[tuple[int, int]] = []
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if extent == 1:
                continue
            if runs and runs[-1][1] == stride * extent:
                extent *= runs.pop()[0]
            runs.append((extent, stride))
        return runs

    def is_whole(self, size: int) -> bool:
        """Whether it reads all of an array of this size, in order, once."""
        return self.size == size and self.is_aligned(size)

    def is_aligned(self, size: int) -> bool:
        """Whether it reads all of an array of this size in order, each element some number of times in a row."""
        runs = self.runs()
        if runs and runs[-1][1] == 0:
            runs.pop()
        return self.offset == 0 and runs == ([(size, 1)] if size != 1 else [])

    def permuted(self, axes: tuple[int, ...]) -> Layout:
        return Layout(tuple(self.shape[i] for i in axes), tuple(self.strides[i] for i in axes), self.offset)

    def broadcast(self, shape: Shape) -> Layout:
        kept = (0 if extent == 1 else stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return Layout(shape, (0,) * (len(shape) - len(self.shape)) + tuple(kept), self.offset)

    def sliced(self, axis: int, start: int, length: int, step: int) -> Layout:
        stride = self.strides[axis]
        return Layout(
            replaced(self.shape, axis, length),
            replaced(self.strides, axis, stride * step),
            self.offset + start * stride,
        )

    def reshaped(self, shape: Shape) -> Layout | None:
        """The same elements in another shape, or `None` where strides cannot express that."""
        runs, strides = self.runs(), []
        left, stride = 1, 1
        for extent in reversed(shape):
            if left == 1 and extent != 1:
                left, stride = runs.pop()
            if left % extent:
                return None
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return Layout(shape, tuple(reversed(strides)), self.offset)
