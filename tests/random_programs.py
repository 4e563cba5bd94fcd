"""Seeded random array programs whose every value is known to the bit, whatever order a device adds in."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import parigrad as pg
from parigrad.core.dtypes import is_float

_SMALL = (1, 1, 2, 2, 3, 4, 5, 7, 8, 12, 16, 17, 32, 33, 48)
_LONG = (64, 130, 513, 1031, 2048, 4099, 8192, 20011)
_DTYPES = (pg.float32,) * 4 + (pg.bfloat16,) * 2 + (pg.float16, pg.int32, pg.int64, pg.uint8, pg.float64)
_MOST_ELEMENTS = 200_000

_UNARY = {
    "negative": lambda xp, x: -x,
    "abs": lambda xp, x: abs(x),
    "square": lambda xp, x: x * x,
    "floor": lambda xp, x: xp.floor(x) if is_float(x.dtype) else x,
    "add 3": lambda xp, x: x + number(xp, 3, x),
    "relu": lambda xp, x: xp.maximum(x, number(xp, 0, x)),
}
_FLOAT_UNARY = {
    "scale": lambda xp, x: x * number(xp, 0.3, x),
    "root": lambda xp, x: xp.sqrt(abs(x)),
}
_BINARY = {
    "add": lambda xp, x, y: x + y,
    "subtract": lambda xp, x, y: x - y,
    "multiply": lambda xp, x, y: x * y,
    "minimum": lambda xp, x, y: xp.minimum(x, y),
    "choose": lambda xp, x, y: xp.where(x > y, x, -y),
    "compare": lambda xp, x, y: (x <= y).astype(x.dtype),
    "divide": lambda xp, x, y: x / (abs(y) + number(xp, 1, y)) if is_float(x.dtype) else x % (y | 1),
}


def number(xp, value, like):
    """A weak scalar, which NumPy lacks for bfloat16."""
    return value if xp is pg else like.dtype.type(value)


def wide(x):
    return x.astype(np.float64) if is_float(x.dtype) else x


class Step(NamedTuple):
    name: str
    apply: Callable  # From `pg` or `np`, and the operands, to the result.
    operands: tuple[int, ...]


class Program:
    """`values` holds NumPy's result for each input and step. `updates` maps an input to the value that replaces it."""

    def __init__(self, seed):
        self.random, self.data = random.Random(seed), np.random.default_rng(seed)
        self.values, self.steps, self.inputs = [], {}, []
        self.dtype = self.random.choice(_DTYPES)
        self.add_input(self.draw_shape())
        moves = [self.unary, self.binary, self.binary, self.binary, self.view, self.view, self.reduce, self.normalise]
        moves += self.random.choices(
            [self.cast, self.concat, self.take, self.scatter, self.assign, self.matmul, self.view, self.on_host], k=4
        )
        for _ in range(self.random.choice((4, 8, 14, 24))):
            self.random.choice(moves)(self.pick())
        self.outputs = [len(self.values) - 1, *self.random.choices(range(len(self.values)), k=self.random.randrange(4))]
        self.updates = {x: self.successor(x) for x in list(self.inputs) if self.random.random() < 0.6}

    def __str__(self):
        lines = [
            f"v{n}: {x.dtype}{list(x.shape)} = " + ("input" if n in self.inputs else "{0}{2}".format(*self.steps[n]))
            for n, x in enumerate(self.values)
        ]
        return "\n".join([*lines, f"outputs {self.outputs}, updates {self.updates}"])

    def run(self, inputs, after_each=lambda value: None):
        """Every value, from arrays that stand for the inputs."""
        values = dict(zip(self.inputs, (x.copy() for x in inputs), strict=True))
        for place, step in self.steps.items():
            values[place] = step.apply(pg, *(values[operand] for operand in step.operands))
            after_each(values[place])
        return values

    def draw_shape(self):
        shape = [self.random.choice(_SMALL) for _ in range(self.random.choice((0, 1, 2, 2, 2, 2, 3, 3, 4)))]
        if shape and (luck := self.random.random()) < 0.3:
            shape[self.random.randrange(len(shape))] = self.random.choice(_LONG) if luck > 0.02 else 0
        return tuple(shape) if math.prod(shape) <= _MOST_ELEMENTS else self.draw_shape()

    def add_input(self, shape, dtype=None, low=-8, high=9):
        values = self.data.integers(low, high, shape)
        dtype = self.dtype if dtype is None else dtype
        self.inputs.append(len(self.values))
        self.values.append(np.asarray(values / 4 if is_float(dtype) else values).astype(dtype))
        return self.inputs[-1]

    def add(self, name, apply, *operands):
        with np.errstate(all="ignore"):
            result = np.asarray(apply(np, *(self.values[operand] for operand in operands)))
        self.steps[len(self.values)] = Step(name, apply, operands)
        self.values.append(result)
        return len(self.values) - 1

    def pick(self):
        """Mostly a recent value, which makes chains; else any, which makes shared ones."""
        usable = [n for n, x in enumerate(self.values) if x.size <= _MOST_ELEMENTS and np.isfinite(wide(x)).all()]
        return self.random.choice(usable[-2:] if self.random.random() < 0.7 else usable)

    def converted(self, x, dtype):
        if self.values[x].dtype == dtype:
            return x
        if is_float(self.values[x].dtype) and not is_float(dtype):  # NumPy's casts do not saturate.
            x = self.add("clamp", lambda xp, x: xp.minimum(abs(x), number(xp, 100, x)), x)
        return self.add("cast", lambda xp, x: x.astype(dtype), x)

    def summable(self, x):
        """Quarters so small that every partial sum of them, or of their products, is exact."""
        values = wide(self.values[x])
        if not is_float(self.values[x].dtype) or ((values * 4 % 1 == 0).all() and (abs(values) <= 4).all()):
            return x

        def quantise(xp, x):
            bounded = xp.maximum(xp.minimum(x, number(xp, 2, x)), number(xp, -2, x))
            return xp.floor(bounded * number(xp, 4, x)) * number(xp, 0.25, x)

        return self.add("quantise", quantise, x)

    def partner(self, shape, dtype, exact=False):
        """A value that broadcasts to `shape`, or has that shape if `exact`."""

        def fits(own):
            tail = shape[len(shape) - len(own) :]
            return len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own, tail, strict=True))

        finite = [n for n, x in enumerate(self.values) if np.isfinite(wide(x)).all()]
        fitting = [n for n in finite if self.values[n].shape == shape or (not exact and fits(self.values[n].shape))]
        same_size = [n for n in finite if self.values[n].size == math.prod(shape)]
        luck = self.random.random()
        if fitting and luck < 0.6:
            return self.converted(self.random.choice(fitting), dtype)
        if same_size and luck < 0.75:
            return self.converted(
                self.add("reshape", lambda xp, x: x.reshape(shape), self.random.choice(same_size)), dtype
            )
        if luck > 0.9:
            return self.add("transpose", lambda xp, x: x.T, self.add_input(shape[::-1], dtype))
        return self.add_input(tuple(n if exact or self.random.random() < 0.7 else 1 for n in shape), dtype)

    def successor(self, x):
        old = self.values[x]
        new = self.partner(old.shape, old.dtype, exact=True)
        if self.random.random() < 0.3:
            new = self.add("flip", lambda xp, x: xp.flip(x), new)
        return self.add("subtract", _BINARY["subtract"], x, new) if self.random.random() < 0.5 else new

    def unary(self, x):
        table = _UNARY | _FLOAT_UNARY if is_float(self.values[x].dtype) else _UNARY
        self.add(*self.random.choice(list(table.items())), x)

    def on_host(self, x):
        x = self.converted(x, pg.float32)

        def halved(xp, x):
            return xp.linalg.solve(xp.full((1, 1), 2, dtype=x.dtype), x.reshape(1, x.size)).reshape(x.shape)

        self.add("solve", halved, x)

    def binary(self, x):
        operands = [x, self.partner(self.values[x].shape, self.values[x].dtype)]
        self.add(*self.random.choice(list(_BINARY.items())), *self.random.sample(operands, 2))

    def cast(self, x):
        self.converted(x, self.random.choice(_DTYPES))

    def draw_slices(self, shape):
        def draw(extent):
            ends = [self.random.choice((None, None, self.random.randint(-extent, extent))) for _ in range(2)]
            part = slice(*ends, self.random.choice((1, 1, -1, 2, -2, 3)))
            return part if range(extent)[part] or self.random.random() < 0.05 else slice(None)

        return tuple(draw(extent) if self.random.random() < 0.6 else slice(None) for extent in shape)

    def view(self, x):
        shape, size = self.values[x].shape, self.values[x].size
        kind = self.random.choice(("permute", "permute", "slice", "slice", "reshape", "reshape", "broadcast"))
        if kind == "permute":
            axes = self.random.sample(range(len(shape)), len(shape))
            self.add(f"permute {axes} ", lambda xp, x: xp.permute_dims(x, axes), x)
        elif kind == "slice":
            key = self.draw_slices(shape)
            self.add(f"slice {key} ", lambda xp, x: x[key], x)
        elif kind == "reshape" and size:
            extents = []
            for _ in range(self.random.randrange(3)):
                extents.append(self.random.choice([n for n in range(1, 65) if size // math.prod(extents) % n == 0]))
            extents.insert(self.random.randint(0, len(extents)), -1)
            self.add("reshape", lambda xp, x: x.reshape(extents), x)
        elif len(shape) < 4 and size * 17 <= _MOST_ELEMENTS:
            axis = self.random.randint(0, len(shape))
            grown = (*shape[:axis], self.random.choice((2, 3, 16, 17)), *shape[axis:])
            self.add("broadcast", lambda xp, x: xp.broadcast_to(xp.expand_dims(x, axis), grown), x)

    def reduce(self, x, axes=None, keepdims=None):
        shape = self.values[x].shape
        if axes is None:
            axes = tuple(axis for axis in range(len(shape)) if self.random.random() < 0.5)
        options = {"axis": axes, "keepdims": self.random.random() < 0.5 if keepdims is None else keepdims}
        how = self.random.choice(("sum", "sum", "max", "min")) if self.values[x].size else "sum"
        if how != "sum":
            return self.add(f"{how} {axes} ", lambda xp, x: getattr(x, how)(**options), x)
        return self.add(
            f"sum {axes} ", lambda xp, x: (x if xp is pg else wide(x)).sum(**options).astype(x.dtype), self.summable(x)
        )

    def normalise(self, x):
        """The pattern of softmax and the norms: a reduction that is broadcast back."""
        rank = self.values[x].ndim
        axes = tuple(range(self.random.randint(0, rank), rank)) if self.random.random() < 0.3 else (-1,)[:rank]
        statistic = self.reduce(x, axes if self.random.random() < 0.8 else None, keepdims=True)
        if np.isfinite(wide(self.values[statistic])).all():
            if self.random.random() < 0.5:
                statistic = self.add("abs", _UNARY["abs"], statistic)
            self.add(*self.random.choice(list(_BINARY.items())), x, statistic)

    def resized(self, x, axis, *extents):
        shape = self.values[x].shape
        return (*shape[:axis], *extents, *shape[axis + 1 :])

    def draw_axis(self, x):
        """An axis that is not empty and along which the value can grow, or `None`."""
        values = self.values[x]
        axes = [axis for axis, extent in enumerate(values.shape) if extent and values.size // extent <= 4096]
        return self.random.choice(axes) if axes and values.ndim < 5 else None

    def concat(self, x):
        if (axis := self.draw_axis(x)) is not None:
            extents = self.random.choices((0, 1, 3, 16, *[self.values[x].shape[axis]] * 3), k=self.random.randint(1, 3))
            parts = [x, *(self.partner(self.resized(x, axis, n), self.values[x].dtype, exact=True) for n in extents)]
            self.random.shuffle(parts)
            self.add(f"concat {axis} ", lambda xp, *parts: xp.concat(parts, axis=axis), *parts)

    def draw_indices(self, x, axis):
        extent, shape = self.values[x].shape[axis], self.random.choice(((), (1,), (5,), (16,), (19,), (2, 8)))
        if self.random.random() < 0.7:
            return self.add_input(shape, self.random.choice((pg.int32, pg.int64)), -extent, extent)
        return self.add("wrap", lambda xp, index: index % extent, self.partner(shape, pg.int64, exact=True))

    def take(self, x):
        if (axis := self.draw_axis(x)) is not None:
            self.add(f"take {axis} ", lambda xp, x, index: xp.take(x, index, axis=axis), x, self.draw_indices(x, axis))

    def scatter(self, x):
        if (axis := self.draw_axis(x)) is None:
            return

        def scatter_add(xp, x, index, updates):
            if xp is pg:
                return pg.scatter_add(x, index, updates, axis)
            result = np.array(wide(x))
            np.add.at(result, (slice(None),) * axis + (index,), wide(updates))
            return result.astype(x.dtype)

        index = self.draw_indices(x, axis)
        updates = self.partner(self.resized(x, axis, *self.values[index].shape), self.values[x].dtype, exact=True)
        self.add(f"scatter_add {axis} ", scatter_add, self.summable(x), index, self.summable(updates))

    def assign(self, x):
        def assigned(xp, x, values):
            x = x.copy() if xp is pg else np.array(x)
            x[key] = values
            return x

        key = self.draw_slices(self.values[x].shape)
        self.add(f"assign {key} ", assigned, x, self.partner(self.values[x][key].shape, self.values[x].dtype))

    def matmul(self, x):
        shape, columns = self.values[x].shape, self.random.choice((1, 2, 15, 16, 33, 64, 65, 130))
        if not shape or max(shape[-1], math.prod(shape[:-1])) * columns > _MOST_ELEMENTS:
            return
        batch = shape[:-2] if self.random.random() < 0.5 and math.prod(shape[:-2]) < 20 else ()
        right = self.partner((*batch, shape[-1], columns), self.values[x].dtype, exact=True)
        product = self.add(
            "matmul",
            lambda xp, a, b: a @ b if xp is pg else (wide(a) @ wide(b)).astype(a.dtype),
            self.summable(x),
            self.summable(right),
        )
        if np.isfinite(wide(self.values[product])).all():
            self.binary(product)
