"""Estimates how long steps take, and cuts a long plan into slices between which it can be stopped."""

import math

from parigrad.backends.base import Speed
from parigrad.compiler.plan import Plan, Step
from parigrad.core.dtypes import LOW_PRECISION_FLOATS
from parigrad.ir.specs import Fused

SLICE_SECONDS = 0.1
_LAUNCH_SECONDS = 1e-6
_PRODUCTS = ("matmul", "patch_matmul")
_MAX_UNROLLED_STEPS = 256  # Enough to hide the host's cost of starting a segment.


def estimated_seconds(step: Step, speed: Speed) -> float:
    """Good to a small factor, which is enough to tell a training step from a minute's work."""
    if step.body:
        return step.times * sum(max(estimated_seconds(x, speed), _LAUNCH_SECONDS) for x in step.body)
    spec, flops, rate = step.spec, 0, speed.flops
    if isinstance(spec, Fused):
        flops = sum(term.size for term in spec.terms)
    elif spec.op in _PRODUCTS or spec.op.startswith("attention"):
        first, second = spec.operands[:2]
        if spec.op in _PRODUCTS:
            flops = 2 * math.prod(spec.results[0].shape) * first.shape[-1]
        else:
            flops = 4 * math.prod(first.shape) * second.shape[1]
        if first.dtype in LOW_PRECISION_FLOATS or spec.attr("tf32"):
            rate = speed.low_precision_flops
    elif spec.op == "library_convolution":
        images, places = spec.operands[0], math.prod(slide.taps * slide.windows for slide in spec.attr("slides"))
        flops = 2 * images.shape[0] * math.prod(spec.attr("channels")) * places
        rate = speed.low_precision_flops if spec.attr("narrow") else rate
    nbytes = sum(region.nbytes for region in step.arguments[0])
    return len(step.arguments) * max(flops / rate, nbytes / speed.bytes)


def rounds_at_once(loop: Step, speed: Speed) -> int:
    """How many rounds of a loop to lay end to end."""
    if any(step.body or step.on_host for step in loop.body):
        return 1
    in_a_slice = int(loop.times * SLICE_SECONDS / estimated_seconds(loop, speed))
    return max(1, min(loop.times, in_a_slice, _MAX_UNROLLED_STEPS // len(loop.body)))


def cut(plan: Plan, speed: Speed) -> tuple[list[list[Step]], list[list[Step]]]:
    """The slices before the first step that writes state, and the rest."""
    updated = set(plan.updated)
    before: list[list[Step]] = []
    after: list[list[Step]] = []
    slices, seconds = before, 0.0
    for step in plan.steps:
        if any(region.address.slot in updated for regions in step.arguments for region in regions[step.input_count :]):
            slices = after
        cost = estimated_seconds(step, speed)
        if not slices or seconds + cost > SLICE_SECONDS:
            slices.append([])
            seconds = 0.0
        slices[-1].append(step)
        seconds += cost
    return before, after
