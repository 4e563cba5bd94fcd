"""The right factor of a convolution's matmul: a matrix whose depth and columns are each several strided axes."""

from collections.abc import Sequence
from typing import NamedTuple

from parigrad.core.sizes import constant_factor
from parigrad.ir.layout import Layout
from parigrad.ir.specs import Call, Strided
from parigrad.library.target import CUBLAS, CUDNN, Target
from parigrad.library.windows.op import Slide

FEW_ROWS = 2  # With so few rows on the left, packing a patch costs as much as using it.
SHIFTED_ROWS, SHIFTED_LANES = 8, 16  # Of a tile in cpu_shifted.py. Only AVX-512 has registers for its masks.
# In the largest convolution, and in all of a graph's. With fewer, our own kernels are as quick as cuDNN.
_MIN_PRODUCTS, _MIN_TOTAL_PRODUCTS = 1 << 28, 1 << 31
_MIN_GROUPED_PRODUCTS = 1 << 24


class ConvolutionWork(NamedTuple):
    products: int
    is_half: bool
    is_grouped: bool


def is_best_channels_last(target: Target, convolutions: Sequence[ConvolutionWork]) -> bool:
    """Whether a graph with these should store all of its activations with their channels innermost.

    Tensor cores take their operands along the channels, so cuDNN would transpose any others. Our depthwise kernels are
    quicker so too. Our dense ones are not, but between depthwise layers nearly all are 1 x 1, which cuBLASLt takes.
    """
    if CUBLAS in target.libraries and any(x.is_grouped and x.products >= _MIN_GROUPED_PRODUCTS for x in convolutions):
        return True
    counts = [x.products for x in convolutions if x.is_half and CUDNN in target.libraries]
    return any(count >= _MIN_PRODUCTS for count in counts) and sum(counts) >= _MIN_TOTAL_PRODUCTS


def phases_of(slide: Slide) -> range:
    """The remainders, modulo the stride, of the places that the taps see."""
    remainders = [(tap * slide.dilation - slide.before) % slide.stride for tap in range(slide.taps)]
    return range(min(remainders), max(remainders) + 1)


def shifts_of(slide: Slide) -> list[tuple[int, int]]:
    """For each tap: which of those phases it sees, and how far along that from its window's own number."""
    places = [divmod(tap * slide.dilation - slide.before, slide.stride) for tap in range(slide.taps)]
    return [(phases_of(slide).index(remainder), shift) for shift, remainder in places]


class Patches(NamedTuple):
    """An element lies at its matrix's origin, plus its offsets along `depth` and `columns`."""

    depth: Layout
    columns: Layout


def split_patches(call: Call) -> tuple[Call, Patches]:
    """The call as a plain matmul, in whose right factor only the leading axes have strides, and the other axes."""
    a, ((shape, strides, offset), dtype) = call.operands
    first = len(a.shape) - 2
    last = first + call.attr("depth_axes")
    depth, columns = Layout(shape[first:last], strides[first:last]), Layout(shape[last:], strides[last:])
    plain = Layout((*shape[:first], depth.size, columns.size), (*strides[:first], 0, 0), offset)
    return call._replace(operands=(a, Strided(plain, dtype))), Patches(depth, columns)


def last_run(layout: Layout) -> tuple[int, int]:
    """The extent and the stride of the innermost evenly spaced elements."""
    return (layout.runs() or [(1, 1)])[-1]


def piece_length(layout: Layout, lanes: int) -> int:
    """How many elements, from a multiple of that number, are sure to be evenly and closely spaced."""
    extent, stride = last_run(layout)
    return constant_factor(extent, lanes) if stride in (1, 2) else 1
