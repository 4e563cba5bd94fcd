"""The bytes and the FLOPs of a step, over all of its sets of arguments."""

from parigrad.compiler.plan import Region, Step
from parigrad.library.cost import cost_of, traffic_of
from parigrad.runtime.collectives import collective_of


def moved_bytes(step: Step) -> int:
    """An array that is given as several inputs is read at most once."""
    if collective_of(step):  # It runs beside other steps, so its own steps' time says nothing of its rate.
        return 0
    traffic, total = traffic_of(step.spec), 0
    for regions in step.arguments:
        by_array: dict[Region, int] = {}
        for region, nbytes in zip(regions[: step.input_count], traffic.reads, strict=True):
            by_array[region] = min(by_array.get(region, 0) + nbytes, region.nbytes)
        total += sum(by_array.values()) + traffic.written
    return total


def flops(step: Step) -> int:
    return cost_of(step.spec).flops * len(step.arguments)
