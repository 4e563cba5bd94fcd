"""Lazy evaluation, the statistics, running out of memory, threads and `fork`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import parigrad as pg
from parigrad.runtime import plan_cache


def test_work_waits_until_it_is_read(device):
    x = pg.asarray([1.0, 2.0])
    before = pg.stats().kernels_launched
    y = (x + 1) * 2
    assert (y.is_evaluated, pg.stats().kernels_launched) == (False, before)
    assert y.tolist() == y.tolist() == [4, 6]
    assert (y.is_evaluated, pg.stats().kernels_launched) == (True, before + 1)


def test_held_intermediate_is_kept_and_a_dropped_one_is_not(device):
    x = pg.asarray(np.ones(2**18, np.float32))
    held = x + 1
    result = (held * 2 - 1) * 3
    before = pg.stats().live_bytes
    pg.eval(result)
    assert held.is_evaluated
    assert (pg.stats().live_bytes - before) / x.nbytes == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(("length", "count"), [(1024, 1000), (1, 3000), (2**16, 3000), (2**20, 3000)])
def test_dependent_additions_are_exact(length, count, device):
    total, ones = pg.zeros(length), pg.ones(length)
    for step in range(count):
        total = total + ones
        if count > 1000 and step % 50 == 49:
            pg.async_eval(total)
            assert pg.stats().in_flight <= 10
    assert (np.asarray(total) == count).all()
    pg.synchronize()
    assert pg.stats().in_flight == 0


def test_scalars_and_empty_arrays_evaluate(device):
    assert (pg.asarray(3) * pg.asarray(-4)).item() == -12
    empty = pg.zeros((0, 3))
    assert np.asarray(empty + empty).shape == (0, 3)
    assert empty.sum(0).tolist() == [0, 0, 0]


def test_loop_over_changing_scalars_and_positions_compiles_once(device):
    x = pg.asarray(np.arange(37, dtype=np.float32))
    assert (x[0] * 0.5 + x.max()).item() == 36
    assert (x[1] * 1.5 + x.max()).item() == 37.5  # On webgpu, an offset that has changed needs another shader.
    before = pg.stats().kernels_compiled
    for step in range(2, 20):
        assert (x[step] * (step + 0.5) + x.max()).item() == step * (step + 0.5) + 36
    assert pg.stats().kernels_compiled == before


def test_zeros_of_either_sign_stay_apart(device):
    x = pg.asarray([1.0])
    assert [(x / zero).item() for zero in (0.0, -0.0)] == [pg.inf, -pg.inf]


def test_results_of_earlier_compiled_calls_are_kept(device):
    scale = pg.compile(lambda x: (x * 2, x))
    results = [scale(pg.full(1000, float(n))) for n in (1, 2, 3)]
    assert [[x.sum().item() for x in result] for result in results] == [[2000, 1000], [4000, 2000], [6000, 3000]]


def test_state_updated_in_place_spares_everything_that_shares_it(device):
    def increment(x):
        x += 1

    step, x = pg.compile(increment), pg.asarray([1.0, 2.0])
    kept = []
    for share in (pg.Array.copy, np.asarray, lambda x: x * 1, lambda x: pg.eval(y := x.reshape(2, 1)) or y):
        kept.append(share(x))
        step(x)
    assert [np.asarray(y).flatten().tolist() for y in (*kept, x)] == [[n, n + 1] for n in range(1, 6)]


def test_host_fallback_is_counted(device):
    before = pg.stats().host_fallbacks
    assert (pg.linalg.inv(pg.ones((1, 1)) * 2) + 1).tolist() == [[1.5]]
    assert pg.stats().host_fallbacks == before + 1


def test_live_bytes_follow_the_arrays(device):
    x = pg.asarray(np.ones(2**20, np.float32))
    during = pg.stats()
    del x
    assert during.live_bytes - pg.stats().live_bytes == 2**22
    assert pg.stats().peak_bytes >= during.live_bytes


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
def test_running_out_of_memory_raises_and_work_goes_on(wrap, device):
    def huge_temporary(x):
        outer = x[:, None] * x
        return (outer + outer.T).sum()

    x = pg.asarray(np.ones(2**20, np.float32))
    for huge in (lambda x: x[:, None] * x, huge_temporary):
        with pytest.raises(MemoryError, match="4.0 TiB.*smaller") as caught:
            pg.eval(wrap(huge)(x))
        assert isinstance(caught.value, pg.Error)
    assert x.sum().item() == 2**20


def test_threads_share_lazy_arrays(device):
    shared = pg.arange(1000) * 2
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda n: (shared + n).sum().item(), range(40)))
    assert totals == [999_000 + 1000 * n for n in range(40)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_computes_the_same_product():
    x = pg.asarray(np.random.default_rng(0).normal(size=(700, 700)), pg.float32, device="cpu")
    expected = np.asarray(x @ x)
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # Ends a child that hangs.
            status = int(not np.array_equal(np.asarray(x @ x), expected))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(np.asarray(x @ x), expected)


def test_the_first_use_of_a_number_has_the_plan_of_later_ones(device):
    x, counts = pg.asarray(np.ones((3, 11), np.float32)), []
    for _ in range(2):
        assert (pg.exp(x - x) * 8128.5 + 4096.25).tolist() == [[12224.75] * 11] * 3
        counts.append(len(plan_cache._caches[x.device]))
    assert counts[0] == counts[1]
