"""References for our convolution and for cuDNN's, with their error bounds."""

import functools
import itertools

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel, undecided_unless_finite
from parigrad.bounds.references import reference_of
from parigrad.bounds.sums import product, tensor_core_depth
from parigrad.core.dtypes import HALF_FLOATS
from parigrad.ir.specs import Call
from parigrad.library.convolution.common import phases_of
from parigrad.library.convolution.vendor import library_products
from parigrad.library.matmul.bounds import matrix_product
from parigrad.library.windows.op import windows_of, windows_reference


@reference_of("patch_matmul", part_of="convolution")
def _patches(call: Call, model: ErrorModel, a: Bounded, b: Bounded) -> list[Bounded]:
    *batch, _, depth = a.value.shape
    on_tensor_cores = model.gpu is not None and model.gpu.has_tensor_cores and call.operands[0].dtype in HALF_FLOATS
    b = b.moved(lambda x: x.reshape(*batch, depth, -1))
    depth = tensor_core_depth(depth) if on_tensor_cores else depth
    return [matrix_product(call, model, a, b, call.results[0].dtype, depth)]


@reference_of("shifted_matmul", part_of="convolution")
def _shifted(call: Call, model: ErrorModel, a: Bounded, planes: Bounded) -> list[Bounded]:
    (groups, _, depth), slides = a.value.shape, call.attr("slides")

    def as_patches(x: np.ndarray) -> np.ndarray:
        images, phases = np.zeros((*x.shape[:3], *(s.stride * s.windows for s in slides))), map(phases_of, slides)
        x = x.reshape(*x.shape[:3], -1, *windows_of(slides))
        for number, phase in enumerate(itertools.product(*phases)):
            places = [slice(first, None, slide.stride) for first, slide in zip(phase, slides, strict=True)]
            images[:, :, :, *places] = x[:, :, :, number]
        columns = windows_reference(images, slides).reshape(len(x), groups, depth, -1)
        return np.moveaxis(columns, 0, 2).reshape(groups, depth, -1)

    return [product(a, planes.moved(as_patches), call.results[0].dtype, model, depth)]


@reference_of("library_convolution", part_of="convolution")
def _library_convolution(call: Call, model: ErrorModel, x: Bounded, other: Bounded) -> list[Bounded]:
    # At most one product for each element of the second operand that belongs to the result's channel.
    groups, ins, outs = call.attr("channels")
    depth = other.value.size // (groups * (ins if call.attr("makes") == "images" else outs))
    depth = tensor_core_depth(depth) if call.attr("low_precision") else depth
    total = product(
        x, other, call.results[0].dtype, model, depth, functools.partial(library_products, **dict(call.attrs))
    )
    return [undecided_unless_finite(total, model)]  # An engine may skip the padding, or multiply it by an infinity.
