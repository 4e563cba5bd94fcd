"""A convolution becomes an implicit GEMM, which gathers from the windows, or a fused sum of products."""

import itertools
import math

from parigrad.core.dtypes import DType, float32, float64, widened
from parigrad.core.shapes import Shape, ceil_div, replaced
from parigrad.core.sizes import by_bit_length, divides, maximum, minimum, oblivious
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, define_lowered_op
from parigrad.graph.schema import DTYPE, POSITIVE, check_same_dtype, misfit
from parigrad.library.convolution.common import FEW_ROWS, last_run
from parigrad.library.convolution.dense import by_library
from parigrad.library.convolution.op import CONVOLUTION, TRANSPOSED_CONVOLUTION, as_images, as_matrices, patches
from parigrad.library.convolution.shifted import by_shifts, suits_shifts
from parigrad.library.depthwise.lowering import by_depthwise_kernels
from parigrad.library.impl import needs_order
from parigrad.library.lowered import as_view, zeros
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.matmul.op import MATMUL, matmul_composed
from parigrad.library.target import Target
from parigrad.library.windows.op import WINDOWS, Slides, windows_of
from parigrad.ops.elementwise import COPY
from parigrad.ops.views import concat


def _patch_matmul_type(a: Node, b: Node, depth_axes: int, dtype: DType) -> tuple[Shape, DType]:
    check_same_dtype("patch_matmul", a, b)
    batch = a.ndim - 2
    if batch < 0 or (*b.shape[:batch], math.prod(b.shape[batch : batch + depth_axes])) != a.shape[:-2] + a.shape[-1:]:
        raise misfit("patch_matmul", (a, b), f"[..., M, K] and [..., K, N], with K in {depth_axes} axes")
    return (*a.shape[:-1], math.prod(b.shape[batch + depth_axes :])), dtype


# [..., M, K] by [..., K, N], where K and N are several axes each in the right factor.
PATCH_MATMUL = define_lowered_op(
    "patch_matmul", "opaque", _patch_matmul_type, operands="a b", attrs={"depth_axes": POSITIVE, "dtype": DTYPE}
)

_MAX_UNROLLED, _MAX_CPU_UNROLLED = 49, 16
_SHALLOW = 4
_MIN_GPU_ROWS = 8
_SHORTEST_PART, _LONGEST_PART = 512, 1 << 15
_ENOUGH_RESULTS = 1 << 22
_ROUND_BITS = 9
_SHORTEST_CPU_PART, _ENOUGH_CPU_RESULTS = 4096, 1 << 18


def _unrolled(x: Node, weight: Node, slides: Slides) -> Node:
    """One elementwise product for each channel and tap."""
    windows, rank, terms = WINDOWS(x, slides=slides), len(slides), []
    for place in itertools.product(*map(range, weight.shape[2:])):
        value, factor = windows, weight
        for axis, at in enumerate(place, 2):
            value, factor = value.slice(axis, at, 1), factor.slice(axis, at, 1)
        value = value.reshape((*x.shape[:2], 1, *windows_of(slides)))
        terms.append(value.wide() * factor.reshape((*weight.shape[:2], *[1] * rank)).wide())
    return sum(terms[1:], terms[0])


def _part_length(results: int, depth: int, as_on_gpu: bool) -> int:
    """How much of the depth one product should take, so that there are enough results to fill the device."""
    if not as_on_gpu:
        return maximum(depth // maximum(_ENOUGH_CPU_RESULTS // results, 1), _SHORTEST_CPU_PART)
    return minimum(maximum(depth // maximum(_ENOUGH_RESULTS // results, 1), _SHORTEST_PART), _LONGEST_PART)


def _round_count(least: int) -> int:
    """A power of two, unless it is huge. That divides most batches and heights, so no remainder needs a kernel."""
    return maximum(least, by_bit_length(minimum(least, 1 << _ROUND_BITS) - 1, _ROUND_BITS, lambda bits: 1 << bits))


def _in_parts(weight: Node, columns: Node, most: int) -> Node:
    """The sum of products of about `most` of the depth each: whole inner axes, and a chunk of the one before them."""
    groups, rows, *depths = weight.shape
    axis = next(axis for axis in range(len(depths)) if math.prod(depths[axis + 1 :]) <= most)
    inner, extent = math.prod(depths[axis + 1 :]), depths[axis]
    chunk = oblivious(ceil_div(extent, _round_count(ceil_div(extent, most // inner))))

    def parts(start: int, count: int, length: int) -> Node:
        a, b = (
            x.slice(at, start, count * length).reshape(replaced(x.shape, at, count, length))
            for x, at in ((weight, 2 + axis), (columns, 1 + axis))
        )
        batch = (groups, *depths[:axis], count)
        a = a.permute(0, *range(2, 3 + axis), 1, *range(3 + axis, a.ndim)).reshape((*batch, rows, length * inner))
        return PATCH_MATMUL(a, b, depth_axes=len(depths) - axis, dtype=widened(a.dtype))

    if divides(chunk, extent):
        return parts(0, extent // chunk, chunk).sum(range(1, axis + 2))
    count = oblivious((extent - 1) // chunk)  # The last part is never empty, so a run-time size takes no guard.
    last = parts(count * chunk, 1, oblivious(extent - count * chunk))
    return concat([parts(0, count, chunk), last], axis + 1).sum(range(1, axis + 2))


def _product(x: Node, weight: Node, slides: Slides, dtype: DType, target: Target, in_order: bool) -> Node:
    """In order, every device cuts it up as a GPU does, and the number of examples has no say."""
    as_on_gpu = target.gpu is not None or in_order
    columns = patches(x, slides)
    a, b = as_matrices(weight, columns)
    (groups, rows, depth), width = a.shape, b.shape[-1]
    if in_order:  # As if there were as many examples as rows. They are channels in the derivative of the weights.
        groups, width = 1, rows * math.prod(windows_of(slides))
    if x.dtype is float64 and not target.has_float64:  # On the host, a sum of products would store each of them.
        return MATMUL(a, b)
    if as_on_gpu:
        if rows < _MIN_GPU_ROWS or widened(x.dtype) is not float32:
            return matmul_composed(a, b, wide=True, inner_last=depth > width)
        # Where no window overlaps, the library can have it.
        if columns.size <= x.size and (in_order or not target.splits_products):
            return MATMUL(a, b, **({} if dtype is x.dtype else {"wide": True}))
    if 2 * (most := _part_length(groups * rows * width, depth, as_on_gpu)) <= depth:
        return _in_parts(weight, columns, most)
    return PATCH_MATMUL(a, columns, depth_axes=weight.ndim - 2, dtype=dtype)


@lowering_rule(TRANSPOSED_CONVOLUTION)
def _transposed_convolution(lowering: Lowering, node: Node, x: Node, weight: Node) -> Mapped | None:
    return by_depthwise_kernels(lowering, node, x, weight) or by_library(lowering, node, x, weight)


@lowering_rule(CONVOLUTION)
def _convolution(lowering: Lowering, node: Node, x: Node, weight: Node) -> Mapped:
    if not x.size:
        return zeros(node.shape, node)
    if (made := by_depthwise_kernels(lowering, node, x, weight) or by_library(lowering, node, x, weight)) is not None:
        return made
    if lowering.channels_last:  # Our kernels gather along the rows of an image.
        x, weight = (COPY(each) if last_run(as_view(each)[1])[1] > 1 else each for each in (x, weight))
    slides, rows, depth = node.attrs["slides"], weight.shape[1], math.prod(weight.shape[2:])
    in_order = needs_order(node)
    if not in_order and suits_shifts(x, weight, slides, lowering.target) and _SHALLOW < depth < 2 * _SHORTEST_CPU_PART:
        return by_shifts(lowering, x, weight, slides)
    most = _MAX_CPU_UNROLLED if lowering.target.gpu is None and not in_order else _MAX_UNROLLED

    def define(x: Node, weight: Node) -> Node:
        if depth <= (most if rows <= FEW_ROWS else _SHALLOW):
            return _unrolled(x, weight, slides).astype(node.dtype)
        if in_order:  # Tensor cores would take low-precision floats.
            x, weight = x.wide(), weight.wide()
        product = _product(x, weight, slides, x.dtype if in_order else node.dtype, lowering.target, in_order)
        return as_images(product.astype(node.dtype), x.shape[0], slides)

    return lowering.inline([x, weight], define)
