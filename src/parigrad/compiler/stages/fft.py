"""A Fourier transform becomes passes that each fit a kernel, or a convolution if its length has a large factor."""

import math

from parigrad.compiler.graph import Mapped
from parigrad.compiler.lowered import HOST, as_view, reshaped
from parigrad.compiler.stages.base import Lowering, stage
from parigrad.core.dtypes import float64
from parigrad.core.shapes import ceil_div
from parigrad.kernels.cpu import fft as cpu
from parigrad.kernels.fourier import even_factors, is_smooth
from parigrad.kernels.gpu import fft as gpu
from parigrad.ops.elementwise import COPY
from parigrad.ops.fft import FFT
from parigrad.ops.registry import OPS, Node, Op
from parigrad.ops.sources import iota
from parigrad.ops.views import concat, pad

# From contiguous [outer, length, rest, done, 2] to [outer, rest, length, done, 2], as kernels/fourier.py explains.
FFT_PASS = Op("fft_pass", "opaque", lambda x, inverse, scale: ((x.size,), x.dtype))

_FEWEST_COLUMNS = 4  # Fewer transforms than this side by side would leave most lanes idle.


def _along_rows(x: Node, axis: int, **attrs: bool | float) -> Node:
    last = x.ndim - 2
    rows = FFT(x.permute(*range(axis), *range(axis + 1, last + 1), axis, last + 1), axis=last, **attrs)
    return rows.permute(*range(axis), last, *range(axis, last), last + 1)


def _times(a: Node, b: Node) -> Node:
    """`b` is the smaller, and is spread out so that `a` is worked on in its own order."""
    real, imag = (b.narrow(-1, part, 1) for part in (0, 1))
    straight, crossed = (concat(parts, b.ndim - 1) for parts in ([real, real], [-imag, imag]))
    return a * straight + a.narrow(-1, 1, 2, -1) * crossed


def _by_convolution(x: Node, axis: int, inverse: bool, scale: float) -> Node:
    """Bluestein's way: jk = (j² + k² - (k - j)²) / 2, and a convolution can be padded to a smooth length."""
    length, trailing = x.shape[axis], (1,) * (x.ndim - axis - 1)
    padded = min(odd << (ceil_div(2 * length - 1, odd) - 1).bit_length() for odd in (1, 3, 5))
    j = iota(length, x.device).reshape((length, *trailing))
    half_turns = OPS["remainder"](j * j + length, 2 * length) - length  # In integers, so that the angle is small.
    angle = half_turns.astype(x.dtype) * (math.pi if inverse else -math.pi) / length
    cosine, sine = OPS["cos"](angle), OPS["sin"](angle)
    chirp, forwards = (concat([cosine, imag], len(trailing)) for imag in (sine, -sine))
    backwards = forwards.narrow(0, length - 1, length - 1, -1)
    response = concat([pad(forwards, 0, 0, padded - 2 * length + 1), backwards], 0)
    spectrum = _times(
        FFT(pad(_times(x, chirp), axis, 0, padded - length), axis=axis, inverse=False, scale=1.0),
        FFT(response, axis=0, inverse=False, scale=scale / padded),
    )
    return _times(FFT(spectrum, axis=axis, inverse=True, scale=1.0).narrow(axis, 0, length), chirp)


@stage(FFT)
def _fft(lowering: Lowering, node: Node, x: Node) -> Mapped:
    axis, scale, device = node.attrs["axis"], node.attrs["scale"], lowering.target.gpu
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 : -1])
    if x.dtype is float64 and not lowering.target.has_float64:
        return HOST(COPY(x), op=FFT.name, attrs=tuple(node.attrs.items()), type=node.type)
    if length == 1:
        return lowering.inline([x], lambda x: x * scale)
    if not is_smooth(length):
        return lowering.inline([x], lambda x: _by_convolution(x, **node.attrs))
    if 1 < inner < _FEWEST_COLUMNS:
        return lowering.inline([x], lambda x: _along_rows(x, **node.attrs))
    longest_row = gpu.longest_row(device, x.dtype) if device else cpu.LONGEST_ROW
    longest_pass = gpu.longest_pass(device, x.dtype) if device else cpu.LONGEST_PASS
    base, layout = as_view(x)
    x, rest = x if layout.is_whole(base.size) else COPY(x), length
    for factor in [length] if inner == 1 and length <= longest_row else even_factors(length, longest_pass):
        x = reshaped(x, (outer, factor, rest // factor, length // rest * inner, 2))
        rest //= factor
        x = lowering.call(FFT_PASS(x, inverse=node.attrs["inverse"], scale=scale if rest == 1 else 1.0), [x])
    return reshaped(x, node.shape)
