"""Fills arrays in place, from the global random stream."""

from parigrad.arrays import random
from parigrad.arrays.array import Array

__all__ = ["constant_", "normal_", "ones_", "uniform_", "zeros_"]


def constant_(array: Array, val: float) -> Array:
    array[...] = val
    return array


def zeros_(array: Array) -> Array:
    return constant_(array, 0)


def ones_(array: Array) -> Array:
    return constant_(array, 1)


def normal_(array: Array, mean: float = 0.0, std: float = 1.0) -> Array:
    array[...] = random.normal(array.shape, mean, std, dtype=array.dtype, device=array.device)
    return array


def uniform_(array: Array, a: float = 0.0, b: float = 1.0) -> Array:
    array[...] = random.uniform(array.shape, a, b, dtype=array.dtype, device=array.device)
    return array
