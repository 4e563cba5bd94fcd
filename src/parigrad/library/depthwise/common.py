"""What the templates of depthwise convolution share, with each other and with its lowering rule."""

import math
from typing import NamedTuple

from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import constant_factor
from parigrad.ir.gpu.hardware import WARP
from parigrad.ir.indices import Index
from parigrad.ir.kernel import Builder, Value
from parigrad.ir.low_precision import rounded
from parigrad.ir.specs import Call, Fused, Term
from parigrad.ir.tensors import Tensor, declare_tensors
from parigrad.ir.terms import Terms
from parigrad.library.windows.op import Slides, taps_of

PROGRAM_PIXELS = 2048  # On a processor, for each vector of channels.
_MAX_UNROLLED_TAPS = 12


class Filtering:
    """Declares the arguments of a `depthwise`, and runs its epilogue."""

    def __init__(self, builder: Builder, call: Call) -> None:
        self.x, self.weight = (Tensor(builder, layout, builder.argument(dtype)) for layout, dtype in call.operands)
        ((shape, self.dtype),) = call.results
        size = math.prod(shape)
        self.terms = Terms(builder, call.epilogue or Fused((Term("product", (), self.dtype, size),), (0,), size, None))
        (self.term,) = (number for number, term in enumerate(self.terms.spec.terms) if term.op == "product")

    def finish(self, index: Index, totals: Value) -> None:
        self.terms.given[self.term] = rounded(totals, self.dtype)
        self.terms.store(self.terms.outputs, index)


def gradient_tensors(builder: Builder, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of a `depthwise_weights`. The last is [parts, channels, in, *taps], however it is stored."""
    (x, grad), (out,) = declare_tensors(builder, call)
    return (
        x,
        grad,
        Tensor(builder, out.layout.permuted((0, 4, 1, 2, 3)), out.memory) if call.attr("channels_last") else out,
    )


def unrolls_rows(slides: Slides) -> bool:
    """Whether a thread has room for all of a filter. It takes a larger one a row at a time."""
    return math.prod(taps_of(slides)) <= _MAX_UNROLLED_TAPS


def thread_lanes(slides: Slides, channels: int, outs: int, channels_last: bool) -> int:
    """The channels that a GPU's thread takes. They read neighbouring channels, or with several `outs`, the same one."""
    most = 4 if slides[1].taps <= 8 else 2 if slides[1].taps <= 16 else 1
    return math.gcd(most, channels if channels_last and outs == 1 else outs)


class WarpShare(NamedTuple):
    """For the weights' gradient a warp takes `width` vectors of channels, and as many tiles as it has threads for."""

    lanes: int
    width: int
    warps: tuple[int, int, int]  # For each part of the sum: along the channels, a group's inputs, and rows of taps.

    @staticmethod
    def of(slides: Slides, channels: int, ins: int, outs: int, channels_last: bool) -> "WarpShare":
        lanes = thread_lanes(slides, channels, outs, channels_last)
        width = max(constant_factor(WARP // 2, channels // lanes), 4) if channels_last else 1
        tap_rows = 1 if unrolls_rows(slides) else int(slides[0].taps)
        return WarpShare(lanes, width, (ceil_div(channels // lanes, width), ins, tap_rows))
