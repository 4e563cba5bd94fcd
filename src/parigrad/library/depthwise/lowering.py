"""Which convolutions, transposes and weights' gradients get the depthwise kernels, and the form that those take."""

import math

from parigrad.core.dtypes import DType, float32
from parigrad.core.shapes import Shape, ceil_div
from parigrad.core.sizes import is_same, maximum, minimum, oblivious
from parigrad.graph.op import Node, constant, define_lowered_op
from parigrad.graph.schema import BOOL, DTYPE, POSITIVE, SHAPE, check_same_dtype, misfit
from parigrad.ir.gpu.hardware import WARP
from parigrad.ir.layout import Layout
from parigrad.library.convolution.op import TRANSPOSED_CONVOLUTION
from parigrad.library.depthwise.common import PROGRAM_PIXELS, WarpShare
from parigrad.library.lowered import as_view, permuted, reshaped, viewed
from parigrad.library.lowering import Lowering
from parigrad.library.target import Target
from parigrad.library.windows.op import SLIDES, Slide, Slides, taps_of, windows_of
from parigrad.library.windows.orders import as_batch, as_planes, has_templates, in_order_of, is_channels_last

_MAX_GPU_GROUP, _MAX_CPU_GROUP = 16, 8  # Channels. A matmul is faster for more.
_MIN_CPU_CHANNELS = 8  # A vector's lanes are channels.
_MAX_TAPS, _MAX_STRIDE, _MAX_SPAN = 64, 4, 256  # Along an axis.
_GPU_WARPS = 2048  # As many as a large GPU holds at once.
_FEWEST_THREAD_PIXELS, _MOST_THREAD_PIXELS = 32, 4096


def _depthwise_type(
    x: Node, weight: Node, slides: Slides, extents: Shape, transposed: bool, channels_last: bool, dtype: DType
) -> tuple[Shape, DType]:
    check_same_dtype("depthwise", x, weight)
    sources, results = (windows_of(slides), extents) if transposed else (extents, windows_of(slides))
    if x.shape[3:] != sources or weight.shape[:-1] != (x.shape[2], *taps_of(slides)) or weight.shape[3] % x.shape[1]:
        raise misfit("depthwise", (x, weight), f"[batch, groups, in, *{sources}] and [in, *taps, groups * out]")
    channels = weight.shape[3]
    return (x.shape[0], *results, channels) if channels_last else (x.shape[0], channels, *results), dtype


def _weights_type(x: Node, grad: Node, slides: Slides, parts: int, channels_last: bool) -> tuple[Shape, DType]:
    check_same_dtype("depthwise_weights", x, grad)
    if x.ndim != 5 or (grad.shape[0], *grad.shape[2:]) != (x.shape[0], *windows_of(slides)):
        raise misfit("depthwise_weights", (x, grad), "[batch, groups, in, *extents], [batch, groups * out, *windows]")
    channels, each = grad.shape[1], (x.shape[2], *taps_of(slides))
    return (parts, *each, channels) if channels_last else (parts, channels, *each), float32


# Convolves images of these `extents`, or is `transposed` and gives such images.
DEPTHWISE = define_lowered_op(
    "depthwise",
    "opaque",
    _depthwise_type,
    operands="x weight",
    attrs={"slides": SLIDES, "extents": SHAPE, "transposed": BOOL, "channels_last": BOOL, "dtype": DTYPE},
)
# The gradient of its weights, as `parts` that are still to be added. They have their channels where the images do,
# since on a GPU scattered stores would take as long as all the arithmetic of a small layer.
DEPTHWISE_WEIGHTS = define_lowered_op(
    "depthwise_weights",
    "opaque",
    _weights_type,
    operands="x grad",
    attrs={"slides": SLIDES, "parts": POSITIVE, "channels_last": BOOL},
)


def _fits(slides: Slides, groups: int, ins: int, outs: int, target: Target) -> bool:
    if target.gpu is None and groups * outs < _MIN_CPU_CHANNELS:
        return False
    if max(ins, outs) > (_MAX_GPU_GROUP if target.gpu else _MAX_CPU_GROUP):
        return False
    return all(s.taps <= _MAX_TAPS and s.stride <= _MAX_STRIDE and s.span <= _MAX_SPAN for s in slides)


def _joined(x: Node, first: int) -> Node:
    return reshaped(x, (*x.shape[:first], x.shape[first] * x.shape[first + 1], *x.shape[first + 2 :]))


def _in_one_order(lowering: Lowering, ins: int, outs: int, *images: Node) -> tuple[bool, list[Node]]:
    """Whether the kernel takes channels last, and the images, of which those in the other order are copied."""
    last, groups = any(map(is_channels_last, images)), images[0].shape[1]
    if lowering.target.gpu is None:
        last = last and ins == outs == 1 and groups % 4 == 0
    else:
        last = last or (lowering.channels_last and groups * outs % 4 == 0)
    order = (0, 3, 4, 1, 2) if last else range(5)
    return last, [x if is_channels_last(x) == last else in_order_of(lowering, x, order) for x in images]


def _filtered(lowering: Lowering, node: Node, x: Node, weight: Node, slides: Slides) -> Node:
    """`weight` is [groups, out, in, *taps]. Only an op that is transposed needs to be told its `extents`."""
    (outs, ins), transposed = weight.shape[1:3], "extents" in node.attrs
    channels_last, (x,) = _in_one_order(lowering, ins, outs, x)
    weight = _joined(permuted(weight, (2, 3, 4, 0, 1)), 3)
    if channels_last and not as_view(weight)[1].repeats:
        weight = in_order_of(lowering, weight, range(4))
    extents = (1, *node.attrs["extents"])[-2:] if transposed else x.shape[3:]
    operands = [x, weight]
    attrs = {"extents": extents, "transposed": transposed, "channels_last": channels_last, "dtype": node.dtype}
    made = lowering.call(DEPTHWISE(*operands, slides=slides, **attrs), operands)
    return reshaped(permuted(made, (0, 3, 1, 2)) if channels_last else made, node.shape)


def _parts(pixels: int, slides: Slides, groups: int, ins: int, outs: int, channels_last: bool, target: Target) -> int:
    """Enough to fill the device, if each has enough work to be worth its totals."""
    if target.gpu is None:
        return oblivious(ceil_div(pixels, PROGRAM_PIXELS))
    share = WarpShare.of(slides, int(groups * outs), int(ins), int(outs), channels_last)
    each = ceil_div(pixels, WARP // share.width)
    wanted = max(_GPU_WARPS // math.prod(share.warps), 1)
    return oblivious(
        maximum(minimum(ceil_div(each, _FEWEST_THREAD_PIXELS), wanted), ceil_div(each, _MOST_THREAD_PIXELS))
    )


def _weight_gradient(lowering: Lowering, node: Node, x: Node, grad: Node, slides: Slides) -> Node:
    """`x` is [batch, groups, in, *extents], and `grad` [batch, groups, out, *windows]."""
    (groups, ins), outs = x.shape[1:3], grad.shape[2]
    channels_last, (x, grad) = _in_one_order(lowering, ins, outs, x, grad)
    pixels = x.shape[0] * math.prod(windows_of(slides))
    parts = _parts(pixels, slides, groups, ins, outs, channels_last, lowering.target)
    operands = [x, _joined(grad, 1)]
    made = lowering.call(
        DEPTHWISE_WEIGHTS(*operands, slides=slides, parts=parts, channels_last=channels_last), operands
    )
    total = lowering.inline([made], lambda made: made.sum(0).astype(node.dtype))
    assert isinstance(total, Node)
    if channels_last:  # Or the optimizer's update would follow that order.
        total = in_order_of(lowering, permuted(total, (3, 0, 1, 2)), range(4))
    return permuted(reshaped(total, (groups, outs, ins, *node.shape[3:])), (2, 0, 1, *range(3, node.ndim)))


def summed_by_depthwise_kernel(lowering: Lowering, node: Node, x: Node) -> Node | None:
    """The sums of windows, or their transpose, as a filter of ones."""
    if not has_templates(node, x) or math.prod(windows_of(node.attrs["slides"])) == 1:
        return None
    slides, x = as_planes(node.attrs["slides"], x)
    batch, channels, *extents = (x := as_batch(x)).shape
    if not _fits(slides, channels, 1, 1, lowering.target):
        return None
    ones = viewed(constant(1, x.dtype, x.device), Layout((channels, 1, 1, *taps_of(slides)), (0,) * 5))
    return _filtered(lowering, node, reshaped(x, (batch, channels, 1, *extents)), ones, slides)


def by_depthwise_kernels(lowering: Lowering, node: Node, x: Node, weight: Node) -> Node | None:
    """A convolution or its transpose, if it has several narrow groups and one or two axes."""
    slides, target, groups = node.attrs["slides"], lowering.target, x.shape[1]
    if groups == 1 or not has_templates(node, x):
        return None
    (outs, ins), batch = weight.shape[1:3], x.shape[0]
    slides, x, weight = as_planes(slides, x, weight)
    if node.op is TRANSPOSED_CONVOLUTION:
        if not _fits(slides, groups, outs, ins, target):
            return None
        return _filtered(lowering, node, x, permuted(weight, (0, 2, 1, 3, 4)), slides)
    # In the weights' gradient, the batch and the channels have changed places, and so have the windows and the taps.
    swapped = tuple(Slide(s.windows, s.taps, s.dilation, s.stride, s.before) for s in slides)
    is_gradient = is_same(batch, 1) and is_same(outs, 1) and ins > 1
    is_gradient = is_gradient or math.prod(taps_of(slides)) > math.prod(windows_of(slides))
    if is_gradient and _fits(swapped, groups, batch, outs, target):
        images, grad = permuted(x, (2, 1, 0, 3, 4)), permuted(weight, (2, 0, 1, 3, 4))
        return _weight_gradient(lowering, node, images, grad, swapped)
    return _filtered(lowering, node, x, weight, slides) if _fits(slides, groups, ins, outs, target) else None
