"""An optimizer's counts and moments. A step that turns out to have met a bad index is taken off the counts again."""

from collections.abc import KeysView
from typing import Any, NamedTuple

from parigrad.arrays.array import Array
from parigrad.core.devices import Device
from parigrad.core.trees import Stateful
from parigrad.runtime.faults import Outcome


class Counts(NamedTuple):
    """`missed` has, for each parameter that was ever updated, the steps that it was frozen or given no gradient.

    It is replaced and never changed. A step of all the parameters keeps it, and so needs no Python code for each.
    """

    steps: int
    missed: dict[str, int]

    def updates_of(self, name: str) -> int:
        return self.steps - self.missed.get(name, self.steps)

    def moved(self, by: int, names: KeysView[str]) -> "Counts":
        """With a step of these parameters added, for 1, or taken off, for -1."""
        missed = self.missed
        if missed.keys() != names:
            missed = dict.fromkeys(names, self.steps) | {x: n if x in names else n + by for x, n in missed.items()}
        return Counts(self.steps + by, missed)

    def without(self, steps: list["PendingStep"]) -> "Counts":
        for step in steps:
            self = self.moved(-1, step.names)
        return self


class PendingStep(NamedTuple):
    """One that is counted, though its device has yet to say whether it was taken."""

    outcome: Outcome
    device: Device
    names: KeysView[str]
    rates: dict[tuple[int, int], Any]  # By a schedule's identity and a count, so that it is asked once for each.


class StepIfFailed(NamedTuple):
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
        self.counts, self.rate = Counts(0, {}), 0.0
        self.unsure: list[PendingStep] = []
        self.doubt: StepIfFailed | None = None  # Of the last step's count and rate.

    def true_rate(self) -> float:
        return self.doubt.lr if self.doubt is not None and self.doubt.earlier.has_failed() else self.rate

    def settle(self, running: Outcome | None = None, device: Device | None = None) -> list[PendingStep]:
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
        self.counts, self.unsure = self.counts.without(failed), still_open + own
        return still_open

    def forget_updates(self, name: str) -> None:
        if name in self.counts.missed:
            self.settle()
            self.counts = self.counts._replace(missed={x: n for x, n in self.counts.missed.items() if x != name})
