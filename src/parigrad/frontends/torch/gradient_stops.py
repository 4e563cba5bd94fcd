"""Marks where PyTorch's autograd would not follow the ops, which `torch.export` forgets."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from parigrad.frontends import namespace as pg


def _stopped(x: torch.Tensor) -> torch.Tensor:
    return x.detach() if x.is_floating_point() or x.is_complex() else x


class GradientStops(torch.overrides.TorchFunctionMode):
    """Detaches `x.data` and whatever is computed under `no_grad`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__" and func.__self__ is torch.Tensor.data:
            return args[0].detach()
        if name == "__set__" and func.__self__ is torch.Tensor.data:
            raise pg.TraceError("from_torch cannot follow an assignment to .data. Write x.data.copy_(...) instead.")
        if name == "register_hook":
            raise pg.TraceError("from_torch cannot convert backward hooks. Remove them, or use torch.compile.")
        if name == "backward":
            raise pg.TraceError("from_torch cannot follow a call of backward(). Use torch.autograd.grad.")
        if torch.is_grad_enabled():
            return func(*args, **kwargs)
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            return func(*args[:1], *tree_map_only(torch.Tensor, _stopped, args[1:]), **kwargs)
        return tree_map_only(
            torch.Tensor, lambda x: x if any(x is arg for arg in args) else _stopped(x), func(*args, **kwargs)
        )
