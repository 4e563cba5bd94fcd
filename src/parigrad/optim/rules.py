"""The elementwise update rules, which give PyTorch's results."""

import math
from collections.abc import Sequence
from typing import Any

from parigrad.arrays.array import Array
from parigrad.core import portable
from parigrad.core.dtypes import bool_
from parigrad.graph.op import Node
from parigrad.ops.elementwise import SQRT, WHERE
from parigrad.optim.optimizer import Optimizer, ParameterUpdate
from parigrad.optim.schedules import Schedule

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


def adam_coefficients(lr: float, betas: tuple[float, float], eps: float, update: int) -> tuple[float, ...]:
    first, second = betas
    first_bias, second_bias = 1 - portable.power(first, update), 1 - portable.power(second, update)
    return first, 1 - first, second, 1 - second, lr / first_bias, 1 / math.sqrt(second_bias), eps


def adam_descent(coefficients: Sequence[Node], grad: Node, mean: Node, square: Node, *peak: Node) -> tuple[Node, ...]:
    """Gives what to take from the parameter, and then the new moments. Only AMSGrad has a `peak`."""
    keep_mean, add_mean, keep_square, add_square, step_size, unbias, eps = coefficients
    mean = mean * keep_mean + grad * add_mean
    square = square * keep_square + grad * grad * add_square
    squares = square, *[old.maximum(square) for old in peak]
    return step_size * mean / (SQRT(squares[-1]) * unbias + eps), mean, *squares


def _adam(
    maximize: bool, decoupled: bool, coefficients: Sequence[Node], parameter: Node, grad: Node, *moments: Node
) -> tuple[Node, ...]:
    *coefficients, decay = coefficients
    grad = -grad if maximize else grad
    if decoupled:
        parameter = parameter * decay
    else:
        grad = grad + parameter * decay
    descent, *moved = adam_descent(coefficients, grad, *moments)
    return parameter - descent, *moved


def _sgd(
    maximize: bool, coefficients: Sequence[Node], parameter: Node, grad: Node, velocity: Node | None = None
) -> tuple[Node, ...]:
    lr, decay, momentum, share, nesterov = coefficients
    grad = (-grad if maximize else grad) + parameter * decay
    if velocity is None:
        return (parameter - lr * grad,)
    velocity = velocity * momentum + grad * share
    ahead = grad + velocity * momentum
    return parameter - lr * WHERE(nesterov.astype(bool_), ahead, velocity), velocity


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
        return work.apply(_adam, bool(self._setting(work.group, "maximize")), self._decoupled)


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
        return work.apply(_sgd, bool(self._setting(work.group, "maximize")))
