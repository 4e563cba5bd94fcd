"""Runs small, independent launches of one kernel as one step, such as the updates of all parameters of a shape."""

from parigrad.compiler.passes.describe import Launch, Stored
from parigrad.compiler.plan import MAX_STEP_ARGUMENTS
from parigrad.core.sizes import hint
from parigrad.ir.specs import Fused

_MAX_ELEMENTS = 1 << 20  # Larger launches fill a device alone, and moving them would hold much memory.


def fuse_horizontally(launches: list[Launch], replaces: dict[Stored, Stored]) -> list[list[Launch]]:
    """Moves launches up to an earlier one of the same kernel. `replaces` maps new state to the input it succeeds."""
    steps: list[list[Launch]] = []
    open_steps: dict[Fused, int] = {}
    made_at: dict[Stored, int] = {}
    last_read: dict[Stored, int] = {}
    for launch in launches:
        spec = launch.spec
        earliest = 1 + max((made_at.get(stored, -1) for stored in launch.inputs), default=-1)
        for stored in launch.outputs:  # State is updated in place only after its last reader.
            if stored in replaces:
                earliest = max(earliest, 1 + last_read.get(replaces[stored], -1))
        position = len(steps)
        if isinstance(spec, Fused) and all(hint(x.type.nbytes) <= 4 * _MAX_ELEMENTS for x in launch.outputs):
            candidate = open_steps.get(spec, -1)
            arguments = len(launch.inputs) + len(launch.outputs)
            if candidate >= earliest and (len(steps[candidate]) + 1) * arguments <= MAX_STEP_ARGUMENTS:
                position = candidate
            open_steps[spec] = position
        if position == len(steps):
            steps.append([])
        steps[position].append(launch)
        made_at.update(dict.fromkeys(launch.outputs, position))
        for stored in launch.inputs:
            last_read[stored] = max(position, last_read.get(stored, -1))
    return steps
