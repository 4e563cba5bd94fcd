"""Decomposes the ops on lists of tensors, which PyTorch's optimizers use on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from parigrad.frontends.torch.aten.table import overloads

aten = torch.ops.aten

_UNLIKE_THEIR_NAMES: dict[str, Callable[..., Any]] = {
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "zero": torch.zeros_like,
}


def _for_each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    return [function(*(x[n] if isinstance(x, list | tuple) else x for x in args), **kwargs) for n in range(count)]


def foreach_decompositions() -> dict[Any, Any]:
    table = {}
    for name in (x.removeprefix("_foreach_") for x in dir(torch) if x.startswith("_foreach_")):
        function = _UNLIKE_THEIR_NAMES.get(name := name.removesuffix("_")) or getattr(torch, name, None)
        if function is None:
            continue
        for op in overloads(f"_foreach_{name}"):
            if not any(x.name == "scalars" and str(x.type) == "Tensor" for x in op._schema.arguments):
                table[op] = functools.partial(_for_each, function)
    return table
