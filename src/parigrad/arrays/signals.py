"""Functions of sampled values: sliding products, slopes, areas and polynomials."""

from typing import Any

from parigrad.arrays import creation, manipulation
from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_float, promoted, wide_operands
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import Axes, as_axes
from parigrad.ops.elementwise import WHERE
from parigrad.ops.indexing import TAKE
from parigrad.ops.views import pad

__all__ = ["convolve", "correlate", "gradient", "polyval", "trapezoid"]


def _vectors(name: str, a: Any, v: Any, mode: str) -> list[Array]:
    nodes = promoted(a, v)
    if any(node.ndim > 1 or not node.size for node in nodes):
        raise ShapeError(f"{name}: the shapes are {[node.shape for node in nodes]}. Give two vectors with elements.")
    if mode not in ("full", "same", "valid"):
        raise ArgumentError(f"{name}: the mode {mode!r} is unknown. Use 'full', 'same' or 'valid'.")
    return [Array(node.reshape((node.size,))) for node in nodes]


def _convolved(a: Array, v: Array, mode: str) -> Array:
    signal, taps = (a, v) if a.size >= v.size else (v, a)
    spare = taps.size - 1
    before, after = {"full": (spare, spare), "same": (spare - spare // 2, spare // 2), "valid": (0, 0)}[mode]
    padded = Array(pad(signal._value.wide(), 0, before, after))
    shifts, starts = (creation.arange(count, device=a.device) for count in (taps.size, padded.size - spare))
    places, first = shifts[:, None] + starts, before - shifts[:, None]
    real = (starts >= first) & (starts < first + signal.size)  # Or an infinite tap would make NaN of the padding.
    terms = WHERE(real._value, (Array(TAKE(padded._value, places._value, axis=0)) * taps[::-1, None])._value, 0)
    return Array(terms).sum(0).astype(a.dtype)


def convolve(a: Array, v: Array, mode: str = "full") -> Array:
    """Summed directly, so it costs the product of the lengths. For two long vectors, use `fft`."""
    signal, taps = _vectors("convolve", a, v, mode)
    return _convolved(signal, taps, mode)


def correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    signal, taps = _vectors("correlate", a, v, mode)
    if signal.size < taps.size:  # NumPy then centres "same" from the other end.
        return _convolved(signal[::-1], taps.conj(), mode)[::-1]
    return _convolved(signal, taps.conj()[::-1], mode)


def _slopes(f: Array, spacing: Any, axis: int) -> Array:
    y = manipulation.moveaxis(f, axis, -1)
    h = Array(promoted(f, spacing)[1])
    if y.shape[-1] < 2 or h.shape not in ((), y.shape[-1:]):
        raise ShapeError(
            f"gradient: cannot take slopes along axis {axis} of {f.shape}. "
            "Give it two elements or more, and one spacing or a coordinate for each."
        )
    widths = h[1:] - h[:-1] if h.ndim else h
    chords = (y[..., 1:] - y[..., :-1]) / widths
    if h.ndim:
        inner = (chords[..., :-1] * widths[1:] + chords[..., 1:] * widths[:-1]) / (widths[1:] + widths[:-1])
    else:
        inner = (y[..., 2:] - y[..., :-2]) / (2 * h)
    return manipulation.moveaxis(manipulation.concat([chords[..., :1], inner, chords[..., -1:]], -1), -1, axis)


def gradient(f: Array, /, *spacings: Any, axis: Axes = None) -> Any:
    """Central differences, and one-sided ones at the ends: an array for one axis, else a tuple."""
    node = as_float(f)
    axes = as_axes(axis, node.ndim)
    if len(spacings) not in (0, 1, len(axes)):
        raise ArgumentError(f"gradient: {len(spacings)} spacings do not fit {len(axes)} axes. Give one, or one each.")
    spacings = spacings if len(spacings) > 1 else (spacings or (1,)) * len(axes)
    slopes = [_slopes(Array(node.wide()), h, n).astype(node.dtype) for h, n in zip(spacings, axes, strict=True)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def trapezoid(y: Array, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Array:
    """The integral of `y` along `axis`, by the trapezoidal rule."""
    (node, spacing), dtype = wide_operands(y, dx if x is None else x, floating=True)
    heights, widths = manipulation.moveaxis(Array(node), axis, -1), Array(spacing)
    if x is not None:
        places = widths if widths.ndim == 1 else manipulation.moveaxis(widths, axis, -1)
        widths = places[..., 1:] - places[..., :-1]
    return (widths * (heights[..., 1:] + heights[..., :-1]) / 2).sum(-1).astype(dtype)


def polyval(p: Any, x: Any) -> Array:
    """The polynomial whose coefficients, highest power first, are `p`."""
    (coefficients, at), dtype = wide_operands(p, x)
    total = Array(at.filled(0))
    for coefficient in Array(coefficients):
        total = total * Array(at) + coefficient
    return total.astype(dtype)
