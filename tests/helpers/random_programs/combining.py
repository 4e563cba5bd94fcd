"""Moves that combine many elements into each result: reductions, scans, sorts, products and loops."""

import math

import numpy as np

import parigrad as pg
from parigrad.core.dtypes import is_complex, is_float, is_inexact
from random_programs.builder import number, rounded_once, wide
from random_programs.elementwise import draw_binary

_RUNNING = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _factors(p, x, count):
    """Values of which any `count` have an exact product that is not zero."""
    x = p.numeric(x)
    dtype = p.values[x].dtype
    if not is_inexact(dtype):
        return p.add("odd", lambda xp, x: x | 1, x)
    large, small = (1j, -1) if is_complex(dtype) else (-2, 0.5) if count < 60 else (-1, 1)
    return p.add("factors", lambda xp, x: xp.where(x > number(xp, 0, x), large, small).astype(dtype), p.real(x))


def _comparable(p, x):
    """Real values, at times with NaN among them."""
    x = p.real(x)
    if not is_float(p.values[x].dtype) or p.chance(0.8):
        return x
    return p.add("with NaN", lambda xp, x: xp.where(x == number(xp, 0.75, x), number(xp, math.nan, x), x), x)


def _operand(p, x, how, count):
    if how == "sum":
        return p.summable(p.numeric(x))
    return _factors(p, x, count) if how == "prod" else _comparable(p, x)


def reduce(p, x, axes=None, keepdims=None):
    shape = p.values[x].shape
    if axes is None:
        axes = tuple(axis for axis in range(len(shape)) if p.chance(0.5))
    options = {"axis": axes, "keepdims": p.chance(0.5) if keepdims is None else keepdims}
    how = p.random.choice(("sum", "sum", "prod", "any", "all", *["max", "min"] * bool(p.values[x].size)))
    x = _operand(p, x, how, math.prod(shape[axis] for axis in axes))
    return p.add(f"{how} {axes}", rounded_once(lambda xp, x: getattr(xp, how)(x, **options)), x)


def normalise(p, x):
    """The pattern of softmax and the norms: a reduction that is broadcast back."""
    rank, dtype = p.values[x].ndim, p.values[x].dtype
    axes = tuple(range(p.random.randint(0, rank), rank)) if p.chance(0.3) else (-1,)[:rank]
    if (statistic := reduce(p, x, axes if p.chance(0.8) else None, keepdims=True)) in p.usable:
        p.add(*draw_binary(p, dtype), x, p.converted(statistic, dtype))


def arg_extreme(p, x):
    if p.values[x].size:
        how, axis = p.random.choice(("argmax", "argmin")), p.any_axis(x) if p.chance(0.8) else None
        p.add(f"{how} {axis}", lambda xp, x: getattr(xp, how)(x if xp is pg else wide(x), axis=axis), _comparable(p, x))


def running(p, x, how, axis):
    def apply(xp, x):
        if xp is pg:
            return getattr(pg, f"cum{how}")(x, axis, reverse=reverse, exclusive=exclusive)
        results = _RUNNING[how].accumulate(np.flip(x, axis) if reverse else x, axis)
        if exclusive:
            results = np.roll(results, 1, axis)
            np.moveaxis(results, axis, 0)[:1] = _RUNNING[how].identity
        return np.flip(results, axis) if reverse else results

    reverse, exclusive = p.chance(0.4), how in ("sum", "prod") and p.chance(0.4)
    p.add(f"cum{how} {axis} {reverse=} {exclusive=}", rounded_once(apply), x)


def cumulative(p, x):
    if (axis := p.any_axis(x)) is not None:
        how = p.random.choice(("sum", *_RUNNING))
        running(p, _operand(p, x, how, p.values[x].shape[axis]), how, axis)


def _order(x, axis, descending, nan_first=False):
    keys = wide(x) if not descending else -wide(x) if is_float(x.dtype) else ~x
    return np.lexsort((keys, np.isnan(keys) != nan_first), axis)


def sort(p, x):
    def apply(xp, x):
        if xp is pg and is_top:
            return pg.topk(x, k, axis)[gives_order]
        if xp is pg:
            return (pg.argsort if gives_order else pg.sort)(x, axis, descending=descending)
        order = _order(x, axis, True, True).take(range(k), axis) if is_top else _order(x, axis, descending)
        return order if gives_order else np.take_along_axis(x, order, axis)

    if (axis := p.any_axis(x)) is not None:
        extent, is_top, gives_order, descending = p.values[x].shape[axis], p.chance(0.3), p.chance(0.5), p.chance(0.5)
        k = min(extent, p.random.choice((1, 2, 5, 40, p.random.randint(0, extent))))
        p.add(f"{'topk' if is_top else f'sort {descending=}'} {axis} {gives_order=}", apply, _comparable(p, x))


def search(p, x):
    def places(xp, table, sought):
        table, sought = (table, sought) if xp is pg else (wide(table), wide(sought))
        return xp.searchsorted(xp.sort(table.reshape(table.size)), sought, side=side)

    x, side = _comparable(p, x), p.random.choice(("left", "right"))
    p.add(f"searchsorted {side}", places, *p.random.sample([x, p.partner(p.draw_shape(), p.values[x].dtype)], 2))


def _product(p, name, apply, x, shape, *indices):
    x = p.numeric(x)
    other = p.partner(shape, p.values[x].dtype, exact=True)
    product = p.add(name, rounded_once(apply), p.summable(x), p.summable(other), *indices)
    if product in p.usable:
        p.follow_product(product)


def _draw_columns(p, shape):
    widest = p.most_elements // max(1, *shape[-1:], math.prod(shape[:-1]))
    return p.draw_extent([n for n in (1, 2, 15, 16, 33, 64, 65, 130) if n <= max(widest, 1)], widest)


def matmul(p, x):
    if shape := p.values[x].shape:
        batch = shape[:-2] if p.chance(0.5) and math.prod(shape[:-2]) < 20 else ()
        _product(p, "matmul", lambda xp, a, b: a @ b, x, (*batch, shape[-1], _draw_columns(p, shape)))


def gather_mm(p, x):
    def apply(xp, a, b, left, right):
        return pg.gather_mm(a, b, left, right) if xp is pg else a.reshape(count, *shape[-2:])[left] @ b[right]

    if len(shape := p.values[x].shape) > 1 and (count := math.prod(shape[:-2])):
        picks = p.random.choice((1, 3, 20 if math.prod(shape[-2:]) < 500 else 2))
        indices = p.indices((picks,), count), p.indices(p.random.choice(((picks,), (2, 1))), 3)
        _product(p, "gather_mm", apply, x, (3, shape[-1], _draw_columns(p, shape)), *indices)


def einsum(p, x):
    extents = dict(zip("abcdefghij", p.values[x].shape, strict=False))
    left = "".join(extents)
    extents["z"] = p.random.choice((1, 2, 5))
    right = "".join(p.random.sample(list(extents), p.random.randint(0, len(extents))))
    labels = sorted({*left, *right})
    kept = "".join(p.random.sample(labels, p.random.randint(len(labels) // 2, len(labels))))
    formula = f"{left},{right}->{kept}"
    _product(p, formula, lambda xp, a, b: xp.einsum(formula, a, b), x, tuple(extents[label] for label in right))


def loop(p, x):
    """A `scan` along the first axis, whose body also reads a value from outside."""

    def apply(xp, rows, carry, outside):
        def body(carry, row):
            new = first(xp, xp.flip(carry), row)
            return second(xp, new, outside), carry if gives_old else new

        if xp is pg:
            last, results = pg.scan(body, carry, rows, reverse=reverse)
        else:
            last, results = carry, np.empty_like(rows)
            for n in range(len(rows))[:: -1 if reverse else 1]:
                last, results[n] = body(last, rows[n])
        return xp.concat([results, xp.expand_dims(last, 0)])

    shape, dtype = p.values[x].shape, p.values[x].dtype
    if shape and shape[0] <= 17:
        (first_name, first), (second_name, second) = p.draw_bounded_binary(dtype), p.draw_bounded_binary(dtype)
        reverse, gives_old = p.chance(0.5), p.chance(0.5)
        operands = x, p.partner(shape[1:], dtype, exact=True), p.partner(shape[1:], dtype)
        p.add(f"scan {first_name}, {second_name} {reverse=} {gives_old=}", apply, *operands)
