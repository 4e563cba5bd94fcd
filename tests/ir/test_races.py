"""Kernels that reuse shared memory from chunk to chunk have no race, and the simulated GPU would see one."""

import itertools

import numpy as np
import pytest
from simulated_gpu import backend

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.ir.interpreter.machine import UnsafeKernelError
from parigrad.ir.interpreter.races import Races
from parigrad.library.selective_scan import gpu as state_space
from parigrad.runtime import plan_cache


@pytest.fixture
def fresh_simulated_gpu(monkeypatch):
    """No kernel comes from another test, or is left for one."""
    monkeypatch.setattr(plan_cache, "_caches", {})
    monkeypatch.setattr(backend._SIMULATED, "_launchers", {})
    with backend.simulated_cuda():
        yield


def scan_over_three_chunks():
    generator, length = np.random.default_rng(0), 2 * state_space.CHUNK + 5
    shapes = [(1, length, 64), (1, length, 64), (64, 16), (1, length, 16), (1, length, 16)]
    inputs = [generator.uniform(0, 0.2, shape).astype(np.float32) for shape in shapes]
    y, pullback = pg.vjp(lambda *arrays: F.selective_scan(*arrays)[0], *map(pg.asarray, inputs))
    return [np.asarray(x) for x in (y, *pullback(y))]


def test_the_selective_scan_has_no_race(fresh_simulated_gpu):
    with pg.default_device("cpu"):
        expected = scan_over_three_chunks()
    for found, wanted in zip(scan_over_three_chunks(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.mark.parametrize("dropped", range(3), ids=["before the stores", "before the loads", "before the sums"])
def test_a_missing_barrier_is_a_race(dropped, fresh_simulated_gpu, monkeypatch):
    barrier, numbers = state_space.barrier, itertools.count()
    monkeypatch.setattr(state_space, "barrier", lambda builder: next(numbers) % 3 == dropped or barrier(builder))
    with pytest.raises(UnsafeKernelError, match="a race"):
        scan_over_three_chunks()


@pytest.mark.parametrize(
    ("first", "second", "is_race"),
    [
        ("on_write", "on_read", True),
        ("on_read", "on_write", True),
        ("on_write", "on_write", True),
        ("on_read", "on_read", False),
    ],
)
@pytest.mark.parametrize("has_barrier", [False, True])
@pytest.mark.parametrize("threads", [(0, 1), (1, 0), (1, 1)], ids=str)
def test_a_race_takes_two_threads_a_write_and_no_barrier(first, second, is_race, has_barrier, threads):
    races, addresses = Races(1, 2, 4), np.zeros((1, 2), int)
    assert not getattr(races, first)(addresses, np.arange(2) == threads[0])
    races.pass_barrier(np.full(2, has_barrier))
    found = getattr(races, second)(addresses, np.arange(2) == threads[1])
    assert found == (is_race and not has_barrier and threads[0] != threads[1])
