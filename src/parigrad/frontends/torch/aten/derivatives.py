"""Rules for backward ops that are made from the rules for their forward ops."""

from collections.abc import Callable
from typing import Any

import torch

from parigrad.arrays import Array
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.table import RULES, Rule, cast


def pulled_back(function: Callable[..., Array], grad: Array, *primals: Array) -> tuple[Array, ...]:
    """Our own derivative. The forward pass is recorded again, but runs only if the derivative reads it."""
    out, pullback = pg.vjp(function, *primals)
    return pullback(cast(grad, out.dtype))


def derivative_of(name: str, unused: int = 0) -> Rule:
    """For an op that takes the gradient, the forward op's arguments, and some `unused` results of that op."""
    op = getattr(torch.ops.aten, name).default

    def backward(grad: Array, x: Array, *arguments: Any, **options: Any) -> Array:
        def first_result(x: Array) -> Array:
            result = RULES[op](x, *arguments[: len(arguments) - unused], **options)
            return result if isinstance(result, Array) else result[0]

        return pulled_back(first_result, grad, x)[0]

    return backward
