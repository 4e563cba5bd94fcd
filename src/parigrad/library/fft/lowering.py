"""A Fourier transform becomes passes that each fit a kernel, or a convolution if its length has a large factor."""

import math

from parigrad.core.dtypes import float64
from parigrad.core.shapes import ceil_div
from parigrad.graph.closed import Mapped
from parigrad.graph.node import ArrayType
from parigrad.graph.op import OPS, Node, define_lowered_op
from parigrad.graph.schema import BOOL, FINITE, check_dtype, misfit
from parigrad.library.fft import cpu, gpu
from parigrad.library.fft.common import even_factors, is_smooth, small_factors
from parigrad.library.fft.op import FFT
from parigrad.library.impl import needs_order
from parigrad.library.lowered import as_view, reshaped
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.ops.elementwise import COPY, WHERE
from parigrad.ops.sources import iota
from parigrad.ops.views import concat, pad


def _pass_type(x: Node, inverse: bool, scale: float) -> ArrayType:
    check_dtype("fft_pass", x.dtype, FFT.dtypes)
    if x.shape[4:] != (2,):
        raise misfit("fft_pass", [x], "[outer, length, rest, done, 2]")
    return ArrayType((x.size,), x.dtype)


# From contiguous [outer, length, rest, done, 2] to [outer, rest, length, done, 2], as library/fft/common.py explains.
FFT_PASS = define_lowered_op("fft_pass", "opaque", _pass_type, operands="x", attrs={"inverse": BOOL, "scale": FINITE})

_MIN_COLUMNS = 4  # Fewer transforms than this side by side would leave most lanes idle.


def _along_rows(x: Node, axis: int, **attrs: bool | float) -> Node:
    last = x.ndim - 2
    rows = FFT(x.permute(*range(axis), *range(axis + 1, last + 1), axis, last + 1), axis=last, **attrs)
    return rows.permute(*range(axis), last, *range(axis, last), last + 1)


def _times(a: Node, b: Node) -> Node:
    """`b` is the smaller, and is spread out so that `a` is worked on in its own order."""
    real, imag = (b.slice(-1, part, 1) for part in (0, 1))
    straight, crossed = (concat(parts, b.ndim - 1) for parts in ([real, real], [-imag, imag]))
    return a * straight + a.slice(-1, 1, 2, -1) * crossed


def _by_convolution(x: Node, axis: int, inverse: bool, scale: float) -> Node:
    """Bluestein's way: jk = (j² + k² - (k - j)²) / 2, and a convolution can be padded to a smooth length."""
    length, trailing = x.shape[axis], (1,) * (x.ndim - axis - 1)
    padded = min(odd << (ceil_div(2 * length - 1, odd) - 1).bit_length() for odd in (1, 3, 5))
    j = iota(length, x.device).reshape((length, *trailing))
    half_turns = OPS["remainder"](j * j + length, 2 * length) - length  # In integers, so that the angle is small.
    angle = half_turns.astype(x.dtype) * (math.pi if inverse else -math.pi) / length
    cosine, sine = OPS["cos"](angle), OPS["sin"](angle)
    chirp, forwards = (concat([cosine, imag], len(trailing)) for imag in (sine, -sine))
    backwards = forwards.slice(0, length - 1, length - 1, -1)
    response = concat([pad(forwards, 0, 0, padded - 2 * length + 1), backwards], 0)
    spectrum = _times(
        FFT(pad(_times(x, chirp), axis, 0, padded - length), axis=axis, inverse=False, scale=1.0),
        FFT(response, axis=0, inverse=False, scale=scale / padded),
    )
    return _times(FFT(spectrum, axis=axis, inverse=True, scale=1.0).slice(axis, 0, length), chirp)


def _roots(rows: int, columns: int, like: Node, sign: int, period: int) -> tuple[Node, Node]:
    """The parts of exp(sign 2 pi i j k / period) at [j, k]. Whole quarter turns come off in integers."""
    fourfold = iota(rows, like.device).reshape((rows, 1)) * iota(columns, like.device) * 4
    quarters = OPS["floor_divide"](fourfold + period // 2, period)
    angle = (fourfold - quarters * period).astype(like.dtype) * (math.pi / 2 / period)
    cosine, sine = OPS["cos"](angle), OPS["sin"](angle)
    is_odd, is_opposite = (quarters & 1).differs(0), (quarters & 2).differs(0)
    real, imag = WHERE(is_odd, -sine, cosine), WHERE(is_odd, cosine, sine)
    return WHERE(is_opposite, -real, real), WHERE(is_opposite, -imag, imag) * sign


def _by_sums(x: Node, axis: int, inverse: bool, scale: float) -> Node:
    """Stockham's steps in ordinary ops, which exact mode can order."""
    outer, rest, sign = math.prod(x.shape[:axis]), x.shape[axis], 1 if inverse else -1
    real, imag = (x.slice(-1, part, 1) for part in (0, 1))
    while rest > 1:
        radix = 4 if rest % 4 == 0 else small_factors(rest)[0]
        rest //= radix
        done = real.size // (outer * radix * rest)
        a, b = (part.reshape((outer, radix, rest, 1, done)) for part in (real, imag))
        c, d = (part.reshape((radix, 1, radix, 1)) for part in _roots(radix, radix, x, sign, radix))
        real, imag = (a * c - b * d).sum(1), (a * d + b * c).sum(1)
        if rest > 1:
            c, d = (part.reshape((rest, radix, 1)) for part in _roots(rest, radix, x, sign, rest * radix))
            real, imag = real * c - imag * d, real * d + imag * c
    return concat([part.reshape((*x.shape[:-1], 1)) * scale for part in (real, imag)], x.ndim - 1)


@lowering_rule(FFT)
def _fft(lowering: Lowering, node: Node, x: Node) -> Mapped:
    axis, scale, device = node.attrs["axis"], node.attrs["scale"], lowering.target.gpu
    outer, length, inner = math.prod(x.shape[:axis]), int(x.shape[axis]), math.prod(x.shape[axis + 1 : -1])
    if x.dtype is float64 and not lowering.target.has_float64:
        return lowering.on_host(node, [COPY(x)])
    if length == 1:
        return lowering.inline([x], lambda x: x * scale)
    if not is_smooth(length):
        return lowering.inline([x], lambda x: _by_convolution(x, **node.attrs))
    if needs_order(node):
        return lowering.inline([x], lambda x: _by_sums(x, **node.attrs))
    if 1 < inner < _MIN_COLUMNS:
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
