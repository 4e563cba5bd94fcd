"""The bytes that a step has to move, and the arithmetic of its matrix products."""

import math
from collections.abc import Sequence

from parigrad.compiler.plan import Region, Step
from parigrad.ir.layout import Layout
from parigrad.ir.specs import REDUCTIONS, Call, Fused
from parigrad.runtime.collectives import collective_of

# Each result is a sum of products along the last axis of the first operand.
_PRODUCTS = ("matmul", "gathered_matmul", "patch_matmul", "packed_dots")


def moved_bytes(step: Step) -> int:
    """Each element that it reads or writes counts once, however often the kernel comes back to it."""
    if collective_of(step):  # It runs beside other steps, so its own steps' time says nothing of its rate.
        return 0
    return sum(_moved_bytes(step, regions) for regions in step.arguments)


def flops(step: Step) -> int:
    """Two for each multiply-add of a matmul, a convolution or attention. Other kernels are judged by their bytes."""
    return 0 if isinstance(step.spec, Fused) else 2 * _multiply_adds(step.spec) * len(step.arguments)


def _moved_bytes(step: Step, regions: Sequence[Region]) -> int:
    spec, results = step.spec, sum(region.nbytes for region in regions[step.input_count :])
    if isinstance(spec, Fused):
        reads = _loaded_bytes(spec)
    else:
        reads = [_distinct(layout) * dtype.itemsize for layout, dtype in spec.operands]
        reads += _loaded_bytes(spec.epilogue) if spec.epilogue else []
        if spec.op == "store_row":
            results = reads[0]
        elif spec.attr("in_place"):  # A scatter touches only what it changes.
            reads[0], results = reads[2] * (spec.op == "scatter_add"), reads[2]
        elif spec.op == "gathered_matmul":
            picked = spec.results[0].shape[0]
            for number, operand in enumerate(spec.operands[:2]):
                reads[number] = min(reads[number], picked * math.prod(operand.shape[1:]) * operand.dtype.itemsize)
    by_array: dict[Region, int] = {}
    for region, nbytes in zip(regions[: step.input_count], reads, strict=True):
        by_array[region] = min(by_array.get(region, 0) + nbytes, region.nbytes)
    return sum(by_array.values()) + results


def _distinct(layout: Layout) -> int:
    return math.prod(extent for extent, stride in zip(layout.shape, layout.strides, strict=True) if stride)


def _loaded_bytes(fused: Fused) -> list[int]:
    """For each input. A slice or a gather needs only a part of what lies beneath it."""
    needed = [0] * len(fused.terms)
    for number in fused.outputs:
        needed[number] = fused.terms[number].size
    for number, term in reversed(list(enumerate(fused.terms))):
        count = min(needed[number], _distinct(term.attr)) if term.op == "view" else needed[number]
        for arg in term.args:
            size = fused.terms[arg].size
            needed[arg] = size if term.op in (*REDUCTIONS, "partial_column_sum") else min(size, needed[arg] + count)
    return [
        (count if term.op == "load" else 1) * term.dtype.itemsize
        for term, count in zip(fused.terms, needed, strict=True)
        if term.op in ("load", "element")
    ]


def _multiply_adds(call: Call) -> int:
    if call.op in _PRODUCTS:
        return math.prod(call.results[0].shape) * call.operands[0].shape[-1]
    if call.op == "outer_runs":
        return math.prod(call.results[0].shape[1:]) * call.operands[0].shape[1]
    if call.op == "library_convolution":
        places = math.prod(slide.taps * slide.windows for slide in call.attr("slides"))
        return call.operands[0].shape[0] * math.prod(call.attr("channels")) * places
    if call.op in ("attention", "attention_backward", "attention_decoding"):
        (batch, rows, heads, width), (_, keys, _, value_width) = call.operands[0].shape, call.operands[2].shape
        fold = call.attr("packed_heads", 1)
        pairs = rows * keys
        if call.attr("causal"):
            window = call.attr("window") or keys
            pairs = fold * sum(min(max(keys - later, 0), window) for later in range(rows // fold))
        # The backward pass makes the scores again, then the gradients of the weights, queries, keys and values.
        widths = 3 * width + 2 * value_width if call.op == "attention_backward" else width + value_width
        return batch * heads * pairs * widths
    return 0
