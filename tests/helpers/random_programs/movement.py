"""Moves that rearrange, pick and replace elements."""

import math

import numpy as np

import parigrad as pg
from random_programs.builder import number, rounded_once


def _draw_slice(p, extent):
    ends = [p.random.choice((None, None, p.random.randint(-extent, extent))) for _ in range(2)]
    part = slice(*ends, p.random.choice((1, 1, -1, 2, -2, 3)))
    return part if p.chance(0.6) and (range(extent)[part] or p.chance(0.05)) else slice(None)


def _assigned(xp, x, key, values):
    x = x.copy() if xp is pg else np.array(x)
    x[key] = values
    return x


def view(p, x):
    shape, size = p.values[x].shape, p.values[x].size
    kind = p.random.choice(("permute", "permute", "slice", "slice", "reshape", "reshape", "broadcast", "diagonal"))
    if kind == "permute":
        axes = p.random.sample(range(len(shape)), len(shape))
        p.add(f"permute {axes}", lambda xp, x: xp.permute_dims(x, axes), x)
    elif kind == "slice":
        key = tuple(_draw_slice(p, extent) for extent in shape)
        p.add(f"slice {key}", lambda xp, x: x[key], x)
    elif kind == "diagonal" and len(shape) > 2:
        options = p.random.randint(-1, 1), *p.random.sample(range(len(shape)), 2)
        p.add(f"diagonal {options}", lambda xp, x: xp.diagonal(x, *options), x)
    elif kind == "reshape" and size:
        extents = []
        for _ in range(p.random.randrange(3)):
            extents.append(p.random.choice([n for n in range(1, 65) if size // math.prod(extents) % n == 0]))
        extents.insert(p.random.randint(0, len(extents)), -1)
        p.add("reshape", lambda xp, x: x.reshape(extents), x)
    elif len(shape) < 4 and size * 17 <= p.most_elements:
        axis = p.random.randint(0, len(shape))
        grown = (*shape[:axis], p.random.choice((2, 3, 16, 17)), *shape[axis:])
        p.add("broadcast", lambda xp, x: xp.broadcast_to(xp.expand_dims(x, axis), grown), x)


def transpose(p, x):
    """A view that is read across the grain of memory, after a split if the value has one long axis."""
    size = p.values[x].size
    if splits := [n for n in range(16, 300) if size % n == 0 and size // n >= 16 and p.chance(0.1)]:
        rows = p.random.choice(splits)
        x = p.add("reshape", lambda xp, x: x.reshape(rows, -1), x)
    p.add("transpose", lambda xp, x: x.T, x)


def concat(p, x):
    if (axis := p.growing_axis(x)) is not None:
        extents = p.random.choices((0, 1, 3, 16, *[p.values[x].shape[axis]] * 3), k=p.random.randint(1, 3))
        parts = [x, *(p.partner(p.resized(x, axis, n), p.values[x].dtype, exact=True) for n in extents)]
        p.random.shuffle(parts)
        p.add(f"concat {axis}", lambda xp, *parts: xp.concat(parts, axis=axis), *parts)


def repetition(p, x):
    if (axis := p.any_axis(x)) is None:
        return
    shape, count = p.values[x].shape, p.random.choice((0, *[1, 2, 2, 3] * 4))
    widths = [(p.random.randrange(6), p.random.randrange(3)) if n == axis else (0, 0) for n in range(len(shape))]
    mode = p.random.choice(("constant", *["edge", "reflect", "symmetric", "wrap"] * bool(p.values[x].size)))
    shift, counts = p.random.randint(-70, 70), p.data.integers(0, 3, shape[axis])
    choices = {
        f"pad {widths} {mode}": lambda xp, x: xp.pad(x, widths, mode),
        f"roll {shift} {axis}": lambda xp, x: xp.roll(x, shift, axis),
        f"roll {shift}": lambda xp, x: xp.roll(x, shift),
        f"tile {axis}": lambda xp, x: xp.tile(x, (count, *[1] * (len(shape) - axis - 1))),
        f"repeat {axis}": lambda xp, x: xp.repeat(x, count, axis=axis),
        f"repeat unevenly {axis}": lambda xp, x: xp.repeat(x, counts, axis=axis),
    }
    p.add(*p.random.choice(list(choices.items())), x)


def _draw_indices(p, x, axis):
    extent = p.values[x].shape[axis]
    shape = p.draw_extent(((), 0, 1, 5, 16, 19, (2, 8)), p.most_elements * extent // max(p.values[x].size, 1))
    return p.indices(shape if isinstance(shape, tuple) else (shape,), extent)


def take(p, x):
    if (axis := p.growing_axis(x)) is not None:
        p.add(f"take {axis}", lambda xp, x, index: xp.take(x, index, axis=axis), x, _draw_indices(p, x, axis))


def scatter_add(p, x):
    def added(xp, x, index, updates):
        if xp is pg:
            return pg.scatter_add(x, index, updates, axis)
        np.add.at(x := np.array(x), (slice(None),) * axis + (index,), updates)
        return x

    if (axis := p.growing_axis(x)) is not None:
        x, index = p.numeric(x), _draw_indices(p, x, axis)
        updates = p.partner(p.resized(x, axis, *p.values[index].shape), p.values[x].dtype, exact=True)
        p.add(f"scatter_add {axis}", rounded_once(added), p.summable(x), index, p.summable(updates))


def along_axis(p, x):
    def put(xp, x, index, values):
        if xp is pg:
            return pg.put_along_axis(x, index, values, axis)
        np.put_along_axis(x := np.array(x), index, values, axis)
        return x

    if (axis := p.growing_axis(x)) is None:
        return
    extent = p.values[x].shape[axis]
    index = p.indices(shape := p.resized(x, axis, p.random.choice((1, 3, 17, extent))), extent)
    if p.chance(0.4):
        p.add(f"take_along_axis {axis}", lambda xp, x, index: xp.take_along_axis(x, index, axis=axis), x, index)
    else:
        p.add(f"put_along_axis {axis}", put, x, index, p.partner(shape, p.values[x].dtype))


def assign(p, x):
    key = tuple(_draw_slice(p, extent) for extent in p.values[x].shape)
    values = p.partner(p.values[x][key].shape, p.values[x].dtype)
    p.add(f"assign {key}", lambda xp, x, values: _assigned(xp, x, key, values), x, values)


def advanced_index(p, x):
    """Reads or assigns through a mix of slices, integers, new axes and index arrays."""
    shape, common = p.values[x].shape, p.random.choice(((3,), (1,), (2, 3), (7,)))
    parts, arrays = [], {}
    for extent in shape:
        parts += [None] * (len(shape) < 4 and p.chance(0.1))
        if extent and p.chance(0.5):
            arrays[len(parts)] = p.indices(tuple(n if p.chance(0.8) else 1 for n in common), extent)
        parts.append(p.random.randrange(-extent, extent) if extent and p.chance(0.2) else _draw_slice(p, extent))

    def key(indices):
        given = dict(zip(arrays, indices, strict=True))
        return tuple(given.get(n, part) for n, part in enumerate(parts))

    name = str(key(["array"] * len(arrays)))
    if p.chance(0.5):
        p.add(f"index {name}", lambda xp, x, *indices: x[key(indices)], x, *arrays.values())
    else:
        values = p.partner(p.values[x][key([p.values[n] for n in arrays.values()])].shape, p.values[x].dtype)
        p.add(f"assign {name}", lambda xp, x, new, *at: _assigned(xp, x, key(at), new), x, values, *arrays.values())


def masked(p, x):
    if not (shape := p.values[x].shape):
        return
    first = p.random.randrange(len(shape))
    covered, before = shape[first : p.random.randint(first + 1, len(shape))], (slice(None),) * first
    if not p.shapes_follow_data or p.chance(0.3):
        p.add(f"fill {first}", lambda xp, x, at: _assigned(xp, x, (*before, at), number(xp, 1, x)), x, p.mask(covered))
        return
    chosen = p.add(f"mask {first}", lambda xp, x, mask: x[*before, mask], x, mask := p.mask(covered))
    if p.chance(0.5):
        values = p.partner(p.values[chosen].shape, p.values[x].dtype)
        p.add(f"assign mask {first}", lambda xp, x, at, new: _assigned(xp, x, (*before, at), new), x, mask, values)


def dynamic_slice(p, x):
    def window(start):
        return (slice(None),) * axis + (slice(int(start), int(start) + size),)

    def read(xp, x, start):
        return pg.dynamic_slice(x, start, size, axis) if xp is pg else x[window(start)]

    def update(xp, x, new, start):
        return pg.dynamic_update_slice(x, new, start, axis) if xp is pg else _assigned(np, x, window(start), new)

    if (axis := p.any_axis(x)) is None or not (extent := p.values[x].shape[axis]):
        return
    size = p.random.choice((1, extent, p.random.randint(1, extent)))
    start = p.add_input((), p.random.choice((pg.int32, pg.int64)), (0, extent - size + 1))
    if p.chance(0.5):
        p.add(f"dynamic_slice {axis}", read, x, start)
    else:
        new = p.partner(p.resized(x, axis, size), p.values[x].dtype, exact=True)
        p.add(f"dynamic_update_slice {axis}", update, x, new, start)
