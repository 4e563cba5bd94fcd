"""An executable with some of its inputs built in, so that a run costs nothing for each of those."""

import weakref
from collections.abc import Mapping, Sequence

from parigrad.backends.allocator import Buffer
from parigrad.backends.commands import DirectLaunch, StopFlag
from parigrad.compiler.plan import ARENA
from parigrad.runtime.faults import STATE, Outcome
from parigrad.runtime.loaded_executable import Intent, LoadedExecutable


class PinnedInputs:
    """The buffers in some of a plan's slots, which have no faults to pass on. Whoever runs the plan holds them."""

    def __init__(self, executable: LoadedExecutable, pinned: Mapping[int, Buffer]) -> None:
        count, updated = len(executable.plan.inputs), set(executable.plan.updated)
        self.moving = [slot for slot in range(count) if slot not in pinned]
        self.updated = [place for place, slot in enumerate(self.moving) if slot in updated]
        self.buffers = [Buffer(None, 0, 0, None)] * count
        for slot, buffer in pinned.items():  # On the host, a lent buffer would keep the memory itself.
            self.buffers[slot] = weakref.proxy(buffer) if executable.backend.runs_on_host else buffer.lent()


class PinnedExecutable(LoadedExecutable):
    """`run` takes only the inputs that are not pinned, and no watcher hears of it."""

    def __init__(self, whole: LoadedExecutable, inputs: PinnedInputs) -> None:
        vars(self).update(vars(whole))
        self._inputs, self.is_bound = inputs, False
        self.direct: DirectLaunch | None = None

    def bind(self) -> None:
        """Lets the back end build the addresses in. Loops and host steps run Python, beside which that saves little."""
        plan, inputs = self.plan, self._inputs
        if len(self.commands.segments) == 1 and not any(step.on_host or step.body for step in plan.steps):
            moving = [*inputs.moving, *range(len(plan.inputs), len(plan.inputs) + len(plan.outputs)), ARENA]
            self.commands, self.direct = self.backend.bind(self.commands, inputs.buffers, moving)
            self.is_bound = True

    def run(
        self,
        inputs: list[Buffer],
        memory: list[Buffer],
        intent: Intent = "chain",
        outcome: Outcome | None = None,
        stop_flag: StopFlag | None = None,
        index_free: Sequence[int] = (),
    ) -> list[Buffer]:
        buffers = self._inputs.buffers + memory
        for place, slot in enumerate(self._inputs.moving):
            buffers[slot] = inputs[place]
        outputs = self.submit(self.commands, buffers, inputs, memory, intent, outcome, stop_flag, index_free)
        for place in self._inputs.updated:
            inputs[place].origin = STATE
        return outputs
