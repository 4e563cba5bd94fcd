"""Arrays that hold given values in a randomly chosen layout."""

import numpy as np

import parigrad as pg


def any_layout(values, chooser):
    """A view of an array whose axes are permuted, and each reversed, spaced out or left alone."""
    axes = chooser.sample(range(values.ndim), values.ndim)
    steps = [chooser.choice([1, -1, 2]) for _ in axes]
    key, permuted = tuple(slice(None, None, step) for step in steps), values.transpose(axes)
    stored = np.zeros([extent * abs(step) for extent, step in zip(permuted.shape, steps, strict=True)], values.dtype)
    stored[key] = permuted
    return pg.permute_dims(pg.asarray(stored)[key], tuple(np.argsort(axes).tolist()))
