"""Estimates how long steps take, to bound the work ahead of a caller and between two polls of a loop."""

import math

from parigrad.backends.base import Speed
from parigrad.compiler.plan import Step
from parigrad.library.cost import cost_of
from parigrad.library.loop.op import ENDLESS

_POLL_SECONDS = 0.1
_MAX_UNROLLED_STEPS = 256  # Enough to hide the host's cost of starting a segment.


def estimated_seconds(step: Step, speed: Speed) -> float:
    """Good to a small factor, which is enough to tell a training step from a minute's work."""
    if step.times == ENDLESS:
        return math.inf
    if step.body:
        return step.times * sum(max(estimated_seconds(x, speed), speed.launch_seconds) for x in step.body)
    cost, nbytes = cost_of(step.spec), sum(region.nbytes for region in step.arguments[0])
    rate = speed.low_precision_flops if cost.suits_tensor_cores else speed.flops
    return len(step.arguments) * max(cost.flops / rate + cost.elementwise_ops / speed.flops, nbytes / speed.bytes)


def estimated_femtoseconds(step: Step, speed: Speed) -> int:
    """The same for a step with run-time sizes, as a formula of them. Adding the parts keeps that short."""
    if step.body:
        launch = int(speed.launch_seconds * 1e15)
        return step.times * sum(estimated_femtoseconds(x, speed) + launch for x in step.body)
    cost, nbytes = cost_of(step.spec), sum(region.nbytes for region in step.arguments[0])
    rate = speed.low_precision_flops if cost.suits_tensor_cores else speed.flops
    parts = (cost.flops, rate), (cost.elementwise_ops, speed.flops), (nbytes, speed.bytes)
    return len(step.arguments) * sum(count * round(1e15 / each) for count, each in parts)


def rounds_at_once(loop: Step, speed: Speed) -> int:
    """How many rounds of a loop to lay end to end."""
    if loop.guarded or any(step.body or step.on_host for step in loop.body):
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
