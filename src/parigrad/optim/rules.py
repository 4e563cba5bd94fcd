"""The update rules, which give PyTorch's results."""

import math
from collections.abc import Sequence
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.elementwise import sqrt, where
from parigrad.optim.optimizer import Optimizer
from parigrad.optim.schedules import Schedule


class Adam(Optimizer):
    """Weight decay is added to the gradient."""

    _coefficient_count = 8
    _decoupled = False

    def __init__(
        self,
        parameters: Any,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(parameters, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _moment_names(self) -> Sequence[str]:
        return "exp_avg", "exp_avg_sq"

    def _coefficients(self, settings: dict[str, Any], update: int) -> Sequence[float]:
        lr, (first, second), decay = settings["lr"], settings["betas"], settings["weight_decay"]
        return (
            *(first, 1 - first, second, 1 - second),
            *(lr / (1 - first**update), 1 / math.sqrt(1 - second**update), settings["eps"]),
            1 - lr * decay if self._decoupled else decay,
        )

    def _update(self, parameter: Array, grad: Array, moments: dict[str, Array], coefficients: list[Array]) -> Array:
        keep_mean, add_mean, keep_square, add_square, step_size, unbias, eps, decay = coefficients
        if self._decoupled:
            parameter = parameter * decay
        else:
            grad = grad + parameter * decay
        mean, square = moments["exp_avg"], moments["exp_avg_sq"]
        mean[...] = mean * keep_mean + grad * add_mean
        square[...] = square * keep_square + grad * grad * add_square
        return parameter - step_size * mean / (sqrt(square) * unbias + eps)


class AdamW(Adam):
    """Weight decay shrinks the parameter itself."""

    _decoupled = True

    def __init__(
        self,
        parameters: Any,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(parameters, lr, betas, eps, weight_decay)


class SGD(Optimizer):
    _coefficient_count = 5

    def __init__(
        self,
        parameters: Any,
        lr: float | Schedule = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            parameters, lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov
        )

    def _moment_names(self) -> Sequence[str]:
        return ("momentum_buffer",) if any(self._setting(group, "momentum") for group in self._groups()) else ()

    def _coefficients(self, settings: dict[str, Any], update: int) -> Sequence[float]:
        share = 1 - settings["dampening"] if update > 1 and settings["momentum"] else 1
        return settings["lr"], settings["weight_decay"], settings["momentum"], share, settings["nesterov"]

    def _update(self, parameter: Array, grad: Array, moments: dict[str, Array], coefficients: list[Array]) -> Array:
        lr, decay, momentum, share, nesterov = coefficients
        grad = grad + parameter * decay
        if moments:
            velocity = moments["momentum_buffer"]
            velocity[...] = velocity * momentum + grad * share
            grad = where(nesterov, grad + velocity * momentum, velocity)
        return parameter - lr * grad
