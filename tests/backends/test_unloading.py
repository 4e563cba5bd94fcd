"""Kernels are unloaded once nothing can run them, so that a process that meets ever new ones stays the same size."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from devices import is_software
from op_table import FULL

import parigrad as pg
from parigrad.backends import backend_for, current_device
from parigrad.backends.kernel_cache import KernelCache
from parigrad.runtime import plan_cache

TABLES = {"cpu": "_kernels", "cuda": "_launchers", "webgpu": "_pipelines"}


class Kernel:
    def __init__(self, name, unloaded):
        self.nbytes, self.unload = 10, lambda: unloaded.append(name)


def test_a_kernel_stays_while_it_is_held_or_among_the_latest():
    cache, unloaded = KernelCache(max_bytes=20), []
    cache["held"] = held = Kernel("held", unloaded)
    cache["a"] = cache["also a"] = Kernel("a", unloaded)
    for name in "bcd":
        cache[name] = Kernel(name, unloaded)
    assert unloaded == ["a", "b"] and cache.get("also a") is None and len(cache) == 3
    assert cache.get("held") is held
    del held
    cache["e"] = Kernel("e", unloaded)
    assert sorted(unloaded) == ["a", "b", "c", "d"]


@pytest.fixture
def forgetful(device, monkeypatch):
    """The device keeps no kernel that a program does not hold. Gives its cache."""
    backend = backend_for(current_device())
    monkeypatch.setattr(backend, TABLES[backend.device.kind], cache := KernelCache(max_bytes=0))
    monkeypatch.setattr(plan_cache, "_caches", {})
    return cache


def churn(lengths):
    for length in lengths:
        plan_cache._caches.clear()
        assert (pg.asarray(np.ones((length, 3), np.float32)) @ pg.ones((3, 2)) * 5).tolist() == [[15, 15]] * length


def test_dropped_programs_let_their_kernels_go_and_a_compiled_function_keeps_its_own(forgetful):
    cube, x = pg.compile(lambda x: x * x * x - 17), pg.asarray([3.0] * 71)
    assert cube(x).tolist() == [10] * 71
    gc.disable()
    try:
        churn(range(2, 22))
    finally:
        gc.enable()
    assert len(forgetful) <= 6
    compiled = pg.stats().kernels_compiled
    assert cube(x).tolist() == [10] * 71 and pg.stats().kernels_compiled == compiled


def test_queued_work_keeps_the_kernels_of_a_program_that_was_dropped(forgetful, device):
    size = 256 if is_software(device) else 1024
    y = x = pg.asarray(np.eye(size, dtype=np.float32)[::-1].copy())
    for _ in range(40):
        y = pg.abs(y @ x)
    pg.async_eval(y)
    for length in range(2, 6):
        plan_cache._caches.clear()
        pg.async_eval(pg.arange(length) * 7)
    np.testing.assert_array_equal(y, x)


MANY_KERNELS = """
import sys, numpy as np, parigrad as pg
from parigrad.backends import backend_for, current_device
from parigrad.runtime import plan_cache

backend, count = backend_for(current_device()), int(sys.argv[2])
getattr(backend, sys.argv[1]).latest.max_bytes = 8 * backend.kernel_bytes
for length in range(1, 3 * count + 1):
    plan_cache._caches.clear()
    x = pg.asarray(np.ones(length, np.float32))
    assert (x * x + x).numpy()[-1] == 2
    if length % count == 0:
        print(open("/proc/self/statm").read().split()[1], len(open("/proc/self/maps").readlines()))
assert pg.stats().kernels_compiled == 3 * count
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_and_mapped_regions_level_off(device):
    kind = current_device().kind
    count = (300 if kind == "cpu" else 40) * (10 if FULL else 1)
    command = [sys.executable, "-c", MANY_KERNELS, TABLES[kind], str(count)]
    output = subprocess.check_output(command, env=os.environ | {"PARIGRAD_DEVICE": device}, text=True)
    (pages, regions), _, (pages_after, regions_after) = (map(int, line.split()) for line in output.splitlines())
    assert (pages_after - pages) * os.sysconf("SC_PAGE_SIZE") < (3 if kind == "cpu" else 24) << 20
    assert regions_after - regions < 40
