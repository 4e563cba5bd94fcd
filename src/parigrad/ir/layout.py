"""Strided layouts: how a view's elements map to the flat positions of the array beneath it."""

from __future__ import annotations

import math
from typing import NamedTuple

from parigrad.core.shapes import Shape, contiguous_strides, replaced
from parigrad.core.sizes import if_at_least, is_same, is_sized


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
        if self._is_one_position():
            return self.size > 1
        return any(stride == 0 and extent > 1 for extent, stride in zip(self.shape, self.strides, strict=True))

    def runs(self) -> list[tuple[int, int]]:
        """The fewest (extent, stride) pairs that visit the same positions in the same order."""
        if self._is_one_position():
            return [(self.size, 0)] if self.size != 1 else []
        runs: list[tuple[int, int]] = []
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if extent == 1:
                continue
            if runs and runs[-1][1] == stride * extent:
                extent *= runs.pop()[0]
            runs.append((extent, stride))
        return runs

    def _is_one_position(self) -> bool:
        """As padding of a run-time width is. It then needs no guard on whether that width is 1."""
        return is_sized(*self.shape) and all(is_same(stride, 0) for stride in self.strides)

    def last_run(self) -> int:
        """The extent of the last run, as a formula: at some run-time sizes, the runs before it join it."""
        *others, (extent, stride) = self.runs() or [(1, 0)]

        def joined(extent: int, others: list[tuple[int, int]]) -> int:
            if not others:
                return extent
            count, step = others[-1]
            return if_at_least(0, abs(step - stride * extent), joined(count * extent, others[:-1]), extent)

        return joined(extent, others)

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
