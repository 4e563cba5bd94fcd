"""Learning rates as functions of the number of steps already taken."""

import math
from collections.abc import Callable
from typing import TypeAlias

from parigrad.core import portable
from parigrad.core.errors import ArgumentError

Schedule: TypeAlias = Callable[[int], float]


def _schedule(
    decay: Callable[[float], float], base_lr: float, total_steps: int, warmup_steps: int, min_lr: float
) -> Schedule:
    if not 0 <= warmup_steps <= total_steps or total_steps < 1:
        raise ArgumentError(
            f"a schedule cannot warm up for {warmup_steps} of {total_steps} steps. Use 0 <= warmup <= total."
        )

    def rate(step: int) -> float:
        if step < warmup_steps:
            return base_lr * (step + 1) / warmup_steps  # From above 0, so that the first step counts.
        progress = 1.0 if step >= total_steps else (step - warmup_steps) / (total_steps - warmup_steps)
        return min_lr + (base_lr - min_lr) * decay(progress)

    return rate


def cosine(base_lr: float, total_steps: int, warmup_steps: int = 0, min_lr: float = 0) -> Schedule:
    """Rises in a line to `base_lr`, falls along half a cosine to `min_lr` at `total_steps`, and stays there."""
    return _schedule(
        lambda progress: (1 + portable.cos(math.pi * progress)) / 2, base_lr, total_steps, warmup_steps, min_lr
    )


def linear(base_lr: float, total_steps: int, warmup_steps: int = 0, min_lr: float = 0) -> Schedule:
    """As `cosine`, but falls in a line."""
    return _schedule(lambda progress: 1 - progress, base_lr, total_steps, warmup_steps, min_lr)
