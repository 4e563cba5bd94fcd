"""Runs a function in exact mode on machines that differ, and the documented orders of arithmetic in NumPy."""

import contextlib
import dataclasses
import math

import numpy as np
import pytest
from devices import DEVICES, REQUIRED

import parigrad as pg
from parigrad.backends import backend_for
from parigrad.core.devices import CPU
from parigrad.core.dtypes import is_complex, is_float
from parigrad.core.trees import flatten
from parigrad.ir.cpu.processor import Processor
from parigrad.runtime import plan_cache

_NARROW = Processor(lanes=4, registers=16, threads=7)
_narrow_kernels = {}


@contextlib.contextmanager
def altered_cpu(**attributes):
    """The cpu back end with other attributes, and none of the plans that it has made so far."""
    pg.synchronize("cpu")
    with pytest.MonkeyPatch.context() as patch, pg.default_device("cpu"):
        for name, value in attributes.items():
            patch.setattr(backend_for(CPU), name, value)
        patch.setattr(plan_cache, "_caches", {})
        yield
        pg.synchronize("cpu")


def other_machines():
    """A processor whose kernels are cut for other vectors and threads, and a CUDA GPU if there is one."""
    if "cpu" in DEVICES:
        yield (
            "narrow processor",
            altered_cpu(
                target=dataclasses.replace(backend_for(CPU).target, hardware=_NARROW),
                _vector_bits=128,
                _kernels=_narrow_kernels,
            ),
        )
    if "cuda" in DEVICES and (pg.is_available("cuda") or "cuda" in REQUIRED):
        yield "cuda", pg.default_device("cuda")


def exactly(function):
    before = pg.stats().host_fallbacks
    with pg.exact():
        arrays = flatten(function())[0]
    pg.eval(arrays)
    assert pg.stats().host_fallbacks == before
    return [np.asarray(array) for array in arrays]


def bits(values):
    """With every NaN the same."""
    values = np.array(values, order="C", ndmin=1)
    if is_complex(values.dtype):
        values = values.view(values.real.dtype)
    if is_float(values.dtype):
        values[values != values] = np.nan
    return values.view(f"u{values.itemsize}")


def assert_same_bits(actual, expected, where=""):
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_array_equal(bits(ours), bits(theirs), f"result {number} {where}")


def same_everywhere(function):
    """The results of `function()`, which must be the same bits on every machine."""
    with pg.default_device("cpu"):
        expected = exactly(function)
    for name, machine in other_machines():
        with machine:
            assert_same_bits(exactly(function), expected, f"on {name}")
    return expected


def reduced(values, combine=np.add, start=0):
    """Along axis 1: of rows if that is the last, and otherwise of columns."""
    outer, length, *inner = values.shape
    longest, chunk, totals = (4096, 1024, 16) if not inner else (128, 64, 1)
    if length == 1:
        return values[:, 0]
    if length > longest:
        parts = [reduced(values[:, at : at + chunk], combine, start) for at in range(0, length, chunk)]
        return reduced(np.stack(parts, 1), combine, start)
    kept = np.full((outer, totals, *inner), start, values.dtype)
    for place in range(length):
        kept[:, place % totals] = combine(kept[:, place % totals], values[:, place])
    while (half := kept.shape[1] // 2) > 0:
        kept = combine(kept[:, :half], kept[:, half:])
    return kept[:, 0]


def running_sum(values):
    """Along axis 1."""
    chunks = [values[:, at : at + 256] for at in range(0, values.shape[1], 256)]
    starts = np.full_like(values[:, :1], -0.0)
    if chunks[1:]:
        starts = np.concatenate([starts, running_sum(np.stack([reduced(chunk) for chunk in chunks[:-1]], 1))], 1)
    sums = [np.add.accumulate(np.concatenate([starts[:, n : n + 1], x], 1), 1)[:, 1:] for n, x in enumerate(chunks)]
    return np.concatenate(sums, 1)


def _fused(a, b, c):
    """a * b + c in float32, rounded once. The float64 sum is rounded to odd, so that narrowing it is safe."""
    product, c = a.astype(np.float64) * b, c.astype(np.float64)
    total = product + c
    error = (product - (total - (total - product))) + (c - (total - product))
    odd = np.nextafter(total, np.copysign(np.inf, error))
    return np.where((error != 0) & (total.view(np.int64) & 1 == 0), odd, total).astype(np.float32)


def product(a, b):
    """Of two float32 matrices."""
    (rows, inner), columns = a.shape, b.shape[1]
    chunk = inner if inner < 2048 else 512 if inner <= 16384 else 2048
    chains = np.zeros((math.ceil(inner / chunk), rows, columns), np.float32)
    for k in range(inner):
        chains[k // chunk] = _fused(a[:, k, None], b[k], chains[k // chunk])
    return sum(chains, np.float32(0)) if inner >= 2048 else chains[0]
