"""Muon: momentum, made nearly orthogonal by a few matrix products."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.elementwise import maximum, where
from parigrad.arrays.manipulation import stack
from parigrad.arrays.matrix_products import addmm
from parigrad.arrays.norms import vector_norm
from parigrad.core.dtypes import as_dtype, bfloat16, is_float, widened
from parigrad.core.errors import DTypeError
from parigrad.core.modes import using_mode
from parigrad.graph.op import Node
from parigrad.optim.optimizer import Optimizer, ParameterUpdate
from parigrad.optim.rules import ADAM_MOMENTS, adam_coefficients, adam_descent
from parigrad.optim.schedules import Schedule

_STRUCTURE = ("orthogonalize", "ns_steps", "ns_coefficients", "adjust_lr_fn")


def _orthogonalized(x: Array, polynomial: Sequence[float], steps: int, eps: Array) -> Array:
    """Newton-Schulz steps on a stack of wide matrices, which push every singular value towards 1."""
    linear, cubic, quintic = map(float, polynomial)
    length = vector_norm(x, axis=(1, 2), keepdims=True).astype(widened(x.dtype))
    x = (x / maximum(length, eps.astype(length.dtype))).astype(x.dtype)
    with using_mode("autocast", None):
        for _ in range(steps):
            gram = x @ x.mT
            x = addmm(x, addmm(gram, gram, gram, alpha=quintic, beta=cubic), x, beta=linear)
    return x


def _rate_factor(rule: str | None, rows: int, columns: int) -> float:
    if rule == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))


def _adamw(coefficients: Sequence[Node], parameter: Node, grad: Node, *moments: Node) -> tuple[Node, ...]:
    shrunk = parameter * coefficients[0]
    descent, *moved = adam_descent(coefficients[6:], grad, *moments)
    return shrunk - descent, *moved


class Muon(Optimizer):
    """PyTorch's Muon for matrices, and AdamW for the rest, so that one optimizer trains a whole model.

    AdamW takes each parameter that is not a matrix, and every one of a group with `"orthogonalize": False`, as suits
    embeddings and the output layer. It uses the group's `lr` and `weight_decay`, with `betas` and `adamw_eps`.
    The Newton-Schulz steps run in `ns_dtype`, on all of a group's matrices of one shape at once.
    """

    _coefficient_count = 13

    def __init__(
        self,
        parameters: Any,
        lr: float | Schedule = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: Any = bfloat16,
        betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
    ) -> None:
        self.ns_dtype = as_dtype(ns_dtype)
        if not is_float(self.ns_dtype):
            raise DTypeError(f"Muon cannot orthogonalize in {self.ns_dtype}. Use bfloat16 or float32 as ns_dtype.")
        super().__init__(
            parameters,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            orthogonalize=True,
            betas=betas,
            adamw_eps=adamw_eps,
        )

    def _moment_names(self, group: dict[str, Any], parameter: Array) -> Sequence[str]:
        is_matrix = parameter.ndim == 2 and parameter.size > 0
        return ("momentum_buffer",) if is_matrix and self._setting(group, "orthogonalize") else ADAM_MOMENTS

    def _structure(self, group: dict[str, Any]) -> object:
        return repr([self._setting(group, name) for name in _STRUCTURE])

    def _coefficients(self, settings: dict[str, Any], update: int) -> Sequence[float]:
        lr, momentum = settings["lr"], settings["momentum"]
        return (
            *(1 - lr * settings["weight_decay"], lr, settings["eps"], momentum, 1 - momentum, settings["nesterov"]),
            *adam_coefficients(lr, settings["betas"], settings["adamw_eps"], update),
        )

    def _update(self, work: ParameterUpdate) -> Array:
        return work.apply(_adamw)

    def _update_all(self, works: dict[str, ParameterUpdate]) -> Iterator[tuple[str, Array]]:
        batches: dict[tuple[Any, ...], dict[str, ParameterUpdate]] = {}
        for name, work in works.items():
            if "momentum_buffer" in work.moments:
                kind = id(work.group), work.parameter.device, *sorted(work.shape)
                batches.setdefault(kind, {})[name] = work
            else:
                yield name, self._update(work)
        for batch in batches.values():
            yield from zip(batch, self._update_matrices(batch), strict=True)

    def _direction(self, work: ParameterUpdate, keep: Array, add: Array, nesterov: Array) -> Array:
        """Moves the momentum on."""
        velocity = work.moments["momentum_buffer"]
        velocity[...] = velocity * keep + work.grad * add
        return where(nesterov, velocity * keep + work.grad * add, velocity).astype(self.ns_dtype)

    def _update_matrices(self, batch: dict[str, ParameterUpdate]) -> Iterator[Array]:
        """They share a group, and a shape or its transpose."""
        works = list(batch.values())
        numbers = {name: work.first_coefficients(6) for name, work in batch.items()}
        group, eps = works[0].group, next(iter(numbers.values()))[2]
        polynomial, steps, rule = (self._setting(group, x) for x in ("ns_coefficients", "ns_steps", "adjust_lr_fn"))
        parts = {name: self._direction(work, *numbers[name][3:]) for name, work in batch.items()}
        wholes = self._unsharded("momentum", parts, batch)
        # A tall matrix is transposed, which makes its Gram matrix the smaller one.
        wide = [x.T if x.shape[0] > x.shape[1] else x for _, x in wholes]
        directions = _orthogonalized(stack(wide), polynomial, steps, eps)
        for work, (shrink, lr, *_), direction in zip(works, numbers.values(), directions, strict=True):
            rows, columns = work.shape
            descent = self._local_shard(direction.T if rows > columns else direction).astype(work.parameter.dtype)
            yield work.parameter * shrink - descent * (lr * _rate_factor(rule, rows, columns))
