"""The discrete Fourier transform, of complex numbers held as real pairs."""

import numpy as np

from parigrad.core.dtypes import DType, float32, float64
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, Op, along_next_axis, define_op
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import AXIS, BOOL, FINITE, check_dtype

_DTYPES = (float32, float64)


def _type(x: Node, axis: int, inverse: bool, scale: float) -> tuple[Shape, DType]:
    check_dtype("fft", x.dtype, _DTYPES)
    if x.shape[-1:] != (2,) or axis >= x.ndim - 1:
        raise ShapeError(f"fft: {x.type} is not pairs with an axis {axis} before them.")
    return x.type


def _reference(x: np.ndarray, axis: int, inverse: bool, scale: float) -> np.ndarray:
    signal = np.ascontiguousarray(x, float64).view(np.complex128)[..., 0]
    result = np.fft.ifft(signal, axis=axis, norm="forward") if inverse else np.fft.fft(signal, axis=axis)
    return (np.stack([result.real, result.imag], -1) * scale).astype(x.dtype)


# Of [..., 2] along `axis`, which is not the last: result k is `scale` times the sum of x[j] * exp(-2 pi i j k / n).
# `inverse` makes the exponent positive, and divides by nothing.
FFT: Op = define_op(
    "fft",
    "opaque",
    _type,
    operands="x",
    attrs={"axis": AXIS, "inverse": BOOL, "scale": FINITE},
    reference=_reference,
    vjp=lambda grad, out, x, axis, inverse, scale: (FFT(grad, axis=axis, inverse=not inverse, scale=scale),),
    batch=along_next_axis("fft"),
    dtypes=_DTYPES,
    samples=[
        sample(values(3, 12, 2), axis=1, inverse=False, scale=1.0),
        sample(values(2, 35, 9, 2), axis=1, inverse=True, scale=0.25),
        sample(values(0, 4, 2), axis=1, inverse=False, scale=1.0),
        sample(values(2, 19, 2), axis=1, inverse=True, scale=0.5, smooth=False),
        sample(values(1024, 2), axis=0, inverse=False, scale=1.0, smooth=False),
    ],
    accuracy="accumulated",
)
