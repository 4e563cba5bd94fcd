"""A program under construction: its steps, NumPy's value for each, and ways to find or make a fitting operand."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import parigrad as pg
from parigrad.core.dtypes import is_complex, is_float, is_inexact

_SMALL = (1, 1, 2, 2, 3, 4, 5, 7, 8, 12, 16, 17, 32, 33, 48)
_LONG = (64, 130, 513, 1031, 2048, 4099, 8192, 20011, 70001)
INTEGERS = pg.int8, pg.int16, pg.int32, pg.int64, pg.uint8, pg.uint16, pg.uint32, pg.uint64
_FLOATS = pg.float8_e4m3fn, pg.float8_e5m2, pg.float16, pg.bfloat16, pg.float32, pg.float64
DTYPES = (pg.bool, *INTEGERS, *_FLOATS, pg.complex64, pg.complex128)


def number(xp, value, like):
    """A weak scalar, which NumPy lacks for the narrow floats."""
    return like.dtype.type(value) if xp is np else bool(value) if like.dtype == pg.bool else value


def wide(x):
    return x.astype(np.complex128 if is_complex(x.dtype) else np.float64) if is_inexact(x.dtype) else x


def rounded_once(apply):
    """`apply`, with a result of the first operand's dtype, which NumPy computes in double precision."""
    return lambda xp, *xs: xp.asarray(apply(xp, *(xs if xp is pg else map(wide, xs)))).astype(xs[0].dtype)


def _quantised(xp, x):
    if is_complex(x.dtype):
        return _quantised(xp, xp.real(x)) + _quantised(xp, xp.imag(x)) * 1j
    bounded = xp.maximum(xp.minimum(x, number(xp, 2, x)), number(xp, -2, x))
    return xp.floor(bounded * number(xp, 4, x)) * number(xp, 0.25, x)


class Step(NamedTuple):
    name: str
    apply: Callable  # From `pg` or `np`, and the operands, to the result.
    operands: tuple[int, ...]


class Builder:
    """`examples` holds NumPy's result for each input and step, for each set of inputs. Only `varied` inputs differ."""

    dtypes = (*DTYPES, *[pg.float32] * 4, pg.bfloat16)

    def __init__(self, seed, examples, most_elements, first_shape=None):
        self.random, self.data = random.Random(seed), np.random.default_rng(seed)
        self.examples, self.most_elements = [[] for _ in range(examples)], most_elements
        self.values, self.steps, self.inputs, self.varied, self.usable = self.examples[0], {}, [], [], []
        self.add_input(first_shape or self.draw_shape(), self.random.choice(self.dtypes))

    def __str__(self):
        return "\n".join(
            f"v{n}: {x.dtype}{list(x.shape)} = " + ("input" if n in self.inputs else "{0} {2}".format(*self.steps[n]))
            for n, x in enumerate(self.values)
        )

    def run(self, inputs, after_each=lambda value: None, xp=pg):
        """Every value, from arrays that stand for the inputs."""
        values = dict(zip(self.inputs, (x.copy() for x in inputs), strict=True))
        for place, step in self.steps.items():
            values[place] = step.apply(xp, *(values[operand] for operand in step.operands))
            after_each(values[place])
        return values

    def chance(self, probability):
        return self.random.random() < probability

    def draw_shape(self):
        shape = [self.random.choice(_SMALL) for _ in range(self.random.choice((0, 1, 2, 2, 2, 2, 3, 3, 4)))]
        if shape and (luck := self.random.random()) < 0.35:
            shape[self.random.randrange(len(shape))] = self.random.choice(_LONG) if luck > 0.04 else 0
        return tuple(shape) if math.prod(max(n, 1) for n in shape) <= self.most_elements else self.draw_shape()

    def draw_extent(self, usual, most):
        """For a new axis. Each of the `usual` extents fits."""
        return self.random.choice(usual)

    def draw_values(self, shape, dtype):
        if is_complex(dtype):
            return self.draw_values(shape, pg.float64) + 1j * self.draw_values(shape, pg.float64)
        if dtype in INTEGERS and self.chance(0.3):
            return self.data.integers(0, 2**64, shape, np.uint64)
        values = self.data.integers(-8, 9, shape)
        return values > 0 if dtype == pg.bool else values / 4 if is_float(dtype) else values

    def is_usable(self, values):
        return values.size <= self.most_elements and np.isfinite(wide(values)).all()

    def _append(self, results):
        for values, result in zip(self.examples, results, strict=True):
            values.append(np.asarray(result))
        if self.always(place := len(self.values) - 1, self.is_usable):
            self.usable.append(place)
        return place

    def always(self, x, holds):
        return all(holds(values[x]) for values in self.examples)

    def add_input(self, shape, dtype, between=None):
        def draw():
            values = self.data.integers(*between, shape) if between else self.draw_values(shape, dtype)
            return np.asarray(values).astype(dtype)

        varies = not self.inputs or self.chance(0.5)
        self.inputs.append(self._append([draw() for _ in self.examples] if varies else [draw()] * len(self.examples)))
        self.varied += self.inputs[-1:] * varies
        return self.inputs[-1]

    def add(self, name, apply, *operands):
        self.steps[len(self.values)] = Step(name, apply, operands)
        with np.errstate(all="ignore"):
            return self._append([apply(np, *(values[operand] for operand in operands)) for values in self.examples])

    def pick(self):
        """Mostly a recent value, which makes chains; else any, which makes shared ones."""
        return self.random.choice(self.usable[-2:] if self.chance(0.7) else self.usable)

    def real(self, x):
        if not is_complex(self.values[x].dtype):
            return x
        part = self.random.choice(("real", "imag"))
        return self.add(part, lambda xp, x: getattr(xp, part)(x), x)

    def numeric(self, x):
        return self.converted(x, self.random.choice(INTEGERS)) if self.values[x].dtype == pg.bool else x

    def converted(self, x, dtype):
        x = x if is_complex(dtype) or dtype == pg.bool else self.real(x)
        source = self.values[x].dtype
        if source == dtype:
            return x
        if is_float(source) and dtype in INTEGERS:  # NumPy's casts do not saturate.
            x = self.add("clamp", lambda xp, x: xp.fmin(abs(x), number(xp, 96, x)), x)
        elif is_inexact(dtype) and dtype.itemsize < 4:  # Those of ml_dtypes round twice, and these would overflow.
            x = self.converted(x, pg.float32)
            x = self.add("clip", lambda xp, x: xp.clip(x, -400, 400), x)
        return self.add("cast", lambda xp, x: x.astype(dtype) if xp is pg else wide(x).astype(dtype), x)

    def summable(self, x):
        """Quarters so small that every partial sum of them, or of their products, is exact."""

        def are_quarters(values):
            return (np.round(wide(values) * 4) == wide(values) * 4).all() and (abs(wide(values)) <= 3).all()

        is_exact = not is_inexact(self.values[x].dtype) or self.always(x, are_quarters)
        return x if is_exact else self.add("quantise", _quantised, x)

    def partner(self, shape, dtype, exact=False):
        """A value that broadcasts to `shape`, or has that shape if `exact`."""

        def fits(own):
            tail = shape[len(shape) - len(own) :]
            return len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own, tail, strict=True))

        shapes = {n: self.values[n].shape for n in self.usable}
        fitting = [n for n, own in shapes.items() if own == shape or (not exact and fits(own))]
        same_size = [n for n, own in shapes.items() if math.prod(own) == math.prod(shape)]
        luck = self.random.random()
        if fitting and luck < 0.55:
            return self.converted(self.random.choice(fitting), dtype)
        if same_size and luck < 0.7:
            reshaped = self.add("reshape", lambda xp, x: x.reshape(shape), self.random.choice(same_size))
            return self.converted(reshaped, dtype)
        if luck > 0.85:
            return self.add("transpose", lambda xp, x: x.T, self.add_input(shape[::-1], dtype))
        return self.add_input(tuple(n if exact or self.chance(0.7) else 1 for n in shape), dtype)

    def mask(self, shape):
        x = self.real(self.partner(shape, self.random.choice(self.dtypes), exact=True))
        return self.add("positive", lambda xp, x: x > number(xp, 0, x), x)

    def indices(self, shape, extent):
        if self.chance(0.7):
            dtypes = (pg.int32, pg.int64, *[pg.int8, pg.uint8, pg.int16, pg.uint32] * (extent < 128))
            dtype = self.random.choice(dtypes)
            return self.add_input(shape, dtype, (0 if dtype.kind == "u" else -extent, extent))
        return self.add("wrap", lambda xp, index: index % extent, self.partner(shape, pg.int64, exact=True))

    def resized(self, x, axis, *extents):
        shape = self.values[x].shape
        return (*shape[:axis], *extents, *shape[axis + 1 :])

    def growing_axis(self, x):
        """An axis that is not empty and along which the value can grow, or `None`."""
        shape = self.values[x].shape
        axes = [axis for axis, n in enumerate(shape) if n and math.prod(shape) // n * 32 <= self.most_elements]
        return self.random.choice(axes) if axes and len(shape) < 5 else None

    def any_axis(self, x):
        """Often the longest, or `None` if there is no axis."""
        shape = self.values[x].shape
        if not shape:
            return None
        return shape.index(max(shape)) if self.chance(0.4) else self.random.randrange(len(shape))
