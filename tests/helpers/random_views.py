"""Random strided views, each as a layout and as NumPy's view of an array that holds its own positions."""

import math

import numpy as np

from parigrad.ir.layout import Layout


def positions(layout):
    grids = np.indices(layout.shape, np.int64, sparse=True)
    steps = (grid * stride for grid, stride in zip(grids, layout.strides, strict=True))
    return np.asarray(sum(steps, np.int64(layout.offset)))


def random_shape(generator, size):
    shape = []
    while size > 1 or generator.random() < 0.2:
        shape.append(generator.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return tuple(shape)


def random_view(generator):
    """The layout, the view, and the size of the array beneath them."""
    shape = tuple(generator.choice([1, 1, 2, 3, 4, 6]) for _ in range(generator.randint(1, 4)))
    size = math.prod(shape)
    layout, view = Layout.contiguous(shape), np.arange(size, dtype=np.int64).reshape(shape)
    for kind in generator.choices(["permute", "slice", "broadcast"], k=generator.randint(0, 3)):
        if kind == "permute":
            axes = tuple(generator.sample(range(view.ndim), view.ndim))
            layout, view = layout.permuted(axes), view.transpose(axes)
        elif kind == "slice":
            axis, step = generator.randrange(view.ndim), generator.choice([1, 1, 2, 3, -1, -2])
            start = generator.randrange(view.shape[axis])
            length = generator.randint(1, len(range(view.shape[axis])[start::step]))
            before = (slice(None),) * axis
            view = view[(*before, slice(start, None, step))][(*before, slice(length))]
            layout = layout.sliced(axis, start, length, step)
        else:
            grown = (*[2] * (generator.random() < 0.3), *(generator.randint(1, 3) if n == 1 else n for n in view.shape))
            layout, view = layout.broadcast(grown), np.broadcast_to(view, grown)
    return layout, view, size
