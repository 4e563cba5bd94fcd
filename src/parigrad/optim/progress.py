"""An optimizer's counts and moments. A step that turns out to have met a bad index is taken off the counts again."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from parigrad.arrays.array import Array
from parigrad.core.devices import Device
from parigrad.core.trees import Stateful
from parigrad.runtime.queues import Outcome


class Counts(NamedTuple):
    steps: int
    updates: dict[str, int]  # A parameter that was frozen or given no gradient has had fewer.


class Step(NamedTuple):
    """One that is counted, though its device has yet to say whether it was taken."""

    outcome: Outcome
    device: Device
    names: Iterable[str]
    rates: dict[tuple[int, int], Any]  # By a schedule's identity and a count, so that it is asked once for each.


class Doubt(NamedTuple):
    """What a step's count and rate are instead, if the call before it turns out to have failed."""

    earlier: Outcome
    step: int
    lr: float


class Progress(Stateful):
    """It is kept out of the attributes that `compile` follows."""

    def __init__(self) -> None:
        self.moments: dict[str, dict[str, Array]] = {}
        self.is_sharded = False  # Then each moment is only this rank's part, flat.
        self.stamp = 0  # Numbers the steps, taken or not.
        self.landed: dict[Device, Array] = {}  # On a GPU, the stamp of the last compiled step that it really took.
        self.restart()

    def __getstate__(self) -> dict[str, Any]:
        self.settle()
        return vars(self) | {"rate": self.true_rate(), "doubt": None}

    def restart(self) -> None:
        self.steps, self.rate = 0, 0.0
        self.updates: dict[str, int] = {}
        self.unsure: list[Step] = []
        self.doubt: Doubt | None = None  # Of the last step's count and rate.

    def true_rate(self) -> float:
        return self.doubt.lr if self.doubt is not None and self.doubt.earlier.has_failed() else self.rate

    def settle(self, running: Outcome | None = None, device: Device | None = None) -> list[Step]:
        """Waits to learn which steps were taken, but for those of the `running` call.

        Given a device, it does not wait for the last call there, and gives that call's steps if they are still open.
        """
        earlier = [step for step in self.unsure if step.outcome is not running]
        if not earlier:
            return earlier
        last = earlier[-1].outcome if earlier[-1].device is device else None
        failed = [step for step in earlier if step.outcome is not last and step.outcome.has_failed()]
        still_open = [step for step in earlier if step.outcome is last]
        if last is not None and last.is_known:
            failed, still_open = failed + (still_open if last.has_failed() else []), []
        own = [step for step in self.unsure if step.outcome is running]
        (self.steps, self.updates), self.unsure = self.without(failed), still_open + own
        return still_open

    def without(self, steps: list[Step]) -> Counts:
        updates = dict(self.updates) if steps else self.updates
        for step in steps:
            for name in step.names:
                if updates.get(name):
                    updates[name] -= 1
        return Counts(self.steps - len(steps), updates)
