"""RWKV's and Mamba's recurrences with a run-time batch and length give the bits of fixed sizes."""

import pytest
from run_time_sizes import Sized

import parigrad as pg
import parigrad.nn.functional as F

SIZES = (3, 19), (5, 9), (3, 64), (4, 67)


def with_gradients(f):
    def run(*inputs):
        outputs, pullback = pg.vjp(f, *inputs)
        return outputs, pullback(outputs)

    return run


def wkv(r, w, k, v, a, b, state):
    return F.wkv7(r, -abs(w), k, v, a / 8, b / 8, state)


def scan_with(layer):
    return lambda x, delta, a, b, c: layer(x, abs(delta), -abs(a), b, c)


@pytest.mark.sampled(0)
def test_wkv_needs_one_kernel_beyond_a_few_steps(device):
    harness = Sized(with_gradients(wkv), lambda n, t: [*[(n, t, 2, 8)] * 6, (n, 2, 8, 8)], device).check(*SIZES)
    assert harness.plans == harness.most_kernels("wkv") == 1
    harness.check((3, 7), (5, 5))
    assert harness.plans == 2


def test_selective_scan_needs_one_kernel(device):
    shapes = lambda n, t: [(n, t, 20), (n, t, 20), (20, 6), (n, t, 6), (n, t, 6)]  # noqa: E731
    harness = Sized(with_gradients(scan_with(F.selective_scan)), shapes, device).check(*SIZES, (3, 2))
    assert harness.plans == harness.most_kernels("selective") == 1


def test_mamba2_needs_one_trace_for_one_chunk_and_one_for_several(on_cpu):
    shapes = lambda n, t: [(n, t, 2, 4), (n, t, 2), (2,), (n, t, 1, 4), (n, t, 1, 4)]  # noqa: E731
    assert len(Sized(scan_with(F.mamba2), shapes).check((3, 19), (5, 64), (5, 130), (3, 197)).graphs) == 2
