"""Programs in double precision that are differentiable at their inputs."""

import numpy as np

import parigrad as pg
from parigrad.core.dtypes import is_complex, is_inexact
from random_programs import combining, elementwise, movement
from random_programs.builder import Builder


def _squashed(xp, x):
    """Of magnitude at most a half, which is clear of every pole and branch cut."""
    return x / (1 + xp.real(x * xp.conj(x)))


def _function(name, shift=0):
    return lambda xp, x: getattr(xp, name)(_squashed(xp, x) + shift)


_NEAR_ZERO = (
    "exp",
    "expm1",
    "log1p",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "tanh",
    "asin",
    "acos",
    "atan",
    "asinh",
    "atanh",
)
_UNARY = {name: _function(name) for name in (*_NEAR_ZERO, "square", "conj")}
_UNARY |= {name: _function(name, 2) for name in ("log", "log2", "log10", "sqrt", "acosh", "reciprocal", "abs")}
_BINARY = {
    "add": lambda xp, x, y: x + y,
    "subtract": lambda xp, x, y: x - y,
    "multiply": lambda xp, x, y: x * _squashed(xp, y),
    "divide": lambda xp, x, y: x / (2 + _squashed(xp, y)),
    "power": lambda xp, x, y: (1 + _squashed(xp, x)) ** _squashed(xp, y),
}
_REAL_BINARY = _BINARY | {
    "atan2": lambda xp, x, y: xp.atan2(x, 1 + y * y),
    "hypot": lambda xp, x, y: xp.hypot(x, 1 + y * y),
    "logaddexp": lambda xp, x, y: xp.logaddexp(x, y),
}


def _unary(p, x):
    p.add(*p.random.choice(list(_UNARY.items())), x)


def _binary(p, x):
    shape, dtype = p.values[x].shape, p.values[x].dtype
    p.add(*p.draw_bounded_binary(dtype), *p.random.sample([x, p.partner(shape, dtype)], 2))


def _reduce(p, x):
    axes = tuple(axis for axis in range(p.values[x].ndim) if p.chance(0.5))
    how = p.random.choice(("sum", "prod", *["mean", "var", "max"] * bool(p.values[x].size)))
    x = p.real(x) if how in ("var", "max") else p.add("near 1", _function("positive", 1), x) if how == "prod" else x
    p.add(f"{how} {axes}", lambda xp, x: getattr(xp, how)(x, axis=axes), x)


def _cumulative(p, x):
    if (axis := p.any_axis(x)) is not None:
        how = p.random.choice(("sum", "prod", "max"))
        combining.running(p, p.real(x) if how == "max" else p.add("squash", _squashed, x), how, axis)


def _sort(p, x):
    if (axis := p.any_axis(x)) is not None and p.values[x].shape[axis] < 20:  # Or a step would reorder neighbours.
        p.add(f"sort {axis}", lambda xp, x: xp.sort(x, axis=axis), p.real(x))


def _fourier(p, x):
    if p.values[x].size and (axis := p.any_axis(x)) is not None:
        name = p.random.choice(("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"))
        options = {"n": max(1, p.values[x].shape[axis] + p.random.randint(-2, 3)), "axis": axis, "norm": "ortho"}
        x = p.converted(x, pg.float64 if name in ("rfft", "ihfft") else pg.complex128)
        p.add(f"{name} {options}", lambda xp, x: getattr(xp.fft, name)(x, **options), x)


_MOVES = (
    *(_unary, _binary) * 4,
    *(_reduce, _cumulative, _fourier, movement.view) * 2,
    *(
        _sort,
        elementwise.cast,
        elementwise.select,
        movement.concat,
        movement.repetition,
        movement.take,
        movement.masked,
    ),
    *(movement.scatter_add, movement.along_axis, movement.assign, movement.advanced_index, movement.dynamic_slice),
    *(combining.matmul, combining.gather_mm, combining.einsum, combining.loop),
)


class SmoothProgram(Builder):
    """`outputs` are real, and `continuous` lists the inputs that can be differentiated by."""

    dtypes = pg.float64, pg.float64, pg.complex128
    shapes_follow_data = False

    def __init__(self, seed):
        super().__init__(seed, examples=1, most_elements=1000)
        for _ in range(self.random.choice((4, 8, 12))):
            self.random.choice(_MOVES)(self, self.pick())
        self.outputs = [self.real(x) for x in (self.usable[-1], *self.random.choices(self.usable, k=2))]
        self.continuous = [x for x in self.inputs if is_inexact(self.values[x].dtype)]

    def draw_values(self, shape, dtype):
        if is_complex(dtype) or not is_inexact(dtype):
            return super().draw_values(shape, dtype)
        return self.data.normal(size=shape)

    def is_usable(self, values):
        return is_inexact(values.dtype) and super().is_usable(values) and (np.abs(values) < 30).all()

    def summable(self, x):
        return x

    def mask(self, shape):
        return self.add_input(shape, pg.bool)

    def indices(self, shape, extent):
        return self.add_input(shape, pg.int64, (-extent, extent))

    def follow_product(self, x):
        _binary(self, x)

    def draw_bounded_binary(self, dtype):
        return self.random.choice(list((_BINARY if is_complex(dtype) else _REAL_BINARY).items()))
