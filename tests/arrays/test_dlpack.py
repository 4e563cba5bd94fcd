"""DLPack with NumPy: what is shared, what is copied, and how long memory lives."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
from devices import is_webgpu
from numpy.testing import assert_array_equal

import parigrad as pg
from parigrad.core.dtypes import ALL_DTYPES
from parigrad.graph.node import ArrayType
from parigrad.runtime import dlpack


class Legacy:
    """A producer from before DLPack 1.0."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("wrap", [lambda x: x, Legacy], ids=["versioned", "legacy"])
@pytest.mark.parametrize("dtype", [pg.bool, pg.int8, pg.uint64, pg.float16, pg.float32, pg.complex128], ids=str)
def test_numpy_shares_memory_both_ways(dtype, wrap):
    source = np.arange(6).reshape(2, 3).astype(dtype)
    x = pg.from_dlpack(wrap(source), copy=False)
    back = np.from_dlpack(wrap(x))
    assert x.device == "cpu" and np.shares_memory(back, source) and not back.flags.writeable
    assert_array_equal(back, source, strict=True)


@pytest.mark.parametrize("shape", [(), (0, 2), (3,)], ids=str)
def test_every_dtype_survives_a_capsule(shape):
    for dtype in ALL_DTYPES:
        values = np.ones(shape, dtype)
        assert_array_equal(np.asarray(pg.from_dlpack(Legacy(pg.asarray(values, device="cpu")))), values, strict=True)


VIEWS = {
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, 4:0:-2],
    "broadcast": lambda x: np.broadcast_to(x[1], (2, 6)),
    "misaligned": lambda x: np.ndarray((5,), x.dtype, x, offset=1),
}


@pytest.mark.parametrize("name", VIEWS)
def test_memory_that_kernels_cannot_read_is_copied_at_the_call(name):
    source = np.arange(24, dtype=np.int32).reshape(4, 6)
    view = VIEWS[name](source)
    with pytest.raises(BufferError, match="Leave copy=False out"):
        pg.from_dlpack(view, copy=False)
    x, expected = pg.from_dlpack(view), view.copy()
    source[...] = -1
    assert_array_equal(np.asarray(x), expected, strict=True)


def test_a_copy_shares_nothing():
    source = np.ones(3)
    x = pg.from_dlpack(source, copy=True)
    source[0] = 5
    np.from_dlpack(x, copy=True)[1] = 5
    assert x.tolist() == [1, 1, 1]


def test_shared_memory_is_never_written_or_reused():
    @pg.compile
    def increment(x):
        x += 1

    source, own = np.ones(3), pg.ones(3, device="cpu") * 1
    borrowed, lent = pg.from_dlpack(source), np.from_dlpack(own)
    for _ in range(3):
        increment(borrowed)
        increment(own)
    assert (borrowed.tolist(), own.tolist(), source.tolist(), lent.tolist()) == ([4] * 3, [4] * 3, [1] * 3, [1] * 3)


def test_memory_lives_exactly_as_long_as_its_last_user():
    source = np.ones(3)
    watched, x = weakref.ref(source), pg.from_dlpack(source)
    back, unused = np.from_dlpack(x), x.__dlpack__()
    del source, x, unused
    gc.collect()
    assert watched() is not None and back.tolist() == [1, 1, 1]
    del back
    assert watched() is None


def test_any_device_exchanges_copies_with_the_cpu(device):
    x = pg.from_dlpack(np.arange(3), device=device)
    assert x.device == device and pg.from_dlpack(x).device == device
    assert np.from_dlpack(x + 1, device="cpu").tolist() == [1, 2, 3]
    if device != "cpu":
        with pytest.raises(BufferError, match="copy"):
            np.from_dlpack(x, device="cpu", copy=False)
        with pytest.raises(BufferError, match="copy"):
            pg.from_dlpack(np.arange(3), device=device, copy=False)
    if is_webgpu(device):
        with pytest.raises(BufferError, match=r"\.to\('cpu'\)"):
            x.__dlpack__()


def test_a_capsule_describes_device_memory_without_reading_it():
    array_type = ArrayType((2, 3), pg.bfloat16)
    lease = dlpack.Lease(256, array_type, None)  # No process can read this address.
    watched, capsule = weakref.ref(lease), dlpack.make_capsule(lease, (2, 1), versioned=True, is_copy=False)
    foreign = dlpack.consume_capsule(capsule)
    del lease, capsule
    assert foreign[:4] == (256, array_type, (3, 1), (2, 1)) and watched() is not None
    del foreign
    assert watched() is None


def test_mistakes_name_the_cure():
    with pytest.raises(pg.DTypeError, match="asarray"):
        pg.from_dlpack([1])
    with pytest.raises(pg.ArgumentError, match="Pass None"):
        pg.ones(1, device="cpu").__dlpack__(stream=1)


def test_exit_is_quiet_while_memory_is_shared():
    program = """
import numpy as np, parigrad as pg
x = pg.from_dlpack(np.ones(3))
np.kept = [np.from_dlpack(x), x.__dlpack__(), x]
try:
    [x.__dlpack__(), 1 / 0]
except ZeroDivisionError:
    pass
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
