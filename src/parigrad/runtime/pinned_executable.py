"""An executable with some of its inputs built in, so that a run costs nothing for each of those."""

from collections.abc import Mapping, Sequence

from parigrad.backends.allocator import Buffer
from parigrad.backends.commands import StopFlag
from parigrad.compiler.plan import ARENA
from parigrad.runtime.faults import STATE, Outcome
from parigrad.runtime.loaded_executable import Intent, LoadedExecutable


def can_bind(executable: LoadedExecutable) -> bool:
    """Loops and steps on the host run Python of their own, beside which binding would save little."""
    steps = executable.plan.steps
    return len(executable.commands.segments) == 1 and not any(step.on_host or step.body for step in steps)


class PinnedExecutable(LoadedExecutable):
    """`run` takes only the inputs that are not `fixed`, and no watcher hears of it.

    It does not hold the fixed buffers. Its caller does during a run, and knows that they have no faults to pass on.
    """

    def __init__(self, whole: LoadedExecutable, fixed: Mapping[int, Buffer]) -> None:
        vars(self).update(vars(whole))
        plan, backend = whole.plan, whole.backend
        count = len(plan.inputs) + len(plan.outputs)
        slots = [slot for slot in range(count) if slot not in fixed]
        self._updated = [place for place, slot in enumerate(slots) if slot in plan.updated]
        self._moving = [*slots, ARENA]
        self._buffers = [Buffer(None, 0, 0, None)] * (count + 1)
        for slot, buffer in fixed.items():  # On the host a handle would keep the memory itself.
            self._buffers[slot] = Buffer(None, buffer.address, 0, None) if backend.runs_on_host else buffer.lent()
        self.commands, self.direct = backend.bind(whole.commands, self._buffers, self._moving)

    def run(
        self,
        inputs: list[Buffer],
        memory: list[Buffer],
        intent: Intent = "chain",
        outcome: Outcome | None = None,
        stop_flag: StopFlag | None = None,
        index_free: Sequence[int] = (),
    ) -> list[Buffer]:
        if len(buffers := inputs + memory) < len(self._buffers):
            given, buffers = buffers, self._buffers.copy()
            for place, slot in enumerate(self._moving):
                buffers[slot] = given[place]
        outputs = self.submit(self.commands, buffers, inputs, memory, intent, outcome, stop_flag, index_free)
        for place in self._updated:
            inputs[place].origin = STATE
        return outputs
