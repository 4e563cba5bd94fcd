"""Fourier transforms, against NumPy in float64."""

import math

import numpy as np
import pytest
from devices import is_webgpu
from op_table import FULL

import parigrad as pg

LENGTHS = [1, 2, 7, 17, 60, 143, 256, 1009, 1001, 4096, 8192, 6561, 1 << 16, 3 * 5**6]
if FULL:
    LENGTHS += [*range(3, 140), 13**3, 2 * 13**3, 1 << 15, 65537, 1 << 20, 1 << 22]


def signal(*shape, dtype=np.complex64):
    generator = np.random.default_rng(0)
    values = generator.normal(size=shape) + 1j * generator.normal(size=shape)
    return (values if np.dtype(dtype).kind == "c" else values.real).astype(dtype)


def assert_transforms(name, x, *arguments, **options):
    """The error's norm is within a few epsilon of the result's: rounding grows like the root of the stages."""
    actual = np.asarray(getattr(pg.fft, name)(pg.asarray(x), *arguments, **options))
    expected = getattr(np.fft, name)(x.astype(np.result_type(x, np.float64)), *arguments, **options)
    assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind)
    assert actual.real.dtype == x.real.dtype
    bound = np.finfo(x.dtype).eps * (2 + math.sqrt(math.log2(x.size + 1)))
    assert np.linalg.norm((actual - expected).ravel()) <= bound * np.linalg.norm(expected.ravel())


def test_four_points(natively):
    np.testing.assert_allclose(np.asarray(pg.fft.fft(pg.asarray([1, 2j, -3, 4]))), [2 + 2j, 6 + 4j, -6 - 2j, 2 - 4j])


@pytest.mark.parametrize("length", LENGTHS)
def test_rows_of_any_length(length, natively):
    assert_transforms("fft", signal(19 if length < 2000 else 3 if length < 1 << 17 else 1, length))


@pytest.mark.parametrize("shape", [(24, 2), (2, 100, 21), (1200, 5), (37, 8), (3, 4096, 16)])
def test_columns(shape, natively):
    assert_transforms("ifft", signal(*shape), axis=-2)


@pytest.mark.parametrize("length", [30, 101, 2048, 1 << 16])
def test_double_precision(length, device):
    before = pg.stats().host_fallbacks
    assert_transforms("ifft", signal(3, length, dtype=np.complex128), norm="ortho")
    assert pg.stats().host_fallbacks == before or is_webgpu(device)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fft", {"n": 8, "axis": 0, "norm": "forward"}),
        ("ifft", {"n": 4, "norm": "forward"}),
        ("fft2", {"norm": "ortho"}),
        ("ifft2", {}),
        ("fftn", {}),
        ("ifftn", {"s": (4, -1), "axes": (2, 0)}),
        ("rfft", {}),
        ("rfft", {"axis": 1}),
        ("irfft", {}),
        ("irfft", {"n": 7, "axis": 0}),
        ("irfft", {"n": 1}),
        ("rfft2", {}),
        ("irfft2", {"s": (5, 6)}),
        ("rfftn", {"axes": (2, 0)}),
        ("irfftn", {"norm": "ortho"}),
        ("hfft", {"n": 9}),
        ("ihfft", {}),
        ("fftshift", {}),
        ("ifftshift", {"axes": 1}),
    ],
)
def test_function_matches_numpy(name, options, natively):
    is_real = name.startswith(("rfft", "ihfft"))
    assert_transforms(name, signal(3, 5, 6, dtype=np.float32 if is_real else np.complex64), **options)


@pytest.mark.parametrize("name", ["fftfreq", "rfftfreq"])
@pytest.mark.parametrize("n", [1, 6, 7])
def test_frequencies_match_numpy(name, n):
    np.testing.assert_allclose(np.asarray(getattr(pg.fft, name)(n, d=0.3)), getattr(np.fft, name)(n, d=0.3), rtol=1e-7)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_the_longest_rows_compile_for_cuda(dtype):
    sources = pytest.importorskip("test_cuda_sources")
    x = pg.asarray(signal(2, 8192, dtype=dtype), device="cpu")
    plan = sources.plan_for("sm_90", lambda: pg.fft.fft(x))
    assert len(plan.steps) == (1 if dtype is np.complex64 else 2)
    sources.assert_compiles(plan, "sm_90")


def test_gradient_of_a_filter_is_the_filter_reversed(natively):
    x, taps, weights = signal(3, 12, dtype=np.float32)

    def filtered(x):
        return (pg.fft.irfft(pg.fft.rfft(x) * pg.fft.rfft(pg.asarray(taps))) * pg.asarray(weights)).sum()

    expected = [np.roll(taps, shift) @ weights for shift in range(12)]
    np.testing.assert_allclose(np.asarray(pg.grad(filtered)(pg.asarray(x))), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pg.fft.fft(x, n=0), "1 or more"),
        (lambda x: pg.fft.fft(x[:, :0]), "0 points"),
        (lambda x: pg.fft.fft(x, norm="unit"), "'ortho'"),
        (lambda x: pg.fft.fft(x, axis=2), "out of range"),
        (lambda x: pg.fft.fftn(x, s=(2,), axes=(0, 1)), "one length for each"),
        (lambda x: pg.fft.rfft(pg.fft.fft(x)), "pg.real"),
    ],
)
def test_a_bad_transform_is_refused_with_its_cause(call, message):
    with pytest.raises(pg.Error, match=message):
        call(pg.ones((2, 3)))
