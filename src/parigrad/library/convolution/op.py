"""Convolution. Its transpose and both of its derivatives are convolutions too."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, widened
from parigrad.core.shapes import Shape, ceil_div
from parigrad.core.sizes import divides, oblivious
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, Op, define_op, shared
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import FLAG, SHAPE, check_dtype, check_products, check_same_dtype, misfit
from parigrad.library.matmul.op import MATMUL
from parigrad.library.windows.op import (
    SAMPLE_SLIDES,
    SLIDES,
    WINDOWS,
    Slide,
    Slides,
    check_reach,
    taps_of,
    windows_of,
    windows_reference,
)
from parigrad.ops.sources import placeholder
from parigrad.ops.views import concat, flipped


def _type(x: Node, weight: Node, slides: Slides, wide: bool = False) -> tuple[Shape, DType]:
    check_dtype("convolution", x.dtype, FLOATS)
    check_same_dtype("convolution", x, weight)
    if x.ndim != 3 + len(slides) or weight.shape[:1] + weight.shape[2:] != x.shape[1:3] + taps_of(slides):
        layouts = f"[batch, groups, channels, *extents] and [groups, out, channels, *{taps_of(slides)}]"
        raise misfit("convolution", (x, weight), layouts)
    return (x.shape[0], *weight.shape[:2], *windows_of(slides)), widened(x.dtype) if wide else x.dtype


def _check(x: Node, weight: Node, slides: Slides, wide: bool = False) -> None:
    check_reach("convolution", x.shape, slides)
    check_products("convolution", x.shape[0], *weight.shape, *windows_of(slides))


def _reference(x: np.ndarray, weight: np.ndarray, slides: Slides, wide: bool = False) -> np.ndarray:
    depth, windows = math.prod(weight.shape[2:]), windows_of(slides)
    columns = windows_reference(x, slides).reshape((*x.shape[:2], depth, math.prod(windows)))
    return (weight.reshape((*weight.shape[:2], depth)) @ columns).reshape((len(x), *weight.shape[:2], *windows))


def patches(x: Node, slides: Slides) -> Node:
    """[groups, channels, *taps, batch, *windows]: the right factor, before its axes are joined into two."""
    rank = len(slides)
    return WINDOWS(x, slides=slides).permute(*range(1, 3 + rank), 0, *range(3 + rank, 3 + 2 * rank))


def as_matrices(weight: Node, columns: Node) -> tuple[Node, Node]:
    groups, rows, depth = *weight.shape[:2], math.prod(weight.shape[2:])
    width = math.prod(columns.shape[weight.ndim - 1 :])
    return weight.reshape((groups, rows, depth)), columns.reshape((groups, depth, width))


def as_images(product: Node, batch: int, slides: Slides) -> Node:
    """From [groups, out, batch and windows]."""
    return product.reshape((*product.shape[:2], batch, *windows_of(slides))).permute(
        2, 0, 1, *range(3, 3 + len(slides))
    )


def _decomposition(x: Node, weight: Node, slides: Slides, wide: bool = False) -> Node:
    product = MATMUL(*as_matrices(weight, patches(x, slides)), **({"wide": True} if wide else {}))
    return as_images(product, x.shape[0], slides)


class _Phases(NamedTuple):
    """Neighbouring remainders, modulo the stride, of the places that a transposed convolution writes.

    Each is reached by its own `taps` of the kernel, one period apart and starting from `first_tap`, then from the next.
    """

    remainders: int
    first_tap: int
    taps: int
    last_window: int  # That which reaches the place of quotient 0 by the first tap.


def _phases(slide: Slide) -> list[_Phases]:
    period = slide.stride // math.gcd(slide.stride, slide.dilation)
    first_taps = {(tap * slide.dilation - slide.before) % slide.stride: tap for tap in range(min(period, slide.taps))}
    found: list[_Phases] = []
    for remainder in range(slide.stride):
        phase = _Phases(1, 0, 0, 0)
        if (tap := first_taps.get(remainder)) is not None:
            window = (remainder + slide.before - tap * slide.dilation) // slide.stride
            phase = _Phases(1, tap, ceil_div(slide.taps - tap, period), window)
        last = found[-1] if found else None
        if last and last[2:] == phase[2:] and (not phase.taps or last.first_tap + last.remainders == phase.first_tap):
            found[-1] = last._replace(remainders=last.remainders + 1)
        else:
            found.append(phase)
    return found


def _joined(part: Callable[[tuple[_Phases, ...]], Node], slides: Slides, chosen: tuple[_Phases, ...] = ()) -> Node:
    """As a closure it would be a cycle, and evaluation would store its nodes or not as the garbage collector chose."""
    if len(chosen) == len(slides):
        return part(chosen)
    return concat([_joined(part, slides, (*chosen, phase)) for phase in _phases(slides[len(chosen)])], len(chosen))


def _quotient(extent: int, stride: int) -> int:
    """Rounded up. Whether a run-time extent is a multiple of the stride must take no guard."""
    count = ceil_div(extent, stride)
    return count if divides(stride, extent) or count <= 1 else oblivious(count)


def _in_phases(x: Node, weight: Node, slides: Slides, extents: Shape, wide: bool = False) -> Node:
    """Places with one remainder modulo the stride are a convolution of stride 1, so no inserted zero is multiplied."""
    (groups, outs, channels), batch, rank = weight.shape[:3], x.shape[0], len(slides)
    quotients = [_quotient(extent, slide.stride) for extent, slide in zip(extents, slides, strict=True)]

    def part(chosen: tuple[_Phases, ...]) -> Node:
        """[*remainders, groups, channels, batch, *quotients]"""
        remainders = [phase.remainders for phase in chosen]
        if not all(phase.taps for phase in chosen):
            return (x.wide() if wide else x).filled(0, (*remainders, groups, channels, batch, *quotients))
        picks, steps = [], []
        for phase, slide, count in zip(chosen, slides, quotients, strict=True):
            common = math.gcd(slide.stride, slide.dilation)
            picks.append(Slide(phase.taps, phase.remainders, 1, slide.stride // common, -phase.first_tap))
            step = slide.dilation // common
            steps.append(Slide(phase.taps, count, 1, step, (phase.taps - 1) * step - phase.last_window))
        kernel = WINDOWS(weight, slides=tuple(picks))
        for axis in range(3, 3 + rank):
            kernel = flipped(kernel, axis)
        kernel = kernel.permute(0, *range(3 + rank, 3 + 2 * rank), 2, 1, *range(3, 3 + rank))
        kernel = kernel.reshape((groups, math.prod(remainders) * channels, outs, *kernel.shape[-rank:]))
        made = CONVOLUTION(x, kernel, slides=tuple(steps), wide=wide)
        made = made.reshape((batch, groups, *remainders, channels, *quotients))
        return made.permute(*range(2, 2 + rank), 1, 2 + rank, 0, *range(3 + rank, 3 + 2 * rank))

    interleaved = itertools.chain.from_iterable((3 + rank + axis, axis) for axis in range(rank))
    rounded_up = [count * slide.stride for count, slide in zip(quotients, slides, strict=True)]
    result = _joined(part, slides).permute(rank + 2, rank, rank + 1, *interleaved)
    result = result.reshape((batch, groups, channels, *rounded_up))
    for axis, extent in enumerate(extents, 3):
        result = result.slice(axis, 0, extent)
    return result


def _transposed_type(x: Node, weight: Node, slides: Slides, extents: Shape, wide: bool = False) -> tuple[Shape, DType]:
    check_dtype("transposed_convolution", x.dtype, FLOATS)
    check_same_dtype("transposed_convolution", x, weight)
    if x.shape[1:] != weight.shape[:2] + windows_of(slides) or weight.shape[3:] != taps_of(slides):
        layouts = f"[batch, groups, out, *{windows_of(slides)}] and [groups, out, channels, *{taps_of(slides)}]"
        raise misfit("transposed_convolution", (x, weight), layouts)
    return (*x.shape[:2], weight.shape[2], *extents), widened(x.dtype) if wide else x.dtype


def _check_transposed(x: Node, weight: Node, slides: Slides, extents: Shape, wide: bool = False) -> None:
    """It must be the adjoint of a convolution that is valid itself."""
    image = placeholder(ArrayType((*x.shape[:2], weight.shape[2], *extents), x.dtype), x.device)
    CONVOLUTION.verified_types((image, weight), {"slides": slides})


def _transposed_reference(x: np.ndarray, weight: np.ndarray, slides: Slides, extents: Shape, **_: bool) -> np.ndarray:
    out = np.zeros((*x.shape[:2], weight.shape[2], *extents), np.result_type(x, weight))
    for taps in np.ndindex(*taps_of(slides)):
        places = [slide.places()[tap] for slide, tap in zip(slides, taps, strict=True)]
        inside = [np.flatnonzero((each >= 0) & (each < n)) for each, n in zip(places, extents, strict=True)]
        met = [each[chosen] for each, chosen in zip(places, inside, strict=True)]
        keys: Any = [(..., *key) for key in (np.ix_(*met), np.ix_(*inside), taps)]
        out[keys[0]] += np.einsum("bgo...,goc->bgc...", x[keys[1]], weight[keys[2]])
    return out


# The adjoint of a convolution of an array with these `extents`. As one op, it gives a graph the same skeleton whether
# or not they are multiples of the stride.
TRANSPOSED_CONVOLUTION = define_op(
    "transposed_convolution",
    "composite",
    _transposed_type,
    operands="x weight",
    attrs={"slides": SLIDES, "extents": SHAPE, "wide": FLAG},
    check=_check_transposed,
    reference=_transposed_reference,
    decomposition=_in_phases,
    dtypes=FLOATS,
    samples=[
        sample(values(2, 2, 9, *windows_of(SAMPLE_SLIDES)), values(2, 9, 8, 3, 2), slides=SAMPLE_SLIDES, extents=(5, 6))
    ],
    accuracy="accumulated",
)


def _vjp(grad: Node, out: Node, x: Node, weight: Node, slides: Slides, wide: bool = False) -> tuple[Node, Node]:
    grad, spatial = grad.astype(x.dtype), range(3, x.ndim)
    # For the weights, the batch and the channels change places, and so do the windows and the taps.
    swapped = tuple(Slide(s.windows, s.taps, s.dilation, s.stride, s.before) for s in slides)
    for_weight = CONVOLUTION(x.permute(2, 1, 0, *spatial), grad.permute(1, 2, 0, *spatial), slides=swapped)
    for_x = TRANSPOSED_CONVOLUTION(grad, weight, slides=slides, extents=x.shape[3:])
    return for_x, for_weight.permute(1, 2, 0, *spatial)


def _batch(x: Node, weight: Node, slides: Slides, wide: bool = False) -> Node:
    """Examples join the batch if they share their weights, and otherwise the groups."""
    count, batch, groups, *image = x.shape
    shape = (weight.shape[2], *windows_of(slides))
    if (common := shared(weight)) is not None:
        made = CONVOLUTION(x.reshape((count * batch, groups, *image)), common, slides=slides, wide=wide)
        return made.reshape((count, batch, groups, *shape))
    swap = (1, 0, *range(2, x.ndim))
    x, weight = x.permute(*swap), weight.reshape((count * groups, *weight.shape[2:]))
    made = CONVOLUTION(x.reshape((batch, count * groups, *image)), weight, slides=slides, wide=wide)
    return made.reshape((batch, count, groups, *shape)).permute(*swap)


# [batch, groups, channels, *extents] by [groups, out, channels, *taps] gives [batch, groups, out, *windows]. Like
# matmul it accumulates in float32 or wider and rounds once, unless `wide`.
CONVOLUTION: Op = define_op(
    "convolution",
    "composite",
    _type,
    operands="x weight",
    attrs={"slides": SLIDES, "wide": FLAG},
    check=_check,
    reference=_reference,
    vjp=_vjp,
    decomposition=_decomposition,
    batch=_batch,
    dtypes=FLOATS,
    samples=[sample(values(2, 2, 8, 5, 6), values(2, 9, 8, 3, 2), slides=SAMPLE_SLIDES)],
    accuracy="accumulated",
)
