"""Fourier transforms: the Array API's `fft` extension, and NumPy's two-dimensional forms."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, chosen_device, converted
from parigrad.core import portable
from parigrad.core.dtypes import DType, as_dtype, complex_dtype, float32, is_complex, is_float
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.modes import modes
from parigrad.core.shapes import Axes, as_axes, as_axis, as_integer, as_integers
from parigrad.graph.op import Node
from parigrad.library.fft.op import FFT
from parigrad.ops.complex import conj, from_pairs, pairs, real
from parigrad.ops.views import concat, pad

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
_Integers: TypeAlias = Sequence[int] | None

_FORWARD_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}  # Of the length, which divides.


def __dir__() -> list[str]:
    return __all__


class _Request(NamedTuple):
    """A call's arguments, checked."""

    name: str
    x: Node
    lengths: list[tuple[int, int]]  # Of each transform, after its axis.
    scale: float


def _request(name: str, x: Array, s: _Integers, axes: _Integers, norm: _Norm, halved: bool = False) -> _Request:
    """`halved` says that the last of the axes holds only the frequencies that are not negative."""
    node, sizes = as_node(x), None if s is None else as_integers(s, f"the length given to {name}")
    if not isinstance(norm, str | None) or norm not in _FORWARD_POWERS:
        raise ArgumentError(f"{name}: norm is {norm!r}. Use 'backward', 'ortho' or 'forward'.")
    if axes is None:
        axes = range(-(node.ndim if sizes is None else len(sizes)), 0)
    chosen = [as_axis(axis, node.ndim) for axis in as_integers(axes, "axes")]
    if sizes is not None and len(sizes) != len(chosen):
        raise ShapeError(f"{name}: s is {sizes}, and the axes are {tuple(chosen)}. Give one length for each axis.")
    if not chosen and name in ("rfftn", "irfftn"):
        raise ShapeError(f"{name}: there is no axis to transform. Give at least one.")
    lengths = [
        node.shape[axis] if size == -1 else size for axis, size in zip(chosen, sizes or [-1] * len(chosen), strict=True)
    ]
    if halved and sizes is None:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if any(length < 1 for length in lengths):
        raise ShapeError(f"{name}: cannot transform {min(lengths)} points of shape {node.shape}. Use 1 or more.")
    power = 1 - _FORWARD_POWERS[norm] if name.startswith("i") else _FORWARD_POWERS[norm]
    scale = portable.power(math.prod(lengths), -power) if modes.exact else math.prod(lengths) ** -power
    return _Request(name, node, [*zip(chosen, lengths, strict=True)], scale)


def _one(n: int | None) -> _Integers:
    if n is not None and as_integer(n, "n") < 1:
        raise ShapeError(f"cannot transform {n} points. Use an n of 1 or more.")
    return None if n is None else (n,)


def _fitted(x: Node, axis: int, length: int) -> Node:
    return x.slice(axis, 0, length) if length <= x.shape[axis] else pad(x, axis, 0, length - x.shape[axis])


def _as_pairs(x: Node) -> Node:
    return pairs(x.astype(complex_dtype(x.dtype)))


def _transformed(x: Node, lengths: Sequence[tuple[int, int]], inverse: bool, scale: float = 1.0) -> Node:
    for axis, length in reversed(lengths):
        x, scale = FFT(_fitted(x, axis, length), axis=axis, inverse=inverse, scale=scale), 1.0
    return x


def _of_complex(request: _Request, inverse: bool) -> Array:
    return Array(from_pairs(_transformed(_as_pairs(request.x), request.lengths, inverse, request.scale)))


def _of_real(request: _Request, inverse: bool = False) -> Array:
    name, x, (*others, (axis, length)), scale = request
    if is_complex(x.dtype):
        raise DTypeError(f"{name}: the input is {x.dtype}. Pass pg.real(x), or use fft.")
    half = _transformed(_as_pairs(x), [(axis, length)], inverse, scale).slice(axis, 0, length // 2 + 1)
    return Array(from_pairs(_transformed(half, others, inverse)))


def _to_real(request: _Request, inverse: bool = True) -> Array:
    _, x, (*others, (axis, length)), scale = request
    half = from_pairs(_transformed(_fitted(_as_pairs(x), axis, length // 2 + 1), others, inverse))
    mirrored = (length - 1) // 2
    whole = concat([half, conj(half.slice(axis, mirrored, mirrored, -1))], axis)
    return Array(real(from_pairs(_transformed(pairs(whole), [(axis, length)], inverse, scale))))


def fft(x: Array, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The discrete Fourier transform along `axis`, which is first cut or padded with zeros to `n` points."""
    return _of_complex(_request("fft", x, _one(n), (axis,), norm), inverse=False)


def ifft(x: Array, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    return _of_complex(_request("ifft", x, _one(n), (axis,), norm), inverse=True)


def fft2(x: Array, /, s: _Integers = None, axes: _Integers = (-2, -1), norm: _Norm = "backward") -> Array:
    return fftn(x, s, axes, norm)


def ifft2(x: Array, /, s: _Integers = None, axes: _Integers = (-2, -1), norm: _Norm = "backward") -> Array:
    return ifftn(x, s, axes, norm)


def fftn(x: Array, /, s: _Integers = None, axes: _Integers = None, norm: _Norm = "backward") -> Array:
    return _of_complex(_request("fftn", x, s, axes, norm), inverse=False)


def ifftn(x: Array, /, s: _Integers = None, axes: _Integers = None, norm: _Norm = "backward") -> Array:
    return _of_complex(_request("ifftn", x, s, axes, norm), inverse=True)


def rfft(x: Array, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The transform of real values, at the `n // 2 + 1` frequencies that are not negative."""
    return _of_real(_request("rfft", x, _one(n), (axis,), norm))


def irfft(x: Array, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The `n` real values whose `rfft` is `x`. Unless given, `n` is even."""
    return _to_real(_request("irfft", x, _one(n), (axis,), norm, halved=True))


def rfft2(x: Array, /, s: _Integers = None, axes: _Integers = (-2, -1), norm: _Norm = "backward") -> Array:
    return rfftn(x, s, axes, norm)


def irfft2(x: Array, /, s: _Integers = None, axes: _Integers = (-2, -1), norm: _Norm = "backward") -> Array:
    return irfftn(x, s, axes, norm)


def rfftn(x: Array, /, s: _Integers = None, axes: _Integers = None, norm: _Norm = "backward") -> Array:
    return _of_real(_request("rfftn", x, s, axes, norm))


def irfftn(x: Array, /, s: _Integers = None, axes: _Integers = None, norm: _Norm = "backward") -> Array:
    return _to_real(_request("irfftn", x, s, axes, norm, halved=True))


def hfft(x: Array, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The real transform of the Hermitian signal whose first half is `x`."""
    return _to_real(_request("hfft", x, _one(n), (axis,), norm, halved=True), inverse=False)


def ihfft(x: Array, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    return _of_real(_request("ihfft", x, _one(n), (axis,), norm), inverse=True)


def _frequencies(name: str, n: int, d: float, dtype: Any, device: str | None) -> Array:
    chosen: DType = float32 if dtype is None else as_dtype(dtype)
    if not is_float(chosen):
        raise DTypeError(f"{name}: dtype is {chosen}. Use a real floating-point one.")
    if (n := as_integer(n, "n")) < 1 or d == 0:
        raise ArgumentError(f"{name}: n is {n} and d is {d}. Use 1 point or more, and a spacing that is not 0.")
    cycles = np.arange(n // 2 + 1) if name == "rfftfreq" else (np.arange(n) + n // 2) % n - n // 2
    return Array(converted(cycles / (n * float(d)), chosen, chosen_device(device)))


def fftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: str | None = None) -> Array:
    """The frequency of each result of `fft`, for `n` samples that are `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: str | None = None) -> Array:
    return _frequencies("rfftfreq", n, d, dtype, device)


def _halves_swapped(x: Array, axes: Axes, round_up: bool) -> Array:
    node = as_node(x)
    for axis in as_axes(axes, node.ndim):
        first = (node.shape[axis] + round_up) // 2
        node = concat([node.slice(axis, first, node.shape[axis] - first), node.slice(axis, 0, first)], axis)
    return Array(node)


def fftshift(x: Array, /, axes: Axes = None) -> Array:
    """Moves the zero frequency to the middle."""
    return _halves_swapped(x, axes, round_up=True)


def ifftshift(x: Array, /, axes: Axes = None) -> Array:
    return _halves_swapped(x, axes, round_up=False)
