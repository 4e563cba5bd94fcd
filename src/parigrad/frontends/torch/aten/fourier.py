"""Rules for Fourier transforms."""

from typing import Any

from parigrad.arrays import Array
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.table import rule

# ATen's `normalization` divides by 1, the root of the size, or the size, whichever way the transform goes.
_FORWARD: tuple[Any, ...] = ("backward", "ortho", "forward")
_INVERSE = _FORWARD[::-1]


@rule("_fft_c2c")
def complex_to_complex(x: Array, dims: list[int], normalization: int, forward: bool) -> Array:
    transform, norms = (pg.fft.fftn, _FORWARD) if forward else (pg.fft.ifftn, _INVERSE)
    return transform(x, axes=dims, norm=norms[normalization])


@rule("_fft_r2c")
def real_to_complex(x: Array, dims: list[int], normalization: int, onesided: bool) -> Array:
    return (pg.fft.rfftn if onesided else pg.fft.fftn)(x, axes=dims, norm=_FORWARD[normalization])


@rule("_fft_c2r")
def complex_to_real(x: Array, dims: list[int], normalization: int, last_size: int) -> Array:
    return pg.fft.irfftn(x, [*(x.shape[dim] for dim in dims[:-1]), last_size], dims, _INVERSE[normalization])
