"""Estimates how long steps take, to bound the work ahead of a caller and between two polls of a loop."""

import math

from parigrad.backends.base import Speed
from parigrad.compiler.plan import Step
from parigrad.core.dtypes import LOW_PRECISION_FLOATS
from parigrad.ir.specs import Fused

_POLL_SECONDS = 0.1
_PRODUCTS = ("matmul", "patch_matmul")
_MAX_UNROLLED_STEPS = 256  # Enough to hide the host's cost of starting a segment.


def estimated_seconds(step: Step, speed: Speed) -> float:
    """Good to a small factor, which is enough to tell a training step from a minute's work."""
    if step.body:
        return step.times * sum(max(estimated_seconds(x, speed), speed.launch_seconds) for x in step.body)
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
    between_polls = int(loop.times * _POLL_SECONDS / estimated_seconds(loop, speed))
    return max(1, min(loop.times, between_polls, _MAX_UNROLLED_STEPS // len(loop.body)))


def split_by_time(steps: list[Step], speed: Speed, max_seconds: float) -> list[list[Step]]:
    """Consecutive parts that each take no longer, unless one step does."""
    if max_seconds == math.inf:
        return [steps]
    parts: list[list[Step]] = []
    seconds = math.inf
    for step in steps:
        if (seconds := seconds + (cost := estimated_seconds(step, speed))) > max_seconds:
            parts.append([])
            seconds = cost
        parts[-1].append(step)
    return parts
