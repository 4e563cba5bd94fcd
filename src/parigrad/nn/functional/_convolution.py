"""Convolutions and their transposes, and the patches that they read."""

import math

from parigrad.arrays import operands
from parigrad.arrays.array import Array
from parigrad.core.dtypes import FLOATS
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import as_integer
from parigrad.graph.op import Node
from parigrad.graph.schema import check_dtype
from parigrad.library.convolution.op import CONVOLUTION, TRANSPOSED_CONVOLUTION
from parigrad.library.windows.op import FOLD, WINDOWS, Slide, taps_of, windows_of
from parigrad.nn.functional._sliding import Sizes, check_images, each_axis, floats, sliding


def _grouped(
    name: str, rank: int, x: Array, weight: Array, bias: Array | None, groups: int, transposed: bool
) -> tuple[Node, Node, list[Node], bool]:
    """The operands with an axis for the groups, and whether the input has one for the batch."""
    node, kernel, *offset = operands.product_operands(x, weight, *([] if bias is None else [bias]))
    check_dtype(name, node.dtype, FLOATS)
    check_images(name, node, rank)
    if (groups := as_integer(groups, f"{name}'s groups")) < 1:
        raise ArgumentError(f"{name}: groups must be 1 or more, not {groups}.")
    channels, extents = node.shape[-rank - 1], node.shape[-rank:]
    fits = kernel.ndim == rank + 2 and kernel.shape[0] % groups == 0
    sides = (kernel.shape[1] * groups, kernel.shape[0])[:: -1 if transposed else 1] if fits else ()
    if not fits or sides[0] != channels or any(b.shape != sides[1:] for b in offset):
        raise ShapeError(
            f"{name}: input {node.shape}, weight {kernel.shape}, bias {offset[0].shape if offset else None} and "
            f"{groups} groups do not fit. The input has {channels} channels, before its last {rank} axes; the "
            f"weight must be [{'in, out' if transposed else 'out, in'} / groups, *kernel], and the bias [out]."
        )
    is_batched = node.ndim == rank + 2
    node = node.reshape((node.shape[0] if is_batched else 1, groups, channels // groups, *extents))
    return node, kernel.reshape((groups, kernel.shape[0] // groups, *kernel.shape[1:])), offset, is_batched


def _finished(result: Node, bias: list[Node], is_batched: bool) -> Array:
    batch, groups, channels, *extents = result.shape
    result = result.reshape((*[batch] * is_batched, groups * channels, *extents))
    for offset in bias:
        result = (result + offset.wide().reshape((offset.size, *[1] * len(extents)))).astype(offset.dtype)
    return Array(result)


def _convolve(
    rank: int,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Array:
    name = f"conv{rank}d"
    node, kernel, offset, is_batched = _grouped(name, rank, x, weight, bias, groups, transposed=False)
    extents, taps = node.shape[3:], each_axis(name, "kernel_size", kernel.shape[3:], rank)
    if not isinstance(padding, str) or padding == "valid":
        slides = sliding(name, extents, taps, stride, 0 if isinstance(padding, str) else padding, dilation)
    elif padding == "same" and set(each_axis(name, "stride", stride, rank)) == {1}:
        options = zip(taps, extents, each_axis(name, "dilation", dilation, rank), strict=True)
        slides = tuple(Slide(size, extent, 1, spacing, (size - 1) * spacing // 2) for size, extent, spacing in options)
    else:
        raise ArgumentError(
            f"{name}: cannot pad by {padding!r} at stride {stride}. Give numbers, 'valid', or 'same' at a stride of 1."
        )
    attrs = {"wide": True} if offset else {}
    return _finished(CONVOLUTION(node, kernel, slides=slides, **attrs), offset, is_batched)


def _convolve_transposed(
    rank: int,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Array:
    name = f"conv_transpose{rank}d"
    node, kernel, offset, is_batched = _grouped(name, rank, x, weight, bias, groups, transposed=True)
    options = (
        each_axis(name, "kernel_size", kernel.shape[3:], rank),
        node.shape[3:],
        each_axis(name, "stride", stride, rank),
        each_axis(name, "dilation", dilation, rank),
        each_axis(name, "padding", padding, rank, least=0),
    )
    slides, extras = tuple(map(Slide, *options)), each_axis(name, "output_padding", output_padding, rank, least=0)
    if any(extra >= max(slide.stride, slide.dilation) for extra, slide in zip(extras, slides, strict=True)):
        raise ArgumentError(f"{name}: output_padding is {output_padding}. Keep it below the stride or the dilation.")
    extents = tuple(slide.after(slide.before) + extra for extra, slide in zip(extras, slides, strict=True))
    if any(extent < 1 for extent in extents):
        raise ShapeError(f"{name}: a padding of {padding} leaves an output of {extents}. Use less padding.")
    made = TRANSPOSED_CONVOLUTION(node, kernel, slides=slides, extents=extents, wide=bool(offset))
    return _finished(made, offset, is_batched)


def conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """`weight` is [out, in / groups, length]. `padding` may be "same" or "valid"."""
    return _convolve(1, x, weight, bias, stride, padding, dilation, groups)


def conv2d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """`weight` is [out, in / groups, height, width]. `padding` may be "same" or "valid"."""
    return _convolve(2, x, weight, bias, stride, padding, dilation, groups)


def conv3d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """`weight` is [out, in / groups, depth, height, width]. `padding` may be "same" or "valid"."""
    return _convolve(3, x, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Array:
    """The adjoint of `conv1d`. `weight` is [in, out / groups, length]."""
    return _convolve_transposed(1, x, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Array:
    """The adjoint of `conv2d`. `weight` is [in, out / groups, height, width]."""
    return _convolve_transposed(2, x, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Array:
    """The adjoint of `conv3d`. `weight` is [in, out / groups, depth, height, width]."""
    return _convolve_transposed(3, x, weight, bias, stride, padding, output_padding, groups, dilation)


def unfold(x: Array, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Array:
    """The patches of [batch, channels, height, width], as columns: [batch, channels * kernel elements, patches]."""
    node = floats("unfold", x, 2)
    slides = sliding("unfold", node.shape[-2:], kernel_size, stride, padding, dilation)
    shape = (*node.shape[:-3], node.shape[-3] * math.prod(taps_of(slides)), math.prod(windows_of(slides)))
    return Array(WINDOWS(node, slides=slides).reshape(shape))


def fold(
    x: Array, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Array:
    """The adjoint of `unfold`: adds patches into images of `output_size`."""
    node, extents = operands.as_node(x), each_axis("fold", "output_size", output_size, 2)
    check_dtype("fold", node.dtype, FLOATS)
    slides = sliding("fold", extents, kernel_size, stride, padding, dilation)
    taps, windows = math.prod(taps_of(slides)), math.prod(windows_of(slides))
    if node.ndim not in (2, 3) or node.shape[-2] % taps or node.shape[-1] != windows:
        raise ShapeError(f"fold: the input is {node.shape}. These options need [batch, channels * {taps}, {windows}].")
    node = node.reshape((*node.shape[:-2], node.shape[-2] // taps, *taps_of(slides), *windows_of(slides)))
    return Array(FOLD(node, slides=slides, extents=extents))
