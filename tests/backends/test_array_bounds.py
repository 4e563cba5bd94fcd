"""Kernels keep within their arrays' memory."""

import ctypes
import mmap

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import parigrad as pg
from parigrad.backends import backend_for
from parigrad.backends.allocator import Buffer
from parigrad.core.devices import CPU

WORK = {
    "map": lambda xp, x: -x,
    "flip": lambda xp, x: xp.flip(x) + x,
    "whole view": lambda xp, x: x.reshape(1, -1) * 2,
    "concat": lambda xp, x: xp.concat([x, x[:1], x]),
    "take": lambda xp, x: xp.take(x, (x > 0).astype(xp.int64) * (x.size - 1)),
    "max": lambda xp, x: x - x.max(),
}


def before_a_closed_page(nbytes):
    """A buffer past whose end any read or write is a segmentation fault."""
    end = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, end + 2**18), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + end), ctypes.c_size_t(2**18), 0) == 0
    return Buffer(None, pages.ctypes.data + end - nbytes, nbytes, pages[end - nbytes : end])


@pytest.mark.parametrize("name", WORK)
@pytest.mark.parametrize("dtype", [pg.float32, pg.int8])
def test_kernels_touch_nothing_beyond_their_arrays(name, dtype, monkeypatch):
    for size in 2, 63, 65, 513, 4097, 16383:
        values = np.random.default_rng(size).integers(-8, 9, size).astype(dtype)
        with monkeypatch.context() as patch:
            patch.setattr(backend_for(CPU), "allocate", before_a_closed_page)
            assert_array_equal(np.asarray(WORK[name](pg, pg.asarray(values, device="cpu"))), WORK[name](np, values))
