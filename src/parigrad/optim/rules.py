"""The elementwise update rules, which give PyTorch's results."""

import math
from collections.abc import Sequence
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.elementwise import maximum, sqrt, where
from parigrad.core import portable
from parigrad.optim.optimizer import Optimizer, ParameterUpdate
from parigrad.optim.schedules import Schedule

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


def adam_coefficients(lr: float, betas: tuple[float, float], eps: float, update: int) -> tuple[float, ...]:
    first, second = betas
    first_bias, second_bias = 1 - portable.power(first, update), 1 - portable.power(second, update)
    return first, 1 - first, second, 1 - second, lr / first_bias, 1 / math.sqrt(second_bias), eps


def adam_descent(grad: Array, moments: dict[str, Array], coefficients: Sequence[Array]) -> Array:
    """Moves the moments on, and gives what to take from the parameter."""
    keep_mean, add_mean, keep_square, add_square, step_size, unbias, eps = coefficients
    mean, square = moments["exp_avg"], moments["exp_avg_sq"]
    mean[...] = mean * keep_mean + grad * add_mean
    square[...] = square * keep_square + grad * grad * add_square
    if (peak := moments.get("max_exp_avg_sq")) is not None:
        peak[...] = square = maximum(peak, square)
    return step_size * mean / (sqrt(square) * unbias + eps)


def _downhill(optimizer: Optimizer, work: ParameterUpdate) -> Array:
    return -work.grad if optimizer._setting(work.group, "maximize") else work.grad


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
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            parameters, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize
        )

    def _moment_names(self, group: dict[str, Any], parameter: Array) -> Sequence[str]:
        return (*ADAM_MOMENTS, "max_exp_avg_sq") if self._setting(group, "amsgrad") else ADAM_MOMENTS

    def _structure(self, group: dict[str, Any]) -> object:
        return bool(self._setting(group, "amsgrad")), bool(self._setting(group, "maximize"))

    def _coefficients(self, settings: dict[str, Any], update: int) -> Sequence[float]:
        lr, decay = settings["lr"], settings["weight_decay"]
        return *adam_coefficients(
            lr, settings["betas"], settings["eps"], update
        ), 1 - lr * decay if self._decoupled else decay

    def _update(self, work: ParameterUpdate) -> Array:
        *coefficients, decay = work.coefficients
        parameter, grad = work.parameter, _downhill(self, work)
        if self._decoupled:
            parameter = parameter * decay
        else:
            grad = grad + parameter * decay
        return parameter - adam_descent(grad, work.moments, coefficients)


class AdamW(Adam):
    """Weight decay is decoupled: it shrinks the parameter itself, and is not added to the gradient."""

    _decoupled = True

    def __init__(
        self,
        parameters: Any,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(parameters, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)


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
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            parameters,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )

    def _moment_names(self, group: dict[str, Any], parameter: Array) -> Sequence[str]:
        return ("momentum_buffer",) if self._setting(group, "momentum") else ()

    def _structure(self, group: dict[str, Any]) -> object:
        return bool(self._setting(group, "momentum")), bool(self._setting(group, "maximize"))

    def _coefficients(self, settings: dict[str, Any], update: int) -> Sequence[float]:
        share = 1 - settings["dampening"] if update > 1 else 1
        return settings["lr"], settings["weight_decay"], settings["momentum"], share, settings["nesterov"]

    def _update(self, work: ParameterUpdate) -> Array:
        lr, decay, momentum, share, nesterov = work.coefficients
        grad = _downhill(self, work) + work.parameter * decay
        if work.moments:
            velocity = work.moments["momentum_buffer"]
            velocity[...] = velocity * momentum + grad * share
            grad = where(nesterov, grad + velocity * momentum, velocity)
        return work.parameter - lr * grad
