"""Learning rates as functions of the number of steps already taken."""

import math
from collections.abc import Callable
from typing import TypeAlias

from parigrad.core import portable
from parigrad.core.errors import ArgumentError

Schedule: TypeAlias = Callable[[int], float]

_CURVES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + portable.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
}


class Decay:
    """A warm-up and a fall. Its fields are plain data, so that it can be pickled and saved."""

    def __init__(self, curve: str, base_lr: float, total_steps: int, warmup_steps: int, min_lr: float) -> None:
        if curve not in _CURVES:
            raise ArgumentError(f"no schedule is named {curve!r}. Use {' or '.join(_CURVES)}.")
        if not 0 <= warmup_steps <= total_steps or total_steps < 1:
            raise ArgumentError(
                f"a schedule cannot warm up for {warmup_steps} of {total_steps} steps. Use 0 <= warmup <= total."
            )
        self.curve, self.base_lr, self.total_steps = curve, float(base_lr), float(total_steps)
        self.warmup_steps, self.min_lr = float(warmup_steps), float(min_lr)

    def __call__(self, step: int) -> float:
        warmup, total = self.warmup_steps, self.total_steps
        if step < warmup:
            return self.base_lr * (step + 1) / warmup  # From above 0, so that the first step counts.
        progress = 1.0 if step >= total else (step - warmup) / (total - warmup)
        return self.min_lr + (self.base_lr - self.min_lr) * _CURVES[self.curve](progress)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Decay) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{self.curve}({self.base_lr}, {self.total_steps:.15g}, {self.warmup_steps:.15g}, {self.min_lr})"


def cosine(base_lr: float, total_steps: int, warmup_steps: int = 0, min_lr: float = 0) -> Schedule:
    """Warms up linearly to `base_lr`, decays along half a cosine to `min_lr` at `total_steps`, and stays there."""
    return Decay("cosine", base_lr, total_steps, warmup_steps, min_lr)


def linear(base_lr: float, total_steps: int, warmup_steps: int = 0, min_lr: float = 0) -> Schedule:
    """As `cosine`, but the decay is linear."""
    return Decay("linear", base_lr, total_steps, warmup_steps, min_lr)
