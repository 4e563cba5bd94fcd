"""Programs whose every value is known to the bit, whatever order a device adds in."""

import math

import numpy as np

import parigrad as pg
from parigrad.core.dtypes import FLOATS, is_float
from random_programs import combining, elementwise, movement
from random_programs.builder import Builder
from random_programs.thresholds import Sizes

_COMMON = (
    *(elementwise.unary, elementwise.binary, elementwise.binary, elementwise.binary),
    *(movement.view, movement.view, combining.reduce, combining.normalise),
)
# Those that need only fused kernels.
FUSED = elementwise.cast, elementwise.select, movement.concat, movement.take, movement.repetition, movement.assign
# Those whose kernels work in tiles or stages, and shapes that need several.
TILED = (*[movement.transpose, combining.cumulative, combining.sort] * 2, combining.arg_extreme, movement.along_axis)
LARGE_SHAPES = (
    *((70001,), (131072,), (2, 66000), (65600, 3), (5, 20011), (4099, 33), (3, 4100, 16)),
    *((257, 515), (384, 320), (17, 65, 130), (48, 3, 1031), (2, 64, 7, 96)),
)
_ALL = (
    *FUSED,
    *(elementwise.on_host, movement.scatter_add, movement.along_axis, movement.masked, movement.dynamic_slice),
    *(movement.advanced_index, combining.cumulative, combining.sort) * 2,
    *(combining.arg_extreme, combining.search, combining.matmul, combining.gather_mm, combining.einsum, combining.loop),
)


class Program(Builder):
    """`updates` maps an input to the value that replaces it."""

    def __init__(self, seed, *, moves=_ALL, examples=1, most_elements=200_000, shape=None, shapes_follow_data=False):
        super().__init__(seed, examples, most_elements, shape)
        self.shapes_follow_data = shapes_follow_data
        moves = [*_COMMON, *self.random.choices(moves, k=8)]
        for _ in range(self.random.choice((3, 5) if shape else (4, 8, 12, 20))):
            self.random.choice(moves)(self, self.pick())
        self.outputs = [len(self.values) - 1, *self.random.choices(range(len(self.values)), k=self.random.randrange(5))]
        self.updates = {x: self._successor(x) for x in list(self.inputs) if self.chance(0.4)}

    def __str__(self):
        return f"{super().__str__()}\noutputs {self.outputs}, updates {self.updates}, varied {self.varied}"

    def _successor(self, x):
        old = self.values[x]
        new = self.partner(old.shape, old.dtype, exact=True)
        if self.chance(0.3):
            new = self.add("flip", lambda xp, x: xp.flip(x), new)
        return self.add(*elementwise.draw_binary(self, old.dtype), x, new) if self.chance(0.5) else new

    def follow_product(self, x):
        elementwise.binary(self, x)

    def draw_bounded_binary(self, dtype):
        """One that can be repeated without leaving the normal numbers."""
        name, apply = elementwise.draw_binary(self, dtype)
        scales = is_float(dtype) and name in ("multiply", "divide", "floor divide")
        return self.draw_bounded_binary(dtype) if scales else (name, apply)


class SizedProgram(Program):
    """With extents near thresholds."""

    def __init__(self, seed, shift, most):
        self._sizes = Sizes(seed, shift, most)
        shape = self._sizes.shape(*[None] * (1, 2, 2, 3, 3)[seed % 5])
        moves = [move for move in (*_ALL, *TILED) if move is not elementwise.on_host]  # Exact mode refuses that one.
        super().__init__(seed, moves=moves, most_elements=max(self._sizes.most, math.prod(shape)), shape=shape)

    def draw_extent(self, usual, most):
        return self._sizes.extent(most) if self.chance(0.7) else super().draw_extent(usual, most)


class NonFiniteProgram(Program):
    """With infinities and NaN among its floats. It has no complex values, whose parts NumPy then leaves open."""

    dtypes = (*FLOATS, pg.float32, pg.float32, pg.int32)

    def draw_values(self, shape, dtype):
        values = super().draw_values(shape, dtype)
        if not is_float(dtype):
            return values
        is_special = self.data.random(shape) < self.random.choice((0, 0.002, 0.05, 0.3))
        return np.where(is_special, self.data.choice((np.nan, np.inf, -np.inf, -0.0), shape), values)

    def is_usable(self, values):
        return values.size <= self.most_elements
