"""Which convolutions a processor runs straight from their images, by the kernel in cpu_shifted.py, and in what form."""

import itertools
import math

from parigrad.core.dtypes import DType, float32
from parigrad.core.shapes import Shape
from parigrad.core.sizes import is_same, is_sized
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, define_lowered_op
from parigrad.graph.schema import check_same_dtype, misfit
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.layout import Layout
from parigrad.library.convolution.common import SHIFTED_LANES, SHIFTED_ROWS, phases_of
from parigrad.library.convolution.op import as_images
from parigrad.library.lowered import as_view, is_free, reshaped, viewed
from parigrad.library.lowering import Lowering
from parigrad.library.target import Target
from parigrad.library.windows.lowering import BORDERED
from parigrad.library.windows.op import SLIDES, Slides, taps_of, windows_of
from parigrad.ops.elementwise import COPY

_MAX_TAPS = 64
_MASK_BITS = 31  # Each tap along each axis takes one.


def _channel_size(slides: Slides) -> int:
    return math.prod(len(phases_of(slide)) * slide.windows for slide in slides)


def _type(a: Node, planes: Node, slides: Slides) -> tuple[Shape, DType]:
    check_same_dtype("shifted_matmul", a, planes)
    taps, size = math.prod(taps_of(slides)), _channel_size(slides)
    if a.ndim != 3 or a.shape[2] % taps or planes.shape[1:] != (a.shape[0], a.shape[2] // taps, size):
        layouts = f"[groups, out, in * {taps}] and [batch, groups, in, {size}]"
        raise misfit("shifted_matmul", (a, planes), layouts)
    return (*a.shape[:2], planes.shape[0] * math.prod(windows_of(slides))), a.dtype


# A convolution of images that have been dealt into flat planes, one for each phase, with an element for each window.
# Its result lies as the packed GEMM's does, since a layout orders later sums, and run-time sizes may get either.
SHIFTED_MATMUL = define_lowered_op("shifted_matmul", "opaque", _type, operands="a planes", attrs={"slides": SLIDES})


def suits_shifts(x: Node, weight: Node, slides: Slides, target: Target) -> bool:
    """The packed GEMM gives the same bits, so it may take all run-time sizes but that of the batch."""
    if not isinstance(target.hardware, Processor) or target.hardware.lanes != SHIFTED_LANES or x.dtype is not float32:
        return False
    if is_sized(*weight.shape, *x.shape[1:], *itertools.chain(*slides)):
        return False
    if math.prod(taps_of(slides)) > _MAX_TAPS or sum(taps_of(slides)) > _MASK_BITS:
        return False
    if any(s.stride > 2 or s.stride * s.windows != extent for s, extent in zip(slides, x.shape[3:], strict=True)):
        return False
    area = math.prod(windows_of(slides))
    fills_vectors = is_same(x.shape[0], 1) or area >= 3 * SHIFTED_LANES  # Packing fills them from several images.
    return weight.shape[1] >= SHIFTED_ROWS and fills_vectors and area < 1 << 30


def _in_rows(x: Node) -> Node:
    base, layout = as_view(x)
    return COPY(x) if is_free(base) or layout.strides[-1] != 1 else x


def by_shifts(lowering: Lowering, x: Node, weight: Node, slides: Slides) -> Mapped:
    if any(slide.stride > 1 for slide in slides):
        base, (shape, strides, offset) = as_view(x)
        pairs = list(zip(slides, strides[3:], strict=True))
        dealt = Layout(
            (*shape[:3], *(len(phases_of(slide)) for slide in slides), *windows_of(slides)),
            (*strides, *(slide.stride * stride for slide, stride in pairs)),
            offset + sum(phases_of(slide)[0] * stride for slide, stride in pairs),
        )
        x = viewed(base, dealt)
        x = lowering.call(BORDERED(x, widths=((0, 0),) * len(slides), fill=0.0), [x])
    planes = _in_rows(reshaped(x, (*x.shape[:3], _channel_size(slides))))
    a = _in_rows(reshaped(weight, (*weight.shape[:2], math.prod(weight.shape[2:]))))
    made = lowering.call(SHIFTED_MATMUL(a, planes, slides=slides), [a, planes])
    return lowering.inline([made], lambda made: as_images(made, x.shape[0], slides))
