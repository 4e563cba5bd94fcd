"""Fourier transforms, and random draws. A `seed` is refused, since no two runtimes draw the same numbers from one."""

from parigrad.arrays import elementwise as ew
from parigrad.arrays import fft, manipulation, random
from parigrad.arrays.array import Array
from parigrad.arrays.creation import arange
from parigrad.core.dtypes import DType, float32, float64, widened
from parigrad.core.shapes import Shape, as_axis
from parigrad.frontends.onnx.rules.table import Flag, rule
from parigrad.frontends.onnx.values import Number, Value


@rule("DFT")
def dft(
    x: Array,
    length: Number | None = None,
    axis: Number | None = None,
    *,
    inverse: Flag = 0,
    onesided: Flag = 0,
    version: int,
) -> Array:
    """The last axis holds the real and any imaginary part. Float32 would miss ONNX's tolerance where terms cancel."""
    axis, wide = as_axis((1 if version < 20 else -2) if axis is None else axis, x.ndim), x.astype(float64)
    signal = wide[..., 0] if x.shape[-1] == 1 else wide[..., 0] + wide[..., 1] * 1j
    if inverse and onesided:
        return fft.irfft(signal, length, axis)[..., None].astype(x.dtype)
    result = (fft.ifft if inverse else fft.rfft if onesided else fft.fft)(signal, length, axis)
    return manipulation.stack([ew.real(result), ew.imag(result)], axis=-1).astype(x.dtype)


@rule("STFT")
def stft(
    x: Array, step: Number, window: Array | None = None, length: Number | None = None, *, onesided: Flag = 1
) -> Array:
    length = length if length is not None else x.shape[1] if window is None else window.shape[0]
    x = x[..., None] if x.ndim == 2 else x
    frames = x[:, arange((x.shape[1] - length) // step + 1)[:, None] * step + arange(length)]
    return dft(frames if window is None else frames * window[:, None], onesided=onesided, version=20)


@rule("RandomNormal")
def normal(*, shape: Shape, dtype: DType = float32, mean: float = 0.0, scale: float = 1.0) -> Array:
    return random.normal(shape, mean, scale, dtype=dtype)


@rule("RandomNormalLike")
def normal_like(x: Value, *, dtype: DType | None = None, mean: float = 0.0, scale: float = 1.0) -> Array:
    return random.normal(x.shape, mean, scale, dtype=x.dtype if dtype is None else dtype)


@rule("RandomUniform")
def uniform(*, shape: Shape, dtype: DType = float32, low: float = 0.0, high: float = 1.0) -> Array:
    return random.uniform(shape, low, high, dtype=dtype)


@rule("RandomUniformLike")
def uniform_like(x: Value, *, dtype: DType | None = None, low: float = 0.0, high: float = 1.0) -> Array:
    return random.uniform(x.shape, low, high, dtype=x.dtype if dtype is None else dtype)


@rule("Bernoulli")
def bernoulli(p: Array, *, dtype: DType | None = None) -> Array:
    return (random.uniform(p.shape, dtype=widened(p.dtype)) < p).astype(p.dtype if dtype is None else dtype)
